"""The model of kube-scheduler: where it would bind pods, one after another, on given nodes."""

from typing import NamedTuple

import numpy as np

from joiner.model.device_resources import driver_of
from joiner.model.k8s.pods import Pod
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode
from joiner.planning.packing.problem import Floats, Ints
from joiner.planning.scheduling.existing_nodes import ExistingNodes
from joiner.planning.scheduling.pod_groups import group_pods
from joiner.planning.scheduling.pod_matrix import PodMatrix, as_matrix
from joiner.planning.scheduling.score_plugins import score_plugins
from joiner.planning.simulation.node_labels import SimulatedNode
from joiner.planning.simulation.topology_filter import TopologyFilter, has_topology_rules

# Scores are relative to the other feasible nodes. Past this many nodes the real scheduler scores only a sample, so no
# model can be exact, and the slow filters for spread and pod affinity are run only on the nodes that score best.
_MAX_NODES_SCORED_EXACTLY = 100


class Outcome(NamedTuple):
    """What one run of the scheduler has done."""

    bindings: list[tuple[Pod, str]]  # each pod with its node's name, in the order of binding
    pending: list[Pod]


class KubeScheduler:
    """kube-scheduler's filters for every required rule, and its scores. Of nodes that tie, it takes the first."""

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
        self._free = existing.free(matrix.resources).T.copy()  # resources x nodes
        self._plugins = score_plugins(snapshot, existing, pods)
        # The first pod of a shared claim to be scheduled takes the others to its node, whether or not they fit there.
        is_device = np.array([bool(driver_of(resource)) for resource in matrix.resources])
        self._shared_devices: dict[str, Ints] = {}
        for pod in pods:
            if pod.shared_claim:
                devices = self._requests[self._group_of[pod.key]] * is_device
                self._shared_devices[pod.shared_claim] = devices.clip(self._shared_devices.get(pod.shared_claim, 0))
        self._claim_nodes: dict[str, int] = {}

    def schedule(self, pods: list[Pod]) -> Outcome:
        """Binds the pods in this order. Each call starts from the same nodes.

        As the real scheduler does, it tries a refused pod again once other pods have been bound.
        """
        free, topology = self._start(pods)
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

    def best_nodes(self, pod: Pod) -> list[str]:
        """Returns the nodes that tie for the highest score, if this pod comes first. The real scheduler draws one."""
        candidates, scores = self._score(pod, *self._start([pod]))
        return [self._nodes[index].name for index in candidates[scores == scores.max(initial=0)]]

    def _start(self, pods: list[Pod]) -> tuple[Ints, TopologyFilter | None]:
        """Forgets earlier runs. Returns the nodes' free resources, and the topology filter for these pods."""
        for plugin in self._plugins:
            plugin.reset()
        self._claim_nodes = {}
        return self._free.copy(), self._topology_filter(pods)

    def _score(self, pod: Pod, free: Ints, topology: TopologyFilter | None) -> tuple[Ints, Floats]:
        """Returns the indexes of the nodes that could take the pod, and their scores."""
        group = self._group_of[pod.key]
        requests = self._requests[group]
        if pod.shared_claim and pod.shared_claim not in self._claim_nodes:
            requests = np.maximum(requests, self._shared_devices[pod.shared_claim])
        has_room = (free >= requests[:, None])[requests > 0].all(0)
        if pod.shared_claim in self._claim_nodes:
            has_room &= np.arange(len(self._nodes)) == self._claim_nodes[pod.shared_claim]
        candidates = np.flatnonzero(self._accepting[group] & has_room)
        if topology and len(candidates) <= _MAX_NODES_SCORED_EXACTLY and topology.constrains(pod):
            passes = [not topology.first_broken_rule(pod, self._simulated[index]) for index in candidates.tolist()]
            candidates = candidates[np.array(passes, dtype=bool)]

        scores = np.zeros(len(candidates))
        if len(candidates) > 1:
            for plugin in self._plugins:
                scores += plugin.score(pod, candidates)
        return candidates, scores

    def _bind(self, pod: Pod, free: Ints, topology: TopologyFilter | None) -> str | None:
        """Binds the pod to the best node that passes every filter, and returns that node's name if there is one."""
        candidates, scores = self._score(pod, free, topology)
        while len(candidates):
            best = int(candidates[scores.argmax()])
            broken_rule = topology.first_broken_rule(pod, self._simulated[best]) if topology else None
            if broken_rule is None:
                free[:, best] -= self._requests[self._group_of[pod.key]]
                if pod.shared_claim:
                    self._claim_nodes[pod.shared_claim] = best
                for plugin in self._plugins:
                    plugin.bind(pod, best)
                if topology:
                    topology.bind(pod, self._simulated[best])
                return self._nodes[best].name
            _, domain_of_node = self._labels.column(broken_rule.key)
            is_elsewhere = domain_of_node[candidates] != domain_of_node[best]  # the rule refuses the whole domain
            candidates, scores = candidates[is_elsewhere], scores[is_elsewhere]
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
