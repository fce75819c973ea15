"""The one gate through which an instance is ended. It trusts nothing that its caller has read."""

from msgspec.structs import replace

from joiner.aws import instances
from joiner.model.ec2.instances import INVISIBLE_SECONDS, Instance
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.records.disruptions import SETTLE_SECONDS, Disruption, Phase, Target
from joiner.model.records.node_claims import NodeClaim
from joiner.planning.disruption.drain_steps import ObservedNode, veto
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric


class TerminationBlockedError(Exception):
    """Not now. `for_good` says that the removal should be called off."""

    def __init__(self, reason: str, for_good: bool = False) -> None:
        super().__init__(reason)
        self.for_good = for_good


def approve(runtime: Runtime, disruption: Disruption) -> Disruption:
    """Commits `terminating`, which is never undone. Any read that fails raises: unknown is not absent."""
    now = runtime.clock.now()
    forced = disruption.is_past_forced_deadline(now)
    if disruption.evicts:
        raise TerminationBlockedError("only some of its pods were to leave", for_good=True)
    if unreadable := runtime.table.read().unreadable:
        raise TerminationBlockedError(f"this version cannot read the stored item {unreadable[0]}")
    for target in disruption.targets:
        _check_ownership(runtime, target, now)
    if (targets := _with_late_nodes(runtime, disruption.targets)) != disruption.targets:
        return runtime.table.save(replace(disruption, targets=targets, tainted_at=None))
    if not forced:
        if disruption.tainted_at is None or now < disruption.tainted_at + SETTLE_SECONDS:
            raise TerminationBlockedError("the taint has not settled")
        for target in disruption.targets:
            _check_empty(runtime, disruption, target, now)
    return runtime.table.save(replace(disruption, phase=Phase.TERMINATING))


def terminate(runtime: Runtime, disruption: Disruption) -> None:
    """Ends the instances. Once they are gone, clears their Nodes and records; until then it can be called again."""
    assert disruption.phase is Phase.TERMINATING
    found = [_end(runtime, target) for target in disruption.targets]
    now = runtime.clock.now()
    for target, instance in zip(disruption.targets, found, strict=True):
        if not (instance.state == "terminated" if instance else now >= target.launched_at + INVISIBLE_SECONDS):
            return
    # Only now: while a kubelet may still run a StatefulSet's pod, deleting its Node would let a twin start.
    for target in disruption.targets:
        if node := runtime.kube.node(target.node, target.instance_id):
            runtime.kube.delete_node(node)
    ended = {target.instance_id for target in disruption.targets}
    is_tagged = all(each and each.ownership for each in found)
    held = [runtime.table.claim_of(each) for each in found if each] if is_tagged else runtime.table.find(NodeClaim)
    claims = [claim for claim in held if claim and claim.instance_id in ended]
    runtime.table.write(delete=[disruption, *claims])
    for claim in claims:
        runtime.telemetry.info("Node removed", node=claim.node, instance=claim.instance_id, reason=disruption.reason)
    runtime.telemetry.count(Metric.NODES_REMOVED, len(claims))


def _find(runtime: Runtime, target: Target) -> Instance | None:
    return instances.find(runtime.aws, runtime.settings.cluster, target.instance_id)


def _check_ownership(runtime: Runtime, target: Target, now: float) -> None:
    instance = _find(runtime, target)
    if instance is None and now < target.launched_at + INVISIBLE_SECONDS:
        raise TerminationBlockedError(f"EC2 does not list {target.instance_id} yet")
    if instance and instance.ownership is None and instance.state != "terminated":
        raise TerminationBlockedError(f"{target.instance_id} does not bear this cluster's tags", for_good=True)


def _with_late_nodes(runtime: Runtime, targets: tuple[Target, ...]) -> tuple[Target, ...]:
    """An instance that had no Node may have registered since."""
    if all(target.node for target in targets):
        return targets
    names = {node.instance_id: node.name for node in runtime.kube.nodes()}
    return tuple(replace(target, node=target.node or names.get(target.instance_id, "")) for target in targets)


def _check_empty(runtime: Runtime, disruption: Disruption, target: Target, now: float) -> None:
    # Unbound pods first: one that binds between the two reads is then seen by the second.
    coming = runtime.kube.pods_bound_for(target.node) if target.node else []
    node, pods = runtime.kube.node_and_pods(target.node, target.instance_id)
    if node and not node.has_taint(DISRUPTED):
        raise TerminationBlockedError(f"{node.name} has lost its taint")
    if why := veto(disruption, ObservedNode((node,) if node else (), (*coming, *pods)), now):
        raise TerminationBlockedError(why, for_good=True)
    if pod := next((pod for pod in (*coming, *pods) if disruption.is_held_by(pod, now)), None):
        raise TerminationBlockedError(f"{pod.key} needs {target.node}")


def _end(runtime: Runtime, target: Target) -> Instance | None:
    instance = _find(runtime, target)
    if not (instance and instance.ownership and not instance.ending):
        return instance
    instances.terminate(runtime.aws, target.instance_id)
    runtime.telemetry.info("Instance terminating", instance=target.instance_id, node=target.node)
    return _find(runtime, target)
