"""Whether consolidating a group of nodes pays, whichever offering EC2 picks for each replacement."""

from dataclasses import dataclass

from msgspec.structs import replace

from joiner.model.config.pricing import coverage
from joiner.model.ec2.catalog import SPOT, Offering
from joiner.model.plan import BlockCode, Blocker, NewNode, Plan, Removal
from joiner.model.records.reasons import Reason
from joiner.model.scenario import Scenario
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.candidates import Candidate, candidates_of
from joiner.planning.scheduling.alternative_offerings import MIN_SPOT_OFFERINGS
from joiner.planning.scheduling.offerings import node_cost
from joiner.planning.simulation.node_labels import PossibleLabels

_PRICE_MARGIN = 0.02  # of the replacements' cost, so that a small change in spot prices evicts nothing
_MIN_BALANCED_SCORE = 0.5
_EPSILON = 1e-9


@dataclass(frozen=True)
class ConsolidationOption:
    """A group of nodes that is worth removing, with the plan for its pods."""

    group: list[Candidate]
    scenario: Scenario
    plan: Plan
    saving: float  # dollars an hour
    required_saving: float  # the least that would pay for the evictions

    def removals(self) -> list[Removal]:
        others, new_nodes = len(self.group) - 1, len(self.plan.launch)
        who = f"the pods of it and {_count(others, 'other node')}" if others else "its pods"
        where = f"with {_count(new_nodes, 'new node')}" if new_nodes else "on the nodes that stay"
        detail = f"{who} fit {where}, which saves ${self.saving:.4f}/h"
        pools = {node.claim.pool for node in self.group} | {node.pool for node in self.plan.launch}
        if not pools.isdisjoint(self.scenario.snapshot.cluster.performance_pools):
            before = sum(node.claim.offering.price for node in self.group if node.claim.offering)
            detail += f" for equal CPU work; the price goes from ${before:.4f}/h to ${self.plan.hourly_cost:.4f}/h"
        return [candidate.removal(Reason.UNDERUTILIZED, detail) for candidate in self.group]


def evaluate(
    group: list[Candidate],
    scenario: Scenario,
    plan: Plan,
    eviction_cost: float,
    best_so_far: ConsolidationOption | None,
) -> ConsolidationOption | Blocker:
    """Returns the option of removing the group, or why that does not pay.

    It has to gain more than `best_so_far`, so that each node added to a group pays for its own evictions. The
    option's replacements keep only the offerings that are cheap enough for it to pay.
    """
    snapshot = scenario.snapshot
    launch_cost = _launch_cost(snapshot, plan)
    saving = saving_of(group, scenario, plan)
    required = eviction_cost + _PRICE_MARGIN * launch_cost

    extra_saving, extra_required = saving, required
    if best_so_far:
        extra_saving -= best_so_far.saving
        extra_required -= best_so_far.required_saving
    if extra_saving <= extra_required + _EPSILON:
        if extra_saving <= _EPSILON:
            return Blocker(BlockCode.NO_SAVING, "nothing cheaper holds its pods")
        message = (
            f"moving its pods would save ${extra_saving:.4f}/h, and the minimum for them is ${extra_required:.4f}/h"
        )
        return Blocker(BlockCode.NO_SAVING, message)
    if blocker := _balanced_policy_blocker(snapshot, group, saving):
        return blocker

    # Every replacement may cost this many times its planned offering, and the option still pays.
    price_leeway = 1 + (saving - required) / (launch_cost * (1 + _PRICE_MARGIN) or 1)
    replaces_spot = any(node.is_spot for node in group)
    launch = []
    for planned in plan.launch:
        narrowed = _with_offerings_within(snapshot, planned, price_leeway)
        if blocker := _min_values_blocker(snapshot, narrowed):
            return blocker
        if replaces_spot and (blocker := _spot_flexibility_blocker(snapshot, planned, narrowed)):
            return blocker
        launch.append(narrowed)
    return ConsolidationOption(group, scenario, replace(plan, launch=tuple(launch)), saving, required)


def saving_of(group: list[Candidate], scenario: Scenario, plan: Plan) -> float:
    """Returns the dollars an hour saved by removing the group and launching the plan's nodes.

    A commitment that the group leaves unused counts as a loss, unless other nodes take it up.
    """
    return sum(node.cost for node in group) - _lost_discount(group, scenario) - _launch_cost(scenario.snapshot, plan)


def _lost_discount(group: list[Candidate], scenario: Scenario) -> float:
    """Returns the commitments' discount that goes with the group. Each node's part is divided as its price is."""
    snapshot = scenario.snapshot
    offerings = list(scenario.offerings())
    discount = scenario.coverage.discount
    lost = 0.0
    for divisor in sorted({node.price_divisor for node in group}):
        offerings += [node.claim.offering for node in group if node.claim.offering and node.price_divisor == divisor]
        with_nodes = coverage(snapshot.commitments, offerings, snapshot.catalog).discount
        lost += (with_nodes - discount) / divisor
        discount = with_nodes
    return lost


def _launch_cost(snapshot: Snapshot, plan: Plan) -> float:
    return sum(_cost(snapshot, node, node.offerings[0]) for node in plan.launch)


def _cost(snapshot: Snapshot, node: NewNode, offering: Offering) -> float:
    return offering.cost + node_cost(snapshot.node_templates[node.pool])


def _with_offerings_within(snapshot: Snapshot, node: NewNode, price_leeway: float) -> NewNode:
    ceiling = _cost(snapshot, node, node.offerings[0]) * price_leeway
    offerings = tuple(offering for offering in node.offerings if _cost(snapshot, node, offering) <= ceiling)
    return replace(node, offerings=offerings)


def _min_values_blocker(snapshot: Snapshot, node: NewNode) -> Blocker | None:
    """Blocks a replacement whose offerings no longer meet its pool's minValues. A reservation is exempt."""
    if node.offerings[0].reservation or snapshot.cluster.relaxes_min_values:
        return None
    possible_labels = PossibleLabels(snapshot)
    for key, least in snapshot.node_templates[node.pool].pool.min_values_per_launch.items():
        values = {possible_labels.of(node, offering).get(key) for offering in node.offerings}
        if len(values) < least:
            return Blocker(BlockCode.NO_SAVING, f"the cheaper types span fewer than minValues of {key}")
    return None


def _spot_flexibility_blocker(snapshot: Snapshot, planned: NewNode, narrowed: NewNode) -> Blocker | None:
    """Blocks a spot-to-spot consolidation that leaves EC2 few offerings to choose from.

    The cheapest spot offering is often the next to be reclaimed. A narrow pool needs only as many offerings as it
    has of the planned size or smaller.
    """
    cheapest = planned.offerings[0]
    if cheapest.capacity_type != SPOT:
        return None
    types = snapshot.catalog.types
    planned_vcpu = types[cheapest.instance_type].vcpu
    no_larger = sum(types[offering.instance_type].vcpu <= planned_vcpu for offering in planned.offerings)
    required = min(no_larger, MIN_SPOT_OFFERINGS)
    if len(narrowed.offerings) >= required:
        return None
    message = (
        f"a spot replacement would be cheap enough in only {len(narrowed.offerings)} of the {required} pairs "
        "of type and zone that EC2 should have to choose from"
    )
    return Blocker(BlockCode.FEW_SPOT_TYPES, message)


def _balanced_policy_blocker(snapshot: Snapshot, group: list[Candidate], saving: float) -> Blocker | None:
    """Applies Karpenter's Balanced policy: the share of a pool's cost that is saved, over the share disrupted."""
    pools = {node.claim.pool for node in group if node.pool and node.pool.consolidation_policy == "Balanced"}
    for pool in pools:
        whole_pool = [node for node in candidates_of(snapshot) if node.claim.pool == pool]
        removed = [node for node in group if node.claim.pool == pool]
        pool_saving = saving * sum(node.cost for node in removed) / sum(node.cost for node in group)
        share_saved = pool_saving / sum(node.cost for node in whole_pool)
        share_disrupted = sum(node.disruption_cost for node in removed) / sum(
            node.disruption_cost for node in whole_pool
        )
        score = share_saved / share_disrupted
        if score < _MIN_BALANCED_SCORE:
            message = f"the move scores {score:.2f}, and the Balanced policy needs {_MIN_BALANCED_SCORE}"
            return Blocker(BlockCode.NO_SAVING, message)
    return None


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}s" if number > 1 else f"{number} {noun}"
