"""The Cluster's policies, and Karpenter's NodeOverlay and CapacityBuffer."""

import importlib.resources
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StrictBool, StrictInt, model_validator

from joiner.manifests.findings import did_you_mean, quoted
from joiner.manifests.schema.base import (
    REGION,
    Document,
    Duration,
    LabelKey,
    Metadata,
    Name,
    Natural,
    Quantity,
    Schema,
    Text,
    matching,
    parsed_by,
)
from joiner.manifests.schema.node_pool import Requirement, cron_fields
from joiner.model.config.headroom import MAX_PLACEHOLDERS
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import CPU, EPHEMERAL_STORAGE, MEMORY, PODS, parse_duration, parse_thousandths


def _known_zone(name: str) -> str:
    """From the list that ships in the layer, as a workstation's own can have names that Lambda lacks."""
    if name not in (zones := (importlib.resources.files("tzdata") / "zones").read_text().split()):
        raise ValueError(
            f"{quoted(name)} is not a time zone{did_you_mean(name, zones) or '; write one like Europe/Berlin'}"
        )
    return name


def moment(text: str) -> float:
    try:
        parsed = datetime.fromisoformat(text)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f"{quoted(text)} is not a date; write one like 2027-06-30") from None


def _a_minute_or_more(text: str) -> str:
    if not 60 <= parse_duration(text) <= 86400:
        raise ValueError(f"{quoted(text)} is out of range; write from 1m to 24h")
    return text


def _at_most_a_year(text: str) -> str:
    if parse_duration(text) > 366 * 86400:
        raise ValueError(f"{quoted(text)} is out of range; write at most a year, which is 8760h")
    return text


TimeZone = Annotated[Text, AfterValidator(_known_zone)]
Schedule = Annotated[Text, parsed_by(cron_fields)]
Timeout = Annotated[Duration, AfterValidator(_a_minute_or_more)]
Wait = Annotated[Duration, AfterValidator(_at_most_a_year)]
ZoneName = Annotated[Text, matching(rf"{REGION}(?:-[a-z]+-[0-9]+)?[a-z]", "a zone such as us-east-1a")]


class Scheduled(Schema):
    opens: Schedule | None = Field(None, alias="from")
    until: Schedule | None = None
    time_zone: TimeZone | None = None

    @model_validator(mode="after")
    def _window_is_whole(self) -> Self:
        if (self.opens is None) != (self.until is None) or (self.time_zone and self.opens is None):
            raise ValueError('a schedule needs both from and until, as in from: "0 20 * * *" and until: "0 7 * * *"')
        if self.opens and self.until and cron_fields(self.opens).split() == cron_fields(self.until).split():
            raise ValueError("from and until are the same, so it would never begin; change one")
        return self


class Sleep(Scheduled):
    opens: Schedule = Field(alias="from")
    until: Schedule
    pools: Annotated[list[Name], Field(min_length=1)] = []  # an empty list must not pass for all of them
    drain_timeout: Timeout = "10m"


class Headroom(Scheduled):
    replicas: Annotated[StrictInt, Field(ge=0, le=MAX_PLACEHOLDERS)] = 1
    requests: dict[LabelKey, Quantity]

    @model_validator(mode="after")
    def _asks_for_room(self) -> Self:
        if PODS in self.requests or not any(map(parse_thousandths, self.requests.values())):
            raise ValueError(
                "say what one pod needs, as in requests: {cpu: 1, memory: 2Gi}, and count them in replicas"
            )
        return self


class Commitment(Schema):
    instance_type: Annotated[Text, matching(r"[a-z0-9-]+\.[a-z0-9-]+", "an instance type such as m7i.xlarge")] = ""
    family: Annotated[Text, matching(r"[a-z0-9-]+", "an instance family such as m7i")] = ""
    zone: ZoneName = ""
    count: Annotated[StrictInt, Field(ge=1, le=10**6)] | None = None
    cpu: Annotated[StrictInt, Field(ge=1, le=10**8)] | None = None
    hourly_cost: Annotated[float, Field(strict=True, gt=0, le=10**6)] | None = None
    discount_percent: Annotated[float, Field(strict=True, gt=0, le=100)] | None = None
    expires: Annotated[Text, parsed_by(moment)] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if bool(self.instance_type) == bool(self.family):
            raise ValueError("set either instanceType or family")
        if sum(each is not None for each in (self.count, self.cpu, self.hourly_cost)) > 1:
            raise ValueError("give the amount once: as count, cpu or hourlyCost")
        if self.count and self.family:
            raise ValueError("a family's types differ in size, so give its amount as cpu in place of count")
        if not (self.count or self.cpu) and self.discount_percent in (None, 100):
            raise ValueError("set count or cpu for Reserved Instances, or else a discountPercent below 100")
        return self


class Surge(Schema):
    namespaces: list[Name]
    timeout: Timeout = "10m"


class Rollout(Schema):
    min_image_age: Wait = "0s"
    canary: Wait | None = None
    make_room_for_daemon_sets: StrictBool = False


class Zones(Schema):
    leave: list[
        Annotated[
            Text,
            matching(
                rf"{REGION}(?:-[a-z]+-[0-9]+)?[a-z]|[a-z]{{3,6}}[0-9](?:-[a-z0-9]+)?-az[0-9]+",
                "a zone such as us-east-1a or use1-az1",
            ),
        ]
    ] = []
    follow_zonal_shift: StrictBool = False


class OverlayRequirement(Requirement):
    key: LabelKey


class NodeOverlaySpec(Schema):
    requirements: Annotated[list[OverlayRequirement], Field(max_length=100)]
    weight: Annotated[StrictInt, Field(ge=0, le=10_000)] = 0
    price: Annotated[Text, matching(r"[0-9]{1,9}(?:\.[0-9]{1,20})?", 'dollars an hour, such as "0.25"')] | None = None
    price_adjustment: (
        Annotated[
            Text,
            matching(
                r"[+-][0-9]{0,9}\.?[0-9]{1,20}|\+[0-9]{0,9}\.?[0-9]{1,9}%|-[0-9]{1,2}(?:\.[0-9]{1,9})?%|-100%",
                'a signed amount or percentage, such as "-0.05" or "+10%"',
            ),
        ]
        | None
    ) = None
    capacity: dict[LabelKey, Quantity] = {}

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if self.price is not None and self.price_adjustment is not None:
            raise ValueError("price and priceAdjustment cannot be used together; keep one")
        if own := sorted(self.capacity.keys() & {CPU, MEMORY, PODS, EPHEMERAL_STORAGE}):
            raise ValueError(f"capacity adds only extended resources; remove {own[0]}")
        for key in (each.key for each in self.requirements if labels.in_domain(each.key, "karpenter.sh", "k8s.aws")):
            if key not in {*labels.WELL_KNOWN, labels.NODE_POOL} and (fix := did_you_mean(key, labels.WELL_KNOWN)):
                raise ValueError(f"no node has the label {key}{fix}")
        return self


class NodeOverlay(Document):
    spec: NodeOverlaySpec


ObjectName = Annotated[Text, matching(r"[a-z0-9](?:[-a-z0-9.]{0,251}[a-z0-9])?", "an object's name")]


class TemplateRef(Schema):
    name: ObjectName


class ScalableRef(Schema):
    api_group: Literal["apps"] = "apps"
    kind: Literal["Deployment", "StatefulSet", "ReplicaSet"]
    name: ObjectName


class CapacityBufferSpec(Schema):
    provisioning_strategy: Literal["buffer.x-k8s.io/active-capacity"] = "buffer.x-k8s.io/active-capacity"
    pod_template_ref: TemplateRef | None = None
    scalable_ref: ScalableRef | None = None
    replicas: Natural | None = None
    percentage: Natural | None = None
    limits: dict[LabelKey, Quantity] = {}

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.pod_template_ref is None) == (self.scalable_ref is None):
            raise ValueError("set either podTemplateRef or scalableRef")
        if self.replicas is None and not self.limits and (self.pod_template_ref or self.percentage is None):
            raise ValueError(f"say how many: set replicas or limits{', or percentage' * bool(self.scalable_ref)}")
        return self


class BufferMetadata(Metadata):
    name: ObjectName


class CapacityBuffer(Document):
    metadata: BufferMetadata
    spec: CapacityBufferSpec
