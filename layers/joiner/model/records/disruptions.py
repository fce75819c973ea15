"""The stored record of a node's disruption, from its start until the instance ends or the disruption is cancelled.

The rules that differ from one reason to another are in reasons.py.
"""

from collections.abc import Iterable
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
REPLACE_SECONDS = LAUNCH_SECONDS + JOIN_SECONDS  # how long a replacement has to become ready
VOLUNTARY_DRAIN_SECONDS = 3600  # how long a drain with no forced deadline may take before it counts as overdue
EVENT_LEAD_SECONDS = 300  # this long before a scheduled event, a drain stops waiting for replacements
REPLACEMENT_LEAD_SECONDS = 600  # a protected pod gets its new node this long before it has to leave its old one


class DisruptionPhase(StrEnum):
    """How far a disruption has come. The values are stored."""

    REPLACING = "replacing"  # the node is tainted, and its pods wait for ready capacity elsewhere
    DRAINING = "draining"  # its pods are being evicted
    TERMINATING = "terminating"  # it has passed the termination checks, and there is no way back
    CANCELLED = "abandoned"  # the disruption is cancelled, and the node is to be untainted


class Target(Struct, frozen=True, omit_defaults=True):
    """The instance that a disruption removes, and its Node."""

    instance_id: str
    pool: str
    launched_at: float
    node: str = ""  # the Node's name; empty if the instance never registered


class Disruption(Record, frozen=True, kw_only=True):
    """The progress of one node's disruption. Any Lambda can take the next step from this record alone."""

    reason: Reason
    targets: tuple[Target, ...]  # always exactly one; see `target`
    phase: DisruptionPhase
    started_at: float
    deadline: float  # of the current phase
    detail: str = ""  # the cause, in words
    replacements: tuple[str, ...] = ()  # the ids of the NodeClaims that must be ready before a pod is evicted
    awaits_room: bool = False  # whether the last plan found a pod that has no ready node to go to yet
    forceful: bool = False  # whether this is an expiry that waits for no replacement, and that no annotation cancels
    grace_seconds: float | None = None  # the pool's terminationGracePeriod
    # How long into the drain PodDisruptionBudgets stop delaying it.
    pdb_timeout_seconds: float | None = field(default=None, name="patience_seconds")
    due_at: float | None = None  # when EC2 will stop or reboot the instance
    # The workloads whose pods are evicted. If one of their pods stays pending, the disruption is cancelled.
    workloads: tuple[str, ...] = ()
    # The uids of the pods to evict, if only those leave and the node stays.
    pod_uids_to_evict: tuple[str, ...] = field(default=(), name="evicts")
    # The node's pods that tolerated the disrupted taint when the drain began.
    tolerating_pod_uids: tuple[str, ...] = field(default=(), name="clinging")
    waits_for: str = ""  # what last delayed a slow drain, in words
    tainted_at: float | None = None
    draining_at: float | None = None  # when the drain began
    drained_at: float | None = None  # when the drain first found no pod left to wait for
    # When a pod of `workloads` was first seen pending.
    pending_since: float | None = field(default=None, name="stranded_at")
    # The next four are for a command whose nodes leave as planned or not at all, such as a consolidation.
    command: str = ""  # the same for all the nodes of the command
    destinations: tuple[str, ...] = ()  # the existing nodes on which the command places this node's pods
    saving: float = 0  # what the whole command is planned to save, in dollars an hour
    has_evicted: bool = False  # stored before the first eviction, which commits the whole command
    # The workloads for whose pods the last plan found no node. Only those are deleted after `pdb_timeout_seconds`.
    unschedulable_workloads: tuple[str, ...] = ()
    pods: tuple[str, ...] = ()  # the workload pods that it was to move, for the history, each as "namespace/name"

    @property
    def target(self) -> Target:
        """The node that leaves. Each node has a record of its own, but the stored format holds a list."""
        return self.targets[0]

    @property
    def is_under_way(self) -> bool:
        """Whether the disruption is neither cancelled nor already terminating its instance."""
        return self.phase in (DisruptionPhase.REPLACING, DisruptionPhase.DRAINING)

    @property
    def is_voluntary(self) -> bool:
        """Whether Joiner chose the disruption, and would rather cancel it than harm a pod."""
        return self.reason.rules.cancellable and not self.forceful

    @property
    def replaces_first(self) -> bool:
        """Whether the drain waits until the node's pods have ready capacity elsewhere."""
        return not (self.reason.rules.forced or self.reason.rules.needs_empty or self.forceful)

    @property
    def bounded_by_grace_period(self) -> bool:
        """Whether a protected pod only delays the disruption, until the pool's terminationGracePeriod is up."""
        return self.grace_seconds is not None and self.reason.rules.bounded_by_grace_period

    @property
    def has_forced_deadline(self) -> bool:
        """Whether the instance ends at the deadline, whatever runs on it. Any other deadline only raises a metric."""
        is_bounded = self.grace_seconds is not None or self.due_at is not None
        return self.reason.rules.forced or (is_bounded and self.phase is not DisruptionPhase.REPLACING)

    def describe_cause(self) -> str:
        """Returns the reason, followed by its detail if there is any."""
        return f"{self.reason}: {self.detail}" if self.detail else self.reason

    def with_pods(self, pods: Iterable[Pod]) -> "Disruption":
        """Returns the record with the running workload pods among these added to `pods`."""
        keys = {pod.key for pod in pods if pod.is_running_workload}
        return replace(self, pods=tuple(sorted(keys.union(self.pods))))

    def is_past_forced_deadline(self, now: float) -> bool:
        return self.has_forced_deadline and now >= self.deadline

    def leaves_pod_for_now(self, pod: Pod, now: float) -> bool:
        """Whether a protected pod will stay on the node for so long that a replacement would stand idle."""
        seconds_left = self.deadline - now if self.has_forced_deadline else self.grace_seconds
        return stays_for_now(pod, now, seconds_left)

    def waits_for_pod(self, pod: Pod, now: float) -> bool:
        """Whether the drain has to wait for this pod to go.

        A pod that tolerates the disrupted taint can be scheduled straight back. So it is evicted once, and the drain
        does not wait for its successor.
        """
        has_come_back = (
            bool(self.tolerating_pod_uids and pod.node)
            and pod.uid not in self.tolerating_pod_uids
            and pod.shape.tolerates([DISRUPTED])
            and not pod.is_protected(now)
        )
        return pod.is_active_workload(now) and not has_come_back


class RemovedNode(Record, frozen=True, kw_only=True):
    """A node that was removed to save money, remembered for a while to notice if a launch undoes the saving."""

    pool: str
    capacity: Resources
    idle_since: float  # when it became empty, or its pods last changed
    left_at: float
    workloads: tuple[str, ...] = ()  # the workloads whose pods were evicted
    saving: float = 0  # in dollars an hour, of the whole command that removed it


def stays_for_now(pod: Pod, now: float, seconds_left: float | None) -> bool:
    """Whether a pod on a leaving node needs no other node yet, because it is protected from eviction.

    `seconds_left` is the time until the node is terminated with its pods, or None if that never happens.
    """
    is_deleted_soon = seconds_left is not None and seconds_left - pod.grace_seconds <= REPLACEMENT_LEAD_SECONDS
    return pod.is_protected(now + REPLACEMENT_LEAD_SECONDS) and not is_deleted_soon


def begin(reason: Reason, target: Target, now: float, deadline: float | None = None) -> Disruption:
    """Returns the record of a disruption that starts now.

    Its id follows from the instance and the reason, so a repeated notice cannot start a second disruption.
    """
    if deadline is None:
        deadline = now if reason.rules.forced else now + REPLACE_SECONDS
    return Disruption(
        id=f"{target.instance_id}/{reason}",
        reason=reason,
        targets=(target,),
        phase=DisruptionPhase.REPLACING,
        started_at=now,
        deadline=deadline,
    )


def begin_for_deleted_node(target: Target, grace_seconds: float | None, now: float) -> Disruption:
    """Returns the record of a disruption for a Node that someone has deleted. Its pods are given room first."""
    record = begin(Reason.NODE_DELETED, target, now)
    return replace(record, detail="someone deleted its Node", awaits_room=True, grace_seconds=grace_seconds)


def begin_for_scheduled_event(target: Target, event: str, due_at: float | None, now: float) -> Disruption:
    """Returns the record of a disruption for an EC2 scheduled event.

    EC2 gives the earliest time at which the event can start. So an event that is imminent or already due is taken to be
    a little way off, which leaves time to replace the node.
    """
    if due_at is not None:
        due_at = _with_time_to_replace(due_at, now)
    record = begin(Reason.SCHEDULED_EVENT, target, now)
    return replace(record, detail=f"EC2 has scheduled {event}", awaits_room=True, due_at=due_at)


def with_event_rescheduled(record: Disruption, due_at: float | None, now: float) -> Disruption:
    """Returns the record with the new time of its scheduled event, or unchanged if there is no new time to take."""
    if due_at is None or not record.is_under_way:
        return record
    new_due_at = _with_time_to_replace(due_at, now)
    # An imminent event is padded from the present, so it must not postpone the record each time that it is read.
    is_imminent = new_due_at != due_at
    if is_imminent and record.due_at and record.due_at <= new_due_at:
        return record
    deadline = new_due_at if record.phase is DisruptionPhase.DRAINING else record.deadline
    return replace(record, due_at=new_due_at, deadline=deadline)


def _with_time_to_replace(due_at: float, now: float) -> float:
    return max(due_at, now + 2 * EVENT_LEAD_SECONDS)


def target_of(claim: NodeClaim, node: str) -> Target:
    """Returns the disruption target for a NodeClaim and the name of its Node."""
    return Target(claim.instance_id, claim.pool, claim.launched_at or claim.created_at, node)
