"""The reasons for which a node is disrupted."""

from enum import StrEnum


class Reason(StrEnum):
    EMPTY = "Empty"
    UNDERUTILIZED = "Underutilized"
    DRIFTED = "Drifted"
    EXPIRED = "Expired"
    POOL_REMOVED = "PoolRemoved"
    HANDED_BACK = "HandedBack"
    REBALANCE = "Rebalance"
    ASLEEP = "Asleep"
    SCALED_IN = "ScaledIn"
    SPOT_SHARE = "SpotShare"
    LEAVING_ZONE = "LeavingZone"
    MAKING_ROOM = "MakingRoom"
    NEVER_JOINED = "NeverJoined"
    NODE_DELETED = "NodeDeleted"
    SPOT_INTERRUPTION = "SpotInterruption"
    INSTANCE_STOPPED = "InstanceStopped"
    RESERVATION_RECLAIMED = "ReservationReclaimed"
    SCHEDULED_EVENT = "ScheduledEvent"
    STATUS_CHECK_FAILED = "StatusCheckFailed"
    UNHEALTHY = "Unhealthy"

    @property
    def forced(self) -> bool:
        """Whether the node ends at the deadline, whatever is on it."""
        return self in _FORCED

    @property
    def cancellable(self) -> bool:
        """Whether Joiner chose this removal, and so can call it off."""
        return self in _OPTIONAL

    @property
    def ignores_unschedulable(self) -> bool:
        """Whether someone asked for the node to go, so that it goes even if a pod has nowhere else to run."""
        return self in (Reason.NODE_DELETED, Reason.POOL_REMOVED, Reason.HANDED_BACK, Reason.ASLEEP, Reason.SCALED_IN)

    @property
    def needs_exact_replacement(self) -> bool:
        """Whether any other replacement than the planned one would defeat its purpose."""
        return self in (Reason.UNDERUTILIZED, Reason.SPOT_SHARE)

    @property
    def follows_pods(self) -> bool:
        """Whether it is called off when a pod that it has moved finds no room."""
        return self.needs_exact_replacement or self in (Reason.HANDED_BACK, Reason.MAKING_ROOM)

    @property
    def bounded_by_grace_period(self) -> bool:
        """Whether a pool's terminationGracePeriod lets it begin though a pod is protected."""
        return self in (Reason.DRIFTED, Reason.EXPIRED)

    @property
    def needs_empty(self) -> bool:
        """Whether a pod on the node calls the removal off, in place of being evicted."""
        return self in (Reason.EMPTY, Reason.NEVER_JOINED)


_FORCED = {
    *(Reason.SPOT_INTERRUPTION, Reason.RESERVATION_RECLAIMED, Reason.INSTANCE_STOPPED),
    *(Reason.STATUS_CHECK_FAILED, Reason.UNHEALTHY),
}


_OPTIONAL = {
    *(Reason.EMPTY, Reason.UNDERUTILIZED, Reason.DRIFTED, Reason.EXPIRED),
    *(Reason.POOL_REMOVED, Reason.HANDED_BACK, Reason.REBALANCE),
    *(Reason.ASLEEP, Reason.SCALED_IN, Reason.SPOT_SHARE, Reason.LEAVING_ZONE, Reason.MAKING_ROOM),
}
