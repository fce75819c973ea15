"""The model of kube-scheduler: where it would bind pods, one after another, on given nodes."""

from typing import NamedTuple

import numpy as np

from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, MEMORY
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode
from joiner.planning.packing.problem import Ints
from joiner.planning.scheduling.existing_nodes import ExistingNodes
from joiner.planning.scheduling.pod_groups import group_pods
from joiner.planning.scheduling.pod_matrix import PodMatrix, as_matrix
from joiner.planning.simulation.default_spread import DefaultSpread
from joiner.planning.simulation.node_labels import SimulatedNode
from joiner.planning.simulation.scoring import CPU_AND_MEMORY, default_score
from joiner.planning.simulation.topology_filter import TopologyFilter, has_topology_rules


class Outcome(NamedTuple):
    """What one run of the scheduler has done."""

    bindings: list[tuple[Pod, str]]  # each pod with its node's name, in the order of binding
    pending: list[Pod]


class KubeScheduler:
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

    def schedule(self, pods: list[Pod]) -> Outcome:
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
        return Outcome(bindings, pods)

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
