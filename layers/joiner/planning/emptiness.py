"""Which nodes are empty and may go, and why each of the others stays."""

from joiner.model import labels
from joiner.model.claims import Claim, ClaimPhase
from joiner.model.clock import rfc3339
from joiner.model.disruptions import Reason
from joiner.model.hosts import outstanding_shapes
from joiner.model.nodes import Node
from joiner.model.plan import Hold, Kept, Placement, Removal
from joiner.model.pools import Pool
from joiner.model.snapshot import Snapshot
from joiner.planning.budgets import allowed_disruptions


def empty_since(snapshot: Snapshot, claim: Claim) -> float | None:
    """When the node was first seen empty, or None if it is in use."""
    pods = snapshot.pods_on(snapshot.node_of(claim))
    if claim.phase is not ClaimPhase.READY or any(pod.holds_node(snapshot.now) for pod in pods):
        return None
    # A Job can come and go between two passes, but its finished pod still shows when it started.
    starts = [pod.started_at for pod in pods if pod.started_at and not pod.follows_node]
    return max([snapshot.now if claim.empty_since is None else claim.empty_since, *starts])


def removals(snapshot: Snapshot, placements: tuple[Placement, ...]) -> tuple[list[Removal], list[Kept]]:
    nominated = {placement.node for placement in placements}
    budget = {pool.name: allowed_disruptions(snapshot, pool, Reason.EMPTY) for pool in snapshot.pools}
    remove, keep = [], []
    dearest_first = sorted(snapshot.state.claims, key=lambda c: (-(c.offering.price if c.offering else 0), c.id))
    for claim in dearest_first:
        if (node := snapshot.node_of(claim)) is None:
            continue
        hold = _in_use(snapshot, claim, node, nominated) or _protected(snapshot, claim, node)
        if hold is None and budget[claim.pool] < 1:
            hold = Hold.BUDGET, f"the budgets of pool {claim.pool} allow no further disruption now"
        if hold:
            keep.append(Kept(node.name, *hold))
        else:
            budget[claim.pool] -= 1
            remove.append(Removal(node.name, claim.id, Reason.EMPTY))
    return remove, sorted(keep, key=lambda kept: kept.node)


def _in_use(snapshot: Snapshot, claim: Claim, node: Node, nominated: set[str]) -> tuple[Hold, str] | None:
    pods = snapshot.pods_on(node)
    if disruption := snapshot.leaving.get(claim.instance_id):
        return Hold.LEAVING, f"it is already leaving ({disruption.reason})"
    if node.deleting:
        return Hold.LEAVING, "its Node is being deleted"
    if claim.phase is not ClaimPhase.READY:
        return Hold.JOINING, "it is not ready yet"
    if count := sum(pod.holds_node(snapshot.now) for pod in pods):
        return Hold.NOT_EMPTY, f"it runs {count} pod{'s' * (count > 1)}"
    if node.name in nominated or outstanding_shapes(claim, pods, snapshot.now):
        return Hold.NOMINATED, "pending pods are expected on it"
    return None


def _protected(snapshot: Snapshot, claim: Claim, node: Node) -> tuple[Hold, str] | None:
    if node.do_not_disrupt:
        return Hold.DO_NOT_DISRUPT, "it is annotated karpenter.sh/do-not-disrupt"
    if pod := next((pod for pod in snapshot.pods_on(node) if pod.do_not_disrupt and not pod.finished), None):
        return Hold.DO_NOT_DISRUPT, f"{pod.key} is annotated karpenter.sh/do-not-disrupt"
    if snapshot.state.unreadable:
        return Hold.UNREADABLE_STATE, f"this version cannot read the stored item {snapshot.state.unreadable[0]}"
    if claim.pool not in snapshot.blueprints:
        return Hold.UNKNOWN_POOL, f"its pool {claim.pool} is not in the configuration"
    pool = snapshot.blueprints[claim.pool].pool
    if pool.annotations.get(labels.DO_NOT_DISRUPT) == "true":
        return Hold.DO_NOT_DISRUPT, f"the template of pool {pool.name} is annotated karpenter.sh/do-not-disrupt"
    return _waiting(pool, empty_since(snapshot, claim) or 0, snapshot.now)


def _waiting(pool: Pool, since: float, now: float) -> tuple[Hold, str] | None:
    if pool.consolidate_after is None:
        return Hold.CONSOLIDATION_OFF, f"pool {pool.name} has consolidateAfter: Never"
    if now < (due := since + pool.consolidate_after):
        return Hold.CONSOLIDATE_AFTER, f"it is empty, and may go at {rfc3339(due)}"
    return None
