"""The records of a node being bought: its claim, and the launch that asks EC2 for it."""

from enum import StrEnum
from typing import Any

from msgspec import field

from joiner.model.ec2.catalog import Offering
from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.quantities import HOURLY_COST, MICRODOLLARS, NODES, Resources
from joiner.model.k8s.taints import Taint
from joiner.model.records.base import Record

LAUNCH_SECONDS = 300
JOIN_SECONDS = 900
# Pods still read Unschedulable for a while after their node opens, so a ready claim keeps its shapes this long.
KEEP_SHAPES_SECONDS = 60


class NodeClaimPhase(StrEnum):
    LAUNCHING = "launching"
    JOINING = "joining"
    READY = "ready"


class NodeClaim(Record, frozen=True, kw_only=True):
    pool: str
    node_class: str
    phase: NodeClaimPhase
    created_at: float
    limit_usage: Resources = field(name="charge")  # against limits: the largest alternative until EC2 has chosen
    launch: str = ""
    shapes: tuple[tuple[PodShape, int], ...] = ()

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
    registered_at: float | None = None  # set only where it had to wait for others
    node: str = ""
    ready_at: float | None = None
    # What it was built from, to tell drift by. The last two are read from the running instance.
    fingerprint: str = ""
    subnet: str = ""
    security_groups: tuple[str, ...] = ()
    # Timers for consolidateAfter.
    empty_since: float | None = None
    pods_digest: str = field(
        default="", name="residents"
    )  # a digest of its pods, as they have been since `quiet_since`
    quiet_since: float | None = None
    adaptive_consolidate_after: float = field(
        default=0, name="linger_seconds"
    )  # what stands for consolidateAfter, where its pool leaves that unset
    unhealthy_since: float | None = None
    missing_since: float | None = None  # when EC2 first failed to list its instance

    def is_late_to_join(self, now: float) -> bool:
        return (
            self.phase is NodeClaimPhase.JOINING and now >= max(self.launched_at or 0, self.created_at) + JOIN_SECONDS
        )


class Launch(Record, frozen=True, kw_only=True):
    """A CreateFleet call that EC2 has not answered yet. Its id is the ClientToken."""

    request: dict[str, Any]
    claims: tuple[str, ...]
    created_at: float


class SeenMemory(Record, frozen=True, kw_only=True):
    """The memory capacity that nodes of one type and image report."""

    capacity: int


class TemplateUse(Record, frozen=True, kw_only=True):
    """When a launch template was last needed. Its id is the template's name."""

    used_at: float


def limit_usage_of(capacity: Resources, price: float) -> Resources:
    return capacity | {NODES: 1, HOURLY_COST: round(price * MICRODOLLARS)}
