"""The events on a cluster's bus. They only wake a Lambda; what to do is read from the cluster."""

import contextlib
import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

SOURCE = "joiner"
PODS_UNSCHEDULABLE = "Pods Unschedulable"
NODES_JOINING = "Nodes Joining"
NODES_DELETED = "Nodes Deleted"
PROVISION_REQUESTED = "Provision Requested"
CONSOLIDATE_REQUESTED = "Consolidate Requested"

BUDGET_WINDOW = "Budget Window"
DECISION = "Decision"
TICK = "Scheduled Event"
SPOT_WARNING = "EC2 Spot Instance Interruption Warning"
STATE_CHANGE = "EC2 Instance State-change Notification"
REBALANCE = "EC2 Instance Rebalance Recommendation"
RESERVATION_WARNING = "EC2 Capacity Reservation Instance Interruption Warning"
HEALTH = "AWS Health Event"

_INSTANCE_ID = r"\Ai-[0-9a-f]{8,17}\Z"

Detail = TypeVar("Detail")


class MalformedEventError(Exception):
    """The message names the field at fault, and never quotes the payload."""


class Event(Struct, frozen=True):
    source: str
    kind: str = field(name="detail-type")
    time: Annotated[datetime, Meta(tz=True)]
    detail: dict[str, Any]
    id: str = ""
    replay_name: str | None = field(default=None, name="replay-name")


class _InstanceDetail(Struct):
    instance_id: Annotated[str, Meta(pattern=_INSTANCE_ID)] = field(name="instance-id")


class _Entity(Struct, rename="camel"):
    entity_value: str
    status: str = ""


class _HealthDetail(Struct, rename="camel"):
    service: str
    event_type_category: str
    event_type_code: str = "maintenance"
    status_code: str = ""
    start_time: str = ""
    affected_entities: list[_Entity] = []


def parse(payload: object) -> Event:
    try:
        return msgspec.convert(payload, Event)
    except msgspec.ValidationError as error:
        raise MalformedEventError(str(error)) from None


def instance_ids(event: Event) -> list[str]:
    """Those that a notice is about."""
    if event.kind != HEALTH:
        return [_detail(event, _InstanceDetail).instance_id]
    health = _detail(event, _HealthDetail)
    if (health.service, health.event_type_category) != ("EC2", "scheduledChange"):
        return []
    return [each.entity_value for each in health.affected_entities if re.match(_INSTANCE_ID, each.entity_value)]


def is_over(event: Event, instance_id: str) -> bool:
    """Whether a Health event has been closed, or no longer concerns the instance."""
    health = _detail(event, _HealthDetail)
    own = (each.status for each in health.affected_entities if each.entity_value == instance_id)
    return health.status_code == "closed" or "RESOLVED" in own


def scheduled_change(event: Event) -> tuple[str, float | None]:
    """A Health event's code, and when it is due. AWS does not document the time's format, so any may be unreadable."""
    health = _detail(event, _HealthDetail)
    for read in (parsedate_to_datetime, datetime.fromisoformat):
        with contextlib.suppress(ValueError, OverflowError):
            moment = read(health.start_time)
            return health.event_type_code[:100], moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return health.event_type_code[:100], None


def _detail(event: Event, kind: type[Detail]) -> Detail:
    try:
        return msgspec.convert(event.detail, kind)
    except msgspec.ValidationError as error:
        raise MalformedEventError(f"detail: {error}") from None
