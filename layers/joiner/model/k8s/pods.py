"""Pods, PodDisruptionBudgets and DaemonSets, reduced to the fields that scheduling and draining depend on."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from msgspec import Struct, field

from joiner.model.k8s.gangs import GangRef
from joiner.model.k8s.quantities import Resources
from joiner.model.k8s.requirements import ANYWHERE, Term, Terms, any_satisfied, satisfied
from joiner.model.k8s.taints import DISRUPTED, Taint, Toleration, first_untolerated
from joiner.model.k8s.topology import PodAffinityTerm, TopologySpread

# A pod still present this long after its grace period ended has lost its kubelet, or is held by a finalizer.
STUCK_TERMINATING_SECONDS = 60
PLACEHOLDER_KIND = "Headroom"  # the owner kind of headroom's pods, which exist only in plans
_CRITICAL_PRIORITY = 2_000_000_000  # system-cluster-critical
# Entries of `PodShape.unsupported` that set a pod aside.
UNREADABLE = "a pod that it cannot read"
TOO_LARGE_TO_STORE = "scheduling constraints that are too long to store"
RESOURCE_CLAIMS = "resource claims"  # another such entry, which a shape has until its pod's claims have been resolved


class PodShape(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """A pod's resource requests and scheduling constraints.

    Pods of equal shape are interchangeable in a plan, so the planner's work grows with shapes and not with pods.
    """

    request_items: tuple[tuple[str, int], ...] = field(name="requests")  # pairs, as a dict cannot be hashed
    node_affinity: Terms = field(default=ANYWHERE, name="terms")  # nodeSelector and required node affinity
    tolerations: tuple[Toleration, ...] = ()
    # Preferred node affinity, heaviest first.
    preferred_node_affinity: tuple[Term, ...] = field(default=(), name="preferred_terms")
    affinity: tuple[PodAffinityTerm, ...] = ()  # pod affinity, required and preferred
    anti_affinity: tuple[PodAffinityTerm, ...] = ()  # pod anti-affinity, required and preferred
    spreads: tuple[TopologySpread, ...] = ()  # topologySpreadConstraints
    unsupported: tuple[str, ...] = ()  # hard constraints that the planner does not model

    @property
    def requests(self) -> Resources:
        return dict(self.request_items)

    def tolerates(self, taints: Iterable[Taint]) -> bool:
        """Whether the pod tolerates every taint that would keep it off a node."""
        return _tolerates(self, tuple(taints))

    def selects(self, labels: Mapping[str, str]) -> bool:
        """Whether a node with these labels meets the pod's nodeSelector and required node affinity."""
        return any_satisfied(self.node_affinity, labels)


@lru_cache(maxsize=2**14)
def _tolerates(shape: PodShape, taints: tuple[Taint, ...]) -> bool:
    """Cached, because the planner asks about the same few shapes and sets of taints for every node."""
    return first_untolerated(taints, shape.tolerations) is None


class PodResourceClaim(Struct, frozen=True):
    """An entry in a pod's resourceClaims."""

    claim: str  # the ResourceClaim's name; empty if the claim has yet to be made from the template
    template: str = ""  # the ResourceClaimTemplate's name, if the claim is the pod's own


class Pod(Struct, frozen=True, omit_defaults=True, gc=False):
    """A Kubernetes Pod, or a placeholder for headroom or for a requested pod. Times are in seconds since the epoch."""

    namespace: str
    name: str
    shape: PodShape
    uid: str = ""
    labels: dict[str, str] = {}
    node: str = ""  # spec.nodeName; empty until the pod is bound
    owner_kind: str = ""  # the kind of its controller; empty if it has none
    owner_name: str = ""
    priority: int = 0
    unschedulable: bool = False  # whether kube-scheduler has tried the pod and found no node
    nominated_node: str = ""  # the node on which it is preempting other pods
    finished: bool = False  # whether its phase is Succeeded or Failed
    unready: bool = False  # whether it is Pending, or has a Ready condition that is not True
    protected_by: str = ""  # the key of the annotation that forbids its eviction
    protected_for: float | None = None  # how many seconds from its start the protection lasts; None means for good
    safe_to_evict: bool = False  # whether it is annotated as safe to evict, even if it has no controller
    deletion_cost: int = 0  # its controller.kubernetes.io/pod-deletion-cost annotation
    grace_seconds: int = 30  # terminationGracePeriodSeconds
    created_at: float | None = None
    started_at: float | None = None
    # Its deletionTimestamp, which is when its grace period ends.
    deletion_timestamp: float | None = field(default=None, name="deleted_by")
    volume_claims: tuple[str, ...] = ()  # the names of its PersistentVolumeClaims
    asks_to_surge: bool = False  # whether it has opted in to stay until its successor is Ready
    detached_at: float | None = None  # when surge detached it from its ReplicaSet, which then makes the successor
    unreadable: str = ""  # why some of its fields could not be decoded
    needs_scheduler: bool = False  # whether it names another scheduler, or has a gang, a claim or an exclusive disk
    # The weight of each term of its shape's preferred node affinity; without any, the terms weigh the same. Only the
    # scheduler's scores depend on them, so they are kept out of the shape, whose digest is a stored key.
    node_affinity_weights: tuple[int, ...] = ()
    disruption_cost: int | None = None  # its karpenter.sh/disruption-cost annotation
    is_starting: bool = False  # whether it is bound and its phase is still Pending, as while its image is pulled
    is_gated: bool = False  # whether it has scheduling gates
    is_uncreated: bool = False  # whether it stands for a replica that its controller is still to create
    resource_claims: tuple[PodResourceClaim, ...] = ()
    # planning/dra/claims.py sets the next four.
    other_shapes: tuple[PodShape, ...] = ()  # with the further alternatives of firstAvailable, in order
    shared_claim: str = ""  # the "namespace/name" of a ResourceClaim that other pods use too
    claim_node: str = ""  # the node to which an allocated claim ties it while it is pending
    claim_problem: str = ""  # why no node could meet its claims
    gang: GangRef | None = None  # the ProvisioningRequest that it consumes, or else its PodGroup
    is_requested: bool = False  # whether it stands for a pod that a ProvisioningRequest asks room for
    has_succeeded: bool = False  # whether its phase is Succeeded

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def workload(self) -> str:
        """A key that all the pods of one controller share."""
        return f"{self.namespace}/{self.owner_kind}/{self.owner_name}"

    @property
    def possible_shapes(self) -> tuple[PodShape, ...]:
        """Every shape for which a node may have been launched for it."""
        return self.shape, *self.other_shapes

    @property
    def is_headroom(self) -> bool:
        return self.owner_kind == PLACEHOLDER_KIND

    @property
    def is_placeholder(self) -> bool:
        """Whether the pod exists only in plans."""
        return self.is_requested or self.owner_kind == PLACEHOLDER_KIND

    @property
    def has_place(self) -> bool:
        """Whether the pod counts towards its gang's minimum: it has a node, is about to get one, or has succeeded."""
        return self.has_succeeded or (self.is_running_workload and bool(self.node or self.nominated_node))

    @property
    def is_critical(self) -> bool:
        return self.priority >= _CRITICAL_PRIORITY

    @property
    def is_irreplaceable(self) -> bool:
        """Whether eviction would lose the pod: no controller would recreate it, and it is not marked safe to evict."""
        return not (self.owner_kind or self.safe_to_evict or self.finished) and self.deletion_timestamp is None

    @property
    def volume_keys(self) -> list[str]:
        """The "namespace/name" of each of the pod's PersistentVolumeClaims, without repeats."""
        return [f"{self.namespace}/{name}" for name in dict.fromkeys(self.volume_claims)]

    @property
    def is_daemon_or_static(self) -> bool:
        """Whether this is a DaemonSet's pod or a static pod. Both come and go with their node."""
        return self.owner_kind in ("DaemonSet", "Node")

    @property
    def needs_node(self) -> bool:
        """Whether the pod is unschedulable and a new node could help it."""
        return (
            self.unschedulable
            and not self.node
            and self.deletion_timestamp is None
            and not (self.nominated_node or self.finished or self.is_daemon_or_static)
        )

    @property
    def returns_after_eviction(self) -> bool:
        """Whether the pod's controller has yet to create a successor, which will need a node.

        A terminating or detached pod already has its successor. Only a StatefulSet waits until the old pod has gone.
        """
        if self.finished or self.is_daemon_or_static or not self.owner_kind or self.detached_at is not None:
            return False
        return self.deletion_timestamp is None or self.owner_kind == "StatefulSet"

    def surges_in(self, namespaces: Collection[str]) -> bool:
        """Whether a successor starts before this pod is evicted, given the namespaces that allow surge.

        The pod must have opted in. It must be Ready, as otherwise keeping it gains nothing. It must not tolerate the
        disrupted taint, as its successor could then be scheduled to the same node.
        """
        has_opted_in = self.asks_to_surge and self.namespace in namespaces
        return has_opted_in and not (self.unready or self.shape.tolerates([DISRUPTED]))

    def is_active_workload(self, now: float) -> bool:
        """Whether this is an active workload pod, which terminating its node would cut short."""
        return not self.is_daemon_or_static and self.is_active(now)

    @property
    def is_running_workload(self) -> bool:
        """Whether this is a workload pod that has neither finished nor been told to terminate."""
        return not (self.is_daemon_or_static or self.finished) and self.deletion_timestamp is None

    def is_active(self, now: float) -> bool:
        """Whether the pod has neither finished nor become stuck in Terminating."""
        return not self.finished and (
            self.deletion_timestamp is None or now < self.deletion_timestamp + STUCK_TERMINATING_SECONDS
        )

    def is_protected(self, now: float) -> bool:
        """Whether an annotation such as karpenter.sh/do-not-disrupt forbids evicting the pod now."""
        if not self.protected_by or self.finished or self.deletion_timestamp is not None:
            return False
        return self.protected_for is None or self.started_at is None or now < self.started_at + self.protected_for


class PodDisruptionBudget(Struct, frozen=True, omit_defaults=True):
    """A PodDisruptionBudget: the pods that it covers, and how many of them may be evicted now."""

    namespace: str
    name: str
    selector: Term | None  # None selects no pod
    allowed: int  # status.disruptionsAllowed
    # Whether its unhealthyPodEvictionPolicy is AlwaysAllow.
    always_allows_unready: bool = field(default=False, name="frees_unready")
    uid: str = ""  # set only if it is unreadable, for the Event that says so
    unreadable: str = ""  # why some of its fields could not be decoded

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def covers(self, pod: Pod) -> bool:
        return self.namespace == pod.namespace and self.selector is not None and satisfied(self.selector, pod.labels)


TOO_LARGE_FOR_ANY_NODE = "asks for more CPU or memory than any type of its pools has, so new nodes keep no room for it"


class DaemonSet(Struct, frozen=True):
    """A DaemonSet, whose pod takes resources on every node that it selects and tolerates."""

    namespace: str
    name: str
    shape: PodShape
    labels: dict[str, str] = {}  # of its pods
    has_priority: bool = False  # whether its pods have a PriorityClass or a priority above zero
    uid: str = ""
    unreadable: str = ""  # why some of its fields could not be decoded
    is_too_large: bool = False  # whether no node of any pool could hold its pod; its shape then selects no node

    @property
    def pod(self) -> Pod:
        """A stand-in for the DaemonSet's pod on a node that does not run it yet."""
        return Pod(
            self.namespace, self.name, self.shape, labels=self.labels, owner_kind="DaemonSet", owner_name=self.name
        )

    def runs_on(self, labels: Mapping[str, str], taints: Iterable[Taint]) -> bool:
        """Whether a node with these labels and taints gets one of the DaemonSet's pods."""
        return self.shape.tolerates(taints) and self.shape.selects(labels)
