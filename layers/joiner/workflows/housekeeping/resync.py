"""The periodic resync: keeping each ready node's timers, fingerprint and finalizer current, and expiring records."""

import contextlib
from typing import NamedTuple

from msgspec.structs import replace

from joiner.model.config import fingerprints
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.records.base import Record
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.planning.backoff import RELAUNCH_WINDOW_SECONDS
from joiner.planning.disruption import consolidate_after
from joiner.state.lease import Lease
from joiner.state.table import MAX_WRITES, StaleError
from joiner.workflows.disruption import surge
from joiner.workflows.runtime.runtime import Runtime

_NODE_UPDATES_PER_PASS = 100


class _OutdatedNode(NamedTuple):
    """A Node that lacks Joiner's finalizer or the right fingerprint annotation."""

    node: Node
    fingerprint: str


def resync(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    """Updates the ready NodeClaims and their Nodes, reattaches pods that were left detached, and expires records."""
    changed_claims, outdated_nodes = _find_changes(snapshot)
    for offset in range(0, len(changed_claims), MAX_WRITES):
        with contextlib.suppress(StaleError):  # an instance has just been terminated; the next pass samples again
            lease.commit(changed_claims[offset : offset + MAX_WRITES])
    for node, fingerprint in outdated_nodes[:_NODE_UPDATES_PER_PASS]:
        lease.renew_if_due()
        annotations = {labels.FINGERPRINT: fingerprint}
        runtime.kube.update_node(node.name, node.instance_id, annotations=annotations, finalizer=True)
    _reattach_pods(runtime, snapshot)
    if expired := expired_records(snapshot):
        lease.commit(delete=expired[:MAX_WRITES])


def _find_changes(snapshot: Snapshot) -> tuple[list[NodeClaim], list[_OutdatedNode]]:
    """Returns the ready NodeClaims whose timers or fingerprint have changed, and the Nodes that need a patch."""
    changed_claims = []
    outdated_nodes = []
    for claim in snapshot.state.claims:
        node = snapshot.node_of(claim)
        if claim.phase is not NodeClaimPhase.READY or node is None:
            continue
        updated = claim
        is_staying = claim.instance_id not in snapshot.leaving and claim.missing_since is None
        if is_staying:
            fingerprint = _fingerprint(snapshot, claim, node)
            # An adopted or rebuilt NodeClaim has no certificates. Its node works, so it is taken to trust today's.
            certificates = claim.certificates or snapshot.cluster.certificates
            updated = consolidate_after.sampled(snapshot, claim)
            updated = replace(updated, fingerprint=fingerprint, certificates=certificates)
            is_current = node.has_finalizer and node.fingerprint == fingerprint
            if not (is_current or node.deleting):
                outdated_nodes.append(_OutdatedNode(node, fingerprint))
        unhealthy_since = (claim.unhealthy_since or snapshot.now) if node.failing_condition else None
        updated = replace(updated, unhealthy_since=unhealthy_since)
        if updated != claim:
            changed_claims.append(updated)
    return changed_claims, outdated_nodes


def _fingerprint(snapshot: Snapshot, claim: NodeClaim, node: Node) -> str:
    """Returns the fingerprint that drift is judged by: the NodeClaim's, or else the Node's, which outlives the table.

    A node with no comparable fingerprint is taken to be current, so that upgrading Joiner drifts no node.
    """
    for fingerprint in (claim.fingerprint, node.fingerprint):
        if fingerprints.is_comparable(fingerprint):
            return fingerprint
    node_template = snapshot.node_templates.get(claim.pool)
    return node_template.fingerprint if node_template else ""


def _reattach_pods(runtime: Runtime, snapshot: Snapshot) -> None:
    """Reattaches the pods that are still detached for a surge although no disruption of their node is under way."""
    disrupted_ids = snapshot.leaving.keys() | snapshot.making_room.keys()
    for claim in snapshot.state.claims:
        if claim.instance_id not in disrupted_ids:
            surge.reattach(runtime, snapshot.pods_on(snapshot.node_of(claim)))


def expired_records(snapshot: Snapshot) -> list[Record]:
    """Returns the back-offs and the records of removed nodes that no plan reads any more."""
    state = snapshot.state
    return [
        *(backoff for backoff in state.backoffs if backoff.forgotten_at <= snapshot.now),
        *(removed for removed in state.removed_nodes if removed.left_at + RELAUNCH_WINDOW_SECONDS <= snapshot.now),
    ]
