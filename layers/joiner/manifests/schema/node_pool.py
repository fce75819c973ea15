"""The schema of the karpenter.sh/v1 NodePool."""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, Field, StrictInt, model_validator

from joiner.manifests.findings import closest_match, did_you_mean, quoted
from joiner.manifests.schema.base import (
    Document,
    Duration,
    DurationOrNever,
    LabelKey,
    LabelValue,
    Name,
    NonNegativeInt,
    Quantity,
    Schema,
    Text,
    matching,
    parsed_by,
)
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import parse_duration
from joiner.model.k8s.requirements import COMPARISONS

_CRON_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
# The labels that can have only certain values. An error suggests the first two.
FIXED_VALUES = {
    labels.CAPACITY_TYPE: ("spot", "on-demand", "reserved"),
    labels.ARCH: ("amd64", "arm64"),
    labels.OS: ("linux", "windows"),
    labels.TENANCY: ("default", "dedicated"),
}
_KARPENTER_DOMAINS = ("karpenter.sh", "karpenter.k8s.aws")
# The subdomains of kubernetes.io under which users name their own labels.
_USER_LABEL_PREFIXES = ("node-role.", "node-restriction.", "app.")
_MAX_WINDOW_SECONDS = 10 * 366 * 86400  # ten years


def cron_expression(schedule: str) -> str:
    """Returns a schedule as five cron fields, with a macro such as @daily expanded. Raises ValueError if invalid."""
    expression = _CRON_MACROS.get(schedule, schedule.replace("?", "*"))
    try:
        if len(expression.split()) != 5:
            raise CronSimError("Wrong number of fields")
        CronSim(expression, datetime(2000, 1, 1, tzinfo=UTC))
    except CronSimError as error:
        raise ValueError(
            f'{quoted(schedule)} is not a schedule ({error}); write five fields that can fire, as in "0 9 * * mon-fri"'
        ) from None
    return expression


def _check_pool_label(key: str) -> str:
    """Refuses a label that a pool may neither set nor require: one that is reserved, or not one of Karpenter's."""
    if key in (labels.NODE_POOL, labels.HOSTNAME):
        raise ValueError(f"{key} is set on every node, and a pool cannot choose it; remove it")
    if labels.in_domain(key, *_KARPENTER_DOMAINS) and key not in labels.WELL_KNOWN:
        fix = did_you_mean(key, labels.WELL_KNOWN) or "; use a domain of your own"
        raise ValueError(f"{key} is not one of Karpenter's labels{fix}")
    return key


def _check_label_spelling(key: str) -> str:
    """Refuses a misspelt well-known label, which would act as a custom label and constrain nothing."""
    if meant := _intended_label(key):
        raise ValueError(f"{key} would be a label of your own, which selects no instance; did you mean {meant}?")
    return key


def _intended_label(key: str) -> str | None:
    """Returns the well-known label that `key` is probably a mistake for, or None."""
    domain, _, name = key.rpartition("/")
    if key in labels.WELL_KNOWN or domain.startswith(_USER_LABEL_PREFIXES):
        return None
    resembles_karpenter_domain = closest_match(domain, _KARPENTER_DOMAINS, cutoff=0.8)
    if not resembles_karpenter_domain and not labels.in_domain(key, "kubernetes.io", "k8s.io", "k8s.aws"):
        return None
    # First look for the right name under the wrong domain, and then for a small typo.
    for label in sorted(labels.WELL_KNOWN - labels.SYNONYMS.keys()):
        if name in _names_of(label):
            return label
    return closest_match(key, labels.WELL_KNOWN, cutoff=0.92)


def _names_of(key: str) -> tuple[str, ...]:
    """Returns the names, without a domain, that a user might write for a well-known label."""
    return ("arch", "architecture") if key == labels.ARCH else (key.rpartition("/")[2],)


def _check_window_duration(duration: str) -> str:
    """Accepts a budget's duration if it is a positive number of whole minutes."""
    seconds = parse_duration(duration)
    is_in_range = 0 < seconds <= _MAX_WINDOW_SECONDS
    if seconds % 60 or not is_in_range:
        raise ValueError(f"{quoted(duration)} is not a window's length; use hours and minutes, as in 8h or 1h30m")
    return duration


PoolLabelKey = Annotated[LabelKey, AfterValidator(_check_pool_label)]


class Requirement(Schema):
    """A node selector requirement, with Karpenter's minValues."""

    key: Annotated[PoolLabelKey, AfterValidator(_check_label_spelling)]
    """The node label."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt", "Gte", "Lte"]
    """How the label's value is compared with values."""
    values: list[LabelValue] = []
    """The values. Gt, Lt, Gte and Lte take one whole number."""
    min_values: Annotated[StrictInt, Field(ge=1, le=50)] | None = None
    """How many different values of the label each launch must offer EC2."""

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.operator == "In" and not self.values:
            raise ValueError("In needs at least one value; list them under values")
        if self.operator in ("Exists", "DoesNotExist") and self.values:
            raise ValueError(f"{self.operator} takes no values; remove them, or use In or NotIn")
        if self.operator in COMPARISONS and not (len(self.values) == 1 and self.values[0].isdigit()):
            raise ValueError(f'{self.operator} takes one whole number, as in values: ["4"]')
        if self.operator == "In" and (self.min_values or 0) > len(set(self.values)):
            raise ValueError(f"minValues is {self.min_values}, more than the values listed; lower it or list more")
        label = labels.SYNONYMS.get(self.key, self.key)
        possible_values = FIXED_VALUES.get(label)
        for value in self.values:
            if label == labels.ZONE and re.fullmatch(labels.REGION_PATTERN, value):
                raise ValueError(f"{value} is a region; name its zones, as in {value}a")
        if possible_values and self.operator == "In" and set(possible_values).isdisjoint(self.values):
            raise ValueError(f"{self.key} is never {quoted(self.values[0])}; use {' or '.join(possible_values[:2])}")
        return self


class Taint(Schema):
    key: LabelKey
    """The taint's key."""
    value: LabelValue = ""
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
    """What happens to a pod that does not tolerate it."""
    time_added: Text | None = None
    """Accepted, but not used."""


class NodeClassRef(Schema):
    group: Literal["karpenter.k8s.aws"]
    """The node class's API group."""
    kind: Literal["EC2NodeClass"]
    """The node class's kind."""
    name: Name
    """The node class's name."""


class TemplateSpec(Schema):
    node_class_ref: NodeClassRef
    """The EC2NodeClass that has the nodes' AWS settings."""
    requirements: Annotated[list[Requirement], Field(max_length=100)]
    """The labels that a node must have, such as its instance family, zone and capacity type."""
    taints: list[Taint] = []
    """The taints of every node. A pod must tolerate them to get a node."""
    startup_taints: list[Taint] = []
    """Taints that an agent on the node lifts. A pod need not tolerate them."""
    expire_after: DurationOrNever = "720h"
    """The age at which a node is replaced, or Never. The default is 720h."""
    termination_grace_period: Duration | None = None
    """How long a drain may take before the remaining pods are deleted. By default there is no limit."""


class TemplateMetadata(Schema):
    labels: Annotated[dict[PoolLabelKey, LabelValue], Field(max_length=100)] = {}
    """The labels of every node."""
    annotations: dict[LabelKey, Text] = {}
    """The annotations of every node."""


class Template(Schema):
    """spec.template: what each of the pool's nodes is like."""

    metadata: TemplateMetadata = TemplateMetadata()
    """The nodes' labels and annotations."""
    spec: TemplateSpec
    """The nodes' class, requirements, taints and lifetime."""


class Budget(Schema):
    """A disruption budget: how many nodes may be disrupted at once."""

    nodes: Annotated[
        Text, matching(r"(?:100|[0-9]{1,2})%|[0-9]{1,9}", 'a count or a percentage, such as "5" or "10%"')
    ] = "10%"
    """A count, or a percentage of the pool, which is rounded up. The default is 10%."""
    reasons: list[Literal["Empty", "Underutilized", "Drifted", "Unhealthy"]] = []
    """The reasons that it limits. The default is Empty, Underutilized and Drifted."""
    schedule: Annotated[Text, parsed_by(cron_expression)] | None = None
    """A cron expression for when it comes into force. By default it always is."""
    duration: Annotated[Text, AfterValidator(_check_window_duration)] | None = None
    """How long it then stays in force."""

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if (self.schedule is None) != (self.duration is None):
            raise ValueError("a window needs both schedule and duration; add the other, or remove both")
        return self


class Disruption(Schema):
    consolidation_policy: Literal["WhenEmptyOrUnderutilized", "WhenEmpty", "Balanced"] = "WhenEmptyOrUnderutilized"
    """Which nodes may be removed to save money. The default is WhenEmptyOrUnderutilized."""
    consolidate_after: DurationOrNever = "0s"
    """How long a node's pods must have stayed the same before it may be consolidated, or Never."""
    budgets: Annotated[list[Budget], Field(max_length=50)] = [Budget()]
    """How many nodes may be disrupted at once. The smallest that is in force applies. The default is 10%."""


class NodePoolSpec(Schema):
    template: Template
    """What each of the pool's nodes is like."""
    disruption: Disruption = Disruption()
    """When nodes may be removed, and how many at once."""
    limits: dict[LabelKey, Quantity] = {}
    """The most that the nodes may have together: of a resource, of nodes, or of hourlyCost in dollars."""
    weight: Annotated[StrictInt, Field(ge=1, le=100)] | None = None
    """Pools of a higher weight are tried first."""
    replicas: NonNegativeInt | None = None
    """Makes the pool static: it keeps this many nodes."""

    @model_validator(mode="after")
    def _check_static_pool(self) -> Self:
        if self.replicas is not None and (self.weight or self.limits.keys() - {"nodes"}):
            raise ValueError("a pool with replicas takes no weight, and no limit but nodes; remove those, or replicas")
        return self


class NodePool(Document):
    """A set of nodes that Joiner may launch for pending pods, and the rules for removing them."""

    spec: NodePoolSpec
    """The pool's nodes, limits and rules for disruption."""
