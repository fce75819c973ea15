"""Runs the pipeline again where a first plan is at odds with priorities, a spot share or a static pool's size."""

import dataclasses
from collections import Counter

from msgspec.structs import replace

from joiner.model.config import headroom
from joiner.model.ec2.catalog import SPOT
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import HOST_PORT_PREFIX, WHOLE_PORT
from joiner.model.plan import Plan, UnschedulableCode
from joiner.model.scenario import Scenario
from joiner.planning.provisioning.chaining import apply_plan, merge_plans, new_nodes_only
from joiner.planning.scheduling.pool_options import OptionsCache
from joiner.planning.scheduling.scheduler import solve
from joiner.planning.scheduling.spot_split import split_of

_SCARCITY = (UnschedulableCode.LIMIT_REACHED, UnschedulableCode.NO_CAPACITY)
_PRIORITY_ROUNDS = 4
_SHARE_ROUNDS = 5
_A_NODE_EACH = {HOST_PORT_PREFIX + "static": WHOLE_PORT}


def provision(scenario: Scenario, options_cache: OptionsCache) -> Plan:
    return _with_static_nodes(scenario, options_cache, _by_priority(scenario, options_cache))


def headroom_in_the_way(scenario: Scenario, options_cache: OptionsCache, plan: Plan) -> set[str]:
    """The nodes that only headroom keeps, if a pod that waits at a limit could have a node without them."""
    snapshot = scenario.snapshot
    waiting = [s.pod for s in plan.unschedulable_pods if s.code is UnschedulableCode.LIMIT_REACHED]
    kept = {each.node for each in plan.place if waiting and not each.real_pods}
    idle = {
        claim.id: node.name
        for claim in (snapshot.state.claims if kept else ())
        if (node := snapshot.node_of(claim)) and node.name in kept
        if not any(pod.holds_node(snapshot.now) for pod in snapshot.pods_on(node))
    }
    if not idle:
        return set()
    rest = new_nodes_only(apply_plan(scenario, plan, waiting))
    freed = dataclasses.replace(
        rest, usage_by_claim={key: each for key, each in rest.usage_by_claim.items() if key not in idle}
    )
    return set(idle.values()) if solve(freed, options_cache).launch else set()


def _by_priority(scenario: Scenario, options_cache: OptionsCache) -> Plan:
    """Where a pod goes short while lesser ones are served, it and its betters are planned first, by themselves."""
    plan = _within_spot_shares(scenario, options_cache)
    starved = sorted({each.pod.priority for each in plan.unschedulable if each.code in _SCARCITY}, reverse=True)
    if not starved:
        return plan
    served = [pod.priority for node in plan.launch for pod in node.pods]
    served += [pod.priority for each in plan.place for pod in each.placeholders]
    for level in [each for each in starved if served and each > min(served)][:_PRIORITY_ROUNDS]:
        first = _by_priority(
            _asking(scenario, [pod for pod in scenario.pods_to_schedule if pod.priority >= level]), options_cache
        )
        if _shortfall(first, level) < _shortfall(plan, level):
            rest = apply_plan(scenario, first, [pod for pod in scenario.pods_to_schedule if pod.priority < level])
            return merge_plans(scenario, first, _by_priority(rest, options_cache)) or plan
    return plan


def _shortfall(plan: Plan, level: int) -> list[tuple[int, int]]:
    """The pods left over, by priority from the highest down to `level`."""
    return sorted(Counter(s.pod.priority for s in plan.unschedulable if s.pod.priority >= level).items(), reverse=True)


def _within_spot_shares(scenario: Scenario, options_cache: OptionsCache) -> Plan:
    """A share is of the fleet that results, so it takes a plan to know the cap. No pod waits for the share's sake."""
    free = plan = solve(scenario, options_cache)
    caps: dict[str, int] = {}
    for rounds_left in reversed(range(_SHARE_ROUNDS)):
        if not (over := _spot_caps(scenario, plan)):
            break
        caps |= {pool: cap if rounds_left else 0 for pool, cap in over.items()}
        plan = solve(dataclasses.replace(_asking(scenario, scenario.pods_to_schedule), spot_caps=caps), options_cache)
    if plan is free or not plan.unschedulable:
        return plan
    served = replace(plan, unschedulable=())
    rest = solve(apply_plan(scenario, served, [each.pod for each in plan.unschedulable]), options_cache)
    return (merge_plans(scenario, served, rest) or free) if rest.launch else plan


def _spot_caps(scenario: Scenario, plan: Plan) -> dict[str, int]:
    """For the pools in which the plan buys more spot than their share."""
    spot_shares = scenario.snapshot.cluster.spot_shares
    pools = {node.pool for node in plan.launch if node.pool in spot_shares and node.offerings[0].capacity_type == SPOT}
    splits = {pool: split_of(scenario, pool, plan.launch) for pool in sorted(pools)}
    return {
        pool: spot_shares[pool].max_spot(each.total)
        for pool, each in splits.items()
        if each.excess(spot_shares[pool]) > 0
    }


def _with_static_nodes(scenario: Scenario, options_cache: OptionsCache, plan: Plan) -> Plan:
    """Makes up each static pool's number, with nodes that are planned for one stand-in each."""
    snapshot, stand_ins = scenario.snapshot, list[Pod]()
    for pool in snapshot.pools:
        status = snapshot.pool_statuses[pool.name]
        if not (status.target_nodes and status.may_launch):
            continue
        lacking = (
            status.target_nodes - len(scenario.nodes_in(pool.name)) - sum(n.pool == pool.name for n in plan.launch)
        )
        template = headroom.PodTemplate(headroom.shape_in(pool.name, _A_NODE_EACH, pool.taints))
        stand_ins += headroom.placeholders("", pool.name, template, min(lacking, headroom.MAX_PLACEHOLDERS))
    if not stand_ins:
        return plan
    extra = _within_spot_shares(new_nodes_only(apply_plan(scenario, plan, stand_ins)), options_cache)
    nodes = tuple(replace(node, pods=()) for node in extra.launch)
    warnings = {
        f"the static pool {each.pod.owner_name} lacks nodes: {each.pools[each.pod.owner_name]}"
        for each in extra.unschedulable
    }
    return (
        merge_plans(scenario, plan, Plan(nodes, lower_bound=extra.lower_bound, warnings=tuple(sorted(warnings))))
        or plan
    )


def _asking(scenario: Scenario, pods: list[Pod]) -> Scenario:
    return dataclasses.replace(scenario, pods_to_schedule=pods, known_nodes=scenario.state_nodes)
