"""An EC2 instance, its ownership tags and its status checks."""

from msgspec import Struct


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


class InstanceStatus(Struct, frozen=True):
    """What EC2 has found wrong with an instance, or has planned for it."""

    impaired_since: float | None = None
    event: str = ""
    due_at: float | None = None
    is_over: bool = False  # whether its events have all been completed or cancelled


# EC2 gives no bound on how long a new instance can be missing from DescribeInstances.
INVISIBLE_SECONDS = 600
