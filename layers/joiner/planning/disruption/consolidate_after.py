"""The timers behind consolidateAfter: how long a node has been empty, or has had the same pods.

Joiner sees no pod events. So each pass samples the node's pods, and stores the timers in its NodeClaim.
"""

import hashlib

from msgspec.structs import replace

from joiner.model.config.node_pool import NodePool
from joiner.model.k8s.pods import Pod
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot


def wait_of(pool: NodePool, claim: NodeClaim) -> float | None:
    """Returns the node's consolidateAfter, or None for Never. Where the pool sets none, it is adaptive."""
    return claim.adaptive_consolidate_after if pool.is_adaptive else pool.consolidate_after


def digest_of(pods: list[Pod]) -> str:
    """Returns a short hash that changes whenever a workload pod arrives, finishes or leaves."""
    keys = sorted(pod.uid or pod.key for pod in pods if not pod.is_daemon_or_static and not pod.finished)
    return hashlib.sha256(" ".join(keys).encode()).hexdigest()[:12]


def sampled(snapshot: Snapshot, claim: NodeClaim) -> NodeClaim:
    """Returns the NodeClaim with its timers brought up to date from the pods that are on its node now."""
    if claim.phase is not NodeClaimPhase.READY or claim.pool not in snapshot.node_templates:
        return claim
    now = snapshot.now
    pool = snapshot.node_templates[claim.pool].pool
    pods = snapshot.pods_on(snapshot.node_of(claim))
    if snapshot.cluster.buffers:
        pods = [pod for pod in pods if not pod.is_placeholder]
    # A Job can come and go between two passes, but its finished pod still shows when it started.
    pod_starts = [min(pod.started_at, now) for pod in pods if pod.started_at and not pod.is_daemon_or_static]

    if not any(pod.is_active_workload(now) for pod in pods):
        empty_since = now if claim.empty_since is None else claim.empty_since
        return replace(claim, empty_since=max([empty_since, *pod_starts]), pods_digest="", quiet_since=None)

    if pool.consolidation_policy == "WhenEmpty" or not wait_of(pool, claim):
        # No timer is needed, and keeping none spares a write for each change of pods.
        return replace(claim, empty_since=None, pods_digest="", quiet_since=None)

    digest = digest_of(pods)
    quiet_since = claim.quiet_since
    if quiet_since is None or digest != claim.pods_digest:
        quiet_since = now
    return replace(claim, empty_since=None, pods_digest=digest, quiet_since=max([quiet_since, *pod_starts]))
