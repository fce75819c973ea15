"""Keeping each pool's standby nodes: launching them, pulling their images, stopping them and removing old ones.

A standby node keeps its `unregistered` taint until it stops. Its Node is then deleted, because a Node that is not Ready
would hold up the roll-outs of DaemonSets. When the instance starts, its kubelet registers as if it were new.
"""

import contextlib
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from joiner.aws import instances
from joiner.aws.clients import AwsError
from joiner.kube import image_pulls
from joiner.kube.transport import KubeError
from joiner.model import events
from joiner.model.ec2.instances import Instance
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod
from joiner.model.records import disruptions
from joiner.model.records.disruptions import DisruptionPhase
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.planning import standby
from joiner.planning.nodeclaim import transitions
from joiner.state.lease import Lease
from joiner.state.table import StaleError
from joiner.workflows.nodeclaim import launch, registration
from joiner.workflows.observe.snapshot import UserData, with_own_writes
from joiner.workflows.runtime.runtime import Runtime

_REPEAT_WARNING_SECONDS = 900


def advance(runtime: Runtime, lease: Lease, snapshot: Snapshot, owned_instances: Mapping[str, Instance]) -> None:
    """Takes each standby node's next step towards `stopped`, and starts the removals that are due."""
    for claim in snapshot.state.standby_claims:
        instance = owned_instances.get(claim.instance_id)
        if instance is None or instance.is_terminating or instance.id in snapshot.leaving:
            continue  # garbage collection sees to those
        lease.renew_if_due()
        try:
            with contextlib.suppress(StaleError):
                _take_step(runtime, lease, snapshot, claim, instance)
        except (AwsError, KubeError) as error:
            runtime.telemetry.warning("Standby node not updated", instance=instance.id, error=str(error))

    for claim, removal in standby.to_remove(with_own_writes(runtime, snapshot)):
        record = disruptions.begin(removal.reason, disruptions.target_of(claim, ""), snapshot.now)
        detail = f"it was on standby, and {removal.detail}"
        with contextlib.suppress(StaleError):  # a cancelled removal is still stored
            # It has no pods, so it needs no replacement.
            lease.commit([replace(record, detail=detail, phase=DisruptionPhase.DRAINING, draining_at=snapshot.now)])


def refill(runtime: Runtime, lease: Lease, snapshot: Snapshot, user_data: UserData) -> None:
    """Launches the standby nodes that the pools lack."""
    if not snapshot.cluster.standby or snapshot.state.unreadable:  # an unreadable item may be one of them
        return
    plan = standby.to_launch(snapshot)
    for warning in plan.warnings:
        runtime.cooldowns.once(warning, _REPEAT_WARNING_SECONDS, partial(runtime.telemetry.warning, warning))
    batches = [batch._replace(is_standby=True) for batch in launch.batched(plan.launch)]
    launch.start(runtime, lease, snapshot, batches, user_data)


def _take_step(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim, instance: Instance) -> None:
    # Read afresh, as a pod that tolerates every taint can be scheduled to the node at any moment.
    seen = snapshot.node_of(claim)
    node, pods = runtime.kube.node_and_pods(seen.name, instance.id) if seen else (None, [])
    if workload_pods := [pod for pod in pods if pod.is_active_workload(snapshot.now)]:
        lease.commit([transitions.in_service(claim, workload_pods, snapshot.now)])
        runtime.publish({events.PROVISION_REQUESTED: {}})
    elif claim.phase is NodeClaimPhase.JOINING:
        if node and node.ready:
            if _is_done_pulling(runtime, snapshot, claim, node, pods):
                _stop(runtime, lease, claim)
        elif claim.is_late_to_join(snapshot.now):
            registration.give_up(runtime, lease, snapshot, claim, node)
    elif instance.is_alive:  # the call was lost, or someone has started it
        _stop(runtime, lease, claim)
    elif instance.state == "stopped":
        if node:
            runtime.kube.delete_node(node)
        if claim.phase is not NodeClaimPhase.STOPPED:
            lease.commit([replace(claim, phase=NodeClaimPhase.STOPPED)])
            runtime.telemetry.info("Standby node stopped", instance=instance.id, pool=claim.pool)


def _is_done_pulling(runtime: Runtime, snapshot: Snapshot, claim: NodeClaim, node: Node, pods: list[Pod]) -> bool:
    """Has the node pull its pool's images, and returns whether it has them, or has had its time."""
    settings = snapshot.cluster.standby.get(claim.pool)
    if not (settings and settings.images) or any(image_pulls.has_pulled(pod) for pod in pods):
        return True
    if claim.is_late_to_join(snapshot.now):
        runtime.telemetry.warning("Standby node stops without all its images", instance=claim.instance_id)
        return True
    image_pulls.start(runtime.kube, node, settings.images)
    return False


def _stop(runtime: Runtime, lease: Lease, claim: NodeClaim) -> None:
    """Stops the instance. The phase is stored first, so that EC2's notice is not taken for an interruption."""
    lease.commit([replace(claim, phase=NodeClaimPhase.STOPPING)])
    instances.stop(runtime.aws, claim.instance_id)
