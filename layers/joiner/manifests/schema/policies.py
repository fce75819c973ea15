"""The schemas of the Cluster's policies, NodeOverlay and CapacityBuffer. docs/policies.md says what each does."""

import importlib.resources
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, StrictInt, model_validator

from joiner.manifests.findings import did_you_mean, quoted
from joiner.manifests.schema.base import (
    Document,
    Duration,
    LabelKey,
    Metadata,
    Name,
    NonNegativeInt,
    Quantity,
    Schema,
    Text,
    matching,
    parsed_by,
)
from joiner.manifests.schema.node_pool import Requirement, cron_expression
from joiner.model.config.headroom import MAX_PLACEHOLDERS
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import CPU, EPHEMERAL_STORAGE, MEMORY, PODS, parse_duration, parse_thousandths

_ZONE_ID = r"[a-z]{3,6}[0-9](?:-[a-z0-9]+)?-az[0-9]+"  # also matches a Local Zone's, such as usw2-lax1-az1
# Signed dollars, any increase in percent, or a decrease of at most 100%.
_PRICE_ADJUSTMENT = r"[+-][0-9]{0,9}\.?[0-9]{1,20}|\+[0-9]{0,9}\.?[0-9]{1,9}%|-[0-9]{1,2}(?:\.[0-9]{1,9})?%|-100%"


def _check_time_zone(name: str) -> str:
    """Accepts a time zone from the tzdata in the Lambda layer, as a workstation can have zones that Lambda lacks."""
    time_zones = (importlib.resources.files("tzdata") / "zones").read_text().split()
    if name not in time_zones:
        fix = did_you_mean(name, time_zones) or "; write one like Europe/Berlin"
        raise ValueError(f"{quoted(name)} is not a time zone{fix}")
    return name


def parse_timestamp(text: str) -> float:
    """Returns an ISO 8601 date or time as seconds since the epoch. Without an offset, it is in UTC."""
    try:
        parsed = datetime.fromisoformat(text)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f"{quoted(text)} is not a date; write one like 2027-06-30") from None


def _check_minute_to_day(text: str) -> str:
    if not 60 <= parse_duration(text) <= 86400:
        raise ValueError(f"{quoted(text)} is out of range; write from 1m to 24h")
    return text


def _check_at_most_a_year(text: str) -> str:
    if parse_duration(text) > 366 * 86400:
        raise ValueError(f"{quoted(text)} is out of range; write at most a year, which is 8760h")
    return text


TimeZone = Annotated[Text, AfterValidator(_check_time_zone)]
Schedule = Annotated[Text, parsed_by(cron_expression)]
Timeout = Annotated[Duration, AfterValidator(_check_minute_to_day)]
Wait = Annotated[Duration, AfterValidator(_check_at_most_a_year)]
ZoneName = Annotated[Text, matching(labels.ZONE_PATTERN, "a zone such as us-east-1a")]
ZoneNameOrId = Annotated[Text, matching(f"{labels.ZONE_PATTERN}|{_ZONE_ID}", "a zone such as us-east-1a or use1-az1")]


class Scheduled(Schema):
    """A policy that can be limited to a window, which opens and closes on two cron schedules."""

    opens: Schedule | None = Field(None, alias="from")
    until: Schedule | None = None
    time_zone: TimeZone | None = None

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        has_any_field = any(field is not None for field in (self.opens, self.until, self.time_zone))
        if has_any_field and (self.opens is None or self.until is None):
            raise ValueError('a schedule needs both from and until, as in from: "0 20 * * *" and until: "0 7 * * *"')
        if self.opens and self.until and cron_expression(self.opens).split() == cron_expression(self.until).split():
            raise ValueError("from and until are the same, so it would never begin; change one")
        return self


class Sleep(Scheduled):
    """An entry of spec.sleep: a window in which pools are scaled to zero."""

    opens: Schedule = Field(alias="from")
    until: Schedule
    pools: Annotated[list[Name], Field(min_length=1)] = []  # unset means all pools, so [] is refused
    drain_timeout: Timeout = "10m"


class Headroom(Scheduled):
    """An entry of a pool's headroom: spare capacity for `replicas` pods with these requests."""

    replicas: Annotated[StrictInt, Field(ge=0, le=MAX_PLACEHOLDERS)] = 1
    requests: dict[LabelKey, Quantity]

    @model_validator(mode="after")
    def _check_requests(self) -> Self:
        if PODS in self.requests or not any(map(parse_thousandths, self.requests.values())):
            raise ValueError(
                "say what one pod needs, as in requests: {cpu: 1, memory: 2Gi}, and count them in replicas"
            )
        return self


class Commitment(Schema):
    """An entry of spec.commitments: Reserved Instances or a discount, for an instance type or a family."""

    instance_type: Annotated[Text, matching(r"[a-z0-9-]+\.[a-z0-9-]+", "an instance type such as m7i.xlarge")] = ""
    family: Annotated[Text, matching(r"[a-z0-9-]+", "an instance family such as m7i")] = ""
    zone: ZoneName = ""
    count: Annotated[StrictInt, Field(ge=1, le=10**6)] | None = None
    cpu: Annotated[StrictInt, Field(ge=1, le=10**8)] | None = None
    hourly_cost: Annotated[float, Field(strict=True, gt=0, le=10**6)] | None = None
    discount_percent: Annotated[float, Field(strict=True, gt=0, le=100)] | None = None
    expires: Annotated[Text, parsed_by(parse_timestamp)] | None = None

    @model_validator(mode="after")
    def _check_coverage_and_amount(self) -> Self:
        if bool(self.instance_type) == bool(self.family):
            raise ValueError("set either instanceType or family")
        if sum(amount is not None for amount in (self.count, self.cpu, self.hourly_cost)) > 1:
            raise ValueError("give the amount once: as count, cpu or hourlyCost")
        if self.count and self.family:
            raise ValueError("a family's types differ in size, so give its amount as cpu in place of count")
        if not (self.count or self.cpu) and self.discount_percent in (None, 100):
            raise ValueError("set count or cpu for Reserved Instances, or else a discountPercent below 100")
        return self


class Surge(Schema):
    """spec.surge: the namespaces in which a pod's replacement may be started before the pod is evicted."""

    namespaces: list[Name]
    timeout: Timeout = "10m"


class SteerScaleIn(Schema):
    """spec.steerScaleIn: the namespaces in which Joiner sets pod deletion costs."""

    namespaces: list[Name]


class Rollout(Schema):
    """spec.rollout: how changes such as a new image reach the nodes."""

    min_image_age: Wait = "0s"
    canary: Wait | None = None
    make_room_for_daemon_sets: StrictBool = False


class Zones(Schema):
    """spec.zones: the zones to move out of, and whether to follow a zonal shift."""

    leave: list[ZoneNameOrId] = []
    follow_zonal_shift: StrictBool = False


class OverlayRequirement(Requirement):
    """A NodeOverlay's requirement. Unlike a pool's, it may use any label, such as karpenter.sh/nodepool."""

    key: LabelKey
    """The node label."""


class NodeOverlaySpec(Schema):
    requirements: Annotated[list[OverlayRequirement], Field(max_length=100)]
    """The labels of the nodes that it applies to."""
    weight: Annotated[StrictInt, Field(ge=0, le=10_000)] = 0
    """Where overlays overlap, the highest weight wins."""
    price: Annotated[Text, matching(r"[0-9]{1,9}(?:\.[0-9]{1,20})?", 'dollars an hour, such as "0.25"')] | None = None
    """A price in dollars an hour, in place of the list price."""
    price_adjustment: (
        Annotated[Text, matching(_PRICE_ADJUSTMENT, 'a signed amount or percentage, such as "-0.05" or "+10%"')] | None
    ) = None
    """A change to the price, such as -0.05 or +10%."""
    capacity: dict[LabelKey, Quantity] = {}
    """The extended resources and huge pages that the nodes will advertise."""

    @model_validator(mode="after")
    def _check_price_capacity_and_labels(self) -> Self:
        if self.price is not None and self.price_adjustment is not None:
            raise ValueError("price and priceAdjustment cannot be used together; keep one")
        if standard_resources := self.capacity.keys() & {CPU, MEMORY, PODS, EPHEMERAL_STORAGE}:
            raise ValueError(f"capacity adds only extended resources; remove {min(standard_resources)}")
        for requirement in self.requirements:
            key = requirement.key
            is_well_known = key in labels.WELL_KNOWN or key == labels.NODE_POOL
            if is_well_known or not labels.in_domain(key, "karpenter.sh", "k8s.aws"):
                continue
            if fix := did_you_mean(key, labels.WELL_KNOWN):
                raise ValueError(f"no node has the label {key}{fix}")
        return self


class NodeOverlay(Document):
    """Karpenter's NodeOverlay, which changes the price or the extended resources of matching instance types."""

    spec: NodeOverlaySpec
    """Which nodes it applies to, and what it changes."""


ObjectName = Annotated[Text, matching(r"[a-z0-9](?:[-a-z0-9.]{0,251}[a-z0-9])?", "an object's name")]


class TemplateRef(Schema):
    name: ObjectName
    """The PodTemplate's name."""


class ScalableRef(Schema):
    api_group: Literal["apps"] = "apps"
    """The workload's API group."""
    kind: Literal["Deployment", "StatefulSet", "ReplicaSet"]
    """The workload's kind."""
    name: ObjectName
    """The workload's name."""


class CapacityBufferSpec(Schema):
    provisioning_strategy: Literal["buffer.x-k8s.io/active-capacity"] = "buffer.x-k8s.io/active-capacity"
    """How the room is kept. It is always on running nodes."""
    pod_template_ref: TemplateRef | None = None
    """A PodTemplate in the same namespace, for whose pods room is kept."""
    scalable_ref: ScalableRef | None = None
    """A workload in the same namespace, for whose pods room is kept."""
    replicas: NonNegativeInt | None = None
    """The number of pods to keep room for."""
    percentage: NonNegativeInt | None = None
    """The same, as a percentage of the workload's replicas. The larger of the two counts."""
    limits: dict[LabelKey, Quantity] = {}
    """The most that those pods may request together."""

    @model_validator(mode="after")
    def _check_reference_and_size(self) -> Self:
        if (self.pod_template_ref is None) == (self.scalable_ref is None):
            raise ValueError("set either podTemplateRef or scalableRef")
        if self.pod_template_ref and self.replicas is None and not self.limits:
            raise ValueError("say how many: set replicas or limits")
        return self


class BufferMetadata(Metadata):
    name: ObjectName


class CapacityBuffer(Document):
    """A CapacityBuffer: spare capacity for pods like those of a PodTemplate or a workload."""

    metadata: BufferMetadata
    """The object's name, labels and annotations."""
    spec: CapacityBufferSpec
    """The pods to keep room for, and how many."""
