"""The long search for a consolidation. The search runs outside the lease, so that it delays no launch."""

from joiner.model.plan import BlockCode, Plan
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.planning.disruption.methods.consolidation_search import ROTATION_SECONDS
from joiner.workflows.runtime.runtime import Runtime

_SEARCH_SECONDS = 60


def is_worthwhile(quick_plan: Plan) -> bool:
    """Whether a plan that was made without the search has left any candidate for consolidation untried."""
    return any(blocked.code is BlockCode.NOT_TRIED for blocked in quick_plan.blocked)


def cache_key(snapshot: Snapshot, quick_plan: Plan) -> int:
    """Returns a hash of the pods, nodes, pools and blockers that a search depends on."""
    pools = {pool.name for pool in snapshot.pools} | {claim.pool for claim in snapshot.state.claims}
    return hash(
        (
            frozenset((pod.uid, pod.node) for pod in snapshot.pods if not pod.finished),
            frozenset((node.name, node.ready, node.taints) for node in snapshot.nodes),
            quick_plan.blocked,
            frozenset(snapshot.active_backoffs),
            repr(snapshot.pools),
            frozenset(pool for pool in pools if snapshot.pool_statuses[pool].is_observed_only),
        )
    )


def run(runtime: Runtime, snapshot: Snapshot, key: int) -> Plan:
    """Returns the plan that the search finds.

    While `key` stays the same, the search is repeated only every few minutes, to pick up new prices.
    """
    is_expired = runtime.deadline_in(_SEARCH_SECONDS)
    plan = runtime.cache.get(key, ROTATION_SECONDS, lambda: planner.plan(snapshot, is_expired=is_expired))
    if plan.cut_short:
        runtime.telemetry.warning("Search cut short", seconds=_SEARCH_SECONDS)
    return plan


def forget(runtime: Runtime, key: int) -> None:
    """Drops a cached plan that is about to be acted on, so that the next pass searches again."""
    runtime.cache.forget(key)
