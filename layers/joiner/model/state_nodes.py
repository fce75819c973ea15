"""State nodes: the capacity that is already paid for, as the planner sees it.

Like Karpenter's StateNode, each combines a Node with its NodeClaim, either of which may be missing.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from joiner.model.device_resources import driver_of, driver_resource
from joiner.model.ec2.dra_devices import EFA_DRIVER, PLUGIN_RESOURCES
from joiner.model.k8s import labels
from joiner.model.k8s.gangs import GangRef
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import CPU, EFA, Resources, add, default_allocatable
from joiner.model.k8s.storage import Storage
from joiner.model.k8s.taints import BOOT_TAINT_KEYS, Taint, is_passing
from joiner.model.k8s.topology import PodAffinityTerm
from joiner.model.node_template import READY_LABELS
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot


@dataclass(frozen=True)
class StateNode:
    """A node as it is, or as it will be once it is ready."""

    name: str  # the Node's name, or the NodeClaim's id until the Node registers
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    allocatable: Resources  # with its volume attach limits and its DRA devices
    pods: tuple[Pod, ...]  # its bound pods, the DaemonSet pods still to come, and the pods nominated to it
    outstanding_shapes: Counter[PodShape]  # the pods that it was launched for and that are not bound to it yet
    is_ready: bool
    accepts_other_pods: bool  # whether the planner may give it pods other than those that it was launched for
    requested: Resources  # the total requests of `pods`
    gang: GangRef | None = None  # the gang that it is held for

    @cached_property
    def required_anti_affinity(self) -> tuple[PodAffinityTerm, ...]:
        """The distinct required anti-affinity terms of the node's pods."""
        return tuple(dict.fromkeys(term for pod in self.pods for term in pod.shape.anti_affinity if not term.weight))

    def with_pods(self, pods: Iterable[Pod], storage: Storage) -> "StateNode":
        """Returns a copy of the node that has these pods in place of its own."""
        new_pods = tuple(pods)
        return dataclasses.replace(self, pods=new_pods, requested=total_requests(new_pods, storage))


def state_nodes_of(snapshot: Snapshot) -> list[StateNode]:
    """Returns the snapshot's state nodes, in the order in which the planner fills them.

    Ready nodes come first, as kube-scheduler will reach them first. A leaving node is left out, unless it has surge
    pods that constrain their successors.
    """
    claims = {claim.instance_id or claim.id: claim for claim in snapshot.state.claims}
    nodes = {node.instance_id or node.name: node for node in snapshot.nodes}
    state_nodes = []
    for key in (claims.keys() | nodes.keys()) - snapshot.leaving.keys():
        node = nodes.get(key)
        # A ready NodeClaim has had a Node, so without one it is gone, and not on its way.
        is_gone = node.deleting if node else claims[key].phase is NodeClaimPhase.READY
        if not is_gone:
            state_nodes.append(state_node_of(snapshot, node, claims.get(key)))

    if snapshot.cluster.surge.namespaces:
        leaving = [state_node_of(snapshot, nodes[key], None) for key in snapshot.leaving if key in nodes]
        for state_node in leaving:
            if surge_node := surge_node_of(snapshot, state_node):
                state_nodes.append(surge_node)

    state_nodes.sort(key=lambda state_node: (not state_node.is_ready, state_node.name))
    if snapshot.cluster.buffers:
        # Empty nodes come last, the smallest first, so that headroom keeps as little as possible from being removed.
        state_nodes.sort(key=lambda state_node: (not state_node.is_ready, _cpu_if_empty(state_node)))
    if snapshot.state.standby_claims:  # one that is only offered comes last, so that it is started only if needed
        offered = {claim.id for claim in snapshot.state.standby_claims}
        state_nodes.sort(key=lambda state_node: state_node.name in offered)
    return state_nodes


def state_node_of(snapshot: Snapshot, node: Node | None, claim: NodeClaim | None) -> StateNode:
    """Returns the state node for a Node and its NodeClaim. Until the node is ready, the NodeClaim predicts it."""
    claim_id = claim.id if claim else ""
    name = node.name if node else claim_id
    node_labels = node.labels if node else {}
    taints = node.taints if node else ()
    allocatable = snapshot.allocatable_of(node) if node else {}
    is_ready = bool(node and node.ready)
    is_open = is_ready
    if claim and claim.phase is not NodeClaimPhase.READY:
        node_labels = claim.labels | READY_LABELS | node_labels
        temporary_keys = BOOT_TAINT_KEYS | {taint.key for taint in claim.startup_taints}
        lasting = [taint for taint in taints if taint.key not in temporary_keys and not is_passing(taint)]
        taints = (*claim.taints, *lasting)
        # A device plugin advertises its resource only some time after the node registers.
        advertised = {resource: amount for resource, amount in allocatable.items() if amount}
        allocatable = claim.allocatable | _expected_devices(snapshot, claim, allocatable) | advertised
        is_ready = False
        is_open = claim.offering is not None  # until EC2 has chosen an offering, some labels are unknown
    elif claim and node and (awaited := awaited_taints(snapshot, claim, node)):
        taints = tuple(taint for taint in taints if taint not in awaited)
        is_ready = False
    node_labels = {labels.HOSTNAME: name} | node_labels | {labels.NODE_NAME_FIELD: name}

    bound_pods = [pod for pod in snapshot.pods_on(node) if not pod.finished]
    pods = _with_expected_daemon_pods(snapshot, bound_pods, node_labels, taints, allocatable)
    pods += snapshot.preempting_pods.get(name, ())
    attach_limits = _predicted_attach_limits(snapshot, claim) | snapshot.storage.attach_limits.get(name, {})
    return StateNode(
        name,
        node_labels,
        taints,
        allocatable | attach_limits,
        tuple(pods),
        outstanding_shapes(snapshot, claim) if claim else Counter(),
        is_ready,
        is_open,
        total_requests(pods, snapshot.storage),
        claim.gang if claim else None,
    )


def awaited_taints(snapshot: Snapshot, claim: NodeClaim, node: Node) -> list[Taint]:
    """Returns the passing taints that a node with a ready NodeClaim has, until its join deadline.

    An operator can add such a taint just after the node has been initialized. A Node from a file can have one too.
    """
    if not node.taints or snapshot.now >= claim.join_deadline:
        return []
    node_template = snapshot.node_templates.get(claim.pool)
    permanent = node_template.pool.taints if node_template else ()
    return [taint for taint in node.taints if is_passing(taint) and taint not in permanent]


def surge_node_of(snapshot: Snapshot, leaving: StateNode) -> StateNode | None:
    """Returns a leaving node with only its surge pods that have required anti-affinity wider than a host, or None.

    Those pods still run when their successors are scheduled, and so can keep them out of a whole zone. The node that
    is returned takes no pods.
    """
    namespaces = snapshot.cluster.surge.namespaces
    if not namespaces or not snapshot.pool_statuses[leaving.labels.get(labels.NODE_POOL, "")].accepts_pods:
        return None
    surge_pods = [pod for pod in leaving.pods if pod.surges_in(namespaces) and _has_wide_anti_affinity(pod)]
    if not surge_pods:
        return None
    unschedulable = dataclasses.replace(leaving, outstanding_shapes=Counter(), is_ready=False, accepts_other_pods=False)
    return unschedulable.with_pods(surge_pods, snapshot.storage)


def outstanding_shapes(snapshot: Snapshot, claim: NodeClaim) -> Counter[PodShape]:
    """Returns how many pods of each shape a NodeClaim was launched for and has not received yet."""
    launched_for = Counter(dict(snapshot.nominated_shapes(claim)))
    if not launched_for:
        return launched_for
    return launched_for - Counter(pod.shape for pod in snapshot.pods_on(snapshot.node_of(claim)))


def total_requests(pods: Iterable[Pod], storage: Storage) -> Resources:
    """Returns the sum of the pods' requests and volume attachments. A volume that several pods share counts once."""
    # Pods are counted by shape first, so that each shape's requests are added only once.
    count_by_shape: dict[PodShape, int] = {}
    attachments = set[tuple[str, str]]()
    for pod in pods:
        count_by_shape[pod.shape] = count_by_shape.get(pod.shape, 0) + 1
        if pod.volume_claims:
            attachments.update(storage.requirements_of(pod).attachments)
    requested = dict(Counter(resource for resource, _ in attachments)) if attachments else {}
    for shape, count in count_by_shape.items():
        for resource, amount in shape.request_items:
            requested[resource] = requested.get(resource, 0) + amount * count
    return requested


def _with_expected_daemon_pods(
    snapshot: Snapshot,
    bound_pods: list[Pod],
    node_labels: dict[str, str],
    taints: tuple[Taint, ...],
    allocatable: Resources,
) -> list[Pod]:
    """Returns a node's bound pods, plus a pod for each DaemonSet that should run on the node and does not yet."""
    pods = list(bound_pods)
    running = {(pod.namespace, pod.owner_name) for pod in pods if pod.owner_kind == "DaemonSet"}
    for daemon_set in snapshot.daemon_sets:
        if (daemon_set.namespace, daemon_set.name) in running or not daemon_set.runs_on(node_labels, taints):
            continue
        pod = daemon_set.pod
        requested = total_requests((*pods, pod), snapshot.storage)
        fits = all(
            requested[resource] <= allocatable.get(resource, default_allocatable(resource))
            for resource in daemon_set.shape.requests
        )
        # A pod that does not fit may yet preempt its way in, so its requests count. But no other pod's affinity can
        # rely on it, so it loses its labels.
        pods.append(pod if fits else replace(pod, labels={}))
    return pods


def _predicted_attach_limits(snapshot: Snapshot, claim: NodeClaim | None) -> Resources:
    """Returns the volume attach limits to assume for a node until its CSI drivers report them."""
    if claim is None or claim.offering is None:
        return {}
    instance_type = snapshot.catalog.types.get(claim.offering.instance_type)
    node_template = snapshot.node_templates.get(claim.pool)
    return node_template.attach_limits(instance_type) if instance_type and node_template else {}


def _expected_devices(snapshot: Snapshot, claim: NodeClaim, allocatable: Resources) -> Resources:
    """Returns the DRA devices to assume for a joining node, of the drivers that have yet to publish theirs.

    The pods that it was launched for tell whether it will run a driver or that driver's device plugin.
    """
    requested: Resources = {}
    for shape, count in claim.shapes if snapshot.devices.by_type else ():
        add(requested, shape.requests, count)
    node_template = snapshot.node_templates.get(claim.pool)
    # Until EC2 has picked a type, all that is known is that the node's pods will fit.
    predicted = (
        node_template.devices.get(claim.offering.instance_type, {}) if claim.offering and node_template else requested
    )

    absent = {driver for driver, resource in PLUGIN_RESOURCES.items() if resource in requested}
    if EFA not in claim.allocatable:  # it was launched without its EFAs
        absent.add(EFA_DRIVER)
    expected = {
        resource: amount
        for resource, amount in predicted.items()
        if (driver := driver_of(resource)) and driver not in absent and driver_resource(driver) not in allocatable
    }
    return expected | {name: 0 for driver, name in PLUGIN_RESOURCES.items() if driver_resource(driver) in requested}


def _has_wide_anti_affinity(pod: Pod) -> bool:
    """Whether the pod has required anti-affinity over a topology key other than the hostname."""
    return any(term.key != labels.HOSTNAME and not term.weight for term in pod.shape.anti_affinity)


def _cpu_if_empty(state_node: StateNode) -> int:
    """Returns the allocatable CPU of a node that runs no workload pod, and 0 for any other node."""
    is_empty = all(pod.is_daemon_or_static for pod in state_node.pods)
    return state_node.allocatable.get(CPU, 0) if is_empty else 0
