"""The planner's entry points. Each is a pure function of a snapshot, and returns a validated plan.

`is_expired` is the time limit: once it returns True, searches settle for what they have found.
"""

import math
from collections.abc import Callable, Collection

from msgspec.structs import replace

from joiner.model.plan import Plan, UnschedulableCode, UnschedulablePod
from joiner.model.records.backoffs import BackOff, capacity_type_key
from joiner.model.scenario import Scenario, scenario_of
from joiner.model.snapshot import Snapshot
from joiner.planning.deadline import never
from joiner.planning.disruption.planned_moves import keeping_planned_moves
from joiner.planning.disruption.selection import select
from joiner.planning.disruption.what_if import WhatIf
from joiner.planning.provisioning.all_or_nothing import whole_gangs_only
from joiner.planning.provisioning.headroom import headroom_in_the_way, with_headroom_bound
from joiner.planning.provisioning.provisioner import provision
from joiner.planning.scheduling.dropping import without_pods
from joiner.planning.scheduling.pool_options import OptionsCache
from joiner.planning.validation.launches import find_faults

_FAILED_CHECK = "part of the plan failed validation, which is a bug in Joiner"


def plan_launches(
    snapshot: Snapshot, avoid: Collection[tuple[str, str]] = (), is_expired: Callable[[], bool] = never
) -> Plan:
    """Returns the nodes to launch for the pods that need one.

    `avoid` lists pairs of a pool and a capacity type, which are passed over if anything else can be launched.
    """
    if avoid:
        elsewhere = plan_launches(_with_backoff(snapshot, avoid), is_expired=is_expired)
        if elsewhere.launch:
            return elsewhere
    scenario = scenario_of(snapshot)
    options_cache = OptionsCache(snapshot, is_expired)
    launches = _launches(scenario, options_cache)
    return replace(launches, cut_short=options_cache.deadline.ran_out)


def plan(snapshot: Snapshot, shortlist: Collection[str] | None = None, is_expired: Callable[[], bool] = never) -> Plan:
    """Returns the nodes to launch, the nodes to disrupt, and why each other node stays.

    A `shortlist` of node names takes the place of the long search for a consolidation.
    """
    scenario = scenario_of(snapshot)
    options_cache = OptionsCache(snapshot, is_expired)
    launches = _launches(scenario, options_cache)

    # Disruption takes headroom to run where the plan has put it, so that headroom keeps a node as any pod does.
    released_nodes = headroom_in_the_way(scenario, options_cache, launches)
    scenario, rest = with_headroom_bound(scenario, launches, released_nodes)
    selected = select(WhatIf(scenario, options_cache, rest), shortlist)
    whole = replace(rest, commands=tuple(selected.commands), blocked=tuple(selected.blocked))

    # A node that leaves may have had headroom placed on it, but never a real pod.
    leaving = {removal.node for removal in whole.remove}
    place = tuple(placement for placement in launches.place if placement.node not in leaving)
    return replace(whole, place=place, cut_short=options_cache.deadline.ran_out)


def _launches(scenario: Scenario, options_cache: OptionsCache) -> Plan:
    launches = without_faults(scenario, provision(scenario, options_cache))
    return whole_gangs_only(scenario.snapshot, keeping_planned_moves(scenario, options_cache, launches))


def without_faults(scenario: Scenario, plan: Plan) -> Plan:
    """Returns a sound plan, in which the pods that broke a rule are unschedulable and the others keep their nodes.

    The loop ends, because each round takes a pod or a node out of the plan, or adds a pod that was missing.
    """
    while faults := find_faults(scenario, plan):
        messages = {key: fault.message for fault in faults for key in fault.pod_keys}
        messages |= {pod.key: fault.message for fault in faults for node in fault.nodes for pod in node.pods}
        entries = [
            UnschedulablePod(pod, UnschedulableCode.UNSUPPORTED, f"{_FAILED_CHECK}: {messages[pod.key]}", {})
            for pod in scenario.pods_to_schedule
            if pod.key in messages
        ]
        faulty_nodes = {id(node) for fault in faults for node in fault.nodes}
        launch = tuple(node for node in plan.launch if id(node) not in faulty_nodes)
        warnings = (*plan.warnings, f"{_FAILED_CHECK}: {faults[0].message}")
        plan = without_pods(replace(plan, launch=launch, warnings=warnings), messages, entries)
    return plan


def _with_backoff(snapshot: Snapshot, avoid: Collection[tuple[str, str]]) -> Snapshot:
    keys = tuple(capacity_type_key(capacity_type, pool) for pool, capacity_type in avoid)
    backoff = BackOff(id="", keys=keys, reason="it has just been refused", until=math.inf)
    return replace(snapshot, state=replace(snapshot.state, backoffs=(*snapshot.state.backoffs, backoff)))
