"""Checks that kube-scheduler could bind a plan's pods where the plan puts them, under spread and pod affinity."""

from typing import NamedTuple

from joiner.model.k8s.pods import Pod
from joiner.model.k8s.requirements import ANYWHERE
from joiner.model.k8s.topology import PodAffinityTerm, TopologySpread
from joiner.model.plan import Plan
from joiner.model.scenario import Scenario
from joiner.model.snapshot import Snapshot
from joiner.planning.simulation.node_labels import PossibleLabels, SimulatedNode
from joiner.planning.simulation.topology_filter import TopologyFilter, has_topology_rules


class RefusedPod(NamedTuple):
    """A pod that could not be bound, with the rule that keeps it off its planned node."""

    pod: Pod
    rule: TopologySpread | PodAffinityTerm


class TopologyCheck(NamedTuple):
    """The result of binding a plan's pods one by one."""

    order: list[Pod]  # in which the pods were bound; empty if no pod has a rule
    refused: list[RefusedPod]


class _Binding(NamedTuple):
    pod: Pod
    node: SimulatedNode


class _RunningPods(NamedTuple):
    """Pods that are on a node before any pod of the plan is bound."""

    node: SimulatedNode
    pods: tuple[Pod, ...]
    is_certain: bool = True  # False for a DaemonSet that runs on only some of a new node's offerings


class _Layout(NamedTuple):
    running: list[_RunningPods]
    bindings: list[_Binding]


def check_topology(scenario: Scenario, plan: Plan) -> TopologyCheck:
    """Binds the plan's pods to their nodes: first those of `plan.order` in that order, and then the others.

    A pod passes only if it would pass whichever offering EC2 picks for each new node.
    """
    shapes = {pod.shape for node in plan.launch for pod in node.pods}
    shapes |= {pod.shape for placement in plan.place for pod in placement.pods}
    if not has_topology_rules(scenario.snapshot, shapes):
        return TopologyCheck([], [])

    layout = _lay_out(scenario, plan)
    nodes = {running.node for running in layout.running} | {binding.node for binding in layout.bindings}
    topology = TopologyFilter(scenario.snapshot, nodes, shapes)
    for running in layout.running:
        topology.add_running_pods(running.node, running.pods, running.is_certain)

    position = {pod.key: index for index, pod in enumerate(plan.binding_order)}
    ordered = [binding for binding in layout.bindings if binding.pod.key in position]
    ordered.sort(key=lambda binding: position[binding.pod.key])
    unordered = [binding for binding in layout.bindings if binding.pod.key not in position]

    bound: list[Pod] = []
    waiting = _bind_all(topology, ordered, bound)
    waiting = _bind_all(topology, waiting + unordered, bound)
    refused = [RefusedPod(pod, rule) for pod, node in waiting if (rule := topology.first_broken_rule(pod, node))]
    return TopologyCheck(bound, refused)


def _bind_all(topology: TopologyFilter, waiting: list[_Binding], bound: list[Pod]) -> list[_Binding]:
    """Binds every pod that it can, appends those to `bound`, and returns the rest.

    As the real scheduler does, it tries a refused pod again once other pods have been bound.
    """
    while True:
        refused = []
        for binding in waiting:
            if topology.first_broken_rule(binding.pod, binding.node):
                refused.append(binding)
            else:
                topology.bind(binding.pod, binding.node)
                bound.append(binding.pod)
        if len(refused) == len(waiting):
            return refused
        waiting = refused


def _lay_out(scenario: Scenario, plan: Plan) -> _Layout:
    """Returns the pods that run already and the plan's bindings. Pods that a node was launched for count as running."""
    layout = _Layout([], [])
    placements = {placement.node: placement for placement in plan.place}
    for existing in scenario.state_nodes:
        node = SimulatedNode(existing.name, [existing.labels], existing.taints)
        running = existing.pods
        if placement := placements.get(existing.name):
            running += placement.pods[: placement.nominated_count]
            layout.bindings.extend(_Binding(pod, node) for pod in placement.pods[placement.nominated_count :])
        layout.running.append(_RunningPods(node, running))

    snapshot = scenario.snapshot
    possible_labels = PossibleLabels(snapshot)
    for index, new_node in enumerate(plan.launch):
        taints = snapshot.node_templates[new_node.pool].pool.taints
        node = SimulatedNode(f"(new node {index})", possible_labels.all_of(new_node), taints, is_new=True)
        layout.bindings.extend(_Binding(pod, node) for pod in new_node.pods)
        layout.running.extend(_daemon_pods(snapshot, node))
    return layout


def _daemon_pods(snapshot: Snapshot, node: SimulatedNode) -> list[_RunningPods]:
    """Returns the pod of each DaemonSet that could run on a new node."""
    pods = []
    for daemon_set in snapshot.daemon_sets:
        label_sets = [{}] if daemon_set.shape.node_affinity == ANYWHERE else node.possible_labels
        runs = {daemon_set.runs_on(node_labels, node.taints) for node_labels in label_sets}
        if any(runs):
            pods.append(_RunningPods(node, (daemon_set.pod,), is_certain=all(runs)))
    return pods
