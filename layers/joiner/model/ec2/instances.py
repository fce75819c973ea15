"""An EC2 instance, its ownership tags and its status checks."""

from msgspec import Struct

# How long a new instance may be missing from DescribeInstances before Joiner takes it to be gone.
# The API is eventually consistent, and EC2 gives no bound.
EVENTUAL_CONSISTENCY_SECONDS = 600
_SPOT_RECLAIM_CODES = ("Server.SpotInstanceShutdown", "Server.SpotInstanceTermination")
_SHUTDOWN_CODES = ("Client.InstanceInitiatedShutdown", "Client.UserInitiatedShutdown", "Client.UserInitiatedHibernate")


class StateReason(Struct, frozen=True):
    """Why an instance has stopped or ended, in EC2's words. Both fields are empty if EC2 gives no reason."""

    code: str = ""
    message: str = ""

    @property
    def is_spot_reclaim(self) -> bool:
        return self.code in _SPOT_RECLAIM_CODES

    @property
    def blames_request(self) -> bool:
        """Whether EC2 could not build the instance as it was asked to, as with a disk whose key may not be used."""
        return self.code.startswith("Client.") and self.code not in _SHUTDOWN_CODES

    def __str__(self) -> str:
        return self.message or self.code or "EC2 gave no reason"


class Ownership(Struct, frozen=True):
    """The values of Joiner's tags on an instance, which are enough to rebuild its NodeClaim."""

    pool: str
    node_class: str
    launch: str  # the id of the Launch that created the instance
    created_at: float | None = None  # of an adopted instance: when Karpenter launched it


class Instance(Struct, frozen=True):
    """An EC2 instance, as DescribeInstances reports it."""

    id: str
    state: str  # EC2's name for it, such as "running"
    instance_type: str
    zone: str
    capacity_type: str
    image: str  # the id of its AMI
    launched_at: float
    ownership: Ownership | None  # None unless it has this cluster's tags
    partition: int | None = None  # its number, in a partition placement group
    subnet: str = ""
    security_groups: tuple[str, ...] = ()
    reservation: str = ""  # the capacity reservation that it was launched into, while that reservation lasts
    state_reason: StateReason = StateReason()

    @property
    def is_alive(self) -> bool:
        """Whether the instance is starting or running."""
        return self.state in ("pending", "running")

    @property
    def is_terminating(self) -> bool:
        """Whether the instance is being terminated, or has been. A stopped instance is not."""
        return self.state in ("shutting-down", "terminated")

    def describe_end(self) -> str:
        """Returns how an instance that is no longer alive has ended, in words."""
        return f"its instance is {self.state} ({self.state_reason})"


class InstanceStatus(Struct, frozen=True):
    """An instance's failed status checks and scheduled events, as DescribeInstanceStatus reports them."""

    impaired_since: float | None = None  # when a status check began to fail
    event: str = ""  # the code of a scheduled event, such as "instance-retirement"
    due_at: float | None = None  # the earliest time at which that event can start
    are_events_over: bool = False  # whether its scheduled events have all been completed or cancelled
