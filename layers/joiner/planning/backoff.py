"""Back-offs: the waits that keep Joiner from repeating a failure, or a removal that did not pay."""

from collections.abc import Iterable, Iterator, Sequence

from joiner.model.clock import rfc3339
from joiner.model.k8s.quantities import CPU, MEMORY
from joiner.model.plan import NewNode
from joiner.model.records.backoffs import BackOff, BackOffKey, doubled_seconds, workload_key
from joiner.model.records.state import State
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import total_requests
from joiner.planning import growth

RELAUNCH_WINDOW_SECONDS = 1800  # a launch this soon after a removal shows that the node should have stayed
_MIN_ADAPTIVE_SECONDS = 600
_MAX_ADAPTIVE_SECONDS = 2 * 3600
_UNDONE_WITHIN_SECONDS = 600  # a launch this soon after a consolidation, for the same workloads, counts against it
_UNDONE_SHARE = 0.9  # of the consolidation's saving
_FIRST_BACK_OFF_SECONDS = 600


def back_off(
    state: State,
    keys: Iterable[BackOffKey],
    why: str,
    now: float,
    longest: float = 24 * 3600,
    first: float = _FIRST_BACK_OFF_SECONDS,
) -> BackOff:
    """Returns a back-off for these keys that is twice as long as the last one for any of them.

    A failure during a back-off that is still running has the same cause, and does not double it again.
    """
    unique_keys = set(keys)
    strikes = 1
    for earlier in state.backoffs:
        if earlier.forgotten_at > now and unique_keys.intersection(earlier.keys):
            has_ended = earlier.until <= now
            strikes = max(strikes, earlier.strikes + 1 if has_ended else earlier.strikes)
    until = now + doubled_seconds(first, strikes, longest)
    return BackOff(
        id=f"{min(unique_keys)}/{now:.3f}",
        keys=tuple(sorted(unique_keys)),
        reason=f"{why}; the next try is at {rfc3339(until)}",
        until=until,
        strikes=strikes,
    )


def adaptive_consolidate_after(snapshot: Snapshot, node: NewNode) -> float:
    """Returns the consolidateAfter that a new node gets where its pool sets none.

    It is 0, unless the pool has just removed a node that could have held the new node's pending pods. Then it is
    twice the time since that node fell idle, within bounds, so that the next lull of that length removes nothing.
    """
    recently_removed = [
        removed
        for removed in snapshot.state.removed_nodes
        if removed.pool == node.pool and snapshot.now < removed.left_at + RELAUNCH_WINDOW_SECONDS
    ]
    if not recently_removed:
        return 0
    requested = total_requests((pod for pod in node.pods if not pod.node), snapshot.storage)
    idle_seconds = [
        snapshot.now - removed.idle_since
        for removed in recently_removed
        if all(requested.get(resource, 0) <= removed.capacity.get(resource, 0) for resource in (CPU, MEMORY))
    ]
    if not (requested and idle_seconds):
        return 0
    return min(max(2 * min(idle_seconds), _MIN_ADAPTIVE_SECONDS), _MAX_ADAPTIVE_SECONDS)


def before_launching(snapshot: Snapshot, launched: Sequence[NewNode]) -> list[BackOff]:
    """Returns the records of the growth that these launches are, and of the consolidations that they undo.

    Growth undoes nothing in a pool that is known to change, as its consolidations have allowed for that.
    """
    growing = growth.growing_pools(snapshot, launched)
    expected = {pool for pool in growing if growth.is_changing(snapshot.state, pool, snapshot.now)}
    unexpected = [node for node in launched if node.pool not in expected]
    return [*growth.records_of(snapshot, growing), *_undone_consolidations(snapshot, unexpected)]


def _undone_consolidations(snapshot: Snapshot, launched: Sequence[NewNode]) -> Iterator[BackOff]:
    """Yields a back-off for the workloads whose recent consolidation these launches have made pointless."""
    recent_consolidations = {
        (removed.workloads, removed.saving)
        for removed in snapshot.state.removed_nodes
        if removed.workloads and snapshot.now < removed.left_at + _UNDONE_WITHIN_SECONDS
    }
    undone: set[BackOffKey] = set()
    for workloads, saving in recent_consolidations:
        relaunched = [node for node in launched if any(pod.workload in workloads and not pod.node for pod in node.pods)]
        if sum(node.offerings[0].cost for node in relaunched) >= saving * _UNDONE_SHARE:
            undone.update(map(workload_key, workloads))
    if undone - snapshot.active_backoffs.keys():
        yield back_off(snapshot.state, undone, "the last consolidation of its pods ended no cheaper", snapshot.now)
