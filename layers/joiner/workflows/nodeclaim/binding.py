"""`placement: bind`: binding a plan's pending pods to the new nodes that are held for them, and opening those nodes.

`planning/nodeclaim/binding.py` makes the decisions. Both happen under the lease, so no node opens during a binding.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus

from msgspec.structs import replace

from joiner.kube.api import KubeApi
from joiner.kube.transport import KubeError
from joiner.model import events
from joiner.model.k8s.nodes import Node
from joiner.model.plan import Plan
from joiner.model.records.backoffs import BINDING_KEY, BackOff
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim import binding
from joiner.planning.nodeclaim.binding import Binding, Bindings
from joiner.state.lease import Lease
from joiner.workflows.nodeclaim.emergencies import InterruptionCheck
from joiner.workflows.runtime.runtime import Runtime

_CONCURRENT_BINDINGS = 16
_FORBIDDEN_SECONDS = 600  # how long pods are left to kube-scheduler after the API server has forbidden a binding


def open_nodes(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    """Uncordons the nodes whose hold is over. It needs no plan, so that no fault in planning keeps a node cordoned."""
    for node in binding.nodes_to_open(snapshot):
        set_hold(runtime, lease, node, until=None)


def bind_pods(runtime: Runtime, lease: Lease, snapshot: Snapshot, plan: Plan) -> set[float]:
    """Binds the plan's pods to the held nodes that are ready, and shortens the holds that are no longer needed.

    Returns the holds' new deadlines, at which the caller must come back.
    """
    bound: list[Binding] = []
    if binding.has_pods_to_bind(snapshot, plan):
        snapshot = _read_again(runtime, lease, snapshot)
        try:
            bindings = binding.bindings_for(snapshot, plan)
            bound = _send(runtime, lease, snapshot, bindings)
        except _OutdatedError:
            runtime.publish({events.PROVISION_REQUESTED: {}})
            return set()

    deadlines = binding.new_deadlines(snapshot, plan, bound, runtime.clock.now())
    for node in snapshot.nodes:
        if node.name in deadlines:
            set_hold(runtime, lease, node, until=deadlines[node.name])
    return set(deadlines.values())


class _OutdatedError(Exception):
    """The bindings that are left need a new plan."""


def set_hold(runtime: Runtime, lease: Lease, node: Node, until: float | None) -> None:
    """Changes a hold's deadline, or lifts the hold. A failure is left to the next pass."""
    lease.renew_if_due()
    try:
        runtime.kube.update_node(node.name, node.instance_id, hold_until=until, lifts_hold=until is None)
    except KubeError as error:
        runtime.telemetry.warning("Node not updated", instance=node.instance_id, error=str(error))


def _read_again(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> Snapshot:
    """Returns the snapshot with the table, the Nodes and the pods as they are now, as a plan can take many seconds."""
    kube = KubeApi(runtime.transport, on_page=lease.renew_if_due)
    state, nodes = runtime.table.read(), tuple(kube.nodes())
    return replace(snapshot, state=state, nodes=nodes, now=runtime.clock.now(), pods=tuple(kube.pods()))


def _send(runtime: Runtime, lease: Lease, snapshot: Snapshot, bindings: Bindings) -> list[Binding]:
    """Makes the bindings, and returns those made. A pod whose binding is refused is left to kube-scheduler.

    They go out in groups, or one by one if they depend on each other. Raises _OutdatedError after a new interruption,
    or if a pod has gone on which later bindings may rely.
    """
    interruptions = InterruptionCheck(runtime, snapshot)
    group_size = 1 if bindings.are_dependent else _CONCURRENT_BINDINGS
    bound: list[Binding] = []
    with ThreadPoolExecutor(group_size) as threads:
        for offset in range(0, len(bindings.in_order), group_size):
            lease.renew_if_due()
            if interruptions.has_new_interruption():
                raise _OutdatedError
            group = bindings.in_order[offset : offset + group_size]
            results = list(threads.map(partial(_bind, runtime), group))
            bound += [sent for sent, result in zip(group, results, strict=True) if result is True]

            statuses = [result.status for result in results if isinstance(result, KubeError)]
            if HTTPStatus.FORBIDDEN in statuses:
                _stop_binding(runtime, lease)
                break
            if len(statuses) == group_size:  # a binding that others rely on has failed, or the API server is down
                break
            if bindings.are_dependent and False in results:
                raise _OutdatedError
    return bound


def _bind(runtime: Runtime, sent: Binding) -> bool | KubeError:
    """Returns whether the pod was still there to be bound, or the API server's error."""
    pod, node = sent
    try:
        is_bound = runtime.kube.bind(pod, node)
    except KubeError as error:
        runtime.telemetry.warning("Pod not bound", pod=pod.key, node=node, error=str(error))
        return error
    if is_bound:
        runtime.telemetry.info("Pod bound", pod=pod.key, node=node)
    return is_bound


def _stop_binding(runtime: Runtime, lease: Lease) -> None:
    """Has Joiner plan and launch as for `placement: scheduler`, for a while."""
    now = runtime.clock.now()
    why = "Joiner may not bind pods, so kube-scheduler places them; run joiner doctor"
    lease.commit(
        [BackOff(id=f"{BINDING_KEY}/{now:.3f}", keys=(BINDING_KEY,), reason=why, until=now + _FORBIDDEN_SECONDS)]
    )
