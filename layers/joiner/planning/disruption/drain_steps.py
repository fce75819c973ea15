"""The drain's state machine: a disruption's next step, as a pure function of its record and of its node.

The steps are: taint the node, wait for its replacements, evict its pods tier by tier, and terminate the instance.
workflows/disruption/drain.py takes them.
"""

import math
from enum import Enum, IntEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from joiner.model.config.policies import Surge
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, MEMORY
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.records.disruptions import SETTLE_SECONDS, VOLUNTARY_DRAIN_SECONDS, Disruption, DisruptionPhase

_DELETE_MARGIN_SECONDS = 5  # a forced delete goes out this much early, because steps are seconds apart


class Action(Enum):
    """What a step does."""

    TAINT = auto()
    AWAIT_ROOM = auto()  # wait for replacements; only a plan can end this wait, so polling is no use
    WAIT = auto()
    START_DRAINING = auto()
    SAVE_RECORD = auto()  # only save the record
    REMOVE_PODS = auto()
    CANCEL = auto()  # cancel the disruption
    FINISH = auto()  # end a disruption that evicts some pods and leaves its node running
    UNTAINT = auto()  # untaint the node of a cancelled disruption, and delete the record
    APPROVE_TERMINATION = auto()  # run the checks that come before termination
    TERMINATE = auto()


class _EvictionTier(IntEnum):
    """The order of eviction. A tier starts once every pod of the tiers before it has gone."""

    WORKLOAD = auto()
    DAEMON = auto()
    CRITICAL_WORKLOAD = auto()
    CRITICAL_DAEMON = auto()


class ObservedNode(Struct, frozen=True):
    """What has just been read about a disruption's node."""

    nodes: tuple[Node, ...] = ()  # the Node, if it exists
    pods: tuple[Pod, ...] = ()  # bound to it
    pending: tuple[Pod, ...] = ()  # the unschedulable pods of the workloads that the disruption watches
    volumes: tuple[str, ...] = ()  # still attached, though their pods have gone
    pause: str | None = None  # the pause that covers the node's pool, in words
    surge: Surge = Surge()
    # Uids of the detached pods whose ReplicaSet has all its pods Ready.
    with_ready_successor: frozenset[str] = frozenset()


class Step(Struct, frozen=True):
    """One step of a disruption."""

    action: Action
    evict: tuple[Pod, ...] = ()
    delete: tuple[Pod, ...] = ()  # past any PodDisruptionBudget, but with their grace period
    record: Disruption | None = None  # the record to save
    reason: str = ""  # why it cancels, or what the drain waits for
    backs_off: bool = False  # whether a cancelled node is left alone for a while
    detach: tuple[Pod, ...] = ()  # surge pods to take out of their ReplicaSets, which then start successors
    until: float | None = None  # nothing will come of a wait before this time


def next_step(disruption: Disruption, observed: ObservedNode, now: float) -> Step:
    """Returns the step to take now. Every step is safe to repeat."""
    if disruption.phase is DisruptionPhase.CANCELLED:
        return Step(Action.UNTAINT)
    if disruption.phase is DisruptionPhase.TERMINATING:
        return Step(Action.TERMINATE)
    if why := reason_to_cancel(disruption, observed, now):
        return Step(Action.CANCEL, reason=why)
    if disruption.tainted_at is None or not all(node.has_taint(DISRUPTED) for node in observed.nodes):
        return Step(Action.TAINT)
    if disruption.phase is DisruptionPhase.DRAINING:
        began_at = max(disruption.tainted_at, disruption.draining_at or 0)
        return _drain_step(disruption, observed, began_at, now)
    if disruption.awaits_room:
        return Step(Action.AWAIT_ROOM)
    return Step(Action.START_DRAINING, record=_as_draining(disruption, observed, now))


def reason_to_cancel(disruption: Disruption, observed: ObservedNode, now: float) -> str | None:
    """Returns what has changed since the plan that cancels the disruption: a new pod, a pause or an annotation."""
    rules = disruption.reason.rules
    if rules.needs_empty:
        for pod in observed.pods:
            if pod.is_active_workload(now):
                return f"{pod.key} arrived"
    if not rules.cancellable:
        return None
    if observed.pause or disruption.forceful:  # only a pause cancels a forceful expiry
        return observed.pause
    for node in observed.nodes:
        if node.protected_by:
            return f"{node.name} is annotated {node.protected_by}"
    if not disruption.bounded_by_grace_period:
        for pod in observed.pods:
            if _must_not_be_evicted(disruption, pod, now):
                return _describe_protection(pod)
    return None


def eviction_order(pod: Pod) -> tuple[int, ...]:
    """Returns the sort key for evictions: by tier, and then the largest pod first.

    A large pod has to be rescheduled before small pods have broken up the free capacity that it needs.
    """
    requests = pod.shape.requests
    return _eviction_tier(pod), -requests.get(CPU, 0), -requests.get(MEMORY, 0)


def delete_by(disruption: Disruption, pod: Pod) -> float:
    """Returns when the pod has to be deleted to get its grace period before a forced deadline, or infinity."""
    if disruption.has_forced_deadline and pod.is_running_workload:
        return disruption.deadline - _DELETE_MARGIN_SECONDS - pod.grace_seconds
    return math.inf


def _as_draining(disruption: Disruption, observed: ObservedNode, now: float) -> Disruption:
    """Returns the record for the start of the drain. A forced disruption keeps the deadline that it came with."""
    record = replace(disruption, phase=DisruptionPhase.DRAINING, draining_at=now)
    if disruption.reason.rules.forced:
        return record
    tolerating = tuple(pod.uid for pod in observed.pods if pod.is_active_workload(now) and _tolerates_taint(pod))
    drain_seconds = disruption.grace_seconds
    if drain_seconds is None:
        drain_seconds = VOLUNTARY_DRAIN_SECONDS + (disruption.pdb_timeout_seconds or 0)
    return replace(record, tolerating_pod_uids=tolerating, deadline=disruption.due_at or now + drain_seconds)


def _drain_step(disruption: Disruption, observed: ObservedNode, began_at: float, now: float) -> Step:
    remaining = [pod for pod in observed.pods if disruption.waits_for_pod(pod, now)]
    running = [pod for pod in remaining if pod.deletion_timestamp is None]
    if disruption.is_past_forced_deadline(now):
        # Deleting the pods lets their controllers replace them at once. It stops after a moment, so that pods which
        # keep arriving cannot hold the node for ever.
        if running and now < max(disruption.deadline, began_at) + SETTLE_SECONDS:
            return Step(Action.REMOVE_PODS, delete=tuple(running))
        return Step(Action.APPROVE_TERMINATION)

    # Load balancers need a moment to drop the node, and a protected pod that was being bound needs one to show.
    is_settled = now >= began_at + SETTLE_SECONDS
    if not is_settled and not disruption.reason.rules.forced:
        return Step(Action.WAIT, until=began_at + SETTLE_SECONDS)

    out_of_time = [pod for pod in running if now >= delete_by(disruption, pod)]
    if not out_of_time and (step := _wait_for_evicted_pods(disruption, observed, remaining, now)):
        return step

    to_remove = [pod for pod in remaining if not _tolerates_taint(pod) or pod.uid in disruption.tolerating_pod_uids]
    to_remove += _evictable_daemon_pods(observed, now)
    evict = [pod for pod in _evictable_now(disruption, to_remove, now) if pod not in out_of_time]
    delete = out_of_time
    if disruption.pdb_timeout_seconds is not None and now >= began_at + disruption.pdb_timeout_seconds:
        delete = out_of_time + [pod for pod in evict if _gets_no_successor(disruption, pod)]
        evict = [pod for pod in evict if pod not in delete]

    awaited_pods = remaining + to_remove
    if is_settled and not awaited_pods and not observed.volumes:
        return Step(Action.FINISH if disruption.pod_uids_to_evict else Action.APPROVE_TERMINATION)
    waits_for = _describe_wait(disruption, awaited_pods, observed.volumes, now)
    return _removal_step(disruption, observed, evict, delete, waits_for, now)


def _gets_no_successor(disruption: Disruption, pod: Pod) -> bool:
    """Whether nothing will come that could satisfy the pod's PodDisruptionBudget."""
    return not pod.returns_after_eviction or pod.workload in disruption.unschedulable_workloads


def _evictable_now(disruption: Disruption, to_remove: list[Pod], now: float) -> list[Pod]:
    """Returns the pods of the first tier that may be evicted and are not terminating yet."""
    if disruption.awaits_room or not to_remove:
        return []
    tier = min(map(_eviction_tier, to_remove))
    return [
        pod
        for pod in to_remove
        if _eviction_tier(pod) == tier
        and pod.deletion_timestamp is None
        and not _must_not_be_evicted(disruption, pod, now)
    ]


def _removal_step(
    disruption: Disruption, observed: ObservedNode, evict: list[Pod], delete: list[Pod], waits_for: str, now: float
) -> Step:
    """Returns the step that removes these pods. A surge pod is detached in place of evicted, and then waited for."""
    evict_now, detach = [], []
    for pod in evict:
        if not _stays_for_successor(disruption, pod, observed, now):
            evict_now.append(pod)
        elif pod.detached_at is None:
            detach.append(pod)
        elif _is_successor_late(pod, observed, now):
            return Step(Action.CANCEL, reason=f"the successor of {pod.key} was not Ready in time", backs_off=True)
        else:
            waits_for = f"{pod.key} stays until its successor is Ready"
    if evict_now or delete or detach:
        is_first_removal = disruption.command and not disruption.has_evicted
        record = replace(disruption, has_evicted=True) if is_first_removal else None
        return Step(Action.REMOVE_PODS, tuple(evict_now), tuple(delete), record, waits_for, detach=tuple(detach))
    return Step(Action.WAIT, reason=waits_for)


def _stays_for_successor(disruption: Disruption, pod: Pod, observed: ObservedNode, now: float) -> bool:
    """Whether a surge pod keeps running for now, because its successor is not Ready.

    Once the successor is late, the pod is evicted, unless the disruption is one that is cancelled instead.
    """
    rules = disruption.reason.rules
    if not (rules.surges and pod.surges_in(observed.surge.namespaces)) or pod.uid in observed.with_ready_successor:
        return False
    cancels_instead = disruption.is_voluntary and not rules.evicts_if_surge_fails
    return cancels_instead or not _is_successor_late(pod, observed, now)


def _is_successor_late(pod: Pod, observed: ObservedNode, now: float) -> bool:
    return pod.detached_at is not None and now >= pod.detached_at + observed.surge.timeout


def _wait_for_evicted_pods(
    disruption: Disruption, observed: ObservedNode, remaining: list[Pod], now: float
) -> Step | None:
    """Returns a step that holds the drain while the successor of an evicted pod is pending, or None to go on.

    If the successor stays pending, and no node is on its way for it, the disruption is cancelled. The node then takes
    the pod back.
    """
    if not disruption.workloads:
        return None
    # A successor can be kept out by its own predecessor, so the time counts only once that has gone.
    is_node_coming = disruption.has_evicted and disruption.awaits_room
    if observed.pending and not is_node_coming and not any(pod.deletion_timestamp for pod in remaining):
        if disruption.pending_since is None:
            return Step(Action.SAVE_RECORD, record=replace(disruption, pending_since=now))
        if now >= disruption.pending_since + disruption.reason.rules.pending_timeout_seconds:
            why = f"the scheduler found no room for {observed.pending[0].key}"
            return Step(Action.CANCEL, reason=why, backs_off=True)
    elif disruption.pending_since is not None:
        return Step(Action.SAVE_RECORD, record=replace(disruption, pending_since=None))

    # The last successors need a moment to show as pending.
    if not remaining and disruption.drained_at is None:
        return Step(Action.SAVE_RECORD, record=replace(disruption, drained_at=now))
    if disruption.drained_at is not None and now < disruption.drained_at + SETTLE_SECONDS:
        return Step(Action.WAIT, until=disruption.drained_at + SETTLE_SECONDS)
    if observed.pending:
        return Step(Action.WAIT, reason=f"{observed.pending[0].key} has no node yet")
    return None


def _describe_wait(disruption: Disruption, pods: list[Pod], volumes: tuple[str, ...], now: float) -> str:
    """Returns what the drain waits for, in words, or "" if no pod and no volume is left."""
    if not pods:
        return f"volume {volumes[0]} is still attached" if volumes else ""
    pod = min(pods, key=_eviction_tier)
    if pod.deletion_timestamp is not None:
        return f"{pod.key} is shutting down"
    if _must_not_be_evicted(disruption, pod, now):
        return _describe_protection(pod)
    return f"{pod.key} is not evicted yet"


def _describe_protection(pod: Pod) -> str:
    return f"{pod.key} is annotated {pod.protected_by}" if pod.protected_by else f"{pod.key} has no controller"


def _evictable_daemon_pods(observed: ObservedNode, now: float) -> list[Pod]:
    """Returns the DaemonSet pods to evict.

    Those that tolerate the taint would come straight back, and a kubelet that is down would stop none.
    """
    ready_nodes = {node.name for node in observed.nodes if node.ready}
    return [
        pod
        for pod in observed.pods
        if pod.owner_kind == "DaemonSet"
        and pod.node in ready_nodes
        and pod.is_active(now)
        and not _tolerates_taint(pod)
    ]


def _must_not_be_evicted(disruption: Disruption, pod: Pod, now: float) -> bool:
    """Whether the pod is annotated against eviction, or would be lost to a disruption that Joiner chose."""
    return pod.is_protected(now) or (disruption.is_voluntary and pod.is_irreplaceable)


def _tolerates_taint(pod: Pod) -> bool:
    return pod.shape.tolerates([DISRUPTED])


def _eviction_tier(pod: Pod) -> _EvictionTier:
    """Returns the pod's tier. A pod that tolerates the disrupted taint goes late, with the critical pods."""
    goes_late = pod.is_critical or _tolerates_taint(pod)
    if pod.owner_kind == "DaemonSet":
        return _EvictionTier.CRITICAL_DAEMON if goes_late else _EvictionTier.DAEMON
    return _EvictionTier.CRITICAL_WORKLOAD if goes_late else _EvictionTier.WORKLOAD
