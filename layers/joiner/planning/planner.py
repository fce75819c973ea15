"""The planner's entry points: pure functions of a snapshot, whose results the checker has passed."""

from collections.abc import Collection

from msgspec.structs import replace

from joiner.model.plan import Plan
from joiner.model.scene import scene_of
from joiner.model.snapshot import Snapshot
from joiner.planning.checking.checker import checked
from joiner.planning.checking.removals import checked_moves
from joiner.planning.leaving.choosing import choose
from joiner.planning.leaving.trials import Trials
from joiner.planning.menu import Shop
from joiner.planning.provisioning import provision


def plan_launches(snapshot: Snapshot) -> Plan:
    scene = scene_of(snapshot)
    return checked(scene, provision(scene, Shop(snapshot)))


def plan(snapshot: Snapshot, shortlist: Collection[str] | None = None) -> Plan:
    """Launches and removals. A `shortlist` of nodes takes the place of the long search for a consolidation."""
    scene, shop = scene_of(snapshot), Shop(snapshot)
    launches = checked(scene, provision(scene, shop))
    moves, keep = choose(Trials(scene, shop, launches), shortlist)
    return checked_moves(snapshot, replace(launches, moves=tuple(moves), keep=tuple(keep)))
