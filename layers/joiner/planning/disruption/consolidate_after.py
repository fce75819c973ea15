"""How long a node has been empty, or has had the same pods. Each pass samples this, and stores it in the claim."""

import hashlib

from msgspec.structs import replace

from joiner.model.config.node_pool import NodePool
from joiner.model.k8s.pods import Pod
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot


def wait_of(pool: NodePool, claim: NodeClaim) -> float | None:
    """The pool's consolidateAfter, as it applies to this node."""
    return claim.adaptive_consolidate_after if pool.is_adaptive else pool.consolidate_after


def digest_of(pods: list[Pod]) -> str:
    keys = sorted(pod.uid or pod.key for pod in pods if not pod.is_daemon_or_static and not pod.finished)
    return hashlib.sha256(" ".join(keys).encode()).hexdigest()[:12]


def sampled(snapshot: Snapshot, claim: NodeClaim) -> NodeClaim:
    if claim.phase is not NodeClaimPhase.READY or claim.pool not in snapshot.node_templates:
        return claim
    now, pool, pods = snapshot.now, snapshot.node_templates[claim.pool].pool, snapshot.pods_on(snapshot.node_of(claim))
    pods = [pod for pod in pods if not pod.is_placeholder] if snapshot.cluster.buffers else pods
    # A Job can come and go between two passes, but its finished pod still shows when it started.
    starts = [min(pod.started_at, now) for pod in pods if pod.started_at and not pod.is_daemon_or_static]
    if not any(pod.holds_node(now) for pod in pods):
        since = max([now if claim.empty_since is None else claim.empty_since, *starts])
        return replace(claim, empty_since=since, pods_digest="", quiet_since=None)
    if pool.consolidation_policy == "WhenEmpty" or not wait_of(pool, claim):
        return replace(claim, empty_since=None, pods_digest="", quiet_since=None)  # which spares a write per change
    pods_digest = digest_of(pods)
    since = claim.quiet_since if pods_digest == claim.pods_digest and claim.quiet_since is not None else now
    return replace(claim, empty_since=None, pods_digest=pods_digest, quiet_since=max([since, *starts]))
