"""When a gang's new nodes open to kube-scheduler. Until then they are cordoned, so that no other pod takes their room.

The cordon has a short deadline, which each pass renews. So if planning fails, the nodes are uncordoned all the same.
"""

from collections.abc import Iterator

from joiner.model.k8s.gangs import GangRef
from joiner.model.k8s.nodes import Node
from joiner.model.plan import Plan
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim.binding import HOLD_SECONDS

_RENEW_WITHIN_SECONDS = 150  # of the deadline, which leaves two ticks


def changes(snapshot: Snapshot, plan: Plan) -> Iterator[tuple[Node, float | None]]:
    """Yields each held node whose hold changes, with its new deadline, or with None to open it."""
    for ref, claims in snapshot.claims_by_gang.items():
        may_open = _may_open(snapshot, plan, ref)
        for node in map(snapshot.node_of, claims):
            if node is None or node.held_until is None:
                continue
            if may_open:
                yield node, None
            elif 0 < node.held_until - snapshot.now < _RENEW_WITHIN_SECONDS:
                yield node, snapshot.now + HOLD_SECONDS


def _may_open(snapshot: Snapshot, plan: Plan, ref: GangRef) -> bool:
    """Whether the gang's minimum has room on ready nodes, and its pods are there to take it."""
    gang = snapshot.gangs_by_ref.get(ref)
    if gang is None or (gang.awaits_pods and all(pod.is_requested for pod in snapshot.gang_members[ref])):
        return False
    joining = {claim.id for claim in snapshot.state.claims if claim.phase is not NodeClaimPhase.READY}
    joining |= {
        node.name for claim in snapshot.state.claims if claim.id in joining if (node := snapshot.node_of(claim))
    }
    on_ready_nodes = sum(pod.gang == ref for each in plan.place if each.node not in joining for pod in each.pods)
    return on_ready_nodes >= snapshot.shortfall_of(ref)
