"""Gangs: sets of pods that run together or not at all. A PodGroup or a ProvisioningRequest defines each."""

from msgspec import Struct

# The API groups of those objects.
KUBERNETES = "scheduling.k8s.io"
VOLCANO = "scheduling.volcano.sh"
COSCHEDULING = "scheduling.x-k8s.io"
AUTOSCALING = "autoscaling.x-k8s.io"


class GangRef(Struct, frozen=True, order=True):
    """The object that defines a gang."""

    api_group: str
    namespace: str
    name: str

    @property
    def is_request(self) -> bool:
        return self.api_group == AUTOSCALING

    @property
    def kind(self) -> str:
        return "ProvisioningRequest" if self.is_request else "PodGroup"

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def __str__(self) -> str:
        return f"{self.kind} {self.key}"


class Gang(Struct, frozen=True, omit_defaults=True):
    """A gang, with its minimum: the number of its pods that must all get a node, or else none does."""

    ref: GangRef
    min_count: int | None = None  # None means all the pods that it has now
    created_at: float = 0
    problem: str = ""  # why it gets no node at all
    may_launch: bool = True  # whether it may get new nodes; a check-capacity request may not
    is_booked: bool = False  # whether it has been promised its room
    awaits_pods: bool = False  # whether its new nodes stay cordoned until one of its pods exists
    needs_one_zone: bool = False  # whether it says so itself; its pods can need that too
