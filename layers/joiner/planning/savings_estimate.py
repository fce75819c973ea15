"""The estimate behind `joiner savings` and `joiner diff`: every node that nothing blocks, packed afresh in one plan.

This is the fleet that drift and repeated consolidation head for.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from joiner.model.config.node_pool import DisruptionBudget
from joiner.model.plan import BlockCode, Blocker, Plan, Removal, UnschedulablePod
from joiner.model.records.reasons import Reason
from joiner.model.scenario import Scenario, scenario_of
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.blockers import Blockers, no_room_blockers
from joiner.planning.disruption.candidates import Candidate, candidates_of
from joiner.planning.disruption.methods.savings import evaluate
from joiner.planning.disruption.what_if import WhatIf
from joiner.planning.scheduling.pool_options import OptionsCache
from joiner.planning.validation.launches import validate_launches


class _Replacement(NamedTuple):
    """A plan for the pods of a group of nodes."""

    group: list[Candidate]
    no_room: dict[Candidate, Blocker]  # the nodes that had to be left out of the group
    scenario: Scenario
    plan: Plan


@dataclass(frozen=True)
class Repacking:
    """The cluster as it would be after one fresh plan."""

    nodes: list[Candidate]
    staying: dict[Candidate, Blocker]
    plan: Plan  # for the pods of the nodes that do not stay
    lower_bound: float  # dollars an hour, if there were no limits and no blockers
    pods_left_out: int  # how many pods the bound leaves out, because no pool could hold them

    @property
    def hourly_cost(self) -> float:
        """The price of the nodes that stay, and of the new ones."""
        staying = sum(candidate.claim.offering.price for candidate in self.staying if candidate.claim.offering)
        return staying + self.plan.hourly_cost


def repack(snapshot: Snapshot, due: Mapping[str, Removal], spares_jobs: bool = True) -> Repacking:
    """Returns the plan that replaces every node which could be consolidated, and why each other node stays.

    The nodes in `due`, by name, are replaced whatever that costs. `spares_jobs` keeps any other node that runs a Job.
    """
    nodes = candidates_of(snapshot)
    # Nodes that have no price, such as Fargate's, keep their pods and get no more.
    closed = {node.name for node in snapshot.nodes} - {candidate.node.name for candidate in nodes} | due.keys()
    blockers = Blockers(snapshot)
    staying = {}
    for candidate in nodes:
        if cause := due.get(candidate.node.name):
            blocker = blockers.for_replacement(candidate, cause) or _budget_blocker(candidate, cause.reason)
        else:
            blocker = _lasting_blocker(blockers, candidate) or (_running_job(candidate) if spares_jobs else None)
        if blocker:
            staying[candidate] = blocker

    what_if = _what_if(snapshot)
    # First the nodes that go in any case, and then those together with all the others.
    unblocked = [candidate for candidate in nodes if candidate not in staying]
    certain = [candidate for candidate in unblocked if not candidate.workload_pods or candidate.node.name in due]
    optional = [candidate for candidate in unblocked if candidate.workload_pods and candidate.node.name not in due]
    least = _replace(what_if, certain, closed, due)
    most = _replace(what_if, least.group + optional, closed, due) if optional else least
    if _pays(least, most):
        chosen = most
    else:
        chosen = least
        staying |= dict.fromkeys(optional, Blocker(BlockCode.NO_SAVING, "repacking would save too little"))
    leaving = set(chosen.group)
    staying |= {node: blocker for node, blocker in (most.no_room | least.no_room).items() if node not in leaving}

    unconstrained = _what_if(_without_limits(snapshot)).without(nodes, closed=closed).plan
    return Repacking(nodes, staying, chosen.plan, unconstrained.lower_bound or 0, len(unconstrained.unschedulable))


def unschedulable_without_nodes(snapshot: Snapshot) -> list[UnschedulablePod]:
    """Returns the pods that would get no node if all of Joiner's nodes went."""
    return _what_if(snapshot).without(candidates_of(snapshot)).plan.unschedulable_pods


def _replace(
    what_if: WhatIf, group: list[Candidate], closed: Collection[str], due: Mapping[str, Removal]
) -> _Replacement:
    """Plans for the group's pods. A node stays if one of them fits nowhere, unless it is due to go regardless."""
    regardless = {name for name, cause in due.items() if cause.reason.rules.ignores_unschedulable}
    no_room: dict[Candidate, Blocker] = {}
    while True:
        scenario, plan = what_if.without(group, closed=closed)
        blockers = {name: blocker for name, blocker in no_room_blockers(plan).items() if name not in regardless}
        if not blockers:
            validate_launches(scenario, plan)
            return _Replacement(group, no_room, scenario, plan)
        no_room |= {candidate: blockers[candidate.node.name] for candidate in group if candidate.node.name in blockers}
        group = [candidate for candidate in group if candidate not in no_room]


def _what_if(snapshot: Snapshot) -> WhatIf:
    return WhatIf(scenario_of(snapshot), OptionsCache(snapshot), Plan())


def _without_limits(snapshot: Snapshot) -> Snapshot:
    return replace(
        snapshot,
        cluster=replace(snapshot.cluster, limits={}, pool_limits={}),
        pools=tuple(replace(pool, limits={}, replicas=None) for pool in snapshot.pools),
    )


def _lasting_blocker(blockers: Blockers, candidate: Candidate) -> Blocker | None:
    """Returns what keeps the node from consolidation."""
    pool = candidate.pool
    if candidate.workload_pods:
        reason, blocker = Reason.UNDERUTILIZED, blockers.for_consolidation(candidate)
    else:
        reason, blocker = Reason.EMPTY, blockers.for_emptiness(candidate)

    if blocker is None:
        return _budget_blocker(candidate, reason)
    if blocker.code is not BlockCode.NOT_EMPTY:
        return blocker
    if pool and pool.consolidation_policy == "WhenEmpty":
        return Blocker(blocker.code, f"pool {pool.name} has consolidationPolicy: WhenEmpty")
    return None  # its pods are all shutting down


def _running_job(candidate: Candidate) -> Blocker | None:
    if any(pod.owner_kind == "Job" and pod.is_running_workload for pod in candidate.workload_pods):
        return Blocker(BlockCode.RUNNING_JOB, "it runs a Job's pod, which would have to start again")
    return None


def _budget_blocker(candidate: Candidate, reason: Reason) -> Blocker | None:
    """A budget counts only if it never allows the removal."""
    pool = candidate.pool
    if pool and any(_never_allows(budget, reason) for budget in pool.budgets):
        return Blocker(BlockCode.BUDGET, f"a budget of pool {pool.name} never allows it")
    return None


def _never_allows(budget: DisruptionBudget, reason: Reason) -> bool:
    is_zero = int(budget.nodes.removesuffix("%")) == 0
    applies = not budget.reasons or reason.rules.budget in budget.reasons
    return is_zero and applies and not budget.schedule


def _pays(least: _Replacement, most: _Replacement) -> bool:
    """Whether replacing the further nodes of `most` saves enough. The choice of spot types is not judged."""
    certain = set(least.group)
    further = [node for node in most.group if node not in certain]
    if not further or not certain.issubset(most.group):
        return False
    eviction_cost = sum(node.thresholds.saving_per_pod * len(node.workload_pods) for node in further)
    if any(node.workload_pods for node in certain):
        extra_cost = sum(node.offerings[0].cost for node in most.plan.launch)
        extra_cost -= sum(node.offerings[0].cost for node in least.plan.launch)
        return sum(node.cost for node in further) - extra_cost > eviction_cost
    option = evaluate(further, most.scenario, most.plan, eviction_cost, best_so_far=None)  # as for a real consolidation
    return not isinstance(option, Blocker) or option.code is BlockCode.FEW_SPOT_TYPES
