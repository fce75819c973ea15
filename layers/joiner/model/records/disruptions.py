"""The record of nodes leaving. Reasons differ in data only."""

from enum import StrEnum

from msgspec import Struct, field
from msgspec.structs import replace

from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import Resources
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.records.base import Record
from joiner.model.records.node_claims import JOIN_SECONDS, LAUNCH_SECONDS, NodeClaim
from joiner.model.records.reasons import Reason

# Long enough for the scheduler to see a new taint, and for a binding already under way to land.
SETTLE_SECONDS = 5
REPLACE_SECONDS = LAUNCH_SECONDS + JOIN_SECONDS
VOLUNTARY_SECONDS = 3600
EVENT_LEAD_SECONDS = 300  # before a scheduled event, a drain stops waiting for replacements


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
    deadline: float  # of its phase
    detail: str = ""
    replacements: tuple[str, ...] = ()  # claims that must be ready before a pod is evicted
    awaits_room: bool = False  # as the last plan found: some pod has no ready node to go to yet
    forceful: bool = False  # an expiry that waits for no replacement, and that no annotation calls off
    grace_seconds: float | None = None  # the pool's terminationGracePeriod
    pdb_timeout_seconds: float | None = field(
        default=None, name="patience_seconds"
    )  # of a drain, after which PodDisruptionBudgets no longer hold its pods
    due_at: float | None = None  # when EC2 will stop or reboot the instance
    workloads: tuple[str, ...] = ()  # a pod of these that finds no room calls a consolidation or a hand-back off
    evicts: tuple[str, ...] = ()  # uids, where only these pods leave and the node stays
    tolerating_pod_uids: tuple[str, ...] = field(
        default=(), name="clinging"
    )  # uids of the pods that tolerated the taint when the drain began
    waits_for: str = ""  # in words, what a slow drain was last held up by
    tainted_at: float | None = None
    draining_at: float | None = None
    drained_at: float | None = None
    pending_since: float | None = field(default=None, name="stranded_at")

    @property
    def target(self) -> Target:
        """The node that leaves. Each node has a record of its own, but the stored format holds a list."""
        return self.targets[0]

    @property
    def is_under_way(self) -> bool:
        return self.phase in (Phase.REPLACING, Phase.DRAINING)

    @property
    def replaces_first(self) -> bool:
        return not (self.reason.rules.forced or self.reason.rules.needs_empty or self.forceful)

    @property
    def bounded_by_grace_period(self) -> bool:
        """Whether a protected pod only delays it, until the pool's terminationGracePeriod is up."""
        return self.grace_seconds is not None and self.reason.rules.bounded_by_grace_period

    @property
    def has_forced_deadline(self) -> bool:
        """Any other deadline only raises a metric."""
        is_bounded = self.grace_seconds is not None or self.due_at is not None
        return self.reason.rules.forced or (is_bounded and self.phase is not Phase.REPLACING)

    def is_past_forced_deadline(self, now: float) -> bool:
        return self.has_forced_deadline and now >= self.deadline

    def is_held_by(self, pod: Pod, now: float) -> bool:
        """A pod that tolerates the taint can come straight back, so it is evicted once and not waited for again."""
        has_come_back = (
            bool(self.tolerating_pod_uids and pod.node)
            and pod.uid not in self.tolerating_pod_uids
            and pod.shape.tolerates([DISRUPTED])
            and not pod.is_protected(now)
        )
        return pod.holds_node(now) and not has_come_back


class RemovedNode(Record, frozen=True, kw_only=True):
    """A node that left to save money, remembered for a while in case the like of it is bought back."""

    pool: str
    capacity: Resources
    idle_since: float
    left_at: float
    workloads: tuple[str, ...] = ()  # whose pods were moved
    saving: float = 0  # dollars an hour, of the whole move


def begin(reason: Reason, target: Target, now: float, deadline: float | None = None) -> Disruption:
    """The id follows from the reason and the instance, so a repeated notice cannot start a second one."""
    if deadline is None:
        deadline = now if reason.rules.forced else now + REPLACE_SECONDS
    return Disruption(
        id=f"{target.instance_id}/{reason}",
        reason=reason,
        targets=(target,),
        phase=Phase.REPLACING,
        started_at=now,
        deadline=deadline,
    )


def scheduled(target: Target, event: str, due_at: float | None, now: float) -> Disruption:
    """An event's time is the earliest at which it can come, so one that is already due still leaves time to replace."""
    due_at = None if due_at is None else max(due_at, now + 2 * EVENT_LEAD_SECONDS)
    record = begin(Reason.SCHEDULED_EVENT, target, now)
    return replace(record, detail=f"EC2 has scheduled {event}", awaits_room=True, due_at=due_at)


def rescheduled(record: Disruption, due_at: float | None, now: float) -> Disruption:
    """As it is, unless its event has been moved."""
    moved = scheduled(record.target, "", due_at, now).due_at
    if moved is None or (moved != due_at and record.due_at and record.due_at <= moved) or not record.is_under_way:
        return record
    return replace(record, due_at=moved, deadline=moved if record.phase is Phase.DRAINING else record.deadline)


def target_of(claim: NodeClaim, node: str) -> Target:
    return Target(claim.instance_id, claim.pool, claim.launched_at or claim.created_at, node)
