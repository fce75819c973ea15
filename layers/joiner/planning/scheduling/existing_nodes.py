"""The existing nodes as arrays: which of them accept a pod group, what each has free, and which pods each runs.

A NodeClaim whose node is still on its way counts as an existing node.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import default_allocatable
from joiner.model.k8s.selector_index import Label, required_labels
from joiner.model.k8s.taints import Taint
from joiner.model.k8s.topology import PodAffinityTerm, PodSelector
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode
from joiner.planning.packing.problem import Ints, Mask
from joiner.planning.scheduling.label_index import Facet, LabelIndex
from joiner.planning.scheduling.pod_groups import PodGroup

PodsByNode = dict[int, list[Pod]]  # by the node's index in `ExistingNodes.state_nodes`

_MAX_REQUESTED = 2**62  # keeps absurd requests within an int64


class _Replicas(NamedTuple):
    """Running pods that no selector can tell apart."""

    example: Pod
    node_indexes: list[int]  # one entry for each pod


class ExistingNodes:
    """An unchanging view of some nodes. Every mask and array is indexed as `state_nodes` is.

    With `respects_preferences`, a node must also meet a pod's preferred node affinity. That is for running pods that
    would be moved by choice: a pending pod takes any node.
    """

    def __init__(self, snapshot: Snapshot, state_nodes: list[StateNode], respects_preferences: bool = False) -> None:
        self.state_nodes = state_nodes
        node_labels = Facet([node.labels for node in state_nodes], np.arange(len(state_nodes)))
        self.labels = LabelIndex(len(state_nodes), node_labels)
        self.is_open = np.array([node.accepts_other_pods for node in state_nodes], dtype=bool)
        self.is_ready = np.array([node.is_ready for node in state_nodes], dtype=bool)

        self._snapshot = snapshot
        self._respects_preferences = respects_preferences
        # Many nodes have the same taints, so tolerations are checked once for each distinct set.
        self._taint_sets: dict[tuple[Taint, ...], int] = {}
        taint_codes = [self._taint_sets.setdefault(node.taints, len(self._taint_sets)) for node in state_nodes]
        self._taint_codes = np.array(taint_codes, dtype=np.int64)
        self._free_by_resource: dict[str, Ints] = {}
        self._pod_counts: dict[Hashable, Ints] = {}

    def with_pods(self, added: PodsByNode) -> "ExistingNodes":
        """Returns the nodes with further pods on them."""
        if not any(added.values()):
            return self
        nodes = list(self.state_nodes)
        for index, pods in added.items():
            if pods:
                nodes[index] = nodes[index].with_pods((*nodes[index].pods, *pods), self._snapshot.storage)
        return ExistingNodes(self._snapshot, nodes, self._respects_preferences)

    def tolerated_by(self, shape: PodShape) -> Mask:
        """Returns the nodes whose taints the shape tolerates."""
        return np.array([shape.tolerates(taints) for taints in self._taint_sets], dtype=bool)[self._taint_codes]

    def accepting(self, group: PodGroup) -> Mask:
        """Returns the open nodes whose labels and taints suit the group, whether or not they have room."""
        accepts: Mask = self.is_open & self.tolerated_by(group.shape)
        accepts &= self.labels.satisfying((*group.topology_requirements, *group.existing_node_requirements))
        for terms in (group.shape.node_affinity, *group.volume_terms):
            accepts &= self.labels.satisfying_any(terms)
        if self._respects_preferences and group.preferred_terms:
            accepts &= self.labels.satisfying(group.preferred_terms[0])
        return accepts

    def free(self, resources: Iterable[str]) -> Ints:
        """Returns nodes x resources: allocatable less requested, which is negative on an overcommitted node."""
        return np.column_stack([self._free(resource) for resource in resources])

    def count_pods(self, *selectors: PodSelector, include_terminating: bool = True) -> Ints:
        """Returns how many pods on each node match all the selectors. A spread does not count terminating pods."""
        key = (selectors, include_terminating)
        if key not in self._pod_counts:
            self._pod_counts[key] = self._count_pods(selectors, include_terminating)
        return self._pod_counts[key]

    @cached_property
    def anti_affinity_terms(self) -> dict[PodAffinityTerm, Mask]:
        """The required anti-affinity terms of running pods, each with the nodes that run such a pod."""
        nodes_by_term: dict[PodAffinityTerm, Mask] = defaultdict(lambda: np.zeros(len(self.state_nodes), dtype=bool))
        for index, node in enumerate(self.state_nodes):
            for term in node.required_anti_affinity:
                nodes_by_term[term][index] = True
        return dict(nodes_by_term)

    @cached_property
    def anti_affinity_terms_by_selector(self) -> dict[PodSelector, list[PodAffinityTerm]]:
        """The terms of `anti_affinity_terms`, by their selector."""
        terms = defaultdict(list)
        for term in self.anti_affinity_terms:
            terms[term.selector].append(term)
        return dict(terms)

    def _free(self, resource: str) -> Ints:
        if resource not in self._free_by_resource:
            default = default_allocatable(resource)
            amounts = [
                node.allocatable.get(resource, default) - min(node.requested.get(resource, 0), _MAX_REQUESTED)
                for node in self.state_nodes
            ]
            self._free_by_resource[resource] = np.array(amounts, dtype=np.int64)
        return self._free_by_resource[resource]

    def _count_pods(self, selectors: tuple[PodSelector, ...], include_terminating: bool) -> Ints:
        namespaces = self._snapshot.namespaces
        counts = np.zeros(len(self.state_nodes), dtype=np.int64)
        for pod, node_indexes in self._candidates(selectors[0]):
            is_counted = include_terminating or pod.deletion_timestamp is None
            if is_counted and all(selector.matches(pod.namespace, pod.labels, namespaces) for selector in selectors):
                np.add.at(counts, node_indexes, 1)
        return counts

    def _candidates(self, selector: PodSelector) -> list[_Replicas]:
        """Returns running pods among which are all that the selector matches: the fewest that an index can give."""
        by_namespace = self._replicas_by_namespace
        if selector.namespace_labels is None:
            namespaces = [name for name in dict.fromkeys(selector.namespaces) if name in by_namespace]
        else:
            namespaces = [name for name in by_namespace if selector.covers_namespace(name, self._snapshot.namespaces)]
        choices = [[by_namespace[name] for name in namespaces]]
        for labels in required_labels(selector):
            choices.append([self._replicas_by_label.get(label, []) for label in labels])
        fewest = min(choices, key=lambda lists: sum(map(len, lists)))
        return list(chain.from_iterable(fewest))

    @cached_property
    def _replicas_by_label(self) -> dict[Label, list[_Replicas]]:
        by_label = defaultdict(list)
        for replicas in chain.from_iterable(self._replicas_by_namespace.values()):
            for label in replicas.example.labels.items():
                by_label[label].append(replicas)
        return by_label

    @cached_property
    def _replicas_by_namespace(self) -> dict[str, list[_Replicas]]:
        """The running pods, grouped so that a selector is matched once for each set of labels."""
        by_labels: dict[Hashable, _Replicas] = {}
        by_labels_id: dict[Hashable, _Replicas] = {}  # quicker to look up, and replicas mostly share one dict of labels
        for index, node in enumerate(self.state_nodes):
            for pod in node.pods:
                is_terminating = pod.deletion_timestamp is not None
                quick_key = (pod.namespace, is_terminating, id(pod.labels))
                replicas = by_labels_id.get(quick_key)
                if replicas is None:
                    full_key = (pod.namespace, is_terminating, *pod.labels.items())
                    replicas = by_labels.setdefault(full_key, _Replicas(pod, []))
                    by_labels_id[quick_key] = replicas
                replicas.node_indexes.append(index)

        by_namespace = defaultdict(list)
        for replicas in by_labels.values():
            by_namespace[replicas.example.namespace].append(replicas)
        return by_namespace
