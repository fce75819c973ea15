"""The events on a cluster's EventBridge bus, and how to read them.

An event only wakes a Lambda, which then reads from the cluster what there is to do.
"""

import contextlib
import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

# The source of Joiner's own events, and their detail-types.
SOURCE = "joiner"
PODS_UNSCHEDULABLE = "Pods Unschedulable"
NODES_JOINING = "Nodes Joining"
NODES_DELETED = "Nodes Deleted"
PROVISION_REQUESTED = "Provision Requested"
CONSOLIDATE_REQUESTED = "Consolidate Requested"
BUDGET_WINDOW = "Budget Window"  # the schedule of a disruption budget has opened or closed
DECISION = "Decision"  # a pass has acted; this wakes no Lambda unless it is replayed

# The detail-types of AWS's events.
TICK = "Scheduled Event"  # each minute
SPOT_WARNING = "EC2 Spot Instance Interruption Warning"
STATE_CHANGE = "EC2 Instance State-change Notification"
REBALANCE = "EC2 Instance Rebalance Recommendation"
RESERVATION_WARNING = "EC2 Capacity Reservation Instance Interruption Warning"
HEALTH = "AWS Health Event"

_INSTANCE_ID = r"\Ai-[0-9a-f]{8,17}\Z"
_MAX_CODE_LENGTH = 100

Detail = TypeVar("Detail")


class MalformedEventError(Exception):
    """An event lacks a field or has an invalid one. The message names the field, and never quotes the payload."""


class Event(Struct, frozen=True):
    """An EventBridge event."""

    source: str
    kind: str = field(name="detail-type")
    time: Annotated[datetime, Meta(tz=True)]
    detail: dict[str, Any]
    id: str = ""
    replay_name: str | None = field(default=None, name="replay-name")  # set if it is replayed from the archive


class _InstanceDetail(Struct):
    """The detail of an EC2 event about one instance."""

    instance_id: Annotated[str, Meta(pattern=_INSTANCE_ID)] = field(name="instance-id")


class _Entity(Struct, rename="camel"):
    """A resource that an AWS Health event affects."""

    entity_value: str  # for an instance, its id
    status: str = ""


class _HealthDetail(Struct, rename="camel"):
    """The detail of an AWS Health event."""

    service: str
    event_type_category: str
    event_type_code: str = "maintenance"
    status_code: str = ""
    start_time: str = ""
    affected_entities: list[_Entity] = []


def parse(payload: object) -> Event:
    """Returns the event in a Lambda's payload, or raises MalformedEventError."""
    try:
        return msgspec.convert(payload, Event)
    except msgspec.ValidationError as error:
        raise MalformedEventError(str(error)) from None


def instance_ids(event: Event) -> list[str]:
    """Returns the ids of the instances that an EC2 event or a Health event is about.

    Of Health events, only a scheduled change to EC2 counts.
    """
    if event.kind != HEALTH:
        return [_detail(event, _InstanceDetail).instance_id]
    health = _detail(event, _HealthDetail)
    if (health.service, health.event_type_category) != ("EC2", "scheduledChange"):
        return []
    return [entity.entity_value for entity in health.affected_entities if re.match(_INSTANCE_ID, entity.entity_value)]


def is_resolved(event: Event, instance_id: str) -> bool:
    """Whether a Health event has been closed, or no longer concerns the instance."""
    health = _detail(event, _HealthDetail)
    statuses = (entity.status for entity in health.affected_entities if entity.entity_value == instance_id)
    return health.status_code == "closed" or "RESOLVED" in statuses


def scheduled_change(event: Event) -> tuple[str, float | None]:
    """Returns a Health event's code and its start time, which is None if it cannot be parsed.

    AWS does not document the time's format, so both RFC 2822 and ISO 8601 are tried.
    """
    health = _detail(event, _HealthDetail)
    code = health.event_type_code[:_MAX_CODE_LENGTH]
    for parse_time in (parsedate_to_datetime, datetime.fromisoformat):
        with contextlib.suppress(ValueError, OverflowError):
            start = parse_time(health.start_time)
            return code, start.replace(tzinfo=start.tzinfo or UTC).timestamp()
    return code, None


def _detail(event: Event, schema: type[Detail]) -> Detail:
    try:
        return msgspec.convert(event.detail, schema)
    except msgspec.ValidationError as error:
        raise MalformedEventError(f"detail: {error}") from None
