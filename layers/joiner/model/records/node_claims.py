"""The stored records of launching nodes: NodeClaims, unanswered CreateFleet calls, and what launches have taught."""

from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from joiner.model.ec2.catalog import Offering
from joiner.model.ec2.instances import Instance, StateReason
from joiner.model.k8s.devices import Device
from joiner.model.k8s.gangs import GangRef
from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.quantities import HOURLY_COST, MICRODOLLARS, NODES, Resources
from joiner.model.k8s.taints import Taint
from joiner.model.records.base import Record

LAUNCH_SECONDS = 300  # how long a CreateFleet call may go unanswered
JOIN_SECONDS = 900  # how long a launched instance has to become a ready node
# Pods still read Unschedulable for a while after their node is untainted, so a ready NodeClaim keeps its pod shapes
# for this long. Otherwise, the next pass would launch for the same pods again.
KEEP_SHAPES_SECONDS = 60
_START_LAG_SECONDS = 60  # for how long after StartInstances EC2 may still describe an instance as stopped


class NodeClaimPhase(StrEnum):
    """How far a NodeClaim has come. The values are stored."""

    LAUNCHING = "launching"  # it is recorded, and EC2 has not yet returned an instance
    JOINING = "joining"  # it has an instance, whose Node is not yet initialized
    READY = "ready"  # its Node is Ready, has no startup taint, and has the extended resources that its pods need
    # Only for a standby node, which goes from `joining` to these, and back to `joining` when it is started.
    STOPPING = "stopping"  # it is to be stopped, and EC2 has yet to say that it is
    STOPPED = "stopped"  # it has no Node, and can be started


class FailedSaving(Struct, frozen=True):
    """A consolidation of a node that was called off, because its real replacements might have left it dearer."""

    pods_digest: str  # identifies the node's workload pods at the time
    saving: float  # as it was planned, in dollars an hour


class Purpose(Struct, frozen=True, omit_defaults=True):
    """Why a node is launched, for its history."""

    reason: str  # "Pending", "Headroom", "Static", "Standby", a gang's kind, or the Reason of a disruption
    detail: str = ""  # the same, in words
    pods: tuple[str, ...] = ()  # those that it was planned for, each as "namespace/name"


class NodeClaim(Record, frozen=True, kw_only=True):
    """Joiner's record of one node, from before its launch until its instance has ended.

    It does the job of Karpenter's NodeClaim, but is an item in the table and not a Kubernetes object.
    """

    pool: str
    node_class: str
    phase: NodeClaimPhase
    created_at: float
    # What the node counts against limits. Until EC2 has chosen, this is the largest of the offered types.
    limit_usage: Resources = field(name="charge")
    launch: str = ""  # the id of the Launch that asked EC2 for its instance
    shapes: tuple[tuple[PodShape, int], ...] = ()  # the pod shapes that it was launched for, each with a count
    purpose: Purpose | None = None  # kept only until EC2 has answered, and the history has it
    gang: GangRef | None = None  # the gang that it was launched for, for as long as it is held for that gang

    # What the Node will look like, as its user data was written. Dropped once the Node itself can be read.
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    startup_taints: tuple[Taint, ...] = ()
    allocatable: Resources = {}

    instance_id: str = ""
    offering: Offering | None = None  # the offering that EC2 chose
    image: str = ""  # the id of its AMI
    launched_at: float | None = None
    registered_at: float | None = None  # set only if the Node had to wait at the join barrier
    node: str = ""  # the Node's name
    ready_at: float | None = None

    # What the node was built from, to detect drift. The subnet and security groups are read from the instance.
    fingerprint: str = ""
    subnet: str = ""
    security_groups: tuple[str, ...] = ()
    certificates: tuple[str, ...] = ()  # those of the cluster's certificate authority that its kubelet trusts

    # The timers for consolidateAfter.
    empty_since: float | None = None
    pods_digest: str = field(default="", name="residents")  # identifies the node's set of workload pods
    quiet_since: float | None = None  # when that set last changed
    # The seconds that stand in for consolidateAfter, if the pool leaves it unset.
    adaptive_consolidate_after: float = field(default=0, name="linger_seconds")

    failed_saving: FailedSaving | None = None

    unhealthy_since: float | None = None  # when its Node was first seen with a failing condition
    missing_since: float | None = None  # when EC2 first failed to list its instance
    # Why its instance ended before it was ready. Interrupt sets this, and provision then backs the launch off.
    end_reason: StateReason | None = None

    is_standby: bool = False  # whether it is a standby node, or on its way to being one
    images_digest: str = ""  # of the images that a standby node pulls
    disk_cost: float = 0  # of a standby node, in dollars an hour
    # For a standby node that has been started, `created_at` is the time of the start, and this is the original.
    built_at: float | None = None
    awaits_start: bool = False  # whether EC2 has yet to answer StartInstances

    @property
    def standby_cost(self) -> float:
        """What a standby node costs now, in dollars an hour: its disks, and its instance until that has stopped."""
        price = self.offering.price if self.offering and self.phase is not NodeClaimPhase.STOPPED else 0
        return self.disk_cost + price

    def explains_state_of(self, instance: Instance, now: float) -> bool:
        """Whether the instance is stopped only because it is on standby, or has only just been started."""
        if instance.is_alive or instance.is_terminating:
            return False
        has_just_started = self.built_at is not None and now < (self.launched_at or 0) + _START_LAG_SECONDS
        is_starting = self.awaits_start or (has_just_started and self.phase is NodeClaimPhase.JOINING)
        return is_starting or self.phase in (NodeClaimPhase.STOPPING, NodeClaimPhase.STOPPED)

    @property
    def join_deadline(self) -> float:
        return max(self.launched_at or 0, self.created_at) + JOIN_SECONDS

    def is_late_to_join(self, now: float) -> bool:
        """Whether the instance has had its time to become a ready node, and has not become one."""
        return self.phase is NodeClaimPhase.JOINING and now >= self.join_deadline

    def is_failed_by_end_of(self, instance: Instance) -> bool:
        """Whether its instance has ended before it was ready, other than as spot capacity that EC2 took back."""
        is_new = self.phase is NodeClaimPhase.JOINING and self.fingerprint  # a rebuilt NodeClaim has no fingerprint
        return bool(is_new and not instance.is_alive and not instance.state_reason.is_spot_reclaim)


class Launch(Record, frozen=True, kw_only=True):
    """A CreateFleet call that EC2 has not answered yet. Its id is the ClientToken."""

    request: dict[str, Any]  # exactly as it is sent, so that a retry is idempotent
    claims: tuple[str, ...]  # the ids of the NodeClaims that it launches instances for
    created_at: float


class ObservedMemory(Record, frozen=True, kw_only=True):
    """The memory capacity that real nodes of one instance type and AMI report. Its id is their `memory_key`."""

    capacity: int  # in bytes


class ObservedLabels(Record, frozen=True, kw_only=True):
    """The labels that a DaemonSet selects, and that new nodes of one pool and instance family get after they boot."""

    pool: str
    instance_type: str  # of one node that had them
    labels: dict[str, str]
    # When that node became ready. Only a later node can show that the labels no longer come.
    node_ready_at: float = field(name="node_created_at")


class ObservedResources(Record, frozen=True, kw_only=True):
    """The GPUs, huge pages and the like that a pool's nodes of one type advertise, if EC2's figures differ."""

    pool: str
    instance_type: str
    fingerprint: str  # of the manifests that those nodes were built from
    resources: Resources


class ObservedDevices(Record, frozen=True, kw_only=True):
    """The devices that one DRA driver has published on a pool's nodes of one instance type."""

    pool: str
    instance_type: str
    driver: str
    fingerprint: str  # of the manifests that those nodes were built from
    devices: tuple[tuple[Device, int], ...]  # each with its count
    seen_at: float

    def as_list(self) -> list[Device]:
        return [device for device, count in self.devices for _ in range(count)]


class LaunchTemplateUse(Record, frozen=True, kw_only=True):
    """When a launch template was last needed. Its id is the template's name."""

    used_at: float


def limit_usage_of(capacity: Resources, price: float) -> Resources:
    """Returns what a node of this capacity and hourly price counts against limits."""
    return capacity | {NODES: 1, HOURLY_COST: round(price * MICRODOLLARS)}
