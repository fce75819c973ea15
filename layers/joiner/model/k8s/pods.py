"""Pods, reduced to the fields that scheduling and draining depend on."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from msgspec import Struct, field

from joiner.model.k8s.quantities import Resources
from joiner.model.k8s.requirements import ANYWHERE, Term, Terms, any_satisfied, satisfied
from joiner.model.k8s.taints import DISRUPTED, Taint, Toleration, first_untolerated
from joiner.model.k8s.topology import PodTerm, Spread

# A pod still present this long after its grace period ended has lost its kubelet, or is held by a finalizer.
STUCK_TERMINATING_SECONDS = 60
PLACEHOLDER = "Headroom"  # as the owner's kind, of a pod that exists only in plans
_CRITICAL_PRIORITY = 2_000_000_000  # system-cluster-critical


class PodShape(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """What a pod asks of a node. Pods of equal shape are interchangeable in a plan."""

    request_items: tuple[tuple[str, int], ...] = field(name="requests")
    terms: Terms = ANYWHERE  # nodeSelector and required node affinity
    tolerations: tuple[Toleration, ...] = ()
    preferred_terms: tuple[Term, ...] = ()  # preferred node affinity, heaviest first
    affinity: tuple[PodTerm, ...] = ()
    anti_affinity: tuple[PodTerm, ...] = ()
    spreads: tuple[Spread, ...] = ()
    unsupported: tuple[str, ...] = ()  # hard constraints that the planner does not model

    @property
    def requests(self) -> Resources:
        return dict(self.request_items)

    def tolerates(self, taints: Iterable[Taint]) -> bool:
        return _tolerates(self, tuple(taints))

    def selects(self, labels: Mapping[str, str]) -> bool:
        return any_satisfied(self.terms, labels)


@lru_cache(maxsize=2**14)
def _tolerates(shape: PodShape, taints: tuple[Taint, ...]) -> bool:
    return first_untolerated(taints, shape.tolerations) is None


class Pod(Struct, frozen=True, omit_defaults=True, gc=False):
    namespace: str
    name: str
    shape: PodShape
    uid: str = ""
    labels: dict[str, str] = {}
    node: str = ""
    owner_kind: str = ""
    owner_name: str = ""
    priority: int = 0
    unschedulable: bool = False
    nominated_node: str = ""  # where it is preempting other pods
    finished: bool = False
    unready: bool = False
    protected_by: str = ""  # the annotation that forbids its eviction
    protected_for: float | None = None  # from its start; None means for good
    safe_to_evict: bool = False  # even if it has no controller
    deletion_cost: int = 0
    grace_seconds: int = 30
    created_at: float | None = None
    started_at: float | None = None
    deleted_by: float | None = None  # the end of its grace period, once it is terminating
    volume_claims: tuple[str, ...] = ()
    asks_to_surge: bool = False  # to stay until its successor is Ready
    detached_at: float | None = None  # from its ReplicaSet, which has then made that successor

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def workload(self) -> str:
        return f"{self.namespace}/{self.owner_kind}/{self.owner_name}"

    @property
    def is_placeholder(self) -> bool:
        return self.owner_kind == PLACEHOLDER

    @property
    def is_critical(self) -> bool:
        return self.priority >= _CRITICAL_PRIORITY

    @property
    def is_irreplaceable(self) -> bool:
        """Whether it would be lost, as nothing makes another."""
        return not (self.owner_kind or self.safe_to_evict or self.finished) and self.deleted_by is None

    @property
    def volume_keys(self) -> list[str]:
        return [f"{self.namespace}/{name}" for name in dict.fromkeys(self.volume_claims)]

    @property
    def is_daemon_or_static(self) -> bool:
        """DaemonSet and static pods come and go with their node."""
        return self.owner_kind in ("DaemonSet", "Node")

    @property
    def needs_node(self) -> bool:
        return (
            self.unschedulable
            and not self.node
            and self.deleted_by is None
            and not (self.nominated_node or self.finished or self.is_daemon_or_static)
        )

    @property
    def returns_after_eviction(self) -> bool:
        """Whether a successor is still to come. Only a StatefulSet waits until the old pod has gone."""
        if self.finished or self.is_daemon_or_static or not self.owner_kind or self.detached_at is not None:
            return False
        return self.deleted_by is None or self.owner_kind == "StatefulSet"

    def surges_in(self, namespaces: Collection[str]) -> bool:
        """One that serves nothing gains nothing by staying, and one that tolerates the taint would stay put."""
        is_listed = self.asks_to_surge and self.namespace in namespaces
        return is_listed and not (self.unready or self.shape.tolerates([DISRUPTED]))

    def holds_node(self, now: float) -> bool:
        """Whether ending the node would cut this pod short."""
        return not self.is_daemon_or_static and self.is_live(now)

    def is_live(self, now: float) -> bool:
        return not self.finished and (self.deleted_by is None or now < self.deleted_by + STUCK_TERMINATING_SECONDS)

    def is_protected(self, now: float) -> bool:
        if not self.protected_by or self.finished or self.deleted_by is not None:
            return False
        return self.protected_for is None or self.started_at is None or now < self.started_at + self.protected_for


class PodDisruptionBudget(Struct, frozen=True, omit_defaults=True):
    """A PodDisruptionBudget."""

    namespace: str
    name: str
    selector: Term | None  # None selects no pod
    allowed: int
    frees_unready: bool = False

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def covers(self, pod: Pod) -> bool:
        return self.namespace == pod.namespace and self.selector is not None and satisfied(self.selector, pod.labels)


class DaemonSet(Struct, frozen=True):
    namespace: str
    name: str
    shape: PodShape
    labels: dict[str, str] = {}  # of its pods
    has_priority: bool = False

    @property
    def pod(self) -> Pod:
        return Pod(
            self.namespace, self.name, self.shape, labels=self.labels, owner_kind="DaemonSet", owner_name=self.name
        )

    def runs_on(self, labels: Mapping[str, str], taints: Iterable[Taint]) -> bool:
        return self.shape.tolerates(taints) and self.shape.selects(labels)
