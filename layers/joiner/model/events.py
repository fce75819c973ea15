"""The events on a cluster's bus. They only wake a Lambda; what to do is read from the cluster."""

from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

SOURCE = "joiner"
PODS_UNSCHEDULABLE = "Pods Unschedulable"
NODES_JOINING = "Nodes Joining"
NODES_DELETED = "Nodes Deleted"
PROVISION_REQUESTED = "Provision Requested"
CONSOLIDATE_REQUESTED = "Consolidate Requested"

BUDGET_WINDOW = "Budget Window"
TICK = "Scheduled Event"
SPOT_WARNING = "EC2 Spot Instance Interruption Warning"
STATE_CHANGE = "EC2 Instance State-change Notification"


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
    instance_id: Annotated[str, Meta(pattern=r"\Ai-[0-9a-f]{8,17}\Z")] = field(name="instance-id")


def parse(payload: object) -> Event:
    try:
        return msgspec.convert(payload, Event)
    except msgspec.ValidationError as error:
        raise MalformedEventError(str(error)) from None


def instance_id(event: Event) -> str:
    try:
        return msgspec.convert(event.detail, _InstanceDetail).instance_id
    except msgspec.ValidationError as error:
        raise MalformedEventError(f"detail: {error}") from None
