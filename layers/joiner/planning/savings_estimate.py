"""Where consolidation is headed: every node that nothing holds, packed afresh in one plan."""

from dataclasses import dataclass

from msgspec.structs import replace

from joiner.model.plan import BlockCode, Plan
from joiner.model.records.reasons import Reason
from joiner.model.scenario import Scenario, scenario_of
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.blockers import Blockers, Why
from joiner.planning.disruption.candidates import Candidate, candidates_of
from joiner.planning.disruption.methods.savings import evaluate
from joiner.planning.disruption.what_if import WhatIf
from joiner.planning.scheduling.pool_options import OptionsCache
from joiner.planning.validation.launches import validate_launches


@dataclass(frozen=True)
class Repacking:
    nodes: list[Candidate]
    staying: dict[Candidate, Why]
    plan: Plan  # for the pods of the others
    lower_bound: float  # with no limit, and if nothing held any node
    unbounded: int  # pods that it leaves out, as no pool could hold them


def repack(snapshot: Snapshot) -> Repacking:
    nodes = candidates_of(snapshot)
    blockers, options_cache, scenario = Blockers(snapshot), OptionsCache(snapshot), scenario_of(snapshot)
    # Nodes that have no price, such as Fargate's, keep their pods and get no more.
    unpriced = {node.name for node in snapshot.nodes} - {each.node.name for each in nodes}
    what_if = WhatIf(scenario, options_cache, Plan())
    staying = {each: why for each in nodes if (why := _held(blockers, each))}
    while True:
        group = [each for each in nodes if each not in staying]
        supposed, plan = what_if.without(group, closed=unpriced)
        if not (homeless := {each.pod.node: each for each in reversed(plan.unschedulable)}):
            break
        for each, stuck in ((each, homeless[each.node.name]) for each in group if each.node.name in homeless):
            staying[each] = BlockCode.NO_ROOM, f"{stuck.pod.key} has nowhere to go: {stuck.reason}"
    plan = validate_launches(supposed, plan)
    if not _pays(group, supposed, plan):
        staying |= {
            each: (BlockCode.NO_SAVING, "repacking would save too little") for each in group if each.workload_pods
        }
        plan = Plan()
    free = replace(
        snapshot,
        cluster=replace(snapshot.cluster, limits={}, pool_limits={}),
        pools=tuple(replace(each, limits={}, replicas=None) for each in snapshot.pools),
    )
    _, least = WhatIf(scenario_of(free), OptionsCache(free), Plan()).without(nodes, closed=unpriced)
    return Repacking(nodes, staying, plan, least.lower_bound or 0, len(least.unschedulable))


def _held(blockers: Blockers, each: Candidate) -> Why | None:
    if why := blockers.consolidation(each) if each.workload_pods else blockers.emptiness(each):
        if why[0] is BlockCode.NOT_EMPTY and each.pool and each.pool.consolidation_policy == "WhenEmpty":
            return why[0], f"pool {each.claim.pool} has consolidationPolicy: WhenEmpty"
        return None if why[0] is BlockCode.NOT_EMPTY else why  # its pods are all shutting down
    reason = Reason.UNDERUTILIZED if each.workload_pods else Reason.EMPTY
    for budget in each.pool.budgets if each.pool else ():
        if budget.nodes.rstrip("%").strip("0") == "" and not budget.schedule and reason in (budget.reasons or [reason]):
            return BlockCode.BUDGET, f"a budget of pool {each.claim.pool} never allows it"
    return None


def _pays(group: list[Candidate], scenario: Scenario, plan: Plan) -> bool:
    """By the rule for a real move, apart from the empty nodes, which go in any case."""
    used = [each for each in group if each.workload_pods]
    verdict = evaluate(used, scenario, plan, beside=None) if used else None
    return not isinstance(verdict, tuple) or verdict[0] is BlockCode.FEW_SPOT_TYPES
