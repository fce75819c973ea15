"""Keeping each ready node's timers, fingerprint and finalizer up to date, and dropping records that have lapsed."""

import contextlib

from msgspec.structs import replace

from joiner.model.config import fingerprints
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.records.base import Record
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.planning.backoff import BOUGHT_BACK_SECONDS
from joiner.planning.disruption import consolidate_after
from joiner.state.lease import Lease
from joiner.state.table import MAX_WRITES, StaleError
from joiner.workflows.disruption import surge
from joiner.workflows.runtime.runtime import Runtime

_NODE_UPDATES_PER_PASS = 100


def resync(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    state, changed, unmarked = snapshot.state, [], []
    for claim in (claim for claim in state.claims if claim.phase is NodeClaimPhase.READY):
        if node := snapshot.node_of(claim):
            current = claim
            if claim.instance_id not in snapshot.leaving and claim.missing_since is None:
                current = replace(
                    consolidate_after.sampled(snapshot, claim), fingerprint=_fingerprint(snapshot, claim, node)
                )
                is_marked = node.has_finalizer and node.fingerprint == current.fingerprint
                unmarked += [] if is_marked or node.deleting else [(node, current)]
            current = replace(
                current, unhealthy_since=(claim.unhealthy_since or snapshot.now) if node.failing_condition else None
            )
            changed += [current] if current != claim else []
    for start in range(0, len(changed), MAX_WRITES):
        with contextlib.suppress(StaleError):  # an instance has just been ended; the next pass samples again
            lease.commit(changed[start : start + MAX_WRITES])
    for node, claim in unmarked[:_NODE_UPDATES_PER_PASS]:
        lease.renew_if_due()
        notes = {labels.FINGERPRINT: claim.fingerprint}
        runtime.kube.update_node(node.name, node.instance_id, annotations=notes, finalizer=True)
    busy = snapshot.leaving.keys() | snapshot.making_room.keys()
    staying = (snapshot.node_of(claim) for claim in state.claims if claim.instance_id not in busy)
    surge.reattach(runtime, (pod for node in staying for pod in snapshot.pods_on(node)))
    lapsed: list[Record] = [each for each in state.backoffs if each.forgotten_at <= snapshot.now]
    lapsed += [each for each in state.removed_nodes if each.left_at + BOUGHT_BACK_SECONDS <= snapshot.now]
    if lapsed:
        lease.commit(delete=lapsed[:MAX_WRITES])


def _fingerprint(snapshot: Snapshot, claim: NodeClaim, node: Node) -> str:
    """The Node's copy outlives the table. A node with none is taken to be current: an upgrade drifts nothing."""
    node_template = snapshot.node_templates.get(claim.pool)
    known = filter(fingerprints.is_comparable, (claim.fingerprint, node.fingerprint))
    return next(known, node_template.fingerprint if node_template else "")
