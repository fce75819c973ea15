"""A pass that acted, with all that it read, so that it can be planned again."""

from msgspec import Struct

from joiner.model.snapshot import Snapshot


class Outcome(Struct, frozen=True, rename="camel"):
    launch: tuple[str, ...]  # "pool type zone capacity-type", for each node
    remove: tuple[str, ...]  # "node reason"
    unschedulable: int
    hourly_change: float


class Decision(Struct, frozen=True):
    function: str
    outcome: Outcome
    snapshot: Snapshot
    searched: bool = False  # for a consolidation
    format: int = 1


class Rerun(Struct, frozen=True):
    """A decision beside what was made of its snapshot later."""

    at: float
    function: str
    then: Outcome
    now: Outcome
    format: int = 1
