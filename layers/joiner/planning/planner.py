"""The planner's entry points: pure functions of a snapshot, whose results the checker has passed.

`is_late` is the backstop: once it says yes, searches settle for what they have.
"""

import math
from collections.abc import Callable, Collection

from msgspec.structs import replace

from joiner.model.plan import Plan
from joiner.model.records.backoffs import Unavailable, market_id
from joiner.model.scenario import scene_of
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.selection import choose
from joiner.planning.disruption.what_if import Trials
from joiner.planning.provisioning.chaining import with_headroom_bound
from joiner.planning.provisioning.provisioner import headroom_in_the_way, provision
from joiner.planning.scheduling.pool_options import Shop
from joiner.planning.validation.launches import checked
from joiner.planning.validation.removals import checked_moves


def plan_launches(
    snapshot: Snapshot, rather_not: Collection[tuple[str, str]] = (), is_late: Callable[[], bool] = bool
) -> Plan:
    """`rather_not` are pairs of a pool and a capacity type, to be passed over if anything else can be bought."""
    if rather_not:
        keys = tuple(market_id(capacity_type, pool) for pool, capacity_type in rather_not)
        bar = Unavailable(id="", keys=keys, reason="it has just been refused", until=math.inf)
        state = replace(snapshot.state, unavailable=(*snapshot.state.unavailable, bar))
        if (elsewhere := plan_launches(replace(snapshot, state=state), is_late=is_late)).launch:
            return elsewhere
    scene, shop = scene_of(snapshot), Shop(snapshot, is_late)
    return replace(checked(scene, provision(scene, shop)), cut_short=shop.patience.ran_out)


def plan(snapshot: Snapshot, shortlist: Collection[str] | None = None, is_late: Callable[[], bool] = bool) -> Plan:
    """Launches and removals. A `shortlist` of nodes takes the place of the long search for a consolidation."""
    scene, shop = scene_of(snapshot), Shop(snapshot, is_late)
    launches = checked(scene, provision(scene, shop))
    scene, rest = with_headroom_bound(scene, launches, headroom_in_the_way(scene, shop, launches))
    moves, keep = choose(Trials(scene, shop, rest), shortlist)
    whole = checked_moves(scene.snapshot, replace(rest, moves=tuple(moves), keep=tuple(keep)))
    leaving = {each.node for each in whole.remove}  # which can have had headroom, and no other pod, placed on them
    place = tuple(each for each in launches.place if each.node not in leaving)
    return replace(whole, place=place, cut_short=shop.patience.ran_out)
