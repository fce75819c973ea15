"""Planning for the pools that are in shadow mode. Its plans are logged and saved, and nothing acts on them."""

from msgspec.structs import replace

from joiner.model.plan import Plan, UnschedulableCode, UnschedulablePod
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.planning.shadow import as_if_active
from joiner.workflows.disruption import consolidation_search
from joiner.workflows.reporting import decisions
from joiner.workflows.runtime.leased_pass import CONSOLIDATE, PROVISION
from joiner.workflows.runtime.runtime import Runtime

_PLANNING_SECONDS = 30


def with_launches(runtime: Runtime, snapshot: Snapshot, acted: Plan) -> Plan:
    """Adds what the other autoscaler's pools would get for the pods that Joiner's own cannot take."""
    theirs = [pool for pool in snapshot.node_templates if not snapshot.pool_statuses[pool].is_managed]
    if not (theirs and acted.unschedulable):
        return acted
    served = {pod.key for node in acted.launch for pod in node.pods}
    view = as_if_active(replace(snapshot, pods=tuple(pod for pod in snapshot.pods if pod.key not in served)), theirs)
    plan = planner.plan_launches(view, is_expired=runtime.deadline_in(_PLANNING_SECONDS))
    if any(snapshot.pool_statuses[node.pool].is_observed_only for node in plan.launch):
        pods, cost = sum(len(node.pods) for node in plan.launch), round(plan.hourly_cost, 6)
        runtime.telemetry.info("Planned", nodes=len(plan.launch), pods=pods, hourly_cost=cost, shadow=True)
        decisions.publish(runtime, PROVISION, view, plan, is_shadow=True)
    before = {each.pod.key: each for each in acted.unschedulable}
    stuck = tuple(_closer(before[each.pod.key], each) for each in plan.unschedulable if each.pod.key in before)
    return replace(acted, launch=acted.launch + plan.launch, unschedulable=stuck)


def removals(runtime: Runtime, snapshot: Snapshot) -> tuple[Snapshot, Plan] | None:
    if not (pools := {pool for pool in snapshot.node_templates if snapshot.pool_statuses[pool].is_observed_only}):
        return None
    view = as_if_active(snapshot, pools)
    if consolidation_search.is_worthwhile(plan := planner.plan(view, shortlist=())):
        plan = consolidation_search.run(runtime, view, consolidation_search.situation(view, plan))
    decisions.publish(runtime, CONSOLIDATE, view, plan, is_shadow=True)
    for each in plan.remove:
        runtime.telemetry.info("Removal planned", node=each.node, reason=each.reason, why=each.detail, shadow=True)
    return view, plan


def _closer(one: UnschedulablePod, other: UnschedulablePod) -> UnschedulablePod:
    best = max(one, other, key=lambda each: (bool(each.pools), list(UnschedulableCode).index(each.code)))
    return replace(best, pools=one.pools | other.pools)
