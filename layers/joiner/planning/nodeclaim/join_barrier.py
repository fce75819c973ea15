"""The join barrier: the nodes of one plan keep their `unregistered` taint until all of them are up.

kube-scheduler fills the first node that takes pods with whichever pods come first, and can so leave no room for the
pods that the node was launched for. Given all the nodes at once, it spreads pods over them much as the plan did.
"""

from joiner.model.k8s.taints import BOOT_TAINT_KEYS, UNREGISTERED
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot

_SAME_PLAN_SECONDS = 5  # NodeClaims of one pool that were created at most this far apart belong to one plan


def held_until(snapshot: Snapshot) -> dict[str, float]:
    """Returns, by NodeClaim id, the nodes that wait at the barrier, and when each is let in without the others.

    No node waits while another is being interrupted, or while a critical pod is pending. Nor does one that Joiner will
    fill itself.
    """
    if snapshot.binds_pods:
        return {}
    if snapshot.has_forced_disruption or any(pod.is_critical for pod in snapshot.pods_to_schedule):
        return {}
    held: dict[str, float] = {}
    for claims in _grouped_by_plan(snapshot):
        joining = [
            claim
            for claim in claims
            if claim.phase is not NodeClaimPhase.READY and claim.instance_id not in snapshot.leaving
        ]
        if not _needs_barrier(snapshot, joining):
            continue
        # Counted from the first node to register, so that a node which cannot turn Ready under the taint is let in.
        until = min(claim.registered_at or snapshot.now for claim in claims) + snapshot.cluster.join_wait
        for claim in joining:
            node = snapshot.node_of(claim)
            if snapshot.now < until and node and node.has_taint(UNREGISTERED):
                held[claim.id] = until
    return held


def _needs_barrier(snapshot: Snapshot, joining: list[NodeClaim]) -> bool:
    """Whether some of several nodes are not up yet. Pods of a single shape fit in any order, and need no barrier."""
    shapes = {shape for claim in joining for shape, _ in claim.shapes}
    return len(joining) > 1 and len(shapes) > 1 and not all(_is_up(snapshot, claim) for claim in joining)


def _is_up(snapshot: Snapshot, claim: NodeClaim) -> bool:
    """Whether the Node is Ready, and has no boot-time taint but `unregistered`."""
    node = snapshot.node_of(claim)
    if node is None or not node.ready:
        return False
    return not any(taint.key in BOOT_TAINT_KEYS and taint.key != UNREGISTERED.key for taint in node.taints)


def _grouped_by_plan(snapshot: Snapshot) -> list[list[NodeClaim]]:
    groups: list[list[NodeClaim]] = []
    previous = None
    # A standby node waits for no other, and a gang's nodes are cordoned instead.
    launched = (claim for claim in snapshot.state.claims if claim.built_at is None and not claim.gang)
    for claim in sorted(launched, key=lambda claim: (claim.pool, claim.created_at)):
        if (
            previous is None
            or claim.pool != previous.pool
            or claim.created_at > previous.created_at + _SAME_PLAN_SECONDS
        ):
            groups.append([])
        groups[-1].append(claim)
        previous = claim
    return groups
