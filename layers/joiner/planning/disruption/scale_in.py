"""Scale-in: which nodes leave a static pool that has more nodes than its `replicas`."""

from collections.abc import Collection, Sequence

from joiner.model.plan import Removal
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.blockers import Blockers
from joiner.planning.disruption.candidates import Candidate


def surplus_nodes(
    snapshot: Snapshot, eligible: Sequence[Candidate], due: Collection[Candidate], blockers: Blockers
) -> dict[Candidate, Removal]:
    """Returns a removal for each node by which a static pool is too large.

    Nodes that nothing blocks go first. Among those, nodes that are `due` for replacement anyway go first, and then
    the nodes that are cheapest to disrupt.
    """
    surplus: dict[Candidate, Removal] = {}
    for pool in snapshot.pools:
        status = snapshot.pool_statuses[pool.name]
        if status.target_nodes is None or not status.accepts_pods:
            continue
        excess = _ready_count(snapshot, pool.name) - status.target_nodes
        if excess <= 0:
            continue
        detail = f"pool {pool.name} has more than its {status.target_nodes} node(s)"
        removals = {node: node.removal(Reason.SCALED_IN, detail) for node in eligible if node.claim.pool == pool.name}
        blocked = {node for node, removal in removals.items() if blockers.for_replacement(node, removal)}
        ranked = sorted(removals, key=lambda node: (node in blocked, node not in due, node.disruption_cost))
        surplus |= {node: removals[node] for node in ranked[:excess]}
    return surplus


def _ready_count(snapshot: Snapshot, pool: str) -> int:
    """Returns how many of the pool's nodes are ready and are not already leaving."""
    return sum(
        claim.pool == pool and claim.phase is NodeClaimPhase.READY and claim.instance_id not in snapshot.leaving
        for claim in snapshot.state.claims
    )
