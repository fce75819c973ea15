"""The hosts as arrays: which accept a want, how much room each has, and which pods each runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import default_allocatable
from joiner.model.k8s.taints import Taint
from joiner.model.k8s.topology import PodSelector, PodTerm
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode
from joiner.planning.packing.problem import Ints, Mask
from joiner.planning.scheduling.label_index import LabelIndex
from joiner.planning.scheduling.pod_groups import PodGroup


class ExistingNodes:
    def __init__(self, snapshot: Snapshot, state_nodes: list[StateNode], minds_preferences: bool = False) -> None:
        self._snapshot, self.state_nodes, self._minds_preferences = snapshot, state_nodes, minds_preferences
        self.labels = LabelIndex(
            len(state_nodes), ([state_node.labels for state_node in state_nodes], np.arange(len(state_nodes)))
        )
        self.is_open = np.array([state_node.is_open for state_node in state_nodes], dtype=bool)
        self.is_ready = np.array([state_node.is_ready for state_node in state_nodes], dtype=bool)
        self._taint_sets: dict[tuple[Taint, ...], int] = {}
        codes = [self._taint_sets.setdefault(state_node.taints, len(self._taint_sets)) for state_node in state_nodes]
        self._taint_codes = np.array(codes, dtype=np.int64)
        self._free: dict[str, Ints] = {}
        self._counts: dict[tuple[tuple[PodSelector, ...], bool], Ints] = {}

    def with_pods(self, arrivals: Mapping[int, list[Pod]]) -> "ExistingNodes":
        state_nodes = [
            state_node.with_pods((*state_node.pods, *arrivals[index]), self._snapshot.storage)
            if arrivals.get(index)
            else state_node
            for index, state_node in enumerate(self.state_nodes)
        ]
        return ExistingNodes(self._snapshot, state_nodes, self._minds_preferences) if any(arrivals.values()) else self

    def tolerated(self, shape: PodShape) -> Mask:
        return np.array([shape.tolerates(taints) for taints in self._taint_sets], dtype=bool)[self._taint_codes]

    def accepting(self, pod_group: PodGroup) -> Mask:
        """By labels and taints. Preferred node affinity counts only for a move: a pending pod takes any node."""
        accepted = (
            self.is_open
            & self.tolerated(pod_group.shape)
            & self.labels.satisfying((*pod_group.topology_requirements, *pod_group.existing_node_requirements))
        )
        for terms in (pod_group.shape.terms, *pod_group.places):
            accepted &= self.labels.satisfying_any(terms)
        if self._minds_preferences and pod_group.preferred_terms:
            accepted &= self.labels.satisfying(pod_group.preferred_terms[0])
        return np.asarray(accepted)

    def free(self, resources: Iterable[str]) -> Ints:
        """hosts x resources."""
        columns = []
        for name in resources:
            if name not in self._free:
                default = default_allocatable(name)
                amounts = [
                    h.allocatable.get(name, default) - min(h.requested.get(name, 0), 2**62) for h in self.state_nodes
                ]
                self._free[name] = np.array(amounts, dtype=np.int64)
            columns.append(self._free[name])
        return np.column_stack(columns)

    def running(self, *selectors: PodSelector, terminating: bool = True) -> Ints:
        """For each host, how many of its pods match all the selectors. A spread does not count terminating ones."""
        if (key := (selectors, terminating)) not in self._counts:
            counts = self._counts[key] = np.zeros(len(self.state_nodes), dtype=np.int64)
            namespaces = self._snapshot.namespaces
            for name in (name for name in self._residents if selectors[0].looks_in(name, namespaces)):
                for pod, state_nodes in self._residents[name]:
                    is_counted = terminating or pod.deleted_by is None
                    if is_counted and all(each.matches(name, pod.labels, namespaces) for each in selectors):
                        np.add.at(counts, state_nodes, 1)
        return self._counts[key]

    @cached_property
    def repelling(self) -> dict[PodTerm, Mask]:
        """The required anti-affinity terms of running pods, and the hosts that have each."""
        state_nodes: dict[PodTerm, Mask] = defaultdict(lambda: np.zeros(len(self.state_nodes), dtype=bool))
        for index, state_node in enumerate(self.state_nodes):
            for term in state_node.repelling:
                state_nodes[term][index] = True
        return dict(state_nodes)

    @cached_property
    def _residents(self) -> dict[str, list[tuple[Pod, list[int]]]]:
        """By namespace: one pod for each set of labels, with the host of every pod like it."""
        alike: dict[tuple[object, ...], tuple[Pod, list[int]]] = {}
        by_identity: dict[tuple[object, ...], list[int]] = {}  # quicker, and replicas mostly share one dict
        for index, state_node in enumerate(self.state_nodes):
            for pod in state_node.pods:
                if (
                    state_nodes := by_identity.get(key := (pod.namespace, pod.deleted_by is None, id(pod.labels)))
                ) is None:
                    state_nodes = by_identity[key] = alike.setdefault((*key[:2], *pod.labels.items()), (pod, []))[1]
                state_nodes.append(index)
        found = defaultdict(list)
        for pod, state_nodes in alike.values():
            found[pod.namespace].append((pod, state_nodes))
        return found
