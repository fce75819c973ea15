"""Kubernetes Nodes, and the Node conditions that call for repair."""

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
    """A Kubernetes Node, reduced to the fields that Joiner reads."""

    name: str
    instance_id: str = ""  # the EC2 instance in spec.providerID
    uid: str = ""
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    capacity: Resources = {}
    allocatable: Resources = {}
    ready: bool = False  # whether its Ready condition is True
    deleting: bool = False  # whether it has a deletionTimestamp
    protected_by: str = ""  # the key of the annotation that forbids its disruption
    created_at: float = 0
    fingerprint: str = ""  # its joiner.dev/fingerprint annotation; see config/fingerprints.py
    # The differences from its NodePool that it had when it was adopted, which do not count as drift.
    ignored_drift: tuple[str, ...] = field(default=(), name="excused")
    has_finalizer: bool = False  # whether it has Joiner's termination finalizer
    # The condition that calls for repair, such as "Ready is Unknown".
    failing_condition: str = field(default="", name="ailment")
    unreadable: str = ""  # why some of its fields could not be decoded
    held_until: float | None = None  # if Joiner has cordoned it to bind pods; `taints` then leaves the cordon out
    forbids_repair: bool = False  # whether it is annotated karpenter.sh/do-not-repair
    kubelet_version: str = ""  # such as "v1.34.1-eks-113cf36"

    @property
    def toleration_seconds(self) -> float:
        """How long the node may have its failing condition before it is replaced."""
        return _TOLERATION_SECONDS.get(self.failing_condition, DEFAULT_TOLERATION_SECONDS)

    def has_taint(self, taint: Taint) -> bool:
        """Whether the node has a taint with this key and effect, whatever its value."""
        return any(taint.same_as(present) for present in self.taints)
