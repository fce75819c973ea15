"""The long search for a consolidation. It runs outside the lease, so that it holds up no launch."""

from joiner.model.plan import Hold, Plan
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.planning.disruption.methods.consolidation import ROTATION_SECONDS
from joiner.workflows.runtime.runtime import Runtime

_SEARCH_SECONDS = 60


def is_worthwhile(quick: Plan) -> bool:
    return any(each.code is Hold.NOT_TRIED for each in quick.keep)


def situation(snapshot: Snapshot, quick: Plan) -> int:
    """A search is not repeated while this stays the same, except to pick up new prices."""
    placed = frozenset((pod.uid, pod.node) for pod in snapshot.pods if not pod.finished)
    hosts = frozenset((node.name, node.ready, node.taints) for node in snapshot.nodes)
    return hash((placed, hosts, quick.keep, frozenset(snapshot.barred), repr(snapshot.pools), snapshot.left_alone))


def run(runtime: Runtime, snapshot: Snapshot, key: int) -> Plan:
    is_late = runtime.alarm(_SEARCH_SECONDS)
    plan = runtime.memo.get(key, ROTATION_SECONDS, lambda: planner.plan(snapshot, is_late=is_late))
    if plan.cut_short:
        runtime.telemetry.warning("Search cut short", seconds=_SEARCH_SECONDS)
    return plan
