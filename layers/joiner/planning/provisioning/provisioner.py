"""Provisioning's entry point: the scheduler, wrapped in the provisioning policies."""

from functools import partial

from joiner.model.plan import Plan
from joiner.model.scenario import Scenario
from joiner.planning.deadline import Deadline
from joiner.planning.provisioning.all_or_nothing import all_or_nothing
from joiner.planning.provisioning.first_available import first_available
from joiner.planning.provisioning.policy import Policy, Solve
from joiner.planning.provisioning.priority import priority
from joiner.planning.provisioning.shared_claims import shared_claims
from joiner.planning.provisioning.spot_share import spot_share
from joiner.planning.provisioning.static_pools import static_pools
from joiner.planning.scheduling import scheduler
from joiner.planning.scheduling.pool_options import OptionsCache

# Outermost first: every plan that a policy asks for already keeps to the policies after it.
POLICIES: tuple[Policy, ...] = (static_pools, priority, all_or_nothing, first_available, shared_claims, spot_share)


def provision(scenario: Scenario, options_cache: OptionsCache) -> Plan:
    """Returns the nodes to launch for the scenario's pods, and the placements on existing nodes."""
    solve: Solve = partial(_schedule, options_cache)
    for policy in reversed(POLICIES):
        solve = _wrap(policy, solve, options_cache.deadline)
    return solve(scenario)


def _schedule(options_cache: OptionsCache, scenario: Scenario) -> Plan:
    return scheduler.solve(scenario, options_cache.for_gang(scenario.gang))


def _wrap(policy: Policy, solve: Solve, deadline: Deadline) -> Solve:
    return lambda scenario: policy(scenario, solve, deadline)
