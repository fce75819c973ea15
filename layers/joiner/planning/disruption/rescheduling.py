"""A simulation of kube-scheduler placing the pods that a disruption evicts.

The scheduler spreads pods out, and knows nothing of the plan. So it can leave a pod pending that the plan had room for.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, MEMORY
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.plan import NewNode, Placement, Plan
from joiner.model.scenario import Scenario
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode, total_requests
from joiner.planning.disruption.drain_steps import eviction_order
from joiner.planning.packing.problem import Ints
from joiner.planning.scheduling.existing_nodes import ExistingNodes
from joiner.planning.scheduling.pod_groups import group_pods
from joiner.planning.scheduling.pod_matrix import PodMatrix, as_matrix
from joiner.planning.simulation.default_spread import DefaultSpread
from joiner.planning.simulation.node_labels import PossibleLabels, SimulatedNode
from joiner.planning.simulation.scoring import CPU_AND_MEMORY, default_score
from joiner.planning.simulation.topology_filter import TopologyFilter, has_topology_rules


def left_pending(scenario: Scenario, plan: Plan, leaving: Sequence[StateNode]) -> list[Pod]:
    """Returns the evicted pods for which the scheduler would find no node, once the plan's nodes are ready.

    The pods are first scheduled in the order of their eviction. If all find a node, they are scheduled again with
    those that can be held up coming last: StatefulSet pods, and pods under a PodDisruptionBudget. Their order is not
    known, so the second run tries the opposite one.
    """
    return _simulate(scenario, plan, leaving).pending


def on_existing_nodes(scenario: Scenario, leaving: Sequence[StateNode]) -> Plan | None:
    """Returns the evicted pods as the scheduler would place them with no further node, or None if it cannot."""
    outcome = _simulate(scenario, Plan(), leaving)
    if outcome.pending:
        return None
    pods_by_node = defaultdict(list)
    for pod, node_name in outcome.bindings:
        pods_by_node[node_name].append(pod)
    return Plan(
        place=tuple(Placement(name, tuple(pods)) for name, pods in pods_by_node.items()),
        binding_order=tuple(pod for pod, _ in outcome.bindings),
    )


class _Outcome(NamedTuple):
    """What one run of the scheduler has done."""

    bindings: list[tuple[Pod, str]]  # each pod with its node's name, in the order of binding
    pending: list[Pod]


def _simulate(scenario: Scenario, plan: Plan, leaving: Sequence[StateNode]) -> _Outcome:
    """Returns the outcome of the first order that leaves a pod pending, or else of the last one tried."""
    snapshot = scenario.snapshot
    new_nodes = [_as_ready(snapshot, node, f"(new node {index})") for index, node in enumerate(plan.launch)]
    drained_nodes = [_as_drained(snapshot, node) for node in leaving]
    scheduler = _Scheduler(snapshot, [*scenario.state_nodes, *new_nodes, *drained_nodes], scenario.pods_to_schedule)

    in_eviction_order = sorted(scenario.pods_to_schedule, key=lambda pod: (pod.is_placeholder, eviction_order(pod)))
    outcome = scheduler.schedule(in_eviction_order)
    if outcome.pending:
        return outcome

    prompt, held_up = [], []
    for pod in in_eviction_order:
        if pod.owner_kind == "StatefulSet" or snapshot.pdbs_covering(pod):
            held_up.append(pod)
        else:
            prompt.append(pod)
    return scheduler.schedule(prompt + held_up[::-1]) if held_up else outcome


def _as_drained(snapshot: Snapshot, node: StateNode) -> StateNode:
    """Returns the node tainted and drained. Until it is deleted, it still counts as a domain of a topology spread."""
    tainted = dataclasses.replace(node, taints=(*node.taints, DISRUPTED))
    return tainted.with_pods((pod for pod in node.pods if pod.is_daemon_or_static), snapshot.storage)


def _as_ready(snapshot: Snapshot, node: NewNode, name: str) -> StateNode:
    """Returns a planned node as it will be once ready, with the least allocatable that EC2's choice could leave it."""
    node_template = snapshot.node_templates[node.pool]
    taints = node_template.pool.taints
    type_names = {offering.instance_type for offering in node.offerings}
    choices = [node_template.schedulable_resources(snapshot.catalog.types[type_name]) for type_name in type_names]
    allocatable = {resource: min(choice.get(resource, 0) for choice in choices) for resource in choices[0]}

    own_name = {labels.HOSTNAME: name, labels.NODE_NAME_FIELD: name}
    node_labels = PossibleLabels(snapshot).of(node, node.offerings[0]) | own_name
    daemon_pods = tuple(
        daemon_set.pod for daemon_set in snapshot.daemon_sets if daemon_set.runs_on(node_labels, taints)
    )
    return StateNode(
        name=name,
        labels=node_labels,
        taints=taints,
        allocatable=allocatable,
        pods=daemon_pods,
        outstanding_shapes=Counter(),
        is_ready=True,
        accepts_other_pods=True,
        requested=total_requests(daemon_pods, snapshot.storage),
    )


class _Scheduler:
    """kube-scheduler's filters for every required rule, and its default scoring. It ignores pods' own preferences."""

    def __init__(self, snapshot: Snapshot, nodes: list[StateNode], pods: list[Pod]) -> None:
        self._snapshot = snapshot
        self._nodes = nodes
        self._simulated = [SimulatedNode(node.name, [node.labels], node.taints) for node in nodes]
        existing = ExistingNodes(snapshot, nodes)
        self._labels = existing.labels

        grouped = group_pods(snapshot, pods, set())
        matrix = PodMatrix({group.relax_all(): members for group, members in grouped.items()})
        groups = matrix.pod_groups
        self._group_of = {pod.key: index for index in range(len(groups)) for pod in matrix.waiting(index)}
        self._accepting = [existing.accepting(group) for group in groups]  # for each group, a mask over the nodes
        self._requests = as_matrix((group.requests for group in groups), matrix.resources)  # groups x resources
        self._free = existing.free(matrix.resources).T.copy()  # resources x nodes; CPU and memory come first
        allocatable = as_matrix((node.allocatable for node in nodes), (CPU, MEMORY))
        self._allocatable = np.maximum(allocatable, 1).T.copy()
        self._spread = DefaultSpread(nodes, pods)

    def schedule(self, pods: list[Pod]) -> _Outcome:
        """Binds the pods in this order. Each call starts from the same nodes.

        As the real scheduler does, it tries a refused pod again once other pods have been bound.
        """
        free = self._free.copy()
        self._spread.reset()
        topology = self._topology_filter(pods)
        bindings = []
        while pods:
            refused = []
            for pod in pods:
                if node_name := self._bind(pod, free, topology):
                    bindings.append((pod, node_name))
                else:
                    refused.append(pod)
            if len(refused) == len(pods):
                break
            pods = refused
        return _Outcome(bindings, pods)

    def _bind(self, pod: Pod, free: Ints, topology: TopologyFilter | None) -> str | None:
        """Binds the pod to the best node that passes every filter, and returns that node's name if there is one."""
        group = self._group_of[pod.key]
        requests = self._requests[group]
        free_after = free - requests[:, None]
        is_feasible = self._accepting[group] & (free_after[requests > 0] >= 0).all(0)
        scores = np.where(is_feasible, default_score(free_after[CPU_AND_MEMORY] / self._allocatable), -np.inf)
        feasible = np.flatnonzero(is_feasible)
        scores[feasible] += self._spread.score(pod, feasible)

        while len(scores):
            best = scores.argmax()
            if scores[best] == -np.inf:
                break
            broken_rule = topology.first_broken_rule(pod, self._simulated[best]) if topology else None
            if broken_rule is None:
                free[:, best] -= requests
                self._spread.bind(pod, int(best))
                if topology:
                    topology.bind(pod, self._simulated[best])
                return self._nodes[best].name
            _, domain_of_node = self._labels.column(broken_rule.key)
            scores[domain_of_node == domain_of_node[best]] = -np.inf  # the rule refuses the whole domain
        return None

    def _topology_filter(self, pods: list[Pod]) -> TopologyFilter | None:
        """Returns the filter for spread and pod affinity, or None if no such rule concerns these pods."""
        shapes = {pod.shape for pod in pods}
        if not has_topology_rules(self._snapshot, shapes):
            return None
        topology = TopologyFilter(self._snapshot, set(self._simulated), shapes)
        for node, simulated in zip(self._nodes, self._simulated, strict=True):
            topology.add_running_pods(simulated, node.pods)
        return topology
