"""Finishing the nodes that have registered, and giving up on those that never do."""

import contextlib
import uuid

from msgspec.structs import replace

from joiner.aws import instances
from joiner.aws.clients import AwsError
from joiner.kube.transport import KubeError
from joiner.model import disruptions, labels
from joiner.model.bars import Unavailable, shape_id
from joiner.model.blueprint import memory_key
from joiner.model.claims import Claim, ClaimPhase, SeenMemory, charge_of
from joiner.model.classes import CUSTOM
from joiner.model.disruptions import Reason
from joiner.model.hosts import outstanding_shapes
from joiner.model.nodes import Node
from joiner.model.quantities import MEMORY
from joiner.model.snapshot import Snapshot
from joiner.model.taints import UNREGISTERED, Taint
from joiner.planning.joining import is_ready, misfits, pool_back_off
from joiner.state.lease import Lease
from joiner.state.table import MAX_WRITES, StaleError
from joiner.workflows.runtime import Runtime
from joiner.workflows.telemetry import Metric

_MISFIT_SECONDS = 1800


def advance_claims(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> Snapshot:
    """Returns the snapshot with the nodes as they now are: opened ones no longer have their boot taint."""
    seen = {record.id: record for record in snapshot.state.seen_memory}
    opened = {}
    for claim in snapshot.state.claims:
        if claim.instance_id in snapshot.leaving or claim.phase is ClaimPhase.LAUNCHING:
            continue
        lease.renew_if_due()
        node = snapshot.node_of(claim)
        try:
            with contextlib.suppress(StaleError):  # its instance has just been ended
                if claim.phase is ClaimPhase.READY:
                    _lapse_shapes(runtime, lease, snapshot, claim)
                    continue
                if node:
                    _learn_memory(lease, claim, node, seen)
                if node and (ready := _join(runtime, lease, snapshot, claim, node)):
                    opened[ready.name] = ready
                elif claim.is_late_to_join(snapshot.now):
                    _give_up(runtime, lease, snapshot, claim, node)
        except (AwsError, KubeError) as error:
            runtime.telemetry.warning("Node not updated", instance=claim.instance_id, error=str(error))
    _end_probation(lease, snapshot, {node.labels.get(labels.NODE_POOL) for node in opened.values()})
    return replace(snapshot, nodes=tuple(opened.get(node.name, node) for node in snapshot.nodes))


def _join(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: Claim, found: Node) -> Node | None:
    """Returns the node if the claim is now ready."""
    node: Node | None = found
    if labels.REGISTERED not in found.labels or found.has_taint(UNREGISTERED):
        # In one write, so that no pod can land on a node that lacks its labels or taints.
        node = runtime.kube.update_node(
            found.name,
            claim.instance_id,
            labels=claim.labels | _partition_label(runtime, claim) | {labels.REGISTERED: "true"},
            annotations=claim.annotations,
            add=_taints_to_add(snapshot, claim, found),
            remove=[UNREGISTERED],
            finalizer=True,
        )
    if node is None:
        return None
    pods = snapshot.pods_on(node)
    serving_anyway = claim.is_late_to_join(snapshot.now) and any(pod.holds_node(snapshot.now) for pod in pods)
    if not (is_ready(claim, node) or serving_anyway):
        return None
    opened = runtime.kube.update_node(node.name, claim.instance_id, labels={labels.INITIALIZED: "true"})
    now, price = runtime.clock.now(), claim.offering.price if claim.offering else 0
    ready = replace(
        claim,
        phase=ClaimPhase.READY,
        node=node.name,
        ready_at=now,
        charge=claim.charge | charge_of(node.capacity, price),
    )
    lease.commit([replace(ready, labels={}, annotations={}, taints=(), startup_taints=(), allocatable={})])
    runtime.telemetry.info("Node ready", node=node.name, pool=claim.pool, seconds=round(now - claim.created_at, 2))
    if claim.fingerprint:  # a rebuilt claim's node was ready long ago
        runtime.telemetry.sample(Metric.TIME_TO_READY, now - claim.created_at)
    return opened


def _end_probation(lease: Lease, snapshot: Snapshot, joined: set[str | None]) -> None:
    keys = {blueprint.joining_id for name, blueprint in snapshot.blueprints.items() if name in joined}
    if over := [each for each in snapshot.state.unavailable if keys.intersection(each.keys)]:
        lease.commit(delete=over[:MAX_WRITES])


def _partition_label(runtime: Runtime, claim: Claim) -> dict[str, str]:
    """Where no pod asked for a partition, EC2 has picked one."""
    if labels.PLACEMENT_GROUP not in claim.labels or labels.PLACEMENT_PARTITION in claim.labels:
        return {}
    instance = instances.find(runtime.aws, runtime.settings.cluster, claim.instance_id)
    return {labels.PLACEMENT_PARTITION: str(instance.partition)} if instance and instance.partition else {}


def _taints_to_add(snapshot: Snapshot, claim: Claim, node: Node) -> tuple[Taint, ...]:
    if node.labels.get(labels.DO_NOT_SYNC_TAINTS) == "true":
        return ()
    # Other families register with their startup taints. One added again after its owner lifted it would stay for good.
    node_class = snapshot.classes.get(claim.node_class)
    is_new_and_custom = node_class and node_class.family == CUSTOM and claim.shapes
    return (*claim.taints, *(claim.startup_taints if is_new_and_custom else ()))


def _lapse_shapes(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: Claim) -> None:
    """Stored, because pods that came and then left must not be waited for again."""
    node = snapshot.node_of(claim)
    if not claim.shapes or outstanding_shapes(snapshot, claim):
        return
    # Another node like it would be no better, unless the next is already planned on what this one has taught.
    unmet = {pod.shape for pod in snapshot.demand}
    unmet -= {
        shape for other in snapshot.state.claims if other is not claim for shape, _ in snapshot.held_shapes(other)
    }
    bars = []
    for shape, fault in (misfits(claim, node, snapshot.pods_on(node)) if node else {}).items():
        if shape in unmet:
            reason = f"the last node bought for such a pod, {claim.node}, {fault}; another is tried after half an hour"
            until = snapshot.now + _MISFIT_SECONDS
            bars.append(
                Unavailable(id=uuid.uuid4().hex, keys=(shape_id(claim.pool, shape),), reason=reason, until=until)
            )
            runtime.telemetry.warning("Node did not suit its pods", node=claim.node, fault=fault)
    lease.commit([replace(claim, shapes=()), *bars[: MAX_WRITES - 1]])


def _learn_memory(lease: Lease, claim: Claim, node: Node, seen: dict[str, SeenMemory]) -> None:
    """Keeps the least that any node of this type and image has had, so a launch too small is not repeated."""
    if claim.offering is None or not (capacity := node.capacity.get(MEMORY)):
        return
    key = memory_key(claim.offering.instance_type, claim.image)
    if key not in seen:
        seen[key] = lease.commit([SeenMemory(id=key, capacity=capacity)])[0]
    elif capacity < seen[key].capacity:
        seen[key] = lease.commit([replace(seen[key], capacity=capacity)])[0]


def _give_up(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: Claim, node: Node | None) -> None:
    target = disruptions.target_of(claim, node.name if node else "")
    ending = disruptions.begin(Reason.NEVER_JOINED, target, runtime.clock.now())
    lease.commit([ending, *filter(None, [pool_back_off(snapshot, claim)])])
    runtime.telemetry.warning("Node did not join in time", instance=claim.instance_id, pool=claim.pool)
    runtime.telemetry.count(Metric.NODES_NOT_JOINING)
