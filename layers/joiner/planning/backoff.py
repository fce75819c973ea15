"""Learning from failures, and from removals that did not pay, so that neither is repeated at once."""

from collections.abc import Iterable, Iterator, Sequence

from joiner.model.clock import rfc3339
from joiner.model.k8s.quantities import CPU, MEMORY
from joiner.model.plan import NewNode
from joiner.model.records.backoffs import BackOff, BackOffKey, doubled_seconds, workload_key
from joiner.model.records.state import State
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import total_requests

BOUGHT_BACK_SECONDS = 1800  # a purchase this soon after a removal counts as undoing it
_TOP_UP_SECONDS = 600
_LINGER_SECONDS = (600, 2 * 3600)
_BACK_OFF_SECONDS = 600


def back_off(state: State, keys: Iterable[BackOffKey], why: str, now: float, longest: float = 24 * 3600) -> BackOff:
    """Twice as long as the last one for any of these keys. Failures that overlap are one strike."""
    own = set(keys)
    earlier = (each for each in state.backoffs if each.forgotten_at > now and own.intersection(each.keys))
    strikes = max([1, *(each.strikes + (each.until <= now) for each in earlier)])
    until = now + doubled_seconds(_BACK_OFF_SECONDS, strikes, longest)
    return BackOff(
        id=f"{min(own)}/{now:.3f}",
        keys=tuple(sorted(own)),
        reason=f"{why}; the next try is at {rfc3339(until)}",
        until=until,
        strikes=strikes,
    )


def adaptive_consolidate_after(snapshot: Snapshot, node: NewNode) -> float:
    """Twice the wait that would have kept a node that has just left, and that could have held these pods."""
    recent = [
        each
        for each in snapshot.state.removed_nodes
        if each.pool == node.pool and snapshot.now < each.left_at + BOUGHT_BACK_SECONDS
    ]
    load = total_requests((pod for pod in node.pods if not pod.node), snapshot.storage) if recent else {}
    gaps = [
        snapshot.now - each.idle_since
        for each in recent
        if load and all(load.get(name, 0) <= each.capacity.get(name, 0) for name in (CPU, MEMORY))
    ]
    return min(max(2 * min(gaps), _LINGER_SECONDS[0]), _LINGER_SECONDS[1]) if gaps else 0


def undone_consolidations(snapshot: Snapshot, bought: Sequence[NewNode]) -> Iterator[BackOff]:
    """Back-offs for the workloads whose consolidation has ended dearer, now that nodes are bought for them again."""
    recent = {
        (each.workloads, each.saving)
        for each in snapshot.state.removed_nodes
        if each.workloads and snapshot.now < each.left_at + _TOP_UP_SECONDS
    }
    undone: set[BackOffKey] = set()
    for workloads, saving in recent:
        again = (node for node in bought if any(pod.workload in workloads and not pod.node for pod in node.pods))
        if sum(node.offerings[0].cost for node in again) >= saving * 0.9:
            undone.update(map(workload_key, workloads))
    if undone - snapshot.active_backoffs.keys():
        yield back_off(snapshot.state, undone, "the last consolidation of its pods ended no cheaper", snapshot.now)
