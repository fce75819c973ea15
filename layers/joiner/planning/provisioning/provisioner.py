"""Provisioning's entry point: the scheduler, wrapped in the provisioning policies."""

from functools import partial

from joiner.model.plan import Plan
from joiner.model.scenario import Scenario
from joiner.planning.deadline import Deadline
from joiner.planning.provisioning.policy import Policy, Solve
from joiner.planning.provisioning.priority import priority
from joiner.planning.provisioning.spot_share import spot_share
from joiner.planning.provisioning.static_pools import static_pools
from joiner.planning.scheduling import scheduler
from joiner.planning.scheduling.pool_options import OptionsCache

# Outermost first: every plan that a policy asks for already keeps to the policies after it.
POLICIES: tuple[Policy, ...] = (static_pools, priority, spot_share)


def provision(scenario: Scenario, options_cache: OptionsCache) -> Plan:
    """Returns the nodes to launch for the scenario's pods, and the placements on existing nodes."""
    solve: Solve = partial(scheduler.solve, options_cache=options_cache)
    for policy in reversed(POLICIES):
        solve = _wrap(policy, solve, options_cache.deadline)
    return solve(scenario)


def _wrap(policy: Policy, solve: Solve, deadline: Deadline) -> Solve:
    return lambda scenario: policy(scenario, solve, deadline)
