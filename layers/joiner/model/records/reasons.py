"""The table of disruption reasons: why a node leaves, and the rules that its removal follows.

Selection, validation, revalidation and the drain read a reason's rules, and never ask which reason it is. So a new
reason is a row here and a detector that returns it. CONTRIBUTING.md walks through adding one.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, Self


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How a node is removed. The defaults wait for a replacement, then drain within PodDisruptionBudgets."""

    # Who decides.

    cancellable: bool = False
    """Joiner chose the removal, so a pause, a protected pod or a failed replacement cancels it."""
    forced: bool = False
    """The instance ends at the deadline, whatever still runs on it.

    This is for what happens to a node, such as an interruption. A workflow starts it with `disruptions.begin`, and
    gives the deadline. A detector that must overrule what blocks a removal returns a `forceful` Removal instead.
    """
    scheduled_by_ec2: bool = False
    """EC2 has set a date, which it may move or cancel. Until shortly before then, the drain waits for a replacement."""
    failed_launch: bool = False
    """The node never served a pod. Provision removes it, and cancels any removal that it was the replacement for."""
    follows_pool_status: bool = False
    """The removal is cancelled as soon as the pool's status no longer asks for the drain."""

    # What keeps the removal from starting.

    budget: Literal["Empty", "Underutilized", "Drifted", "Unhealthy"] = "Drifted"
    """The name under which a NodePool's budgets limit it. Karpenter allows only these four."""
    respects_budgets: bool = True
    """The NodePool's disruption budgets limit it."""
    respects_pdbs: bool = True
    """A PodDisruptionBudget blocks it. Otherwise, one only delays the drain, for the PoolDrain's timeout."""
    respects_backoff: bool = True
    """It waits out the back-off that a cancelled removal leaves on the node."""
    needs_empty: bool = False
    """It may be planned only for an empty node. A pod that arrives later cancels it, in place of being evicted."""
    needs_canary: bool = False
    """With `rollout.canary`, one new node has to prove the change before the rest of the pool is replaced."""
    needs_other_autoscaler: bool = False
    """Joiner launches no replacement, so Karpenter or Cluster Autoscaler has to be running."""
    blocked_by_tolerating_pods: bool = False
    """Any pod that tolerates the disrupted taint blocks it, as that pod could be scheduled straight back."""
    spares_gangs: bool = False
    """A pod of a gang blocks it, as the whole gang would restart once for each of its nodes."""
    empties_zone: bool = False
    """The whole zone is being left, so a pod's topology spread may rule out every other node."""
    ignores_unschedulable: bool = False
    """Someone asked for the node to go, so it goes even if one of its pods has nowhere else to run."""

    # How it proceeds.

    needs_exact_replacement: bool = False
    """Any replacement but the planned one would defeat its purpose, and cancels it."""
    must_save: bool = False
    """Its purpose is a saving, so it is cancelled if its real replacements put that at risk."""
    watches_evicted_pods: bool = False
    """It is cancelled when the successor of an evicted pod stays pending for `pending_timeout_seconds`."""
    pending_timeout_seconds: float = 15
    """The default is longer than kube-scheduler's longest back-off."""
    uses_grace_period: bool = True
    """The NodePool's terminationGracePeriod is a hard deadline for the drain."""
    bounded_by_grace_period: bool = False
    """With a terminationGracePeriod, a protected pod delays the removal and does not block it."""
    surges: bool = True
    """A pod that has opted in to surge stays until its successor is Ready."""
    evicts_if_surge_fails: bool = False
    """When that successor is late, the pod is evicted, in place of cancelling the removal."""
    backs_off_offering: bool = False
    """EC2 is taking this capacity back, so the same offering is not launched again for a while."""


class Reason(StrEnum):
    """Why a node leaves. The values are stored, and users see them in Events, metrics and `joiner explain`."""

    rules: Rules

    def __new__(cls, value: str, rules: Rules) -> Self:
        reason = str.__new__(cls, value)
        reason._value_ = value
        reason.rules = rules
        return reason

    # Joiner chooses these. The disruption methods in planning/disruption/ detect them.
    EMPTY = "Empty", Rules(cancellable=True, budget="Empty", needs_empty=True)
    UNDERUTILIZED = (
        "Underutilized",
        Rules(
            cancellable=True,
            budget="Underutilized",
            blocked_by_tolerating_pods=True,
            spares_gangs=True,
            needs_exact_replacement=True,
            must_save=True,
            watches_evicted_pods=True,
        ),
    )
    DRIFTED = "Drifted", Rules(cancellable=True, needs_canary=True, spares_gangs=True, bounded_by_grace_period=True)
    EXPIRED = "Expired", Rules(cancellable=True, spares_gangs=True, bounded_by_grace_period=True)
    POOL_REMOVED = "PoolRemoved", Rules(cancellable=True, ignores_unschedulable=True, evicts_if_surge_fails=True)
    HANDED_BACK = (
        "HandedBack",
        Rules(
            cancellable=True,
            needs_other_autoscaler=True,
            ignores_unschedulable=True,
            watches_evicted_pods=True,
            pending_timeout_seconds=600,  # long enough for the other autoscaler to have a node Ready
        ),
    )
    REBALANCE = "Rebalance", Rules(cancellable=True, spares_gangs=True)
    ASLEEP = (
        "Asleep",
        Rules(
            cancellable=True,
            follows_pool_status=True,
            respects_budgets=False,
            respects_pdbs=False,  # no successor is to come, so no PodDisruptionBudget would ever allow an eviction
            respects_backoff=False,
            ignores_unschedulable=True,
            uses_grace_period=False,
            surges=False,
        ),
    )
    SCALED_IN = "ScaledIn", Rules(cancellable=True, ignores_unschedulable=True, evicts_if_surge_fails=True)
    SPOT_SHARE = (
        "SpotShare",
        Rules(cancellable=True, spares_gangs=True, needs_exact_replacement=True, watches_evicted_pods=True),
    )
    LEAVING_ZONE = "LeavingZone", Rules(cancellable=True, empties_zone=True)
    MAKING_ROOM = (
        "MakingRoom",
        Rules(cancellable=True, blocked_by_tolerating_pods=True, spares_gangs=True, watches_evicted_pods=True),
    )

    # These happen to a node. Provision, garbage collection, interrupt and repair detect them.
    NEVER_JOINED = "NeverJoined", Rules(failed_launch=True, needs_empty=True)
    GIVEN_BACK = "GivenBack", Rules(failed_launch=True, needs_empty=True)
    NODE_DELETED = "NodeDeleted", Rules(ignores_unschedulable=True)
    SPOT_INTERRUPTION = "SpotInterruption", Rules(forced=True, backs_off_offering=True)
    INSTANCE_STOPPED = "InstanceStopped", Rules(forced=True)
    RESERVATION_RECLAIMED = "ReservationReclaimed", Rules(forced=True, backs_off_offering=True)
    SCHEDULED_EVENT = "ScheduledEvent", Rules(scheduled_by_ec2=True)
    STATUS_CHECK_FAILED = "StatusCheckFailed", Rules(forced=True)
    UNHEALTHY = "Unhealthy", Rules(forced=True, budget="Unhealthy")
