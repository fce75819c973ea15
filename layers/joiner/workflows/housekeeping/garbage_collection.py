"""Bringing claims, instances and Nodes back into agreement after a lost event or a lost table.

What is missing from a list is looked up again by itself. Nothing is ended here: that is left to the gate.
"""

import contextlib

from msgspec.structs import replace

from joiner.aws import instances, tags
from joiner.model.ec2.catalog import ON_DEMAND
from joiner.model.ec2.instances import INVISIBLE_SECONDS, Instance
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.records import disruptions
from joiner.model.records.base import CLAIMS_REBUILT_ID, ClaimsRebuiltMarker, Record
from joiner.model.records.disruptions import Target
from joiner.model.records.node_claims import LAUNCH_SECONDS, NodeClaim, NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim import transitions
from joiner.state.lease import Lease
from joiner.state.table import MAX_WRITES, StaleError
from joiner.workflows.disruption.drain import untaint
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_RECHECK_SECONDS = 50


def collect(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    owned = rebuild_claims(runtime, lease, snapshot)
    doomed = snapshot.state.doomed_instance_ids
    for claim in snapshot.state.claims:
        if claim.instance_id and claim.instance_id not in doomed:
            lease.renew_if_due()
            with contextlib.suppress(StaleError):  # interrupt got there first, or its removal has begun
                _check_claim(runtime, lease, snapshot, claim, owned.get(claim.instance_id))
    if not snapshot.state.unreadable:  # one of which may be the missing record
        _check_nodes(runtime, lease, snapshot, owned)
        _check_launches(lease, snapshot)


def rebuild_claims(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> dict[str, Instance]:
    """An instance with no claim gets one, and is ended only if it then never joins. Returns all that are ours."""
    # Listed after the state was read, so that an instance whose claim has just been cleared shows as ended.
    state, owned = snapshot.state, instances.owned(runtime.aws, runtime.settings.cluster)
    known = {claim.instance_id for claim in state.claims} | snapshot.leaving.keys()
    unanswered = {launch.id for launch in state.launches}
    found = [
        transitions.rebuilt(snapshot, each, each.ownership)
        for each in owned
        if each.ownership and not each.ending and each.id not in known and each.ownership.launch not in unanswered
    ]
    if not state.unreadable:
        records: list[Record] = [
            *found,
            *([] if state.rebuilt_markers else [ClaimsRebuiltMarker(id=CLAIMS_REBUILT_ID)]),
        ]
        for start in range(0, len(records), MAX_WRITES):
            lease.commit(records[start : start + MAX_WRITES])
        for claim in found:
            if claim.launch == tags.ADOPTED and state.rebuilt_markers:
                runtime.telemetry.info("Node adopted", instance=claim.instance_id, pool=claim.pool)
            else:
                _report(runtime, "Claim rebuilt from tags", claim.instance_id)
    return {instance.id: instance for instance in owned}


def _check_claim(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim, instance: Instance | None
) -> None:
    node = snapshot.node_of(claim)
    target = disruptions.target_of(claim, node.name if node else claim.node)
    if instance is None and snapshot.now >= target.launched_at + INVISIBLE_SECONDS:
        instance = instances.find(runtime.aws, runtime.settings.cluster, claim.instance_id)
        if instance is None and not (node and node.ready):  # a kubelet that still reports outweighs EC2's silence
            _mark_or_clear(runtime, lease, snapshot, claim, target)
            return
    if instance and instance.alive and instance.ownership is None:
        runtime.kube.update_node(target.node, target.instance_id, finalizer=False)
        lease.commit(delete=[claim])
        _report(runtime, "Instance lost its tags, and is left alone", instance.id)
    elif instance and not instance.alive:
        lease.commit([disruptions.begin(Reason.INSTANCE_STOPPED, target, snapshot.now)])
    elif _is_deleted(runtime, claim, node):
        _drain_deleted(lease, snapshot, target)
    elif node and node.has_taint(DISRUPTED) and claim.instance_id not in snapshot.leaving:
        untaint(runtime, node.name, claim.instance_id)
    elif instance:
        _follow_instance(runtime, lease, snapshot, claim, instance)


def _mark_or_clear(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim, target: Target) -> None:
    if claim.missing_since is None:
        lease.commit([replace(claim, missing_since=snapshot.now)])
        _report(runtime, "Instance missing", claim.instance_id)
    elif snapshot.now >= claim.missing_since + _RECHECK_SECONDS:
        lease.commit([disruptions.begin(Reason.INSTANCE_STOPPED, target, snapshot.now)])


def _is_deleted(runtime: Runtime, claim: NodeClaim, node: Node | None) -> bool:
    if node is None and claim.phase is NodeClaimPhase.READY:
        node = runtime.kube.node(claim.node, claim.instance_id)
        return node is None or node.deleting
    return node is not None and node.deleting


def _drain_deleted(lease: Lease, snapshot: Snapshot, target: Target) -> None:
    deleted = disruptions.begin(Reason.NODE_DELETED, target, snapshot.now)
    if all(each.id != deleted.id for each in snapshot.state.disruptions):
        lease.commit(
            [
                replace(
                    deleted,
                    awaits_room=True,
                    grace_seconds=snapshot.pool_statuses[target.pool].termination_grace_period,
                )
            ]
        )


def _follow_instance(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim, instance: Instance) -> None:
    current = replace(claim, missing_since=None)
    if not claim.subnet:
        current = replace(current, subnet=instance.subnet, security_groups=instance.security_groups)
    if (
        claim.phase is NodeClaimPhase.READY
        and claim.offering
        and claim.offering.reservation
        and not instance.reservation
    ):
        # Its reservation has ended, and it runs on at the on-demand price.
        changes = {labels.CAPACITY_TYPE: ON_DEMAND, **dict.fromkeys(labels.OF_RESERVATION)}
        runtime.kube.update_node(claim.node, claim.instance_id, labels=changes)
        current = transitions.demoted(snapshot, current)
    if current != claim:
        lease.commit([current])


def _check_nodes(runtime: Runtime, lease: Lease, snapshot: Snapshot, owned: dict[str, Instance]) -> None:
    """A Node is known for Joiner's by its instance's tags, or, once EC2 has forgotten that, by the finalizer."""
    known = {claim.instance_id for claim in snapshot.state.claims} | snapshot.leaving.keys()
    for node in (node for node in snapshot.nodes if node.instance_id and node.instance_id not in known):
        listed = owned.get(node.instance_id)
        if not (listed.ending if listed else node.has_finalizer):
            continue
        lease.renew_if_due()
        instance = instances.find(runtime.aws, runtime.settings.cluster, node.instance_id)
        if instance and instance.ownership is None and not instance.ending:
            runtime.kube.update_node(node.name, node.instance_id, finalizer=False)
        elif instance.ending if instance else not node.ready:
            lease.commit([transitions.orphaned(node, snapshot.now)])
            _report(runtime, "Node has no instance", node.instance_id)


def _check_launches(lease: Lease, snapshot: Snapshot) -> None:
    """A launch and its claims are written together, so only an edit of the table parts them."""
    state, overdue = snapshot.state, snapshot.now - LAUNCH_SECONDS
    present = {claim.id for claim in state.claims}
    whole = {launch.id for launch in state.launches if present.issuperset(launch.claims)}
    parted: list[Record] = [each for each in state.launches if each.id not in whole and each.created_at < overdue]
    waiting = (claim for claim in state.claims if claim.phase is NodeClaimPhase.LAUNCHING)
    parted += [claim for claim in waiting if claim.launch not in whole and claim.created_at < overdue]
    if parted:
        lease.commit(delete=parted[:MAX_WRITES])


def _report(runtime: Runtime, message: str, instance_id: str) -> None:
    runtime.telemetry.warning(message, instance=instance_id)
    runtime.telemetry.count(Metric.ORPHANS)
