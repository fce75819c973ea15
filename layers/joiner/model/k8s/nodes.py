"""A Kubernetes Node, and the EC2 instance under it."""

from typing import NamedTuple

from msgspec import Struct, field

from joiner.model.k8s.quantities import Resources
from joiner.model.k8s.taints import Taint


class RepairPolicy(NamedTuple):
    """A Node condition that calls for repair, and how long a node may have it before it is replaced."""

    condition_type: str
    status: str
    toleration_seconds: float

    @property
    def condition(self) -> str:
        """The condition as `Node.failing_condition` stores it."""
        return f"{self.condition_type} is {self.status}"


DEFAULT_TOLERATION_SECONDS = 1800
# The conditions that EKS's node monitoring agent reports. The first that a Node matches applies.
# A Ready condition that is not True comes after these, and has the default toleration.
REPAIR_POLICIES = (
    RepairPolicy("AcceleratedHardwareReady", "False", 600),
    RepairPolicy("StorageReady", "False", DEFAULT_TOLERATION_SECONDS),
    RepairPolicy("NetworkingReady", "False", DEFAULT_TOLERATION_SECONDS),
    RepairPolicy("KernelReady", "False", DEFAULT_TOLERATION_SECONDS),
    RepairPolicy("ContainerRuntimeReady", "False", DEFAULT_TOLERATION_SECONDS),
)
_TOLERATION_SECONDS = {policy.condition: policy.toleration_seconds for policy in REPAIR_POLICIES}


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
    ignored_drift: tuple[str, ...] = field(
        default=(), name="excused"
    )  # the differences from its pool that it had when it was adopted
    has_finalizer: bool = False
    failing_condition: str = field(
        default="", name="ailment"
    )  # the condition that calls for repair, such as "Ready is Unknown"

    @property
    def toleration_seconds(self) -> float:
        """How long the node may have its failing condition before it is replaced."""
        return _TOLERATION_SECONDS.get(self.failing_condition, DEFAULT_TOLERATION_SECONDS)

    def has_taint(self, taint: Taint) -> bool:
        return any(taint.same_as(each) for each in self.taints)
