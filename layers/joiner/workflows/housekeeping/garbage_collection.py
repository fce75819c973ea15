"""Garbage collection: bringing NodeClaims, instances and Nodes back into agreement after a lost event or a lost table.

Whatever is missing from a list is looked up again by its id. No instance is terminated here: this module only records
disruptions, which go through `disruption/termination.py` like any other.
"""

import contextlib

from msgspec.structs import replace

from joiner.aws import instances, tags
from joiner.model.ec2.catalog import ON_DEMAND
from joiner.model.ec2.instances import EVENTUAL_CONSISTENCY_SECONDS, Instance
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.records import disruptions, history
from joiner.model.records.base import CLAIMS_REBUILT_ID, ClaimsRebuiltMarker, Record
from joiner.model.records.disruptions import Target
from joiner.model.records.node_claims import LAUNCH_SECONDS, NodeClaim, NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim import transitions
from joiner.state.lease import Lease
from joiner.state.table import MAX_WRITES, StaleError
from joiner.workflows.disruption.taints import untaint
from joiner.workflows.nodeclaim.registration import record_early_end
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_RECHECK_SECONDS = 50  # a missing instance counts as gone only if it is still missing at the next tick


def collect(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> dict[str, Instance]:
    """Checks every instance, NodeClaim, Node and launch against the others, and repairs the records.

    Returns the cluster's instances, by id.
    """
    owned_instances = rebuild_claims(runtime, lease, snapshot)
    doomed_instance_ids = snapshot.state.doomed_instance_ids
    for claim in snapshot.state.all_claims:
        if claim.instance_id and claim.instance_id not in doomed_instance_ids:
            lease.renew_if_due()
            with contextlib.suppress(StaleError):  # interrupt recorded the change first, or the removal has begun
                _check_claim(runtime, lease, snapshot, claim, owned_instances.get(claim.instance_id))
    if not snapshot.state.unreadable:  # an unreadable item may be the record that seems to be missing
        _check_unclaimed_nodes(runtime, lease, snapshot, owned_instances)
        _delete_incomplete_launches(lease, snapshot)
    return owned_instances


def rebuild_claims(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> dict[str, Instance]:
    """Stores a NodeClaim for each of this cluster's instances that lacks one. Returns all its instances, by id.

    Such an instance is terminated only if its node then never joins.
    """
    state = snapshot.state
    # Listed after the table was read, so that an instance whose NodeClaim has just been deleted shows as ended.
    owned_instances = instances.owned(runtime.aws, runtime.settings.cluster)
    if not state.unreadable:
        rebuilt = _missing_claims(snapshot, owned_instances)
        # In a table that has just been emptied, a node with that tag was adopted long ago.
        adopted = {claim.id for claim in rebuilt if claim.launch == tags.ADOPTED and state.rebuilt_markers}
        for offset in range(0, len(rebuilt), MAX_WRITES):
            group = rebuilt[offset : offset + MAX_WRITES]
            lease.commit(group, history=[history.rebuilt(each, each.id in adopted, snapshot.now) for each in group])
        if not state.rebuilt_markers:
            lease.commit([ClaimsRebuiltMarker(id=CLAIMS_REBUILT_ID)])
        for claim in rebuilt:
            if claim.id in adopted:
                runtime.telemetry.info("Node adopted", instance=claim.instance_id, pool=claim.pool)
            else:
                _report_orphan(runtime, "Claim rebuilt from tags", claim.instance_id)
    return {instance.id: instance for instance in owned_instances}


def _missing_claims(snapshot: Snapshot, owned_instances: list[Instance]) -> list[NodeClaim]:
    """Returns NodeClaims made from the tags of the instances that no record accounts for."""
    recorded_ids = _recorded_instance_ids(snapshot)
    unanswered_launches = {launch.id for launch in snapshot.state.launches}
    claims = []
    for instance in owned_instances:
        if instance.ownership is None or instance.is_terminating or instance.id in recorded_ids:
            continue
        if instance.ownership.launch not in unanswered_launches:  # resending a launch finds its instances
            claims.append(transitions.rebuilt(snapshot, instance, instance.ownership))
    return claims


def _recorded_instance_ids(snapshot: Snapshot) -> set[str]:
    return {claim.instance_id for claim in snapshot.state.all_claims} | snapshot.leaving.keys()


def _check_claim(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim, instance: Instance | None
) -> None:
    """Reconciles a NodeClaim with its Node and its instance. `instance` is None if the list by tags lacked it."""
    node = snapshot.node_of(claim)
    target = disruptions.target_of(claim, node.name if node else claim.node)
    if instance is None and snapshot.now >= target.launched_at + EVENTUAL_CONSISTENCY_SECONDS:
        instance = instances.find(runtime.aws, runtime.settings.cluster, claim.instance_id)
        if instance is None and not (node and node.ready):  # a kubelet that still reports outweighs EC2's silence
            _handle_missing_instance(runtime, lease, snapshot, claim, target)
            return
    if instance and instance.ownership is None and (instance.is_alive or claim.is_standby):
        runtime.kube.update_node(target.node, target.instance_id, finalizer=False)
        lease.commit(delete=[claim])
        _report_orphan(runtime, "Instance lost its tags, and is left alone", instance.id)
    elif instance and claim.explains_state_of(instance, snapshot.now):
        _update_from_instance(runtime, lease, snapshot, claim, instance)
    elif instance and claim.is_failed_by_end_of(instance) and claim.instance_id not in snapshot.leaving:
        record_early_end(runtime, lease, snapshot, claim, instance.state_reason)
    elif instance and not instance.is_alive:
        _record_stopped(lease, snapshot, target, instance.describe_end())
    elif _is_node_deleted(runtime, claim, node):
        _disrupt_deleted_node(lease, snapshot, target)
    elif node and node.has_taint(DISRUPTED) and claim.instance_id not in snapshot.leaving:
        untaint(runtime, node.name, claim.instance_id)
    elif instance:
        _update_from_instance(runtime, lease, snapshot, claim, instance)


def _handle_missing_instance(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim, target: Target
) -> None:
    """Notes when the instance was first missed. If it is still missing later, starts the removal of its records."""
    if claim.missing_since is None:
        lease.commit([replace(claim, missing_since=snapshot.now)])
        _report_orphan(runtime, "Instance missing", claim.instance_id)
    elif snapshot.now >= claim.missing_since + _RECHECK_SECONDS:
        _record_stopped(lease, snapshot, target, "EC2 no longer lists its instance")


def _record_stopped(lease: Lease, snapshot: Snapshot, target: Target, detail: str) -> None:
    disruption = replace(disruptions.begin(Reason.INSTANCE_STOPPED, target, snapshot.now), detail=detail)
    lease.commit([disruption], history=history.interruptions(disruption))


def _is_node_deleted(runtime: Runtime, claim: NodeClaim, node: Node | None) -> bool:
    """Whether the NodeClaim's Node is being deleted, or had been ready and has gone."""
    if node is None and claim.phase is NodeClaimPhase.READY:
        node = runtime.kube.node(claim.node, claim.instance_id)
        return node is None or node.deleting
    return node is not None and node.deleting


def _disrupt_deleted_node(lease: Lease, snapshot: Snapshot, target: Target) -> None:
    """Starts to replace and drain a node that someone has deleted, unless that has begun already."""
    grace_seconds = snapshot.pool_statuses[target.pool].termination_grace_period
    disruption = disruptions.begin_for_deleted_node(target, grace_seconds, snapshot.now)
    if all(recorded.id != disruption.id for recorded in snapshot.state.disruptions):
        lease.commit([disruption])


def _update_from_instance(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim, instance: Instance
) -> None:
    """Stores what only the running instance can tell: its network settings, and the end of its reservation."""
    updated = replace(claim, missing_since=None)
    if not claim.subnet:
        updated = replace(updated, subnet=instance.subnet, security_groups=instance.security_groups)
    was_reserved = claim.phase is NodeClaimPhase.READY and claim.offering and claim.offering.reservation
    if was_reserved and not instance.reservation:
        # The reservation has ended, and the instance runs on at the on-demand price.
        label_patch = {labels.CAPACITY_TYPE: ON_DEMAND, **dict.fromkeys(labels.RESERVATION_LABELS)}
        runtime.kube.update_node(claim.node, claim.instance_id, labels=label_patch)
        updated = transitions.demoted(snapshot, updated)
    if updated != claim:
        lease.commit([updated])


def _check_unclaimed_nodes(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, owned_instances: dict[str, Instance]
) -> None:
    """Finds Joiner's Nodes that have neither a NodeClaim nor a running instance with this cluster's tags.

    A Node is known to be Joiner's by its instance's tags or, once EC2 has forgotten the instance, by the finalizer.
    """
    recorded_ids = _recorded_instance_ids(snapshot)
    for node in snapshot.nodes:
        if not node.instance_id or node.instance_id in recorded_ids:
            continue
        listed_instance = owned_instances.get(node.instance_id)
        may_be_orphaned = listed_instance.is_terminating if listed_instance else node.has_finalizer
        if not may_be_orphaned:
            continue
        lease.renew_if_due()
        instance = instances.find(runtime.aws, runtime.settings.cluster, node.instance_id)
        has_ended = instance.is_terminating if instance else not node.ready
        if has_ended:
            lease.commit([transitions.orphaned(node, snapshot.now)])
            _report_orphan(runtime, "Node has no instance", node.instance_id)
        elif instance and instance.ownership is None:  # the instance is no longer Joiner's
            runtime.kube.update_node(node.name, node.instance_id, finalizer=False)


def _delete_incomplete_launches(lease: Lease, snapshot: Snapshot) -> None:
    """Deletes overdue launches that lack a NodeClaim, and overdue NodeClaims that lack a complete launch.

    A launch and its NodeClaims are written together, so only an edit of the table separates them.
    """
    state = snapshot.state
    cutoff = snapshot.now - LAUNCH_SECONDS
    claim_ids = {claim.id for claim in state.all_claims}
    complete = {launch.id for launch in state.launches if claim_ids.issuperset(launch.claims)}
    launching = [claim for claim in state.all_claims if claim.phase is NodeClaimPhase.LAUNCHING]
    leftovers: list[Record] = [
        *(launch for launch in state.launches if launch.id not in complete and launch.created_at < cutoff),
        *(claim for claim in launching if claim.launch not in complete and claim.created_at < cutoff),
    ]
    if leftovers:
        lease.commit(delete=leftovers[:MAX_WRITES])


def _report_orphan(runtime: Runtime, message: str, instance_id: str) -> None:
    runtime.telemetry.warning(message, instance=instance_id)
    runtime.telemetry.count(Metric.ORPHANS)
