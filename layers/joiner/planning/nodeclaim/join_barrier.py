"""Which new nodes wait for the others of their plan.

The scheduler fills the first node to open with whichever pods come first, and so strands those it was bought for.
Given all the nodes at once, it spreads pods over them much as the plan did.
"""

from collections.abc import Iterator

from joiner.model.k8s.taints import BOOTING, UNREGISTERED
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot

_GAP_SECONDS = 5  # between the claims of one plan


def is_up(snapshot: Snapshot, claim: NodeClaim) -> bool:
    """Whether all that keeps pods off its node is Joiner's own taint, or one that the pool asked for."""
    node = snapshot.node_of(claim)
    return bool(node and node.ready and not any(t.key in BOOTING and t.key != UNREGISTERED.key for t in node.taints))


def held_until(snapshot: Snapshot) -> dict[str, float]:
    """By claim: when its node is let in, if the others have not come by then."""
    if snapshot.is_interrupted or any(pod.is_critical for pod in snapshot.pods_to_schedule):
        return {}
    held: dict[str, float] = {}
    for wave in _waves(snapshot):
        coming = [c for c in wave if c.phase is not NodeClaimPhase.READY and c.instance_id not in snapshot.leaving]
        fits_any_order = len({shape for claim in coming for shape, _ in claim.shapes}) < 2
        if len(coming) < 2 or fits_any_order or all(is_up(snapshot, claim) for claim in coming):
            continue
        # Counted from the first to register, so that a node which cannot turn Ready under the taint is let in too.
        until = min(claim.registered_at or snapshot.now for claim in wave) + snapshot.cluster.join_wait
        if snapshot.now < until:
            held |= {
                claim.id: until for claim in coming if (n := snapshot.node_of(claim)) and n.has_taint(UNREGISTERED)
            }
    return held


def _waves(snapshot: Snapshot) -> Iterator[list[NodeClaim]]:
    wave: list[NodeClaim] = []
    for claim in sorted(snapshot.state.claims, key=lambda each: (each.pool, each.created_at)):
        if wave and (claim.pool != wave[-1].pool or claim.created_at > wave[-1].created_at + _GAP_SECONDS):
            yield wave
            wave = []
        wave.append(claim)
    yield wave
