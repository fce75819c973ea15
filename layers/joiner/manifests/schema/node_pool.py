"""The schema of the karpenter.sh/v1 NodePool."""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, Field, StrictInt, model_validator

from joiner.manifests.findings import closest_match, did_you_mean, quoted
from joiner.manifests.schema.base import (
    REGION,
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
_FIXED_VALUES = {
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
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt", "Gte", "Lte"]
    values: list[LabelValue] = []
    min_values: Annotated[StrictInt, Field(ge=1, le=50)] | None = None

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
        possible_values = _FIXED_VALUES.get(label)
        for value in self.values:
            if label == labels.ZONE and re.fullmatch(REGION, value):
                raise ValueError(f"{value} is a region; name its zones, as in {value}a")
            if possible_values and value not in possible_values:
                raise ValueError(f"{self.key} is never {quoted(value)}; use {' or '.join(possible_values[:2])}")
        return self


class Taint(Schema):
    key: LabelKey
    value: LabelValue = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
    time_added: Text | None = None  # accepted, but not used


class NodeClassRef(Schema):
    group: Literal["karpenter.k8s.aws"]
    kind: Literal["EC2NodeClass"]
    name: Name


class TemplateSpec(Schema):
    node_class_ref: NodeClassRef
    requirements: Annotated[list[Requirement], Field(max_length=100)]
    taints: list[Taint] = []
    startup_taints: list[Taint] = []
    expire_after: DurationOrNever = "720h"
    termination_grace_period: Duration | None = None


class TemplateMetadata(Schema):
    labels: Annotated[dict[PoolLabelKey, LabelValue], Field(max_length=100)] = {}
    annotations: dict[LabelKey, Text] = {}


class Template(Schema):
    """spec.template: what each of the pool's nodes is like."""

    metadata: TemplateMetadata = TemplateMetadata()
    spec: TemplateSpec


class Budget(Schema):
    """A disruption budget: how many nodes may be disrupted at once. Without reasons, it covers every reason."""

    nodes: Annotated[
        Text, matching(r"(?:100|[0-9]{1,2})%|[0-9]{1,9}", 'a count or a percentage, such as "5" or "10%"')
    ] = "10%"
    reasons: list[Literal["Empty", "Underutilized", "Drifted"]] = []
    schedule: Annotated[Text, parsed_by(cron_expression)] | None = None
    duration: Annotated[Text, AfterValidator(_check_window_duration)] | None = None

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if (self.schedule is None) != (self.duration is None):
            raise ValueError("a window needs both schedule and duration; add the other, or remove both")
        return self


class Disruption(Schema):
    consolidation_policy: Literal["WhenEmptyOrUnderutilized", "WhenEmpty", "Balanced"] = "WhenEmptyOrUnderutilized"
    consolidate_after: DurationOrNever = "0s"
    budgets: Annotated[list[Budget], Field(max_length=50)] = [Budget()]


class NodePoolSpec(Schema):
    template: Template
    disruption: Disruption = Disruption()
    limits: dict[LabelKey, Quantity] = {}
    weight: Annotated[StrictInt, Field(ge=1, le=100)] | None = None
    replicas: NonNegativeInt | None = None  # makes the pool static: it keeps this many nodes

    @model_validator(mode="after")
    def _check_static_pool(self) -> Self:
        if self.replicas is not None and (self.weight or self.limits.keys() - {"nodes"}):
            raise ValueError("a pool with replicas takes no weight, and no limit but nodes; remove those, or replicas")
        return self


class NodePool(Document):
    spec: NodePoolSpec
