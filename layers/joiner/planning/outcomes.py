"""A plan in brief, as a Decision event and a replay show it."""

from joiner.model.decisions import Decision, Outcome, Rerun
from joiner.model.plan import Plan
from joiner.model.snapshot import Snapshot
from joiner.planning import planner


def outcome_of(function: str, snapshot: Snapshot, plan: Plan) -> Outcome:
    """Consolidate acts only on a plan's moves, and provision only on the rest."""
    parts = [plan] if function == "provision" else [command.plan for command in plan.commands]
    bought = [(node.pool, node.offerings[0]) for part in parts for node in part.launch]
    prices = {claim.id: claim.offering.price for claim in snapshot.state.claims if claim.offering}
    return Outcome(
        launch=tuple(sorted(f"{pool} {o.instance_type} {o.zone} {o.capacity_type}" for pool, o in bought)),
        remove=tuple(sorted(f"{each.node} {each.reason}" for each in plan.remove)),
        unschedulable=sum(len(part.unschedulable) for part in parts),
        hourly_change=round(sum(o.price for _, o in bought) - sum(prices.get(r.claim, 0) for r in plan.remove), 6),
    )


def rerun(decision: Decision, snapshot: Snapshot) -> Rerun:
    """`snapshot` is the decision's own, or that with other pools."""
    if decision.function == "provision":
        plan = planner.plan_launches(snapshot)
    else:
        plan = planner.plan(snapshot, None if decision.searched else ())
    return Rerun(snapshot.now, decision.function, decision.outcome, outcome_of(decision.function, snapshot, plan))
