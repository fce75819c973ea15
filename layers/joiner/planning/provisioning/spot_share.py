"""The spot share policy: launches keep the spot part of a pool's vCPUs within the pool's share."""

import dataclasses

from msgspec.structs import replace

from joiner.model.ec2.catalog import SPOT
from joiner.model.plan import Plan
from joiner.model.scenario import Scenario
from joiner.planning.deadline import Deadline
from joiner.planning.provisioning.chaining import apply_plan, merge_plans
from joiner.planning.provisioning.policy import Solve
from joiner.planning.scheduling.spot_split import spot_split_of

_MAX_ROUNDS = 5  # in the last round, a pool that is still over its share may launch no spot at all


def spot_share(scenario: Scenario, solve: Solve, deadline: Deadline) -> Plan:
    """Plans, then plans again with spot vCPUs capped until each pool is within its spot share.

    The share is of the pool's size after the launches, so a cap can only be worked out from a plan. No pod waits for
    the share's sake: pods that the caps leave pending are planned without them. Once time is up, the next round is the
    last.
    """
    uncapped = solve(scenario)
    plan = uncapped
    caps: dict[str, int] = {}
    for round_number in range(1, _MAX_ROUNDS + 1):
        exceeded = _exceeded_caps(scenario, plan)
        if not exceeded:
            break
        is_last = round_number == _MAX_ROUNDS or deadline.is_expired()
        caps |= dict.fromkeys(exceeded, 0) if is_last else exceeded
        plan = solve(dataclasses.replace(scenario, state_nodes_override=scenario.state_nodes, spot_caps=caps))
        if is_last:
            break
    if plan is uncapped or not plan.unschedulable:
        return plan

    within_caps = replace(plan, unschedulable=())
    beyond_caps = solve(apply_plan(scenario, within_caps, [entry.pod for entry in plan.unschedulable]))
    if not beyond_caps.launch:
        return plan
    return merge_plans(scenario, within_caps, beyond_caps) or uncapped


def _exceeded_caps(scenario: Scenario, plan: Plan) -> dict[str, int]:
    """Returns the spot millicores allowed in each pool where the plan launches spot and ends up over the share."""
    shares = scenario.snapshot.cluster.spot_shares
    pools = {node.pool for node in plan.launch if node.pool in shares and node.offerings[0].capacity_type == SPOT}
    caps = {}
    for pool in sorted(pools):
        split = spot_split_of(scenario, pool, plan.launch)
        if split.excess(shares[pool]) > 0:
            caps[pool] = shares[pool].max_spot(split.total)
    return caps
