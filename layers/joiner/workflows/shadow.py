"""Planning for the pools that another autoscaler runs. These plans are logged and saved, and nothing acts on them."""

from msgspec.structs import replace

from joiner.model.plan import Plan, UnschedulablePod
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.planning.shadow import as_if_active
from joiner.workflows.disruption import consolidation_search
from joiner.workflows.reporting import decisions
from joiner.workflows.reporting.explanations import PlannedSnapshot
from joiner.workflows.runtime.leased_pass import CONSOLIDATE, PROVISION
from joiner.workflows.runtime.runtime import Runtime

_PLANNING_SECONDS = 30


def with_launches(runtime: Runtime, snapshot: Snapshot, real_plan: Plan) -> Plan:
    """Returns the real plan, plus the nodes that the other autoscaler's pools would get for the pods that are left.

    The result is only for reporting: a pod that the other autoscaler can serve is not unschedulable.
    """
    other_pools = [pool for pool in snapshot.node_templates if not snapshot.pool_statuses[pool].is_managed]
    if not (other_pools and real_plan.unschedulable):
        return real_plan
    served_keys = {pod.key for node in real_plan.launch for pod in node.pods}
    remaining_pods = tuple(pod for pod in snapshot.pods if pod.key not in served_keys)
    shadow_snapshot = as_if_active(replace(snapshot, pods=remaining_pods), other_pools)
    shadow_plan = planner.plan_launches(shadow_snapshot, is_expired=runtime.deadline_in(_PLANNING_SECONDS))

    if any(snapshot.pool_statuses[node.pool].is_observed_only for node in shadow_plan.launch):
        runtime.telemetry.info(
            "Planned",
            nodes=len(shadow_plan.launch),
            pods=sum(len(node.pods) for node in shadow_plan.launch),
            hourly_cost=round(shadow_plan.hourly_cost, 6),
            shadow=True,
        )
        decisions.publish(runtime, PROVISION, shadow_snapshot, shadow_plan, is_shadow=True)

    real_entries = {entry.pod.key: entry for entry in real_plan.unschedulable}
    unschedulable_in_both = tuple(
        _merge_explanations(real_entries[entry.pod.key], entry)
        for entry in shadow_plan.unschedulable
        if entry.pod.key in real_entries
    )
    return replace(real_plan, launch=real_plan.launch + shadow_plan.launch, unschedulable=unschedulable_in_both)


def plan_removals(runtime: Runtime, snapshot: Snapshot) -> PlannedSnapshot | None:
    """Plans and logs the disruptions that Joiner would start in the pools that it only observes, if there are any."""
    pools = {pool for pool in snapshot.node_templates if snapshot.pool_statuses[pool].is_observed_only}
    if not pools:
        return None
    shadow_snapshot = as_if_active(snapshot, pools)
    plan = planner.plan(shadow_snapshot, shortlist=())
    if consolidation_search.is_worthwhile(plan):
        search_key = consolidation_search.cache_key(shadow_snapshot, plan)
        plan = consolidation_search.run(runtime, shadow_snapshot, search_key)
    decisions.publish(runtime, CONSOLIDATE, shadow_snapshot, plan, is_shadow=True)
    for removal in plan.remove:
        runtime.telemetry.info(
            "Removal planned", node=removal.node, reason=removal.reason, why=removal.detail, shadow=True
        )
    return PlannedSnapshot(shadow_snapshot, plan)


def _merge_explanations(real: UnschedulablePod, shadow: UnschedulablePod) -> UnschedulablePod:
    """Returns the explanation from the plan that came closer to a node for the pod, with both plans' pools."""
    closer = max(real, shadow, key=lambda entry: (bool(entry.reasons_by_pool), entry.code.closeness))
    return replace(closer, reasons_by_pool=real.reasons_by_pool | shadow.reasons_by_pool)
