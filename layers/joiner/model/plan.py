"""What Joiner has decided to do, and why."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from joiner.model.ec2.catalog import Offering
from joiner.model.k8s.pods import Pod
from joiner.model.records.reasons import Reason


class UnschedulableCode(StrEnum):
    """Why a pod gets no node. The later in this list, the closer a pool came."""

    UNSUPPORTED = "Unsupported"
    VOLUME_NOT_READY = "VolumeNotReady"
    NO_POOL = "NoPool"
    UNTOLERATED_TAINT = "UntoleratedTaint"
    NO_MATCHING_TYPE = "NoMatchingType"
    TOO_LARGE = "TooLarge"
    HOST_PORT_CONFLICT = "HostPortConflict"
    MIN_VALUES = "MinValues"
    POD_AFFINITY = "PodAffinity"
    TOPOLOGY_SPREAD = "TopologySpread"
    ASLEEP = "Asleep"
    NODE_NOT_USED = "NodeNotUsed"
    NODE_CLASS_NOT_READY = "NodeClassNotReady"
    NO_CAPACITY = "NoCapacity"
    LIMIT_REACHED = "LimitReached"


class BlockCode(StrEnum):
    """Why a node stays."""

    LEAVING = "Leaving"
    JOINING = "Joining"
    NOT_READY = "NotReady"
    NOT_EMPTY = "NotEmpty"
    NOMINATED = "Nominated"
    DO_NOT_DISRUPT = "DoNotDisrupt"
    UNKNOWN_POOL = "UnknownPool"
    CONSOLIDATION_OFF = "ConsolidationOff"
    CONSOLIDATE_AFTER = "ConsolidateAfter"
    BUDGET = "Budget"
    UNREADABLE_STATE = "UnreadableState"
    SHADOW = "Shadow"
    PAUSED = "Paused"
    POD_DISRUPTION_BUDGET = "PodDisruptionBudget"
    NO_CONTROLLER = "NoController"
    TOLERATES_TAINT = "ToleratesTaint"
    PODS_PENDING = "PodsPending"
    BACK_OFF = "BackOff"
    UTILIZED = "Utilized"
    NO_ROOM = "NoRoom"
    NO_SAVING = "NoSaving"
    FEW_SPOT_TYPES = "FewSpotTypes"
    WOULD_STRAND = "WouldStrand"
    NOT_TRIED = "NotTried"
    NO_AUTOSCALER = "NoAutoscaler"
    STATIC = "Static"
    HEADROOM = "Headroom"
    CANARY = "Canary"
    SPOT_SHARE = "SpotShare"
    MAKING_ROOM = "MakingRoom"


class UnschedulableReason(NamedTuple):
    """Why a pool launches no node for a pod: a code for scripts, and a message for people."""

    code: UnschedulableCode
    message: str


class Blocker(NamedTuple):
    """What keeps a node from being disrupted: a code for scripts, and a message for people."""

    code: BlockCode
    message: str


class NewNode(Struct, frozen=True):
    pool: str
    chosen_labels: dict[str, str]
    offerings: tuple[Offering, ...]  # the planned one first; EC2 may pick any
    pods: tuple[Pod, ...]  # none where it only makes up a static pool's number

    @property
    def real_pods(self) -> list[Pod]:
        """Its pods that exist in the cluster, without the placeholders that stand for headroom."""
        return [pod for pod in self.pods if not pod.is_placeholder]


class Placement(Struct, frozen=True):
    node: str  # or the id of a claim whose node has not registered
    pods: tuple[Pod, ...]
    held: int = 0  # how many of them, from the first, the node was bought for

    @property
    def real_pods(self) -> list[Pod]:
        """Its pods that exist in the cluster, without the placeholders that stand for headroom."""
        return [pod for pod in self.pods if not pod.is_placeholder]

    @property
    def placeholders(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.is_placeholder]


class Removal(Struct, frozen=True):
    node: str
    claim: str
    reason: Reason
    detail: str = ""
    forceful: bool = False
    evicts: tuple[Pod, ...] = ()  # where only these pods leave, and the node stays


class BlockedNode(Struct, frozen=True):
    node: str
    code: BlockCode
    reason: str
    is_due: bool = False  # to be replaced, as it has drifted or the like


class UnschedulablePod(Struct, frozen=True):
    pod: Pod
    code: UnschedulableCode
    reason: str
    pools: dict[str, str]

    @property
    def is_alertable(self) -> bool:
        """Whether the pod counts towards the alarms. A pod of a sleeping pool is meant to wait."""
        return self.code is not UnschedulableCode.ASLEEP


class Plan(Struct, frozen=True):
    """`launch`, `place` and `unschedulable` are for the pods that need a node already. Each move has its own."""

    launch: tuple[NewNode, ...] = ()
    place: tuple[Placement, ...] = ()
    commands: tuple["Command", ...] = ()
    blocked: tuple[BlockedNode, ...] = ()
    unschedulable: tuple[UnschedulablePod, ...] = ()
    lower_bound: float | None = None
    order: tuple[Pod, ...] = ()  # in which the scheduler can bind the pods; empty where any order will do
    warnings: tuple[str, ...] = ()
    cut_short: bool = False  # whether time ran out, so that the same input might give a cheaper plan

    @property
    def unschedulable_pods(self) -> list[UnschedulablePod]:
        """The real pods that get no node."""
        return [entry for entry in self.unschedulable if not entry.pod.is_placeholder]

    @property
    def unschedulable_placeholders(self) -> list[UnschedulablePod]:
        """The headroom that gets no node."""
        return [entry for entry in self.unschedulable if entry.pod.is_placeholder]

    @property
    def placeholders(self) -> list[Pod]:
        """The headroom that gets a node, new or existing."""
        planned = [node.pods for node in self.launch] + [placement.pods for placement in self.place]
        return [pod for pods in planned for pod in pods if pod.is_placeholder]

    @property
    def remove(self) -> tuple[Removal, ...]:
        return tuple(removal for command in self.commands for removal in command.remove if not removal.evicts)

    @property
    def evict(self) -> tuple[Removal, ...]:
        return tuple(removal for command in self.commands for removal in command.remove if removal.evicts)

    @property
    def hourly_cost(self) -> float:
        return sum(node.offerings[0].price for node in self.launch)


class Command(Struct, frozen=True):
    """Nodes that leave together, and the plan for their pods."""

    remove: tuple[Removal, ...]
    plan: Plan = Plan(lower_bound=0)
    saving: float | None = None  # dollars an hour, where that is what the pods are moved for
