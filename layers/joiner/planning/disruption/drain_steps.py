"""The next step of a disruption, as a pure function of its record and of what is on its nodes."""

import math
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from joiner.model.config.policies import Surge
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, MEMORY
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.records.disruptions import SETTLE_SECONDS, VOLUNTARY_SECONDS, Disruption, Phase

_FORCE_MARGIN_SECONDS = 5  # a forced delete goes out this early, as steps are seconds apart


class Action(Enum):
    TAINT = auto()
    AWAIT_ROOM = auto()  # which only a plan can end, so polling is no use
    WAIT = auto()
    START_DRAINING = auto()
    NOTE = auto()
    REMOVE_PODS = auto()
    ABANDON = auto()
    FINISH = auto()  # for one that leaves its node running
    RELEASE = auto()
    ENTER_GATE = auto()
    TERMINATE = auto()


class ObservedNode(Struct, frozen=True):
    nodes: tuple[Node, ...] = ()  # the targets that exist
    pods: tuple[Pod, ...] = ()  # bound to them
    pending: tuple[Pod, ...] = ()  # unschedulable, and of the disruption's workloads
    volumes: tuple[str, ...] = ()  # still attached, though their pods have gone
    pause: str | None = None
    surge: Surge = Surge()
    succeeded: frozenset[str] = frozenset()  # uids of the detached pods whose ReplicaSet has all its pods Ready


class Step(Struct, frozen=True):
    action: Action
    evict: tuple[Pod, ...] = ()
    delete: tuple[Pod, ...] = ()  # past any PodDisruptionBudget, but with their grace period
    record: Disruption | None = None  # as it is to be saved
    reason: str = ""
    backs_off: bool = False
    detach: tuple[Pod, ...] = ()  # from their ReplicaSets, which then make successors
    until: float | None = None  # before which nothing will come of a wait


def next_step(disruption: Disruption, seen: ObservedNode, now: float) -> Step:
    if disruption.phase is Phase.ABANDONED:
        return Step(Action.RELEASE)
    if disruption.phase is Phase.TERMINATING:
        return Step(Action.TERMINATE)
    if why := veto(disruption, seen, now):
        return Step(Action.ABANDON, reason=why)
    if disruption.tainted_at is None or not all(node.has_taint(DISRUPTED) for node in seen.nodes):
        return Step(Action.TAINT)
    if disruption.phase is Phase.DRAINING:
        return _drain(disruption, seen, max(disruption.tainted_at, disruption.draining_at or 0), now)
    if disruption.awaits_room:
        return Step(Action.AWAIT_ROOM)
    return Step(Action.START_DRAINING, record=_draining(disruption, seen, now))


def veto(disruption: Disruption, seen: ObservedNode, now: float) -> str | None:
    """What has changed since the plan, and calls the removal off."""
    if disruption.reason.rules.needs_empty and (pod := next((pod for pod in seen.pods if pod.holds_node(now)), None)):
        return f"{pod.key} arrived"
    if not disruption.reason.rules.cancellable:
        return None
    if seen.pause or disruption.forceful:
        return seen.pause
    for node in (node for node in seen.nodes if node.protected_by):
        return f"{node.name} is annotated {node.protected_by}"
    for pod in (
        pod for pod in seen.pods if not disruption.bounded_by_grace_period and _is_spared(disruption, pod, now)
    ):
        return _protection(pod)
    return None


def eviction_order(pod: Pod) -> tuple[int, ...]:
    """Within a wave, the largest goes first, before small pods have broken up the room that it needs."""
    needs = pod.shape.requests
    return _eviction_tier(pod), -needs.get(CPU, 0), -needs.get(MEMORY, 0)


def delete_by(disruption: Disruption, pod: Pod) -> float:
    """When the pod has to be deleted, if it is to get its grace period before its node ends."""
    is_bound = (
        disruption.has_forced_deadline and pod.deleted_by is None and not (pod.is_daemon_or_static or pod.finished)
    )
    return disruption.deadline - _FORCE_MARGIN_SECONDS - pod.grace_seconds if is_bound else math.inf


def _draining(disruption: Disruption, seen: ObservedNode, now: float) -> Disruption:
    record = replace(disruption, phase=Phase.DRAINING, draining_at=now)
    if disruption.reason.rules.forced:
        return record
    tolerating_pod_uids = tuple(
        pod.uid for pod in seen.pods if pod.holds_node(now) and pod.shape.tolerates([DISRUPTED])
    )
    usual = VOLUNTARY_SECONDS + (disruption.pdb_timeout_seconds or 0)
    allowed = usual if disruption.grace_seconds is None else disruption.grace_seconds
    return replace(record, tolerating_pod_uids=tolerating_pod_uids, deadline=disruption.due_at or now + allowed)


def _drain(disruption: Disruption, seen: ObservedNode, began_at: float, now: float) -> Step:
    holding = [pod for pod in seen.pods if disruption.is_held_by(pod, now)]
    running = [pod for pod in holding if pod.deleted_by is None]
    if disruption.is_past_forced_deadline(now):
        # Deleting lets their controllers replace them at once. Pods that keep arriving must not hold the node for ever.
        if running and now < max(disruption.deadline, began_at) + SETTLE_SECONDS:
            return Step(Action.REMOVE_PODS, delete=tuple(running))
        return Step(Action.ENTER_GATE)
    delete = [pod for pod in running if now >= delete_by(disruption, pod)]
    # Load balancers need a moment to drop the node, and a protected pod that was being bound needs one to show.
    is_settled = now >= began_at + SETTLE_SECONDS
    if not (is_settled or disruption.reason.rules.forced):
        return Step(Action.WAIT, until=began_at + SETTLE_SECONDS)
    if not delete and (pause := _await_successors(disruption, seen, holding, now)):
        return pause
    leaving = [
        pod for pod in holding if not pod.shape.tolerates([DISRUPTED]) or pod.uid in disruption.tolerating_pod_uids
    ]
    leaving += _daemons(seen, now)
    wave = min(map(_eviction_tier, leaving), default=0)
    due = (pod for pod in leaving if _eviction_tier(pod) == wave and pod.deleted_by is None and pod not in delete)
    evict = [pod for pod in due if not (_is_spared(disruption, pod, now) or disruption.awaits_room)]
    awaited = _awaited(disruption, sorted((*holding, *leaving), key=_eviction_tier), seen.volumes, now)
    if disruption.pdb_timeout_seconds is not None and now >= began_at + disruption.pdb_timeout_seconds:
        evict, delete = [], evict
    staying = [pod for pod in evict if _awaits_successor(disruption, pod, seen, now)]
    for pod in (pod for pod in staying if pod.detached_at is not None):
        if _is_overdue(pod, seen, now):
            return Step(Action.ABANDON, reason=f"the successor of {pod.key} was not Ready in time", backs_off=True)
        awaited = f"{pod.key} stays until its successor is Ready"
    evict, detach = [pod for pod in evict if pod not in staying], [p for p in staying if p.detached_at is None]
    if evict or delete or detach:
        return Step(Action.REMOVE_PODS, tuple(evict), tuple(delete), reason=awaited, detach=tuple(detach))
    if awaited or not is_settled:
        return Step(Action.WAIT, reason=awaited)
    return Step(Action.FINISH if disruption.evicts else Action.ENTER_GATE)


def _awaits_successor(disruption: Disruption, pod: Pod, seen: ObservedNode, now: float) -> bool:
    """When the wait is up, a removal that Joiner chose is called off, and any other evicts the pod."""
    reason = disruption.reason
    may_stay = reason.rules.cancellable and not disruption.forceful and not reason.rules.evicts_if_surge_fails
    is_possible = reason.rules.surges and pod.surges_in(seen.surge.namespaces)
    return is_possible and pod.uid not in seen.succeeded and (may_stay or not _is_overdue(pod, seen, now))


def _is_overdue(pod: Pod, seen: ObservedNode, now: float) -> bool:
    return pod.detached_at is not None and now >= pod.detached_at + seen.surge.timeout


def _awaited(disruption: Disruption, pods: list[Pod], volumes: tuple[str, ...], now: float) -> str:
    if not pods:
        return f"volume {volumes[0]} is still attached" if volumes else ""
    if pods[0].deleted_by is not None:
        return f"{pods[0].key} is shutting down"
    if _is_spared(disruption, pods[0], now):
        return _protection(pods[0])
    return f"{pods[0].key} is not evicted yet, most likely for a PodDisruptionBudget"


def _protection(pod: Pod) -> str:
    return f"{pod.key} is annotated {pod.protected_by}" if pod.protected_by else f"{pod.key} has no controller"


def _await_successors(disruption: Disruption, seen: ObservedNode, holding: list[Pod], now: float) -> Step | None:
    """A consolidation or a hand-back evicts no more, and keeps its node, while a pod that it moved has no place."""
    if not disruption.workloads:
        return None
    # A successor can be kept off by its own predecessor, so the time counts only once that has gone.
    if seen.pending and not any(pod.deleted_by for pod in holding):
        if disruption.pending_since is None:
            return Step(Action.NOTE, record=replace(disruption, pending_since=now))
        if now >= disruption.pending_since + disruption.reason.rules.pending_timeout_seconds:
            return Step(Action.ABANDON, reason=f"the scheduler found no room for {seen.pending[0].key}", backs_off=True)
    elif disruption.pending_since is not None:
        return Step(Action.NOTE, record=replace(disruption, pending_since=None))
    if not holding and disruption.drained_at is None:
        return Step(Action.NOTE, record=replace(disruption, drained_at=now))
    if disruption.drained_at is not None and now < disruption.drained_at + SETTLE_SECONDS:
        return Step(Action.WAIT, until=disruption.drained_at + SETTLE_SECONDS)
    return Step(Action.WAIT, reason=f"{seen.pending[0].key} has no node yet") if seen.pending else None


def _daemons(seen: ObservedNode, now: float) -> list[Pod]:
    """Those that tolerate the taint stay to the end, and a kubelet that is down would stop none."""
    ready = {node.name for node in seen.nodes if node.ready}
    daemons = (pod for pod in seen.pods if pod.owner_kind == "DaemonSet" and pod.node in ready and pod.is_live(now))
    return [pod for pod in daemons if not pod.shape.tolerates([DISRUPTED])]


def _is_spared(disruption: Disruption, pod: Pod, now: float) -> bool:
    is_by_choice = disruption.reason.rules.cancellable and not disruption.forceful
    return pod.is_protected(now) or (is_by_choice and pod.is_irreplaceable)


def _eviction_tier(pod: Pod) -> int:
    """Ordinary pods, ordinary DaemonSets' pods, critical pods, then critical DaemonSets' pods."""
    is_expired = pod.is_critical or pod.shape.tolerates([DISRUPTED])
    return 2 * is_expired + (pod.owner_kind == "DaemonSet")
