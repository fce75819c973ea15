"""Bringing a pool back to its spot share and on-demand floor, after a fallback or as nodes have left."""

from collections.abc import Iterator, Sequence

from joiner.model.ec2.catalog import ON_DEMAND, SPOT
from joiner.model.k8s.quantities import CPU
from joiner.model.plan import Command, Plan, Removal
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.scenario import Scenario
from joiner.planning.disruption import rescheduling
from joiner.planning.disruption.budgets import Budgets
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.methods.savings import saving_of
from joiner.planning.disruption.what_if import WhatIf
from joiner.planning.scheduling.spot_split import split_of
from joiner.planning.validation.launches import validate_launches

_SINGLES = 4
_TURN_SECONDS = 60


def worsened_pool(before: Scenario, scenario: Scenario, plan: Plan) -> str | None:
    """One that a move would take over its share, or further over."""
    for pool, share in scenario.snapshot.cluster.spot_shares.items():
        if split_of(scenario, pool, plan.launch).excess(share) > max(split_of(before, pool).excess(share), 0):
            return pool
    return None


def restore(
    what_if: WhatIf, budgets: Budgets, pool: str, free: Sequence[Candidate]
) -> tuple[list[Candidate], Scenario, Command] | None:
    """`free` are the pool's nodes that nothing holds. Only when the pool is still is its split known."""
    snapshot, before = what_if.snapshot, what_if.scenario
    own = (claim for claim in snapshot.state.claims if claim.pool == pool)
    if any(claim.phase is not NodeClaimPhase.READY or claim.instance_id in snapshot.leaving for claim in own):
        return None
    share, split = snapshot.cluster.spot_shares[pool], split_of(before, pool)
    excess = split.excess(share)
    if excess <= 0 and share.spot_percent is None:
        return None
    market = SPOT if excess > 0 else ON_DEMAND
    wrong = [each for each in free if each.claim.offering and each.claim.offering.capacity_type == market]
    # Moving the pods to other spot nodes would restore no floor.
    closed = {c.node for c in snapshot.state.claims if excess > 0 and c.offering and c.offering.capacity_type == SPOT}
    for group in _groups(wrong, abs(excess), budgets, snapshot.now) if excess else ():
        scenario, plan = what_if.without(group, closed)
        then = split_of(scenario, pool, plan.launch)
        if excess > 0:
            is_better = then.excess(share) < excess
        else:
            is_better = then.spot > split.spot and saving_of(group, scenario, plan) > 0
        is_better = is_better and not (plan.unschedulable or worsened_pool(before, scenario, plan))
        if is_better and not rescheduling.left_pending(scenario, plan, what_if.hosts_of(group)):
            detail = (
                f"pool {pool} has {split.spot / 1000:g} of {split.total / 1000:g} vCPUs on spot, "
                f"and is to have up to {share.max_spot(split.total) / 1000:g}"
            )
            removals = tuple(Removal(each.node.name, each.claim.id, Reason.SPOT_SHARE, detail) for each in group)
            return group, scenario, Command(removals, validate_launches(scenario, plan))
    return None


def _groups(nodes: list[Candidate], gap: int, budgets: Budgets, now: float) -> Iterator[list[Candidate]]:
    """As many as the gap takes, and then single nodes, which take turns in case some cannot move."""
    nodes = sorted(
        nodes, key=lambda each: (each.claim.limit_usage.get(CPU, 0) > gap, each.disruption_cost, each.claim.id)
    )
    group = []
    for each in budgets.admitted(nodes, Reason.SPOT_SHARE):
        if (size := each.claim.limit_usage.get(CPU, 0)) <= gap:
            group.append(each)
            gap -= size
    if len(group) > 1:
        yield group
    turn = int(now // _TURN_SECONDS) * _SINGLES % len(nodes) if len(nodes) > _SINGLES else 0
    for each in (nodes[turn:] + nodes[:turn])[:_SINGLES]:
        if budgets.admitted([each], Reason.SPOT_SHARE):
            yield [each]
