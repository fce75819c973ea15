"""The planner's entry points: pure functions of a snapshot, whose results the checker has passed.

`is_expired` is the backstop: once it says yes, searches settle for what they have.
"""

import math
from collections.abc import Callable, Collection

from msgspec.structs import replace

from joiner.model.plan import Plan
from joiner.model.records.backoffs import BackOff, capacity_type_key
from joiner.model.scenario import scenario_of
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.selection import select
from joiner.planning.disruption.what_if import WhatIf
from joiner.planning.provisioning.chaining import with_headroom_bound
from joiner.planning.provisioning.provisioner import headroom_in_the_way, provision
from joiner.planning.scheduling.pool_options import OptionsCache
from joiner.planning.validation.launches import validate_launches
from joiner.planning.validation.removals import validate_removals


def plan_launches(
    snapshot: Snapshot, avoid: Collection[tuple[str, str]] = (), is_expired: Callable[[], bool] = bool
) -> Plan:
    """`avoid` are pairs of a pool and a capacity type, to be passed over if anything else can be bought."""
    if avoid:
        keys = tuple(capacity_type_key(capacity_type, pool) for pool, capacity_type in avoid)
        bar = BackOff(id="", keys=keys, reason="it has just been refused", until=math.inf)
        state = replace(snapshot.state, backoffs=(*snapshot.state.backoffs, bar))
        if (elsewhere := plan_launches(replace(snapshot, state=state), is_expired=is_expired)).launch:
            return elsewhere
    scenario, options_cache = scenario_of(snapshot), OptionsCache(snapshot, is_expired)
    return replace(
        validate_launches(scenario, provision(scenario, options_cache)), cut_short=options_cache.deadline.ran_out
    )


def plan(snapshot: Snapshot, shortlist: Collection[str] | None = None, is_expired: Callable[[], bool] = bool) -> Plan:
    """Launches and removals. A `shortlist` of nodes takes the place of the long search for a consolidation."""
    scenario, options_cache = scenario_of(snapshot), OptionsCache(snapshot, is_expired)
    launches = validate_launches(scenario, provision(scenario, options_cache))
    scenario, rest = with_headroom_bound(scenario, launches, headroom_in_the_way(scenario, options_cache, launches))
    moves, keep = select(WhatIf(scenario, options_cache, rest), shortlist)
    whole = validate_removals(scenario.snapshot, replace(rest, commands=tuple(moves), blocked=tuple(keep)))
    leaving = {each.node for each in whole.remove}  # which can have had headroom, and no other pod, placed on them
    place = tuple(each for each in launches.place if each.node not in leaving)
    return replace(whole, place=place, cut_short=options_cache.deadline.ran_out)
