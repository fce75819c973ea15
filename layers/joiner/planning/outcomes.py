"""A plan's outcome: the summary that a Decision event carries, and that a replay compares."""

from joiner.model.decisions import Decision, Outcome, ReplayReport
from joiner.model.plan import Plan
from joiner.model.snapshot import Snapshot
from joiner.planning import planner


def outcome_of(function: str, snapshot: Snapshot, plan: Plan) -> Outcome:
    """Returns what this Lambda does with the plan. Provision launches its nodes, and consolidate runs its commands."""
    plans = [plan] if function == "provision" else [command.plan for command in plan.commands]
    launches = []
    launch_prices = []
    for part in plans:
        for node in part.launch:
            offering = node.offerings[0]
            launches.append(f"{node.pool} {offering.instance_type} {offering.zone} {offering.capacity_type}")
            launch_prices.append(offering.price)

    price_by_claim = {claim.id: claim.offering.price for claim in snapshot.state.claims if claim.offering}
    removed_price = sum(price_by_claim.get(removal.claim, 0) for removal in plan.remove)
    return Outcome(
        launch=tuple(sorted(launches)),
        remove=tuple(sorted(f"{removal.node} {removal.reason}" for removal in plan.remove)),
        unschedulable=sum(len(part.unschedulable) for part in plans),
        hourly_change=round(sum(launch_prices) - removed_price, 6),
    )


def rerun(decision: Decision, snapshot: Snapshot) -> ReplayReport:
    """Plans a stored decision again. `snapshot` is the decision's own, or a copy of it with other pools."""
    if decision.function == "provision":
        plan = planner.plan_launches(snapshot)
    else:
        plan = planner.plan(snapshot, shortlist=None if decision.searched else ())
    return ReplayReport(
        snapshot.now, decision.function, decision.outcome, outcome_of(decision.function, snapshot, plan)
    )
