"""The records of a node being bought: its claim, and the launch that asks EC2 for it."""

import hashlib
from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct

from joiner.model.catalog import Offering
from joiner.model.pods import Shape
from joiner.model.quantities import HOURLY_COST, MICRODOLLARS, NODES, Resources
from joiner.model.taints import Taint

LAUNCH_SECONDS = 300
JOIN_SECONDS = 900
# Pods still read Unschedulable for a while after their node opens, so a ready claim keeps its shapes this long.
HOLD_SECONDS = 60
SHORTAGE_SECONDS = 180
_STRIKE_SECONDS = 6 * 3600


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Something stored in the table."""

    id: str
    revision: str = ""  # of the stored item that this was read from; empty if it was never stored


class ClaimPhase(StrEnum):
    LAUNCHING = "launching"
    JOINING = "joining"
    READY = "ready"


class Claim(Record, frozen=True, kw_only=True):
    pool: str
    node_class: str
    phase: ClaimPhase
    created_at: float
    charge: Resources  # against limits: the largest alternative until EC2 has chosen
    launch: str = ""
    shapes: tuple[tuple[Shape, int], ...] = ()

    # The node to be, as its user data was written. Dropped once the Node itself can be read instead.
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    startup_taints: tuple[Taint, ...] = ()
    allocatable: Resources = {}

    instance_id: str = ""
    offering: Offering | None = None
    image: str = ""
    launched_at: float | None = None
    node: str = ""
    ready_at: float | None = None
    # What it was built from, to tell drift by. The last two are read from the running instance.
    fingerprint: str = ""
    subnet: str = ""
    security_groups: tuple[str, ...] = ()
    # Timers for consolidateAfter.
    empty_since: float | None = None
    residents: str = ""  # a digest of its pods, as they have been since `quiet_since`
    quiet_since: float | None = None
    linger_seconds: float = 0  # what stands for consolidateAfter, where its pool leaves that unset

    def is_late_to_join(self, now: float) -> bool:
        return self.phase is ClaimPhase.JOINING and now >= max(self.launched_at or 0, self.created_at) + JOIN_SECONDS


class Launch(Record, frozen=True, kw_only=True):
    """A CreateFleet call that EC2 has not answered yet. Its id is the ClientToken."""

    request: dict[str, Any]
    claims: tuple[str, ...]
    created_at: float


class Unavailable(Record, frozen=True, kw_only=True):
    """What not to buy, or not to disrupt, for a while."""

    keys: tuple[str, ...]  # each from one of the *_id functions below
    reason: str
    until: float
    strikes: int = 0  # failures in a row, where each doubles the wait

    @property
    def forgotten_at(self) -> float:
        return self.until + (_STRIKE_SECONDS if self.strikes else 0)


class SeenMemory(Record, frozen=True, kw_only=True):
    """The memory capacity that nodes of one type and image report."""

    capacity: int


class TemplateUse(Record, frozen=True, kw_only=True):
    """When a launch template was last needed. Its id is the template's name."""

    used_at: float


def offering_id(instance_type: str, zone: str, capacity_type: str) -> str:
    return f"{instance_type}/{zone}/{capacity_type}"


def pool_id(pool: str) -> str:
    return f"pool/{pool}"


def shape_id(pool: str, shape: Shape) -> str:
    return f"shape/{pool}/{hashlib.sha256(msgspec.json.encode(shape)).hexdigest()[:16]}"


def node_id(instance_id: str) -> str:
    return f"node/{instance_id}"


def workload_id(workload: str) -> str:
    return f"workload/{workload}"


def charge_of(capacity: Resources, price: float) -> Resources:
    return capacity | {NODES: 1, HOURLY_COST: round(price * MICRODOLLARS)}
