"""The detectors that find a node due for replacement, whatever the replacement costs."""

from collections.abc import Callable

from joiner.model.clock import rfc3339
from joiner.model.k8s import labels
from joiner.model.plan import Removal
from joiner.model.records import backoffs
from joiner.model.records.reasons import Reason
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.drift import first_drift


def _pool_must_drain(candidate: Candidate) -> Removal | None:
    """Detects a node whose pool has been removed, is being handed back, or is asleep."""
    drain = candidate.pool_status.must_drain
    return candidate.removal(drain.reason, drain.detail) if drain else None


def _zone_is_being_left(candidate: Candidate) -> Removal | None:
    zone = candidate.node.labels.get(labels.ZONE, "")
    detail = candidate.snapshot.zones_to_leave.get(zone)
    return candidate.removal(Reason.LEAVING_ZONE, detail) if detail else None


def _expired(candidate: Candidate) -> Removal | None:
    snapshot = candidate.snapshot
    expires_at = candidate.expires_at
    if expires_at is None or snapshot.now < expires_at:
        return None
    detail = f"it expired at {rfc3339(expires_at)}"
    return candidate.removal(Reason.EXPIRED, detail, forceful=snapshot.cluster.forceful_expiry)


def _rebalance_recommended(candidate: Candidate) -> Removal | None:
    if backoffs.rebalance_key(candidate.claim.instance_id) not in candidate.snapshot.active_backoffs:
        return None
    return candidate.removal(Reason.REBALANCE, "EC2 expects to reclaim it soon")


def _drifted(candidate: Candidate) -> Removal | None:
    drift = first_drift(candidate)
    return candidate.removal(Reason.DRIFTED, f"it has drifted: {drift.description}") if drift else None


# The first detector that finds something gives the node's reason. Keep `_pool_must_drain` first: it takes every node
# whose pool has been removed, so the others can rely on the pool's existence.
DETECTORS: tuple[Callable[[Candidate], Removal | None], ...] = (
    _pool_must_drain,
    _zone_is_being_left,
    _expired,
    _rebalance_recommended,
    _drifted,
)


def cause_of(candidate: Candidate) -> Removal | None:
    """Returns the removal that the node is due for, or None if it may stay for as long as it is worth its price."""
    for detect in DETECTORS:
        if removal := detect(candidate):
            return removal
    return None
