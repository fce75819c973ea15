"""Taking NodeClaims from `joining` to `ready`, and giving up on the nodes that never join.

A node is *registered* when Joiner adds its labels and lifts the `karpenter.sh/unregistered` taint. It is *initialized*
once it is Ready for the pods that it was launched for.
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from joiner.aws import instances
from joiner.aws.clients import AwsError
from joiner.kube.transport import CONNECTIONS, KubeError
from joiner.model import events
from joiner.model.config.node_class import CUSTOM
from joiner.model.ec2.instances import StateReason
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.quantities import MEMORY
from joiner.model.k8s.taints import UNREGISTERED, Taint
from joiner.model.node_template import memory_key
from joiner.model.records import disruptions, history
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase, ObservedMemory, limit_usage_of
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import awaited_taints, outstanding_shapes
from joiner.planning.nodeclaim import binding, failed_launches, join_barrier
from joiner.planning.nodeclaim.initialization import is_ready
from joiner.state.lease import Lease
from joiner.state.table import MAX_WRITES, StaleError
from joiner.workflows.nodeclaim.emergencies import InterruptionCheck
from joiner.workflows.observe.scheduler_message import scheduler_message
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_MAX_SCHEDULER_MESSAGES = 3  # for each failed launch
_MAX_SERIAL_NODES = 4  # for so few nodes, opening further connections would take longer than it saves


class Progress(NamedTuple):
    """What `advance_claims` has changed."""

    snapshot: Snapshot  # with the initialized Nodes as they now are
    barrier_ends_at: float | None  # if a join barrier has just begun, in which case the caller must come back then


def advance_claims(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> Progress:
    """Registers and initializes the nodes that have joined, except those that wait at a join barrier."""
    held_until = join_barrier.held_until(snapshot)
    staying = [claim for claim in snapshot.state.claims if claim.instance_id not in snapshot.leaving]
    claims = [claim for claim in staying if claim.id not in held_until and claim.end_reason is None]
    joining = [claim for claim in claims if claim.phase is NodeClaimPhase.JOINING]
    registered = _register_all(runtime, lease, snapshot, joining)
    initialized = _initialize_or_give_up(runtime, lease, snapshot, joining, registered)

    for claim in staying:
        if claim.end_reason is not None:
            with _isolating_errors(runtime, lease, claim):
                record_early_end(runtime, lease, snapshot, claim, claim.end_reason)
                runtime.publish({events.CONSOLIDATE_REQUESTED: {}})  # which removes the Node and the records
        elif claim.phase is NodeClaimPhase.READY and claim.shapes:
            with _isolating_errors(runtime, lease, claim):
                _expire_shapes(runtime, lease, snapshot, claim)
    _clear_join_backoffs(lease, snapshot, {node.labels.get(labels.NODE_POOL) for node in initialized.values()})
    barrier_ends_at = _record_new_barriers(runtime, lease, snapshot, held_until)

    if initialized:
        snapshot = replace(snapshot, nodes=tuple(initialized.get(node.name, node) for node in snapshot.nodes))
    return Progress(snapshot, barrier_ends_at)


def record_early_end(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim, state_reason: StateReason
) -> None:
    """Starts the removal of an instance that ended before its node was ready, and backs the failed launch off."""
    node = snapshot.node_of(claim)
    target = disruptions.target_of(claim, node.name if node else "")
    fault = f"ended before it was ready ({state_reason})"
    removal = replace(disruptions.begin(Reason.INSTANCE_STOPPED, target, snapshot.now), detail=f"it {fault}")
    backoffs = failed_launches.after_ending(snapshot, claim, state_reason)
    lease.commit([removal, *backoffs], history=history.interruptions(removal))
    _report_failed_launch(runtime, claim, fault)


def _report_failed_launch(runtime: Runtime, claim: NodeClaim, fault: str) -> None:
    runtime.telemetry.warning("Launch served no pod", instance=claim.instance_id, pool=claim.pool, fault=fault)
    runtime.telemetry.count(Metric.FAILED_LAUNCHES)


@contextlib.contextmanager
def _isolating_errors(runtime: Runtime, lease: Lease, claim: NodeClaim) -> Iterator[None]:
    """Wraps the work on one node, so that a failure does not hold up the other nodes. Renews the lease first."""
    lease.renew_if_due()
    try:
        with contextlib.suppress(StaleError):  # the NodeClaim's instance has just been terminated
            yield
    except (AwsError, KubeError) as error:
        runtime.telemetry.warning("Node not updated", instance=claim.instance_id, error=str(error))


def _register_all(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, claims: list[NodeClaim]
) -> dict[str, Node | None]:
    """Registers the NodeClaims' Nodes, and returns them by NodeClaim id.

    A NodeClaim with no Node maps to None, and a NodeClaim whose write failed is left out. The writes go out together,
    and before any other write, as kube-scheduler starts to fill the first node without waiting for the rest.
    """
    registered: dict[str, Node | None] = {claim.id: None for claim in claims if not snapshot.node_of(claim)}
    with_nodes = [claim for claim in claims if claim.id not in registered]

    def register(claim: NodeClaim) -> None:
        node = snapshot.node_of(claim)
        assert node is not None
        with _isolating_errors(runtime, lease, claim):
            registered[claim.id] = _register(runtime, snapshot, claim, node)

    if len(with_nodes) > _MAX_SERIAL_NODES:
        with ThreadPoolExecutor(CONNECTIONS) as threads:
            list(threads.map(register, with_nodes))  # reading the results raises any thread's error
    else:
        for claim in with_nodes:
            register(claim)
    return registered


def _register(runtime: Runtime, snapshot: Snapshot, claim: NodeClaim, node: Node) -> Node | None:
    """Labels the Node and lifts its `unregistered` taint. Returns the Node as it then is, or None if it has gone.

    This is one write, so that no pod can land on a node that lacks its labels, its taints or its hold.
    """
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
        hold_until=binding.hold_at_registration(snapshot, claim, node),
    )


def _partition_label(runtime: Runtime, claim: NodeClaim) -> dict[str, str]:
    """Returns the label for the placement group partition that EC2 picked, where no pod asked for a partition."""
    if labels.PLACEMENT_GROUP not in claim.labels or labels.PLACEMENT_PARTITION in claim.labels:
        return {}
    instance = instances.find(runtime.aws, runtime.settings.cluster, claim.instance_id)
    if instance and instance.partition:
        return {labels.PLACEMENT_PARTITION: str(instance.partition)}
    return {}


def _taints_to_add(snapshot: Snapshot, claim: NodeClaim, node: Node) -> tuple[Taint, ...]:
    """Returns the pool's taints, with its startup taints only for a new node of the Custom AMI family.

    Other families' kubelets set the startup taints themselves. A startup taint that was added again after its owner
    had lifted it would stay for good.
    """
    if node.labels.get(labels.DO_NOT_SYNC_TAINTS) == "true":
        return ()
    node_class = snapshot.classes.get(claim.node_class)
    is_new = claim.shapes or claim.fingerprint  # a NodeClaim that was rebuilt from tags has neither
    if is_new and node_class and node_class.family == CUSTOM:
        return (*claim.taints, *claim.startup_taints)
    return claim.taints


def _initialize_or_give_up(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, claims: list[NodeClaim], registered: dict[str, Node | None]
) -> dict[str, Node]:
    """Initializes the nodes that are ready, and gives up on those that are late. Returns the former, by name.

    Hundreds of nodes take a while, so after a new interruption the rest are left to the next pass.
    """
    interruptions = InterruptionCheck(runtime, snapshot)
    seen_memory = {record.id: record for record in snapshot.state.seen_memory}
    initialized = {}
    for claim in claims:
        if interruptions.has_new_interruption():
            runtime.publish({events.PROVISION_REQUESTED: {}})
            break
        if claim.id not in registered:
            continue
        node = registered[claim.id]
        with _isolating_errors(runtime, lease, claim):
            if node:
                _record_memory(lease, claim, node, seen_memory)
                node = _initialize(runtime, lease, snapshot, claim, node)
            if node:
                initialized[node.name] = node
            elif claim.is_late_to_join(snapshot.now):
                give_up(runtime, lease, snapshot, claim, registered[claim.id])
    return initialized


def _record_memory(lease: Lease, claim: NodeClaim, node: Node, seen_memory: dict[str, ObservedMemory]) -> None:
    """Stores the least memory that a node of this instance type and AMI has had, and updates `seen_memory`.

    Later plans use the figure, so that a launch which turned out too small is not repeated.
    """
    capacity = node.capacity.get(MEMORY)
    if claim.offering is None or not capacity:
        return
    key = memory_key(claim.offering.instance_type, claim.image)
    previous = seen_memory.get(key)
    if previous is None or capacity < previous.capacity:
        record = replace(previous, capacity=capacity) if previous else ObservedMemory(id=key, capacity=capacity)
        (seen_memory[key],) = lease.commit([record])


def _initialize(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim, node: Node) -> Node | None:
    """Labels a ready Node as initialized, and makes its NodeClaim `ready`. Returns None if the Node is not ready.

    A node that runs workload pods at its deadline counts as ready, whatever it still lacks. The pods that it has failed
    are backed off, or they would get one such node after another.
    """
    pods = snapshot.pods_on(node)
    is_late_but_serving = claim.is_late_to_join(snapshot.now) and any(
        pod.is_active_workload(snapshot.now) for pod in pods
    )
    has_everything = is_ready(snapshot, claim, node)
    if not (has_everything or is_late_but_serving):
        return None
    faults = {} if has_everything else failed_launches.shapes_failed_at_deadline(snapshot, claim, node)
    initialized = runtime.kube.update_node(node.name, claim.instance_id, labels={labels.INITIALIZED: "true"})
    now = runtime.clock.now()
    price = claim.offering.price if claim.offering else 0
    ready_claim = replace(
        claim,
        phase=NodeClaimPhase.READY,
        node=node.name,
        ready_at=now,
        limit_usage=claim.limit_usage | limit_usage_of(node.capacity, price),
        # From now on, these are read from the Node.
        labels={},
        annotations={},
        taints=(),
        startup_taints=(),
        allocatable={},
    )
    lease.commit([ready_claim, *failed_launches.shape_backoffs(snapshot, ready_claim, faults)[: MAX_WRITES - 1]])
    if faults:
        _report_failed_launch(runtime, claim, next(iter(faults.values())))
    runtime.telemetry.info("Node ready", node=node.name, pool=claim.pool, seconds=round(now - claim.created_at, 2))
    if claim.fingerprint:  # a rebuilt NodeClaim has no fingerprint, and its node was ready long ago
        runtime.telemetry.sample(Metric.TIME_TO_READY, now - claim.created_at)
    return initialized


def give_up(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim, node: Node | None) -> None:
    """Starts the removal of a node that has not joined in time, and backs the failed launch off."""
    target = disruptions.target_of(claim, node.name if node else "")
    removal = disruptions.begin(Reason.NEVER_JOINED, target, runtime.clock.now())
    removal = replace(removal, detail="it did not become a ready node in time")
    lease.commit([removal, *failed_launches.after_deadline(snapshot, claim, node)])
    runtime.telemetry.warning("Node did not join in time", instance=claim.instance_id, pool=claim.pool)
    runtime.telemetry.count(Metric.NODES_NOT_JOINING)
    _report_failed_launch(runtime, claim, "was not ready in time")


def _expire_shapes(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim) -> None:
    """Clears a ready NodeClaim's pod shapes, once its node is no longer held for such pods.

    The change is stored, because pods that came and then left must not be waited for again.
    """
    node = snapshot.node_of(claim)
    if outstanding_shapes(snapshot, claim) or (node and awaited_taints(snapshot, claim, node)):
        return
    cleared = replace(claim, shapes=())
    if node is None:
        lease.commit([cleared])
        return

    faults = failed_launches.unserved_shapes(snapshot, claim, node)
    has_failed = bool(faults) and not failed_launches.serves_pods(snapshot, node)
    if has_failed:
        faults = _with_scheduler_message(runtime, snapshot, faults)
        backoffs = failed_launches.after_going_unused(snapshot, claim, faults)
    else:
        backoffs = failed_launches.shape_backoffs(snapshot, claim, faults)
    lease.commit([cleared, *backoffs[: MAX_WRITES - 1]])

    if has_failed:
        _report_failed_launch(runtime, claim, next(iter(faults.values())))
    elif faults:
        runtime.telemetry.warning("Node did not suit its pods", node=claim.node, fault=next(iter(faults.values())))
    elif disproved := failed_launches.disproved_backoffs(snapshot, claim, node):
        lease.commit(delete=disproved[:MAX_WRITES])


def _with_scheduler_message(runtime: Runtime, snapshot: Snapshot, faults: dict[PodShape, str]) -> dict[PodShape, str]:
    """Adds kube-scheduler's own reason to the faults of the first few shapes. Each takes a call."""
    pending_by_shape = {pod.shape: pod for pod in snapshot.pending_pods if pod.shape in faults}
    explained = dict(faults)
    for shape, pod in list(pending_by_shape.items())[:_MAX_SCHEDULER_MESSAGES]:
        if message := scheduler_message(runtime, pod):
            explained[shape] += f" (the scheduler said: {message})"
    return explained


def _clear_join_backoffs(lease: Lease, snapshot: Snapshot, joined_pools: set[str | None]) -> None:
    """Deletes the back-offs for failed joins in the pools where a node has now joined."""
    keys = {template.join_failure_key for pool, template in snapshot.node_templates.items() if pool in joined_pools}
    cleared = [backoff for backoff in snapshot.state.backoffs if keys.intersection(backoff.keys)]
    if cleared:
        lease.commit(delete=cleared[:MAX_WRITES])


def _record_new_barriers(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, held_until: dict[str, float]
) -> float | None:
    """Stores the start of the join barriers that begin in this pass. Returns when they end, or None if none begins.

    The invocation that stores a barrier's start is the one that waits for its end.
    """
    ends_at = snapshot.now + snapshot.cluster.join_wait
    newly_held = [claim for claim in snapshot.state.claims if held_until.get(claim.id) == ends_at][:MAX_WRITES]
    if not newly_held:
        return None
    with contextlib.suppress(StaleError):
        lease.commit([replace(claim, registered_at=snapshot.now) for claim in newly_held])
    runtime.telemetry.info(
        "Nodes wait for the rest of their plan", nodes=len(newly_held), seconds=snapshot.cluster.join_wait
    )
    return ends_at
