"""The record of nodes leaving. Reasons differ in data only."""

from enum import StrEnum

from msgspec import Struct

from joiner.model.claims import Claim, Record

# Long enough for the scheduler to see a new taint, and for a binding already under way to land.
SETTLE_SECONDS = 5
VOLUNTARY_SECONDS = 3600


class Reason(StrEnum):
    EMPTY = "Empty"
    NEVER_JOINED = "NeverJoined"
    NODE_DELETED = "NodeDeleted"
    SPOT_INTERRUPTION = "SpotInterruption"
    INSTANCE_STOPPED = "InstanceStopped"

    @property
    def forced(self) -> bool:
        """Whether the node ends at the deadline, whatever is on it. Otherwise the deadline only raises a metric."""
        return self in (Reason.SPOT_INTERRUPTION, Reason.INSTANCE_STOPPED)

    @property
    def is_optional(self) -> bool:
        """Whether Joiner chose this removal, so that do-not-disrupt can veto it."""
        return self is Reason.EMPTY

    @property
    def needs_empty(self) -> bool:
        """Whether a pod on the node calls the removal off, in place of being evicted."""
        return self in (Reason.EMPTY, Reason.NEVER_JOINED)


class Phase(StrEnum):
    REPLACING = "replacing"
    DRAINING = "draining"
    TERMINATING = "terminating"
    ABANDONED = "abandoned"


class Target(Struct, frozen=True, omit_defaults=True):
    instance_id: str
    pool: str
    launched_at: float
    node: str = ""  # empty if it never registered


class Disruption(Record, frozen=True, kw_only=True):
    reason: Reason
    targets: tuple[Target, ...]
    phase: Phase
    started_at: float
    deadline: float
    replacements: tuple[str, ...] = ()  # claims that must be ready before the drain starts
    tainted_at: float | None = None

    def is_past_forced_deadline(self, now: float) -> bool:
        return self.reason.forced and now >= self.deadline


def begin(reason: Reason, target: Target, now: float, deadline: float | None = None) -> Disruption:
    """The id follows from the reason and the instance, so a repeated notice cannot start a second one."""
    if deadline is None:
        deadline = now if reason.forced else now + VOLUNTARY_SECONDS
    return Disruption(
        id=f"{target.instance_id}/{reason}",
        reason=reason,
        targets=(target,),
        phase=Phase.REPLACING,
        started_at=now,
        deadline=deadline,
    )


def target_of(claim: Claim, node: str) -> Target:
    return Target(claim.instance_id, claim.pool, claim.launched_at or claim.created_at, node)
