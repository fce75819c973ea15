"""The spot share method: replaces nodes to bring a pool back to its spot share and its on-demand floor.

A pool gets too little spot when launches fall back to on-demand, and too much when on-demand nodes leave.
"""

from collections.abc import Iterator, Sequence

from joiner.model.ec2.catalog import ON_DEMAND, SPOT
from joiner.model.k8s.quantities import CPU
from joiner.model.plan import Command, Plan
from joiner.model.records.reasons import Reason
from joiner.model.scenario import Scenario
from joiner.planning.disruption import rescheduling
from joiner.planning.disruption.candidates import Candidate, is_pool_changing
from joiner.planning.disruption.methods.savings import saving_of
from joiner.planning.disruption.selection_state import Selection
from joiner.planning.scheduling.spot_split import spot_split_of

_MAX_SINGLE_NODES = 4  # tried in one plan
_ROTATION_SECONDS = 60


def restore_spot_shares(selection: Selection) -> list[Command]:
    """Returns at most one command for each pool that has a spot share."""
    commands = []
    for pool in selection.snapshot.cluster.spot_shares:
        # While nodes are joining or leaving, the pool's split is not known.
        if not is_pool_changing(selection.snapshot, pool) and (command := _restore(selection, pool)):
            commands.append(command)
    return commands


def worsened_pool(before: Scenario, after: Scenario, plan: Plan) -> str | None:
    """Returns a pool that the plan would take over its spot share, or further over it."""
    for pool, share in after.snapshot.cluster.spot_shares.items():
        excess_before = max(spot_split_of(before, pool).excess(share), 0)
        if spot_split_of(after, pool, plan.launch).excess(share) > excess_before:
            return pool
    return None


def _restore(selection: Selection, pool: str) -> Command | None:
    snapshot, what_if = selection.snapshot, selection.what_if
    replaceable = _replaceable_nodes(selection, pool)
    if not replaceable:
        return None
    share = snapshot.cluster.spot_shares[pool]
    split = spot_split_of(what_if.scenario, pool)
    excess = split.excess(share)
    has_too_much_spot = excess > 0
    has_too_little_spot = excess < 0 and share.spot_percent is not None  # a floor alone asks for no spot
    if not (has_too_much_spot or has_too_little_spot):
        return None

    surplus_type = SPOT if has_too_much_spot else ON_DEMAND
    surplus = [
        node for node in replaceable if node.claim.offering and node.claim.offering.capacity_type == surplus_type
    ]
    closed = set()
    if has_too_much_spot:  # moving the pods to other spot nodes would put nothing right
        closed = {
            claim.node for claim in snapshot.state.claims if claim.offering and claim.offering.capacity_type == SPOT
        }

    for group in _groups_to_try(selection, surplus, abs(excess)):
        scenario, plan = what_if.without(group, closed)
        new_split = spot_split_of(scenario, pool, plan.launch)
        if has_too_much_spot:
            is_better = new_split.excess(share) < excess
        else:
            is_better = new_split.spot > split.spot and saving_of(group, scenario, plan) > 0
        if not is_better or plan.unschedulable or worsened_pool(what_if.scenario, scenario, plan):
            continue
        if rescheduling.left_pending(scenario, plan, what_if.state_nodes_of(group)):
            continue
        detail = (
            f"pool {pool} has {split.spot / 1000:g} of {split.total / 1000:g} vCPUs on spot, "
            f"and is to have up to {share.max_spot(split.total) / 1000:g}"
        )
        return selection.accept([node.removal(Reason.SPOT_SHARE, detail) for node in group], scenario, plan)
    return None


def _replaceable_nodes(selection: Selection, pool: str) -> list[Candidate]:
    """Returns the pool's Ready nodes that nothing blocks. Empty nodes are left to emptiness, but in a static pool."""
    return [
        node
        for node in selection.eligible_without_cause()
        if node.claim.pool == pool
        and node.node.ready
        and (node.workload_pods or node.pool_status.is_static)
        and not selection.blockers.for_spot_share(node)
    ]


def _groups_to_try(selection: Selection, nodes: Sequence[Candidate], gap: int) -> Iterator[list[Candidate]]:
    """Yields as many nodes as fit in `gap` millicores, and then a few single nodes.

    The single nodes rotate from minute to minute, in case the first ones cannot be replaced.
    """

    def millicores(node: Candidate) -> int:
        return node.claim.limit_usage.get(CPU, 0)

    ranked = sorted(nodes, key=lambda node: (millicores(node) > gap, node.disruption_cost, node.claim.id))
    group = []
    remaining = gap
    for node in selection.budgets.allowed(ranked, Reason.SPOT_SHARE):
        if millicores(node) <= remaining:
            group.append(node)
            remaining -= millicores(node)
    if len(group) > 1:
        yield group

    if len(ranked) > _MAX_SINGLE_NODES:
        start = int(selection.snapshot.now // _ROTATION_SECONDS) * _MAX_SINGLE_NODES % len(ranked)
        ranked = ranked[start:] + ranked[:start]
    for node in ranked[:_MAX_SINGLE_NODES]:
        if selection.budgets.allowed([node], Reason.SPOT_SHARE):
            yield [node]
