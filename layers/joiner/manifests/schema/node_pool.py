"""karpenter.sh/v1 NodePool."""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, Field, StrictInt, model_validator

from joiner.manifests.findings import closest, did_you_mean, quoted
from joiner.manifests.schema.base import (
    REGION,
    Document,
    Duration,
    DurationOrNever,
    LabelKey,
    LabelValue,
    Name,
    Natural,
    Quantity,
    Schema,
    Text,
    matching,
    parsed_by,
)
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import parse_duration
from joiner.model.k8s.requirements import COMPARISONS

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_FIXED_VALUES = {
    labels.CAPACITY_TYPE: ("spot", "on-demand", "reserved"),
    labels.ARCH: ("amd64", "arm64"),
    labels.OS: ("linux", "windows"),
    labels.TENANCY: ("default", "dedicated"),
}


def cron_fields(schedule: str) -> str:
    expression = _MACROS.get(schedule, schedule.replace("?", "*"))
    try:
        if len(expression.split()) != 5:
            raise CronSimError("Wrong number of fields")
        CronSim(expression, datetime(2000, 1, 1, tzinfo=UTC))
    except CronSimError as error:
        raise ValueError(
            f'{quoted(schedule)} is not a schedule ({error}); write five fields that can fire, as in "0 9 * * mon-fri"'
        ) from None
    return expression


def _assignable(key: str) -> str:
    if key in (labels.NODE_POOL, labels.HOSTNAME):
        raise ValueError(f"{key} is set on every node, and a pool cannot choose it; remove it")
    if labels.in_domain(key, "karpenter.sh", "karpenter.k8s.aws") and key not in labels.WELL_KNOWN:
        fix = did_you_mean(key, labels.WELL_KNOWN) or "; use a domain of your own"
        raise ValueError(f"{key} is not one of Karpenter's labels{fix}")
    return key


def _selecting(key: str) -> str:
    if meant := _near_miss(key):
        raise ValueError(f"{key} would be a label of your own, which selects no instance; did you mean {meant}?")
    return key


def _near_miss(key: str) -> str | None:
    domain, _, name = key.rpartition("/")
    is_borrowed = closest(domain, ("karpenter.sh", "karpenter.k8s.aws"), 0.8) or labels.in_domain(
        key, "kubernetes.io", "k8s.io", "k8s.aws"
    )
    if key in labels.WELL_KNOWN or not is_borrowed or domain.startswith(("node-role.", "node-restriction.", "app.")):
        return None
    current = sorted(labels.WELL_KNOWN - labels.SYNONYMS.keys())
    same_name = (each for each in current if name in _names_of(each))
    return next(same_name, None) or closest(key, labels.WELL_KNOWN, 0.92)


def _names_of(key: str) -> tuple[str, ...]:
    return ("arch", "architecture") if key == labels.ARCH else (key.rpartition("/")[2],)


def _whole_minutes(duration: str) -> str:
    if (seconds := parse_duration(duration)) % 60 or not 0 < seconds <= 10 * 366 * 86400:
        raise ValueError(f"{quoted(duration)} is not a window's length; use hours and minutes, as in 8h or 1h30m")
    return duration


PoolKey = Annotated[LabelKey, AfterValidator(_assignable)]


class Requirement(Schema):
    key: Annotated[PoolKey, AfterValidator(_selecting)]
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt", "Gte", "Lte"]
    values: list[LabelValue] = []
    min_values: Annotated[StrictInt, Field(ge=1, le=50)] | None = None

    @model_validator(mode="after")
    def _values_suit_the_operator(self) -> Self:
        if self.operator == "In" and not self.values:
            raise ValueError("In needs at least one value; list them under values")
        if self.operator in ("Exists", "DoesNotExist") and self.values:
            raise ValueError(f"{self.operator} takes no values; remove them, or use In or NotIn")
        if self.operator in COMPARISONS and not (len(self.values) == 1 and self.values[0].isdigit()):
            raise ValueError(f'{self.operator} takes one whole number, as in values: ["4"]')
        if self.operator == "In" and (self.min_values or 0) > len(set(self.values)):
            raise ValueError(f"minValues is {self.min_values}, more than the values listed; lower it or list more")
        if labels.SYNONYMS.get(self.key, self.key) == labels.ZONE:
            for value in (value for value in self.values if re.fullmatch(REGION, value)):
                raise ValueError(f"{value} is a region; name its zones, as in {value}a")
        known = _FIXED_VALUES.get(labels.SYNONYMS.get(self.key, self.key), self.values)
        if unknown := [value for value in self.values if value not in known]:
            raise ValueError(f"{self.key} is never {quoted(unknown[0])}; use {' or '.join(known[:2])}")
        return self


class Taint(Schema):
    key: LabelKey
    value: LabelValue = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
    time_added: Text | None = None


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
    labels: Annotated[dict[PoolKey, LabelValue], Field(max_length=100)] = {}
    annotations: dict[LabelKey, Text] = {}


class Template(Schema):
    metadata: TemplateMetadata = TemplateMetadata()
    spec: TemplateSpec


class Budget(Schema):
    nodes: Annotated[
        Text, matching(r"(?:100|[0-9]{1,2})%|[0-9]{1,9}", 'a count or a percentage, such as "5" or "10%"')
    ] = "10%"
    reasons: list[Literal["Empty", "Underutilized", "Drifted"]] = []
    schedule: Annotated[Text, parsed_by(cron_fields)] | None = None
    duration: Annotated[Text, AfterValidator(_whole_minutes)] | None = None

    @model_validator(mode="after")
    def _window_is_whole(self) -> Self:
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
    replicas: Natural | None = None

    @model_validator(mode="after")
    def _is_static_or_not(self) -> Self:
        if self.replicas is not None and (self.weight or self.limits.keys() - {"nodes"}):
            raise ValueError("a pool with replicas takes no weight, and no limit but nodes; remove those, or replicas")
        return self


class NodePool(Document):
    spec: NodePoolSpec
