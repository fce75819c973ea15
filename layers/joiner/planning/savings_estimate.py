"""The estimate behind `joiner savings`: every node that nothing blocks, packed afresh in one plan.

This is the fleet that repeated consolidation heads for.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from joiner.model.config.node_pool import DisruptionBudget
from joiner.model.plan import BlockCode, Blocker, Plan
from joiner.model.records.reasons import Reason
from joiner.model.scenario import Scenario, scenario_of
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.blockers import Blockers, no_room_blockers
from joiner.planning.disruption.candidates import Candidate, candidates_of
from joiner.planning.disruption.methods.savings import evaluate
from joiner.planning.disruption.what_if import WhatIf
from joiner.planning.scheduling.pool_options import OptionsCache
from joiner.planning.validation.launches import validate_launches


@dataclass(frozen=True)
class Repacking:
    """The cluster as it would be after one fresh plan."""

    nodes: list[Candidate]
    staying: dict[Candidate, Blocker]
    plan: Plan  # for the pods of the nodes that do not stay
    lower_bound: float  # dollars an hour, if there were no limits and no blockers
    pods_left_out: int  # how many pods the bound leaves out, because no pool could hold them


def repack(snapshot: Snapshot) -> Repacking:
    """Returns the plan that replaces every node which could be consolidated, and why each other node stays."""
    nodes = candidates_of(snapshot)
    # Nodes that have no price, such as Fargate's, keep their pods and get no more.
    unpriced = {node.name for node in snapshot.nodes} - {candidate.node.name for candidate in nodes}
    blockers = Blockers(snapshot)
    staying = {candidate: blocker for candidate in nodes if (blocker := _lasting_blocker(blockers, candidate))}

    what_if = _what_if(snapshot)
    while True:
        group = [candidate for candidate in nodes if candidate not in staying]
        scenario, plan = what_if.without(group, closed=unpriced)
        no_room = no_room_blockers(plan)
        if not no_room:
            break
        staying |= {candidate: no_room[candidate.node.name] for candidate in group if candidate.node.name in no_room}
    validate_launches(scenario, plan)

    in_use = [candidate for candidate in group if candidate.workload_pods]
    if in_use and not _pays(in_use, scenario, plan):  # the empty nodes go in any case
        staying |= dict.fromkeys(in_use, Blocker(BlockCode.NO_SAVING, "repacking would save too little"))
        plan = Plan()

    unconstrained = _what_if(_without_limits(snapshot)).without(nodes, closed=unpriced).plan
    return Repacking(nodes, staying, plan, unconstrained.lower_bound or 0, len(unconstrained.unschedulable))


def _what_if(snapshot: Snapshot) -> WhatIf:
    return WhatIf(scenario_of(snapshot), OptionsCache(snapshot), Plan())


def _without_limits(snapshot: Snapshot) -> Snapshot:
    return replace(
        snapshot,
        cluster=replace(snapshot.cluster, limits={}, pool_limits={}),
        pools=tuple(replace(pool, limits={}, replicas=None) for pool in snapshot.pools),
    )


def _lasting_blocker(blockers: Blockers, candidate: Candidate) -> Blocker | None:
    """Returns what keeps the node from consolidation. A budget counts only if it never allows the removal."""
    pool = candidate.pool
    if candidate.workload_pods:
        reason, blocker = Reason.UNDERUTILIZED, blockers.for_consolidation(candidate)
    else:
        reason, blocker = Reason.EMPTY, blockers.for_emptiness(candidate)

    if blocker is None:
        if pool and any(_never_allows(budget, reason) for budget in pool.budgets):
            return Blocker(BlockCode.BUDGET, f"a budget of pool {pool.name} never allows it")
        return None
    if blocker.code is not BlockCode.NOT_EMPTY:
        return blocker
    if pool and pool.consolidation_policy == "WhenEmpty":
        return Blocker(blocker.code, f"pool {pool.name} has consolidationPolicy: WhenEmpty")
    return None  # its pods are all shutting down


def _never_allows(budget: DisruptionBudget, reason: Reason) -> bool:
    is_zero = int(budget.nodes.removesuffix("%")) == 0
    applies = not budget.reasons or reason.rules.budget in budget.reasons
    return is_zero and applies and not budget.schedule


def _pays(group: list[Candidate], scenario: Scenario, plan: Plan) -> bool:
    """Whether the repacking passes the test of a real consolidation. The choice of spot types is not judged."""
    eviction_cost = sum(node.thresholds.saving_per_pod * len(node.workload_pods) for node in group)
    option = evaluate(group, scenario, plan, eviction_cost, best_so_far=None)
    return not isinstance(option, Blocker) or option.code is BlockCode.FEW_SPOT_TYPES
