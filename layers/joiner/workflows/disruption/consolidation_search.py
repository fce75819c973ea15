"""The long search for a consolidation. It runs outside the lease, so that it holds up no launch."""

from joiner.model.plan import BlockCode, Plan
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.planning.disruption.methods.consolidation_search import ROTATION_SECONDS
from joiner.workflows.runtime.runtime import Runtime

_SEARCH_SECONDS = 60


def is_worthwhile(quick: Plan) -> bool:
    return any(each.code is BlockCode.NOT_TRIED for each in quick.blocked)


def situation(snapshot: Snapshot, quick: Plan) -> int:
    """A search is not repeated while this stays the same, except to pick up new prices."""
    placed = frozenset((pod.uid, pod.node) for pod in snapshot.pods if not pod.finished)
    hosts = frozenset((node.name, node.ready, node.taints) for node in snapshot.nodes)
    return hash(
        (
            placed,
            hosts,
            quick.blocked,
            frozenset(snapshot.active_backoffs),
            repr(snapshot.pools),
            snapshot.unmanaged_pools,
        )
    )


def run(runtime: Runtime, snapshot: Snapshot, key: int) -> Plan:
    is_expired = runtime.deadline_in(_SEARCH_SECONDS)
    plan = runtime.cache.get(key, ROTATION_SECONDS, lambda: planner.plan(snapshot, is_expired=is_expired))
    if plan.cut_short:
        runtime.telemetry.warning("Search cut short", seconds=_SEARCH_SECONDS)
    return plan
