"""Finishing the nodes that have registered, and giving up on those that never do."""

import contextlib
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from joiner.aws import instances
from joiner.aws.clients import AwsError
from joiner.kube.transport import CONNECTIONS, KubeError
from joiner.model.config.node_class import CUSTOM
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.quantities import MEMORY
from joiner.model.k8s.taints import UNREGISTERED, Taint
from joiner.model.node_template import memory_key
from joiner.model.records import disruptions
from joiner.model.records.backoffs import BackOff, shape_key
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase, SeenMemory, limit_usage_of
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import outstanding_shapes
from joiner.planning.nodeclaim import join_barrier
from joiner.planning.nodeclaim.initialization import is_ready, misfits, pool_back_off
from joiner.state.lease import Lease
from joiner.state.table import MAX_WRITES, StaleError
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_MISFIT_SECONDS = 1800
_FEW_NODES = 4  # for which further connections would take longer than they save


def advance_claims(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> tuple[Snapshot, float | None]:
    """Returns the snapshot with the nodes as they now are, and the end of any wait for others that has just begun."""
    seen, held = {record.id: record for record in snapshot.state.seen_memory}, join_barrier.held_until(snapshot)
    claims = [c for c in snapshot.state.claims if c.instance_id not in snapshot.leaving and c.id not in held]
    joining = [claim for claim in claims if claim.phase is NodeClaimPhase.JOINING]
    admitted = _admit_together(runtime, lease, snapshot, joining)
    opened = {}
    for claim in (claim for claim in joining if claim.id in admitted):
        with _one_node(runtime, lease, claim):
            if node := admitted[claim.id]:
                _learn_memory(lease, claim, node, seen)
            if node and (ready := _open(runtime, lease, snapshot, claim, node)):
                opened[ready.name] = ready
            elif claim.is_late_to_join(snapshot.now):
                _give_up(runtime, lease, snapshot, claim, snapshot.node_of(claim))
    for claim in (claim for claim in claims if claim.phase is NodeClaimPhase.READY and claim.shapes):
        with _one_node(runtime, lease, claim):
            _lapse_shapes(runtime, lease, snapshot, claim)
    _end_probation(lease, snapshot, {node.labels.get(labels.NODE_POOL) for node in opened.values()})
    nodes = tuple(opened.get(node.name, node) for node in snapshot.nodes)
    return replace(snapshot, nodes=nodes) if opened else snapshot, _begin_waits(runtime, lease, snapshot, held)


@contextlib.contextmanager
def _one_node(runtime: Runtime, lease: Lease, claim: NodeClaim) -> Iterator[None]:
    lease.renew_if_due()
    try:
        with contextlib.suppress(StaleError):  # its instance has just been ended
            yield
    except (AwsError, KubeError) as error:
        runtime.telemetry.warning("Node not updated", instance=claim.instance_id, error=str(error))


def _begin_waits(runtime: Runtime, lease: Lease, snapshot: Snapshot, held: dict[str, float]) -> float | None:
    """The invocation that stores a wait's start is the one to see it out."""
    fresh = snapshot.now + snapshot.cluster.join_wait
    first = [claim for claim in snapshot.state.claims if held.get(claim.id) == fresh][:MAX_WRITES]
    if not first:
        return None
    with contextlib.suppress(StaleError):
        lease.commit([replace(claim, registered_at=snapshot.now) for claim in first])
    runtime.telemetry.info(
        "Nodes wait for the rest of their plan", nodes=len(first), seconds=snapshot.cluster.join_wait
    )
    return fresh


def _admit_together(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, claims: list[NodeClaim]
) -> dict[str, Node | None]:
    """By claim, unless the write failed. Many at once and before any other write, as the scheduler does not wait."""
    admitted: dict[str, Node | None] = {claim.id: None for claim in claims if not snapshot.node_of(claim)}

    def admit(claim: NodeClaim) -> None:
        with _one_node(runtime, lease, claim):
            admitted[claim.id] = (node := snapshot.node_of(claim)) and _admit(runtime, snapshot, claim, node)

    registered = [claim for claim in claims if claim.id not in admitted]
    with ThreadPoolExecutor(CONNECTIONS) as threads:
        list((threads.map if len(registered) > _FEW_NODES else map)(admit, registered))
    return admitted


def _admit(runtime: Runtime, snapshot: Snapshot, claim: NodeClaim, node: Node) -> Node | None:
    """In one write, so that no pod can land on a node that lacks its labels or taints."""
    if labels.REGISTERED in node.labels and not node.has_taint(UNREGISTERED):
        return node
    return runtime.kube.update_node(
        node.name,
        claim.instance_id,
        labels=claim.labels | _partition_label(runtime, claim) | {labels.REGISTERED: "true"},
        annotations=claim.annotations,
        add=_taints_to_add(snapshot, claim, node),
        remove=[UNREGISTERED],
        finalizer=True,
    )


def _open(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim, node: Node) -> Node | None:
    """Returns the node if the claim is now ready."""
    pods = snapshot.pods_on(node)
    serving_anyway = claim.is_late_to_join(snapshot.now) and any(pod.holds_node(snapshot.now) for pod in pods)
    if not (is_ready(claim, node) or serving_anyway):
        return None
    opened = runtime.kube.update_node(node.name, claim.instance_id, labels={labels.INITIALIZED: "true"})
    now, price = runtime.clock.now(), claim.offering.price if claim.offering else 0
    ready = replace(
        claim,
        phase=NodeClaimPhase.READY,
        node=node.name,
        ready_at=now,
        limit_usage=claim.limit_usage | limit_usage_of(node.capacity, price),
    )
    lease.commit([replace(ready, labels={}, annotations={}, taints=(), startup_taints=(), allocatable={})])
    runtime.telemetry.info("Node ready", node=node.name, pool=claim.pool, seconds=round(now - claim.created_at, 2))
    if claim.fingerprint:  # a rebuilt claim's node was ready long ago
        runtime.telemetry.sample(Metric.TIME_TO_READY, now - claim.created_at)
    return opened


def _end_probation(lease: Lease, snapshot: Snapshot, joined: set[str | None]) -> None:
    keys = {node_template.join_failure_key for name, node_template in snapshot.node_templates.items() if name in joined}
    if over := [each for each in snapshot.state.backoffs if keys.intersection(each.keys)]:
        lease.commit(delete=over[:MAX_WRITES])


def _partition_label(runtime: Runtime, claim: NodeClaim) -> dict[str, str]:
    """Where no pod asked for a partition, EC2 has picked one."""
    if labels.PLACEMENT_GROUP not in claim.labels or labels.PLACEMENT_PARTITION in claim.labels:
        return {}
    instance = instances.find(runtime.aws, runtime.settings.cluster, claim.instance_id)
    return {labels.PLACEMENT_PARTITION: str(instance.partition)} if instance and instance.partition else {}


def _taints_to_add(snapshot: Snapshot, claim: NodeClaim, node: Node) -> tuple[Taint, ...]:
    if node.labels.get(labels.DO_NOT_SYNC_TAINTS) == "true":
        return ()
    # Other families register with their startup taints. One added again after its owner lifted it would stay for good.
    node_class = snapshot.classes.get(claim.node_class)
    is_new_and_custom = node_class and node_class.family == CUSTOM and (claim.shapes or claim.fingerprint)
    return (*claim.taints, *(claim.startup_taints if is_new_and_custom else ()))


def _lapse_shapes(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim) -> None:
    """Stored, because pods that came and then left must not be waited for again."""
    node = snapshot.node_of(claim)
    if not claim.shapes or outstanding_shapes(snapshot, claim):
        return
    # Another node like it would be no better, unless the next is already planned on what this one has taught.
    unmet = {pod.shape for pod in snapshot.pods_to_schedule}
    unmet -= {
        shape for other in snapshot.state.claims if other is not claim for shape, _ in snapshot.held_shapes(other)
    }
    bars = []
    for shape, fault in (misfits(claim, node, snapshot.pods_on(node)) if node else {}).items():
        if shape in unmet:
            reason = f"the last node bought for such a pod, {claim.node}, {fault}; another is tried after half an hour"
            until = snapshot.now + _MISFIT_SECONDS
            bars.append(BackOff(id=uuid.uuid4().hex, keys=(shape_key(claim.pool, shape),), reason=reason, until=until))
            runtime.telemetry.warning("Node did not suit its pods", node=claim.node, fault=fault)
    lease.commit([replace(claim, shapes=()), *bars[: MAX_WRITES - 1]])


def _learn_memory(lease: Lease, claim: NodeClaim, node: Node, seen: dict[str, SeenMemory]) -> None:
    """Keeps the least that any node of this type and image has had, so a launch too small is not repeated."""
    if claim.offering is None or not (capacity := node.capacity.get(MEMORY)):
        return
    key = memory_key(claim.offering.instance_type, claim.image)
    if key not in seen:
        seen[key] = lease.commit([SeenMemory(id=key, capacity=capacity)])[0]
    elif capacity < seen[key].capacity:
        seen[key] = lease.commit([replace(seen[key], capacity=capacity)])[0]


def _give_up(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim, node: Node | None) -> None:
    target = disruptions.target_of(claim, node.name if node else "")
    ending = disruptions.begin(Reason.NEVER_JOINED, target, runtime.clock.now())
    lease.commit([ending, *filter(None, [pool_back_off(snapshot, claim)])])
    runtime.telemetry.warning("Node did not join in time", instance=claim.instance_id, pool=claim.pool)
    runtime.telemetry.count(Metric.NODES_NOT_JOINING)
