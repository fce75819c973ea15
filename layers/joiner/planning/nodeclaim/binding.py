"""`placement: bind`: which pending pods Joiner binds to a new node, and for how long the node is held for that.

A held node is cordoned, so that kube-scheduler cannot fill it at the same time. Every DaemonSet tolerates a cordon, and
many tolerate no other taint. The hold's deadline is an annotation on the Node. A hold ends only by that deadline, which
is brought forward once nothing is left to bind. gangs/holds.py holds a gang's nodes in the same way.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from joiner.model.device_resources import drivers_of
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import add, default_allocatable
from joiner.model.k8s.requirements import any_satisfied
from joiner.model.k8s.storage import Storage
from joiner.model.k8s.taints import CORDONED
from joiner.model.plan import Plan
from joiner.model.records.disruptions import SETTLE_SECONDS
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import outstanding_shapes, state_node_of, total_requests
from joiner.planning.simulation.node_labels import SimulatedNode
from joiner.planning.simulation.topology_filter import TopologyFilter, has_topology_rules

HOLD_SECONDS = 300  # from a node's registration
_OTHER_NODES_SECONDS = 40  # how long a ready node waits for the other nodes that its pods' topology rules need


class Binding(NamedTuple):
    """A pending pod, and the name of the node to bind it to."""

    pod: Pod
    node: str


class Bindings(NamedTuple):
    """Bindings that kube-scheduler's filters would all accept, in this order."""

    in_order: list[Binding]
    are_dependent: bool  # whether topology rules apply, so that a binding may rely on those before it


def hold_at_registration(snapshot: Snapshot, claim: NodeClaim, node: Node) -> float | None:
    """Returns the deadline of a registering node's hold, or None if the node is not to be held."""
    will_bind = snapshot.binds_pods and claim.shapes and not drivers_of(shape for shape, _ in claim.shapes)
    if (will_bind or claim.gang) and not node.has_taint(CORDONED):
        return snapshot.now + HOLD_SECONDS
    return None


def nodes_to_open(snapshot: Snapshot) -> list[Node]:
    """Returns Joiner's nodes whose hold is over. So is a hold whose deadline Joiner cannot have written."""
    nodes = (snapshot.node_of(claim) for claim in snapshot.state.claims)
    return [
        node
        for node in nodes
        if node and node.held_until is not None and not 0 < node.held_until - snapshot.now <= 2 * HOLD_SECONDS
    ]


def fillable_nodes(snapshot: Snapshot) -> dict[str, NodeClaim]:
    """Returns the NodeClaims of the held nodes that are ready for bindings, by node name.

    kube-scheduler has to see every binding before the node opens. So none is made in a hold's last seconds.
    """
    fillable = {}
    for claim in snapshot.state.claims:
        node = snapshot.node_of(claim)
        is_held = node and node.held_until and node.held_until > snapshot.now + SETTLE_SECONDS and not claim.gang
        if node and is_held and claim.phase is NodeClaimPhase.READY and claim.instance_id not in snapshot.leaving:
            fillable[node.name] = claim
    return fillable


def has_pods_to_bind(snapshot: Snapshot, plan: Plan) -> bool:
    """Whether `bindings_for` has any pod to try. It is a quick check."""
    return bool(_planned_bindings(snapshot, plan) or (fillable_nodes(snapshot) and _successors(snapshot, plan)))


def _planned_bindings(snapshot: Snapshot, plan: Plan) -> list[Binding]:
    """Returns the plan's pods for the fillable nodes, as the snapshot shows them, if they are still pending."""
    fillable = fillable_nodes(snapshot)
    pending = {pod.uid: pod for pod in snapshot.pending_pods} if fillable else {}
    return [
        Binding(pending[pod.uid], placement.node)
        for placement in plan.place
        if placement.node in fillable
        for pod in placement.real_pods
        if pod.uid in pending
    ]


def _successors(snapshot: Snapshot, plan: Plan) -> list[Pod]:
    """Returns the pending pods of the workloads that are being drained, for which the plan launches no node."""
    workloads = {workload for disruption in snapshot.leaving.values() for workload in disruption.workloads}
    placed = {pod.uid for placement in plan.place for pod in placement.pods} if workloads else set()
    return [pod for pod in snapshot.pending_pods if pod.workload in workloads and pod.uid in placed]


def bindings_for(snapshot: Snapshot, plan: Plan) -> Bindings:
    """Returns the bindings that Joiner may make now. The snapshot may be newer than the plan.

    A plan does not count the pods that are still to be evicted, but topology rules do. So they can keep a successor off
    its planned node, and it then takes any held node that it can.
    """
    if not (snapshot.binds_pods and has_pods_to_bind(snapshot, plan)):
        return Bindings([], are_dependent=False)
    planned, successors = _planned_bindings(snapshot, plan), _successors(snapshot, plan)
    filters = _Filters(snapshot, {pod.shape for pod in (*(binding.pod for binding in planned), *successors)})
    usable = filters.nodes_out_of_schedulers_reach()

    accepted: dict[str, Binding] = {}  # by the pod's uid

    def accept_all_that_pass(candidates: list[Binding]) -> None:
        """As kube-scheduler does, it tries a refused pod again once other pods have been bound."""
        count_before = -1
        while len(accepted) > count_before:
            count_before = len(accepted)
            for binding in candidates:
                if binding.pod.uid not in accepted and binding.node in usable and filters.accepts(binding):
                    filters.bind(binding)
                    accepted[binding.pod.uid] = binding

    accept_all_that_pass(planned)
    accept_all_that_pass([Binding(pod, name) for pod in successors if pod.uid not in accepted for name in usable])
    return Bindings(list(accepted.values()), are_dependent=filters.has_topology_rules)


def needs_scheduler(pod: Pod, storage: Storage) -> bool:
    """Whether scheduling the pod takes more than a binding, or more checks than Joiner makes."""
    if pod.needs_scheduler or pod.shape.unsupported:
        return True
    claims = (storage.claims.get(key) for key in pod.volume_keys)
    return any(claim is None or not claim.is_bound or claim.for_one_pod for claim in claims)


def new_deadlines(snapshot: Snapshot, plan: Plan, bound: Collection[Binding], now: float) -> dict[str, float]:
    """Returns, by node name, the holds' deadlines that change once these bindings have been made."""
    bound_uids = {binding.pod.uid for binding in bound}
    left_over: dict[str, list[Pod]] = {}
    for binding in _planned_bindings(snapshot, plan):
        if binding.pod.uid not in bound_uids:
            left_over.setdefault(binding.node, []).append(binding.pod)

    deadlines = {}
    for name, claim in fillable_nodes(snapshot).items():
        node = snapshot.node_of(claim)
        assert node is not None
        assert node.held_until is not None
        bound_here = [binding.pod for binding in bound if binding.node == name]
        needed_until = _needed_until(snapshot, claim, bound_here, left_over.get(name, []))
        deadline = math.floor(max(min(needed_until, node.held_until), now + SETTLE_SECONDS))
        if deadline != node.held_until:
            deadlines[name] = float(deadline)
    return deadlines


def _needed_until(snapshot: Snapshot, claim: NodeClaim, bound: list[Pod], left_over: list[Pod]) -> float:
    """Returns until when a hold is still of use. `left_over` are the node's planned pods that were not bound."""
    if not snapshot.binds_pods or any(needs_scheduler(pod, snapshot.storage) for pod in left_over):
        return 0
    if left_over:
        are_others_joining = any(other.phase is not NodeClaimPhase.READY for other in snapshot.state.claims)
        return (claim.ready_at or 0) + _OTHER_NODES_SECONDS if are_others_joining else 0
    outstanding = outstanding_shapes(snapshot, claim)
    outstanding.subtract(pod.shape for pod in bound)
    awaits_successors = claim.id in snapshot.replacement_claim_ids and any(count > 0 for count in outstanding.values())
    return math.inf if awaits_successors else 0


class _Filters:
    """kube-scheduler's filters for pods of some shapes, on the fillable Nodes and the pods that are really bound."""

    def __init__(self, snapshot: Snapshot, shapes: set[PodShape]) -> None:
        self._snapshot = snapshot
        claims = fillable_nodes(snapshot)
        self._nodes = {node.name: node for node in snapshot.nodes if node.name in claims}
        # A state node also counts the DaemonSet pods that are still to come, and the pods nominated to it.
        self._state_nodes = {name: state_node_of(snapshot, node, claims[name]) for name, node in self._nodes.items()}
        self._requested = {name: dict(node.requested) for name, node in self._state_nodes.items()}

        self.has_topology_rules = has_topology_rules(snapshot, shapes)
        if self.has_topology_rules:
            self._simulated = {
                node.name: SimulatedNode(node.name, [node.labels], node.taints) for node in snapshot.nodes
            }
            self._topology = TopologyFilter(snapshot, set(self._simulated.values()), shapes)
            for node in snapshot.nodes:
                simulated = self._simulated[node.name]
                self._topology.add_running_pods(simulated, (pod for pod in snapshot.pods_on(node) if not pod.finished))
                self._topology.add_running_pods(simulated, snapshot.preempting_pods.get(node.name, ()), False)

    def nodes_out_of_schedulers_reach(self) -> list[str]:
        """Returns the nodes on which no unbound workload pod fits that tolerates a cordon."""
        tolerating = {
            pod.shape: pod
            for pod in self._snapshot.pods
            if not pod.node and pod.is_running_workload and pod.shape.tolerates([CORDONED])
        }
        return [name for name in self._nodes if not any(self._fits(pod, name) for pod in tolerating.values())]

    def accepts(self, binding: Binding) -> bool:
        pod, name = binding
        if needs_scheduler(pod, self._snapshot.storage) or not self._fits(pod, name):
            return False
        return not self.has_topology_rules or self._topology.first_broken_rule(pod, self._simulated[name]) is None

    def bind(self, binding: Binding) -> None:
        pod, name = binding
        add(self._requested[name], total_requests([pod], self._snapshot.storage))
        if self.has_topology_rules:
            self._topology.bind(pod, self._simulated[name])

    def _fits(self, pod: Pod, name: str) -> bool:
        """Whether the pod passes the filters that look at this node alone."""
        node, state_node, storage = self._nodes[name], self._state_nodes[name], self._snapshot.storage
        if node.deleting or not (node.ready and pod.shape.tolerates(node.taints)):
            return False
        volumes = storage.requirements_of(pod)
        affinities = (pod.shape.node_affinity, *volumes.node_affinities)
        if volumes.problem or not all(any_satisfied(terms, state_node.labels) for terms in affinities):
            return False
        requested, allocatable = self._requested[name], state_node.allocatable
        return all(
            requested.get(resource, 0) + amount <= allocatable.get(resource, default_allocatable(resource))
            for resource, amount in total_requests([pod], storage).items()
        )
