"""Why a node is to be replaced at any price: its pool or zone is going, or it is expired, at risk or drifted."""

from joiner.model.clock import rfc3339
from joiner.model.config.cluster import Mode
from joiner.model.k8s import labels
from joiner.model.plan import Removal
from joiner.model.records import backoffs
from joiner.model.records.reasons import Reason
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.drift import drifts


def cause_of(candidate: Candidate) -> Removal | None:
    snapshot, claim, name = candidate.snapshot, candidate.claim, candidate.node.name
    if claim.pool not in snapshot.node_templates:
        detail = f"its pool {claim.pool} has been removed" if snapshot.pools else "Joiner is being uninstalled"
        return Removal(name, claim.id, Reason.POOL_REMOVED, detail)
    if snapshot.cluster.mode_of(claim.pool) is Mode.HAND_BACK:
        return Removal(name, claim.id, Reason.HANDED_BACK, f"pool {claim.pool} is being handed back")
    if claim.pool in snapshot.asleep:
        return Removal(name, claim.id, Reason.ASLEEP, f"pool {claim.pool} is asleep")
    if why := snapshot.zones_to_leave.get(candidate.node.labels.get(labels.ZONE, "")):
        return Removal(name, claim.id, Reason.LEAVING_ZONE, why)
    if (moment := expires_at(candidate)) is not None and snapshot.now >= moment:
        detail = f"it expired at {rfc3339(moment)}"
        return Removal(name, claim.id, Reason.EXPIRED, detail, snapshot.cluster.forceful_expiry)
    if backoffs.rebalance_key(claim.instance_id) in snapshot.active_backoffs:
        return Removal(name, claim.id, Reason.REBALANCE, "EC2 expects to reclaim it soon")
    found = drifts(candidate, snapshot.node_templates[claim.pool])
    drift = next((words for key, words in found if key not in candidate.node.ignored_drift), None)
    return Removal(name, claim.id, Reason.DRIFTED, f"it has drifted: {drift}") if drift else None


def expires_at(candidate: Candidate) -> float | None:
    """A Node in a file may have no age."""
    lifetime = candidate.pool.expire_after if candidate.pool else None
    return candidate.claim.created_at + lifetime if lifetime is not None and candidate.claim.created_at else None
