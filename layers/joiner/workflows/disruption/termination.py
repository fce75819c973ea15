"""Terminating instances. This is the only place where a Lambda terminates an instance, whatever the reason.

A termination takes two drain steps:

1. `approve` makes the safety checks, and commits the phase `terminating`, which is never undone.
2. `terminate` calls EC2. Once the instance has gone, it deletes the Node and the records.

The checks trust nothing that the caller has read. A read that fails raises, because unknown is not the same as absent.
"""

import contextlib

from msgspec.structs import replace

from joiner.aws import instances
from joiner.kube.transport import KubeError
from joiner.model.ec2.instances import EVENTUAL_CONSISTENCY_SECONDS, Instance
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.records import history
from joiner.model.records.disruptions import SETTLE_SECONDS, Disruption, DisruptionPhase, Target
from joiner.model.records.history import HistoryEntry
from joiner.model.records.node_claims import NodeClaim
from joiner.model.records.state import State
from joiner.planning.disruption.drain_steps import ObservedNode, reason_to_cancel
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric


class TerminationBlockedError(Exception):
    """A safety check has failed. If `is_permanent`, the disruption should be cancelled, and otherwise retried."""

    def __init__(self, reason: str, is_permanent: bool = False) -> None:
        super().__init__(reason)
        self.is_permanent = is_permanent


def approve(runtime: Runtime, disruption: Disruption) -> None:
    """Commits the phase `terminating` if the instance may be terminated, or raises TerminationBlockedError.

    If the instance turns out to have a Node that the record lacks, the drain starts again with that Node.
    """
    now = runtime.clock.now()
    target = disruption.target
    if disruption.pod_uids_to_evict:
        raise TerminationBlockedError("only some of its pods were to leave", is_permanent=True)
    state = runtime.table.read()
    if state.unreadable:
        raise TerminationBlockedError(f"this version cannot read the stored item {state.unreadable[0]}")
    instance = _find_instance(runtime, target)
    _check_ownership(instance, target, now)
    if late_node := _late_node_name(runtime, target):
        runtime.table.save(replace(disruption, targets=(replace(target, node=late_node),), tainted_at=None))
        return
    if not disruption.is_past_forced_deadline(now):
        if disruption.tainted_at is None or now < disruption.tainted_at + SETTLE_SECONDS:
            raise TerminationBlockedError("the taint has not settled")
        _check_drained(runtime, disruption, now)
    approved = replace(disruption, phase=DisruptionPhase.TERMINATING)
    runtime.table.write([approved], history=_history_of_removal(state, approved, instance, now))


def terminate(runtime: Runtime, disruption: Disruption) -> None:
    """Terminates an approved disruption's instance, and cleans up once the instance has gone.

    It is called again until then.
    """
    assert disruption.phase is DisruptionPhase.TERMINATING
    target = disruption.target
    instance = _find_instance(runtime, target)
    if instance and instance.ownership and not instance.is_terminating:
        instances.terminate(runtime.aws, target.instance_id)
        runtime.telemetry.info("Instance terminating", instance=target.instance_id, node=target.node)
        instance = _find_instance(runtime, target)

    now = runtime.clock.now()
    has_gone = instance.state == "terminated" if instance else not _may_be_unlisted(target, now)
    if not has_gone:
        return
    # Only now: while a kubelet may still run a StatefulSet's pod, deleting its Node would let a twin start.
    if node := runtime.kube.node(_late_node_name(runtime, target) or target.node, target.instance_id):
        if disruption.has_forced_deadline:
            _delete_remaining_pods(runtime, target)
        runtime.kube.delete_node(node)
    claims = _claims_of(runtime, target, instance)
    runtime.table.write(delete=[disruption, *claims])
    for claim in claims:
        runtime.telemetry.info("Node removed", node=claim.node, instance=claim.instance_id, reason=disruption.reason)
    runtime.telemetry.count(Metric.NODES_REMOVED, len(claims))


def _history_of_removal(
    state: State, approved: Disruption, instance: Instance | None, now: float
) -> list[HistoryEntry]:
    """Returns the entry for the removal, or none if another disruption of the same instance was approved first."""
    instance_id = approved.target.instance_id
    others = [each for each in state.disruptions if each.target.instance_id == instance_id and each.id != approved.id]
    claim = next((each for each in state.all_claims if each.instance_id == instance_id), None)
    is_cleaned_up = claim is None and (instance is None or instance.is_terminating)
    if is_cleaned_up or any(other.phase is DisruptionPhase.TERMINATING for other in others):
        return []
    pods = {pod for each in (approved, *others) if not each.pod_uids_to_evict for pod in each.pods}
    return [history.removed(replace(approved, pods=tuple(sorted(pods))), claim, now)]


def _delete_remaining_pods(runtime: Runtime, target: Target) -> None:
    """Deletes the workload pods that a failed drain has left on an instance that has gone.

    Kubernetes deletes them too, but up to a minute after their Node, and only then are they replaced.
    """
    _, pods = runtime.kube.node_and_pods(target.node, target.instance_id)
    for pod in pods:
        if pod.is_running_workload:
            with contextlib.suppress(KubeError):
                runtime.kube.delete_pod(pod, grace_seconds=1)


def _check_ownership(instance: Instance | None, target: Target, now: float) -> None:
    """Raises unless the instance has this cluster's tags, or has gone already."""
    if instance is None and _may_be_unlisted(target, now):
        raise TerminationBlockedError(f"EC2 does not list {target.instance_id} yet")
    if instance and instance.ownership is None and instance.state != "terminated":
        raise TerminationBlockedError(f"{target.instance_id} does not bear this cluster's tags", is_permanent=True)


def _check_drained(runtime: Runtime, disruption: Disruption, now: float) -> None:
    """Raises unless the node still has its taint, and no pod that is on it or bound for it needs the node."""
    target = disruption.target
    # Unbound pods are read first, so that a pod which binds between the two reads is seen by the second.
    arriving_pods = runtime.kube.pods_about_to_bind(target.node) if target.node else []
    node, bound_pods = runtime.kube.node_and_pods(target.node, target.instance_id)
    pods = (*arriving_pods, *bound_pods)
    if node and not node.has_taint(DISRUPTED):
        raise TerminationBlockedError(f"{node.name} has lost its taint")
    if why := reason_to_cancel(disruption, ObservedNode(nodes=(node,) if node else (), pods=pods), now):
        raise TerminationBlockedError(why, is_permanent=True)
    for pod in pods:
        if disruption.waits_for_pod(pod, now):
            raise TerminationBlockedError(f"{pod.key} needs {target.node}")


def _late_node_name(runtime: Runtime, target: Target) -> str | None:
    """Returns the name of a Node that has registered since the target was recorded without a Node."""
    if target.node:
        return None
    names = {node.instance_id: node.name for node in runtime.kube.nodes()}
    return names.get(target.instance_id)


def _claims_of(runtime: Runtime, target: Target, instance: Instance | None) -> list[NodeClaim]:
    """Returns the target's NodeClaims. Without the instance's tags to go by, every NodeClaim has to be read."""
    if instance and instance.ownership:
        claim = runtime.table.claim_of(instance)
        candidates = [claim] if claim else []
    else:
        candidates = runtime.table.find(NodeClaim)
    return [candidate for candidate in candidates if candidate.instance_id == target.instance_id]


def _find_instance(runtime: Runtime, target: Target) -> Instance | None:
    return instances.find(runtime.aws, runtime.settings.cluster, target.instance_id)


def _may_be_unlisted(target: Target, now: float) -> bool:
    """Whether the instance is so new that DescribeInstances may miss it although it is running."""
    return now < target.launched_at + EVENTUAL_CONSISTENCY_SECONDS
