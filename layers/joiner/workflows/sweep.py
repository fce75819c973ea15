"""Bringing claims, instances and Nodes back into agreement after a lost event or a lost table."""

import contextlib

from msgspec.structs import replace

from joiner.aws import instances
from joiner.model import disruptions
from joiner.model.claims import Claim, ClaimPhase
from joiner.model.disruptions import Phase, Reason
from joiner.model.nodes import INVISIBLE_SECONDS, Instance
from joiner.model.snapshot import Snapshot
from joiner.model.taints import DISRUPTED
from joiner.planning import claims
from joiner.state.lease import Lease
from joiner.state.table import StaleError
from joiner.workflows.drain import give_back
from joiner.workflows.runtime import Runtime


def sweep(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    # Listed after the state was read, so that an instance whose claim has just been cleared shows as ended.
    owned = {instance.id: instance for instance in instances.owned(runtime.aws, runtime.settings.cluster)}
    _rebuild_claims(runtime, lease, snapshot, owned)
    doomed = {
        target.instance_id
        for each in snapshot.state.disruptions
        if each.phase is Phase.TERMINATING or (each.is_under_way and not each.reason.is_optional)
        for target in each.targets
    }
    for claim in snapshot.state.claims:
        if claim.instance_id and claim.instance_id not in doomed:
            lease.renew_if_due()
            with contextlib.suppress(StaleError):  # interrupt got there first
                _check_claim(runtime, lease, snapshot, claim, owned.get(claim.instance_id))


def _rebuild_claims(runtime: Runtime, lease: Lease, snapshot: Snapshot, owned: dict[str, Instance]) -> None:
    state = snapshot.state
    if state.unreadable:
        return  # one of them may be the missing claim
    known = {claim.instance_id for claim in state.claims} | snapshot.leaving.keys()
    unanswered = {launch.id for launch in state.launches}
    for instance in owned.values():
        ownership = instance.ownership
        if ownership and not instance.ending and instance.id not in known and ownership.launch not in unanswered:
            lease.commit([claims.rebuilt(snapshot, instance, ownership)])
            runtime.telemetry.warning("Claim rebuilt from tags", instance=instance.id, pool=ownership.pool)


def _check_claim(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: Claim, instance: Instance | None) -> None:
    node = snapshot.node_of(claim)
    target = disruptions.target_of(claim, node.name if node else claim.node)
    if instance is None:
        if snapshot.now < target.launched_at + INVISIBLE_SECONDS:
            return
        instance = instances.find(runtime.aws, runtime.settings.cluster, claim.instance_id)
        if instance and instance.alive and instance.ownership is None:
            runtime.kube.update_node(target.node, target.instance_id, finalizer=False)
            lease.commit(delete=[claim])
            runtime.telemetry.warning("Instance lost its tags, and is left alone", instance=instance.id)
            return
    # A kubelet that still reports outweighs an instance that EC2 fails to list.
    if not (instance.alive if instance else node and node.ready):
        lease.commit([disruptions.begin(Reason.INSTANCE_STOPPED, target, snapshot.now)])
    elif node.deleting if node else claim.phase is ClaimPhase.READY:
        deleted = disruptions.begin(Reason.NODE_DELETED, target, snapshot.now)
        lease.commit([replace(deleted, awaits_room=True, grace_seconds=snapshot.grace_of(claim.pool))])
    elif node and node.has_taint(DISRUPTED) and claim.instance_id not in snapshot.leaving:
        give_back(runtime, node.name, claim.instance_id)
    elif instance and instance.subnet and not claim.subnet:
        lease.commit([replace(claim, subnet=instance.subnet, security_groups=instance.security_groups)])
