"""Saved decisions: a pass that acted, with everything that it read, so that it can be replayed."""

from msgspec import Struct

from joiner.model.snapshot import Snapshot


class Outcome(Struct, frozen=True, rename="camel"):
    """A summary of a plan, as a Decision event and a replay show it."""

    launch: tuple[str, ...]  # "pool instance-type zone capacity-type", for each new node
    remove: tuple[str, ...]  # "node reason", for each node that is removed
    unschedulable: int  # the number of pods that get no node
    hourly_change: float  # in dollars an hour: the price of the new nodes, less that of the removed nodes


class Decision(Struct, frozen=True):
    """The snapshot that one pass planned from, and the outcome of its plan. It is stored in the bucket."""

    function: str  # the Lambda that decided: "provision" or "consolidate"
    outcome: Outcome
    snapshot: Snapshot
    searched: bool = False  # whether the pass ran the consolidation search, which a replay then has to run too
    format: int = 1


class ReplayReport(Struct, frozen=True):
    """The report of a replay: a decision's outcome, beside the outcome of planning from its snapshot again."""

    at: float  # the time of the original snapshot
    function: str
    then: Outcome  # the original outcome
    now: Outcome  # the replay's outcome
    format: int = 1
