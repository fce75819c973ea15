"""A Kubernetes Node, and the EC2 instance under it."""

from msgspec import Struct

from joiner.model.quantities import Resources
from joiner.model.taints import Taint


class Node(Struct, frozen=True, omit_defaults=True):
    name: str
    instance_id: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    capacity: Resources = {}
    allocatable: Resources = {}
    ready: bool = False
    deleting: bool = False
    protected_by: str = ""  # the annotation that forbids its disruption
    created_at: float = 0
    fingerprint: str = ""
    excused: tuple[str, ...] = ()  # the differences from its pool that it had when it was adopted
    has_finalizer: bool = False
    ailment: str = ""  # the condition that calls for repair, such as "Ready is Unknown"

    def has_taint(self, taint: Taint) -> bool:
        return any(taint.same_as(each) for each in self.taints)


class Ownership(Struct, frozen=True):
    """What Joiner's tags say of an instance: enough to rebuild its claim."""

    pool: str
    node_class: str
    launch: str
    created_at: float | None = None  # where it was adopted: when Karpenter bought it


class Instance(Struct, frozen=True):
    id: str
    state: str
    instance_type: str
    zone: str
    capacity_type: str
    image: str
    launched_at: float
    ownership: Ownership | None  # None unless it bears this cluster's tags
    partition: int | None = None
    subnet: str = ""
    security_groups: tuple[str, ...] = ()
    reservation: str = ""  # that it was launched into, while that lasts

    @property
    def alive(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def ending(self) -> bool:
        return self.state in ("shutting-down", "terminated")


class Status(Struct, frozen=True):
    """What EC2 has found wrong with an instance, or has planned for it."""

    impaired_since: float | None = None
    event: str = ""
    due_at: float | None = None
    is_over: bool = False  # whether its events have all been completed or cancelled


# EC2 gives no bound on how long a new instance can be missing from DescribeInstances.
INVISIBLE_SECONDS = 600
