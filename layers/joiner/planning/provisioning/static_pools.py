"""The static pool policy: a NodePool with a fixed number of nodes gets them, whether or not pods need them."""

from msgspec.structs import replace

from joiner.model.config import headroom
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import HOST_PORT_PREFIX, WHOLE_PORT
from joiner.model.plan import Plan
from joiner.model.scenario import Scenario
from joiner.planning.deadline import Deadline
from joiner.planning.provisioning.chaining import apply_plan, merge_plans, new_nodes_only
from joiner.planning.provisioning.policy import Solve

# Pods that ask for the same host port cannot share a node.
ONE_POD_PER_NODE = {HOST_PORT_PREFIX + "static": WHOLE_PORT}


def static_pools(scenario: Scenario, solve: Solve, _deadline: Deadline) -> Plan:
    """Plans for the pods, then adds empty nodes until each static pool has its target number.

    Each missing node is planned for one placeholder pod, so that limits, back-offs and prices apply as to any launch.
    """
    plan = solve(scenario)
    placeholders = _placeholders_for_missing_nodes(scenario, plan)
    if not placeholders:
        return plan

    top_up = solve(new_nodes_only(apply_plan(scenario, plan, placeholders)))
    warnings = set()
    for entry in top_up.unschedulable:
        pool = entry.pod.owner_name
        warnings.add(f"the static pool {pool} lacks nodes: {entry.reasons_by_pool[pool]}")
    empty_nodes = Plan(
        launch=tuple(replace(node, pods=()) for node in top_up.launch),
        lower_bound=top_up.lower_bound,
        warnings=tuple(sorted(warnings)),
    )
    return merge_plans(scenario, plan, empty_nodes) or plan


def _placeholders_for_missing_nodes(scenario: Scenario, plan: Plan) -> list[Pod]:
    """Returns a placeholder pod, owned by the pool, for each node that a static pool still lacks after the plan.

    The placeholders all have the same priority, so the priority policy has no effect on their plan.
    """
    snapshot = scenario.snapshot
    placeholders: list[Pod] = []
    for pool in snapshot.pools:
        status = snapshot.pool_statuses[pool.name]
        if not (status.target_nodes and status.may_launch):
            continue
        planned = sum(node.pool == pool.name for node in plan.launch)
        missing = status.target_nodes - len(scenario.usage_in_pool(pool.name)) - planned
        template = headroom.PodTemplate(headroom.shape_for_pool(pool.name, ONE_POD_PER_NODE, pool.taints))
        placeholders += headroom.placeholders("", pool.name, template, min(missing, headroom.MAX_PLACEHOLDERS))
    return placeholders
