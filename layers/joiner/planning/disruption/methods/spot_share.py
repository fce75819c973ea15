"""Bringing a pool back to its spot share and on-demand floor, after a fallback or as nodes have left."""

from collections.abc import Iterator, Sequence

from joiner.model.ec2.catalog import ON_DEMAND, SPOT
from joiner.model.k8s.quantities import CPU
from joiner.model.plan import Move, Plan, Removal
from joiner.model.records.node_claims import ClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.scenario import Scene
from joiner.planning.disruption import rescheduling
from joiner.planning.disruption.budgets import Budgets
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.methods.savings import saving_of
from joiner.planning.disruption.what_if import Trials
from joiner.planning.scheduling.spot_split import split_of
from joiner.planning.validation.launches import checked

_SINGLES = 4
_TURN_SECONDS = 60


def worsened_pool(before: Scene, scene: Scene, plan: Plan) -> str | None:
    """One that a move would take over its share, or further over."""
    for pool, mix in scene.snapshot.cluster.mixes.items():
        if split_of(scene, pool, plan.launch).excess(mix) > max(split_of(before, pool).excess(mix), 0):
            return pool
    return None


def restore(
    trials: Trials, budgets: Budgets, pool: str, free: Sequence[Candidate]
) -> tuple[list[Candidate], Scene, Move] | None:
    """`free` are the pool's nodes that nothing holds. Only when the pool is still is its split known."""
    snapshot, before = trials.snapshot, trials.scene
    own = (claim for claim in snapshot.state.claims if claim.pool == pool)
    if any(claim.phase is not ClaimPhase.READY or claim.instance_id in snapshot.leaving for claim in own):
        return None
    mix, split = snapshot.cluster.mixes[pool], split_of(before, pool)
    excess = split.excess(mix)
    if excess <= 0 and mix.spot_percent is None:
        return None
    market = SPOT if excess > 0 else ON_DEMAND
    wrong = [each for each in free if each.claim.offering and each.claim.offering.capacity_type == market]
    # Moving the pods to other spot nodes would restore no floor.
    closed = {c.node for c in snapshot.state.claims if excess > 0 and c.offering and c.offering.capacity_type == SPOT}
    for group in _groups(wrong, abs(excess), budgets, snapshot.now) if excess else ():
        scene, plan = trials.without(group, closed)
        then = split_of(scene, pool, plan.launch)
        if excess > 0:
            is_better = then.excess(mix) < excess
        else:
            is_better = then.spot > split.spot and saving_of(group, scene, plan) > 0
        is_better = is_better and not (plan.unschedulable or worsened_pool(before, scene, plan))
        if is_better and not rescheduling.stranded(scene, plan, trials.hosts_of(group)):
            detail = (
                f"pool {pool} has {split.spot / 1000:g} of {split.total / 1000:g} vCPUs on spot, "
                f"and is to have up to {mix.most_spot(split.total) / 1000:g}"
            )
            removals = tuple(Removal(each.node.name, each.claim.id, Reason.SPOT_SHARE, detail) for each in group)
            return group, scene, Move(removals, checked(scene, plan))
    return None


def _groups(nodes: list[Candidate], gap: int, budgets: Budgets, now: float) -> Iterator[list[Candidate]]:
    """As many as the gap takes, and then single nodes, which take turns in case some cannot move."""
    nodes = sorted(nodes, key=lambda each: (each.claim.charge.get(CPU, 0) > gap, each.disruption_cost, each.claim.id))
    group = []
    for each in budgets.admitted(nodes, Reason.SPOT_SHARE):
        if (size := each.claim.charge.get(CPU, 0)) <= gap:
            group.append(each)
            gap -= size
    if len(group) > 1:
        yield group
    turn = int(now // _TURN_SECONDS) * _SINGLES % len(nodes) if len(nodes) > _SINGLES else 0
    for each in (nodes[turn:] + nodes[:turn])[:_SINGLES]:
        if budgets.admitted([each], Reason.SPOT_SHARE):
            yield [each]
