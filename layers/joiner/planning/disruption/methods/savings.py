"""Whether moving a group's pods is worth it, whichever offering EC2 picks for each replacement."""

from dataclasses import dataclass
from itertools import chain

from msgspec.structs import replace

from joiner.model.config.pricing import coverage
from joiner.model.ec2.catalog import SPOT
from joiner.model.plan import BlockCode, NewNode, Plan, Removal
from joiner.model.records.reasons import Reason
from joiner.model.scenario import Scenario
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.blockers import Why
from joiner.planning.disruption.candidates import Candidate, candidates_of
from joiner.planning.scheduling.new_nodes import MIN_SPOT_OFFERINGS
from joiner.planning.scheduling.offerings import node_cost
from joiner.planning.simulation.node_labels import PossibleLabels

_MARGIN = 0.02  # of what is bought, so that a small change in spot prices moves nothing
_BALANCED_SCORE = 0.5
_TRIFLE = 1e-9


@dataclass(frozen=True)
class ConsolidationOption:
    group: list[Candidate]
    scenario: Scenario
    plan: Plan
    saving: float  # dollars an hour
    required: float  # the least that would pay for the evictions

    @property
    def gain(self) -> float:
        return self.saving - self.required

    def removals(self) -> tuple[Removal, ...]:
        others, new = len(self.group) - 1, len(self.plan.launch)
        who = f"the pods of it and {others} other node{'s' * (others > 1)}" if others else "its pods"
        where = f"with {new} new node{'s' * (new > 1)}" if new else "on the nodes that stay"
        detail = f"{who} fit {where}, which saves ${self.saving:.4f}/h"
        return tuple(Removal(each.node.name, each.claim.id, Reason.UNDERUTILIZED, detail) for each in self.group)


def evaluate(
    group: list[Candidate], scenario: Scenario, plan: Plan, beside: ConsolidationOption | None
) -> ConsolidationOption | Why:
    """It has to gain more than the best so far, so that each node pays for its own evictions."""
    snapshot = scenario.snapshot
    bought, saving = _bought(snapshot, plan), saving_of(group, scenario, plan)
    required = sum(each.thresholds.saving_per_pod * len(each.workload_pods) for each in group) + _MARGIN * bought
    more, harder = saving - (beside.saving if beside else 0), required - (beside.required if beside else 0)
    if more <= harder + _TRIFLE:
        if more <= _TRIFLE:
            return BlockCode.NO_SAVING, "nothing cheaper holds its pods"
        return (
            BlockCode.NO_SAVING,
            f"moving its pods would save ${more:.4f}/h, and the minimum for them is ${harder:.4f}/h",
        )
    if why := _unbalanced(snapshot, group, saving):
        return why
    leeway = 1 + (saving - required) / (bought * (1 + _MARGIN) or 1)
    launch = tuple(_within(snapshot, node, leeway) for node in plan.launch)
    for before, after in zip(plan.launch, launch, strict=True):
        if why := _too_narrow(snapshot, before, after, from_spot=any(each.is_spot for each in group)):
            return why
    return ConsolidationOption(group, scenario, replace(plan, launch=launch), saving, required)


def saving_of(group: list[Candidate], scenario: Scenario, plan: Plan) -> float:
    """A commitment that the group frees is a loss, unless other nodes then take it up."""
    snapshot, own = scenario.snapshot, (each.claim.offering for each in group if each.claim.offering)
    before = coverage(snapshot.commitments, chain(scenario.offerings(), own), snapshot.catalog)
    return sum(each.cost for each in group) - (before.discount - scenario.coverage.discount) - _bought(snapshot, plan)


def _bought(snapshot: Snapshot, plan: Plan) -> float:
    return sum(_cost(snapshot, node, node.offerings[0].cost) for node in plan.launch)


def _cost(snapshot: Snapshot, node: NewNode, price: float) -> float:
    return price + node_cost(snapshot.node_templates[node.pool])


def _within(snapshot: Snapshot, node: NewNode, leeway: float) -> NewNode:
    ceiling = _cost(snapshot, node, node.offerings[0].cost) * leeway
    return replace(node, offerings=tuple(o for o in node.offerings if _cost(snapshot, node, o.cost) <= ceiling))


def _too_narrow(snapshot: Snapshot, before: NewNode, after: NewNode, from_spot: bool) -> Why | None:
    forms, planned, types = PossibleLabels(snapshot), before.offerings[0], snapshot.catalog.types
    for key, least in (
        snapshot.node_templates[after.pool].pool.min_values_per_launch.items() if not planned.reservation else ()
    ):
        if len({forms.of(after, each).get(key) for each in after.offerings}) < least:
            return BlockCode.NO_SAVING, f"the cheaper types span fewer than minValues of {key}"
    if from_spot and planned.capacity_type == SPOT:
        # The cheapest spot pool is often the next to be reclaimed. A narrow pool owes only the choice that it has.
        peers = sum(types[each.instance_type].vcpu <= types[planned.instance_type].vcpu for each in before.offerings)
        if len(after.offerings) < (least := min(peers, MIN_SPOT_OFFERINGS)):
            return BlockCode.FEW_SPOT_TYPES, (
                f"a spot replacement would be cheap enough in only {len(after.offerings)} of the {least} pairs "
                "of type and zone that EC2 should have to choose from"
            )
    return None


def _unbalanced(snapshot: Snapshot, group: list[Candidate], saving: float) -> Why | None:
    """Karpenter's Balanced policy: the share of a pool's cost that is saved, over the share that is disrupted."""
    for pool in {each.claim.pool for each in group if each.pool and each.pool.consolidation_policy == "Balanced"}:
        whole = [each for each in candidates_of(snapshot) if each.claim.pool == pool]
        part = [each for each in group if each.claim.pool == pool]
        saved = saving * sum(each.cost for each in part) / sum(each.cost for each in group)
        disrupted = sum(each.disruption_cost for each in part) / sum(each.disruption_cost for each in whole)
        if (score := saved / sum(each.cost for each in whole) / disrupted) < _BALANCED_SCORE:
            return BlockCode.NO_SAVING, f"the move scores {score:.2f}, and the Balanced policy needs {_BALANCED_SCORE}"
    return None
