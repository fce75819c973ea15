"""A plan: the nodes that Joiner has decided to launch and to remove, and why other pods and nodes are left alone."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from joiner.model.ec2.catalog import Offering
from joiner.model.k8s.gangs import GangRef
from joiner.model.k8s.pods import Pod
from joiner.model.records.reasons import Reason


class UnschedulableCode(StrEnum):
    """Why a pod gets no node. Users see the values.

    The order matters: the later a code, the closer a pool came to running the pod. The closest pool's is reported.
    """

    UNSUPPORTED = "Unsupported"  # the pod has a hard constraint that Joiner does not model
    VOLUME_NOT_READY = "VolumeNotReady"  # a PersistentVolumeClaim is missing, is in use, or would get no volume
    CLAIM_NOT_MET = "ClaimNotMet"  # a resource claim is missing, matches no known device, or ties it to a full node
    GANG_NOT_READY = "GangNotReady"  # its PodGroup is missing, or too few of its gang's pods exist
    NO_POOL = "NoPool"  # there is no NodePool that Joiner launches from
    UNTOLERATED_TAINT = "UntoleratedTaint"  # the pod does not tolerate the pool's taints
    NO_MATCHING_TYPE = "NoMatchingType"  # no node of the pool has the labels that the pod or its volumes select
    TOO_LARGE = "TooLarge"  # no instance type has room for the pod beside the DaemonSets
    HOST_PORT_CONFLICT = "HostPortConflict"  # a DaemonSet takes a host port that the pod needs
    MIN_VALUES = "MinValues"  # the instance types that fit the pod do not meet the pool's minValues
    POD_AFFINITY = "PodAffinity"  # pod affinity or anti-affinity rules out every new node
    TOPOLOGY_SPREAD = "TopologySpread"  # every new node would break a topology spread constraint
    ASLEEP = "Asleep"  # the pool is in a sleep window
    NODE_NOT_USED = "NodeNotUsed"  # the last node launched for such a pod turned out not to suit it
    NODE_CLASS_NOT_READY = "NodeClassNotReady"  # a selector of the EC2NodeClass matches nothing
    NO_CAPACITY = "NoCapacity"  # EC2 is short of every offering that fits, or the pool is backed off
    LIMIT_REACHED = "LimitReached"  # a limit leaves too little, or a static pool is full

    @property
    def closeness(self) -> int:
        """How close a pool came to running the pod. Higher is closer."""
        return list(UnschedulableCode).index(self)


class BlockCode(StrEnum):
    """Why a node is not disrupted. Users see the values."""

    LEAVING = "Leaving"  # it is already being disrupted, or its Node is being deleted
    JOINING = "Joining"  # its NodeClaim is not ready yet
    NOT_READY = "NotReady"  # its Node is unhealthy, or EC2 does not list its instance
    NOT_EMPTY = "NotEmpty"  # it runs pods, and its pool's policy is WhenEmpty or they are all terminating
    NOMINATED = "Nominated"  # pending or evicted pods are expected on it
    DO_NOT_DISRUPT = "DoNotDisrupt"  # the node, one of its pods or its pool's template has a protecting annotation
    UNKNOWN_POOL = "UnknownPool"  # the configuration has no pool at all, or its live NodePool has no valid version
    CONSOLIDATION_OFF = "ConsolidationOff"  # its pool has consolidateAfter: Never
    CONSOLIDATE_AFTER = "ConsolidateAfter"  # its pods, or those of the node that they would go to, changed too recently
    BUDGET = "Budget"  # its pool's disruption budgets allow no further disruption now
    UNREADABLE_STATE = "UnreadableState"  # the table holds an item that this version cannot read
    SHADOW = "Shadow"  # its pool is in shadow mode
    PAUSED = "Paused"  # `joiner pause` is in force
    POD_DISRUPTION_BUDGET = "PodDisruptionBudget"  # a PDB allows no eviction of a pod, or two cover the same pod
    NO_CONTROLLER = "NoController"  # a pod would be lost, as no controller would recreate it
    TOLERATES_TAINT = "ToleratesTaint"  # a pod tolerates the disrupted taint, and could be scheduled straight back
    PODS_PENDING = "PodsPending"  # one of its workloads already has a pending pod
    BACK_OFF = "BackOff"  # an earlier disruption failed, or saved nothing
    UTILIZED = "Utilized"  # its requests are at or above its pool's utilizationThreshold
    NO_ROOM = "NoRoom"  # one of its pods has nowhere else to run
    NO_SAVING = "NoSaving"  # rescheduling its pods would save too little
    FEW_SPOT_TYPES = "FewSpotTypes"  # a cheaper spot replacement would leave EC2 too few offerings to choose from
    WOULD_LEAVE_PENDING = (
        "WouldStrand"  # its pods fit elsewhere, but kube-scheduler's placement would leave one pending
    )
    CONSOLIDATING = "Consolidating"  # another consolidation in its pool still has pods to evict
    GROWING = "Growing"  # its pool has just grown, and the pool's demand has not fallen since
    NOT_TRIED = "NotTried"  # the search has not reached it yet
    NO_AUTOSCALER = "NoAutoscaler"  # its pool is being handed back, and no other autoscaler is running
    STATIC = "Static"  # its pool has a fixed number of nodes
    HEADROOM = "Headroom"  # it runs no workload pod, but holds headroom
    CANARY = "Canary"  # it is its pool's canary, or it has drifted and waits for the canary
    SPOT_SHARE = "SpotShare"  # without it, its pool would exceed its spot share
    MAKING_ROOM = "MakingRoom"  # some of its pods are being evicted to make room for a DaemonSet's pod
    SET_ASIDE = "SetAside"  # it or one of its pods depends on an object that Joiner cannot read
    FAILED_VALIDATION = "FailedValidation"  # a plan to disrupt it broke a rule, which is a bug in Joiner
    BOOKED = "Booked"  # it is held for the pods of a ProvisioningRequest or a PodGroup
    GANG = "Gang"  # it runs a pod of a gang, which would stop without that pod
    RUNNING_JOB = "RunningJob"  # it runs a Job's pod; only `joiner savings` keeps a node for that alone


class UnschedulableReason(NamedTuple):
    """Why a pool launches no node for a pod: a code for scripts, and a message for people."""

    code: UnschedulableCode
    message: str


class Blocker(NamedTuple):
    """What keeps a node from being disrupted: a code for scripts, and a message for people."""

    code: BlockCode
    message: str


class NewNode(Struct, frozen=True):
    """A node to launch, and the pods that it is planned for."""

    pool: str
    chosen_labels: dict[str, str]  # the values picked for custom labels that the pool's requirements leave open
    offerings: tuple[Offering, ...]  # the planned offering first, then its alternatives; EC2 may pick any
    pods: tuple[Pod, ...]  # empty if the node is launched only to bring a static pool up to its size
    gang: GangRef | None = None  # the gang that all its pods are of
    is_atomic: bool = False  # whether it is for the gang's minimum, and so of no use without the other such nodes

    @property
    def real_pods(self) -> list[Pod]:
        """Its pods, without the placeholders."""
        return [pod for pod in self.pods if not pod.is_placeholder]


class Placement(Struct, frozen=True):
    """Pods that are expected to fit on a node that exists or is already being launched."""

    node: str  # the Node's name, or the id of a NodeClaim whose Node has not registered
    pods: tuple[Pod, ...]
    nominated_count: int = 0  # the node was launched for the first this many of `pods`

    @property
    def real_pods(self) -> list[Pod]:
        """Its pods that exist in the cluster, without the placeholders."""
        return [pod for pod in self.pods if not pod.is_placeholder]

    @property
    def headroom(self) -> list[Pod]:
        """Its placeholders that stand for headroom."""
        return [pod for pod in self.pods if pod.is_headroom]


class Removal(Struct, frozen=True):
    """One node that a disruption command disrupts, and why."""

    node: str
    claim: str  # the id of its NodeClaim
    reason: Reason
    detail: str = ""  # the cause, in words
    forceful: bool = False  # whether this is an expiry that waits for no replacement, and that no annotation cancels
    pods_to_evict: tuple[Pod, ...] = ()  # the pods to evict, if only those leave and the node stays


class BlockedNode(Struct, frozen=True):
    """A node that the plan does not disrupt, and why."""

    node: str
    code: BlockCode
    reason: str  # the code, in words
    is_due_for_removal: bool = False  # whether it has a reason to be removed, such as drift or expiry


class UnschedulablePod(Struct, frozen=True):
    """A pod for which the plan has no node, and why."""

    pod: Pod
    code: UnschedulableCode
    reason: str  # the code, in words
    reasons_by_pool: dict[str, str]  # why each pool launches no node for it, by pool name

    @property
    def is_alertable(self) -> bool:
        """Whether the pod counts towards the alarms. A pod of a sleeping pool is meant to wait."""
        return self.code is not UnschedulableCode.ASLEEP


class Plan(Struct, frozen=True):
    """Everything that one run of the planner has decided.

    `launch`, `place` and `unschedulable` are about the pods that already need a node. Each disruption command has a
    further plan for the pods that it would evict.
    """

    launch: tuple[NewNode, ...] = ()
    place: tuple[Placement, ...] = ()
    commands: tuple["Command", ...] = ()  # the disruptions to start
    blocked: tuple[BlockedNode, ...] = ()
    unschedulable: tuple[UnschedulablePod, ...] = ()
    lower_bound: float | None = None  # a lower bound on the cost of the new nodes, in dollars an hour
    binding_order: tuple[
        Pod, ...
    ] = ()  # an order in which kube-scheduler can bind the pods; empty if any order will do
    warnings: tuple[str, ...] = ()
    cut_short: bool = False  # whether time ran out, so that the same input might give a cheaper plan

    @property
    def unschedulable_pods(self) -> list[UnschedulablePod]:
        """The real pods that get no node."""
        return [entry for entry in self.unschedulable if not entry.pod.is_placeholder]

    @property
    def unschedulable_headroom(self) -> list[UnschedulablePod]:
        """The headroom that gets no node."""
        return [entry for entry in self.unschedulable if entry.pod.is_headroom]

    @property
    def planned_pods(self) -> list[Pod]:
        """The pods that get a node: first those on existing nodes, and then those on new nodes."""
        placed = [pod for placement in self.place for pod in placement.pods]
        return placed + [pod for node in self.launch for pod in node.pods]

    def gives_room_to(self, gang: GangRef) -> bool:
        return any(pod.gang == gang for pod in self.planned_pods)

    @property
    def remove(self) -> tuple[Removal, ...]:
        """The removals of all commands that remove a whole node."""
        return tuple(removal for command in self.commands for removal in command.remove if not removal.pods_to_evict)

    @property
    def partial_drains(self) -> tuple[Removal, ...]:
        """The removals of all commands that evict some pods and keep the node."""
        return tuple(removal for command in self.commands for removal in command.remove if removal.pods_to_evict)

    @property
    def hourly_cost(self) -> float:
        """The price of the nodes in `launch` at their planned offerings, in dollars an hour."""
        return sum(node.offerings[0].price for node in self.launch)


class Command(Struct, frozen=True):
    """A disruption command: nodes that are disrupted together, and the plan for their pods."""

    remove: tuple[Removal, ...]
    plan: Plan = Plan(lower_bound=0)
    saving: float | None = None  # in dollars an hour, if the command's purpose is to save money
