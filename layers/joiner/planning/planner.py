"""The planner's entry points: pure functions of a snapshot, whose results the checker has passed."""

from msgspec.structs import replace

from joiner.model.plan import Plan
from joiner.model.snapshot import Snapshot
from joiner.planning.checking.checker import checked
from joiner.planning.emptiness import removals
from joiner.planning.provisioning import provision


def plan_launches(snapshot: Snapshot) -> Plan:
    return checked(snapshot, provision(snapshot))


def plan(snapshot: Snapshot) -> Plan:
    """Launches and removals. A node that pending pods are expected on is not removed."""
    launches = provision(snapshot)
    remove, keep = removals(snapshot, launches.place)
    return checked(snapshot, replace(launches, remove=tuple(remove), keep=tuple(keep)))
