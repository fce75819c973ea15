"""kube-scheduler's score plugins, for the model that binds pods one by one.

A plugin here keeps count of what its score depends on. The arithmetic is in `simulation/scoring.py`. ImageLocality is
left out, as a snapshot does not say which images a node has.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import CPU, MEMORY, MIB
from joiner.model.k8s.selector_index import SelectorIndex
from joiner.model.k8s.topology import PodAffinityTerm, PodSelector, TopologySpread
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.problem import Ints, Mask
from joiner.planning.scheduling.existing_nodes import ExistingNodes
from joiner.planning.scheduling.pod_matrix import as_matrix
from joiner.planning.simulation import scoring
from joiner.planning.simulation.scoring import Floats

# What NodeResourcesFit counts for a pod that requests no CPU or no memory. The scheduler does so for each container.
_ASSUMED_REQUESTS = {CPU: 100, MEMORY: 200 * MIB}
_STATED, _ASSUMED = 0, 1  # the first axis of arrays of requests: without and with `_ASSUMED_REQUESTS`
_REQUIRED_AFFINITY_WEIGHT = 1  # hardPodAffinityWeight: how much a running pod's required affinity attracts its target
_DEFAULT_SPREADS = tuple(
    TopologySpread(key, PodSelector(None), max_skew, required=False)
    for key, max_skew in scoring.DEFAULT_MAX_SKEW.items()
)


class ScorePlugin(Protocol):
    """One part of a node's score."""

    def score(self, pod: Pod, feasible: Ints) -> Floats | float:
        """Returns the weighted score of the nodes with these indexes, or 0 if it does not tell them apart."""

    def bind(self, pod: Pod, node: int) -> None:
        """Counts the pod as running on the node with this index."""

    def reset(self) -> None:
        """Forgets the pods that `bind` has counted."""


def score_plugins(snapshot: Snapshot, nodes: ExistingNodes, pods: list[Pod]) -> list[ScorePlugin]:
    """Returns the plugins that score these pods on these nodes."""
    return [
        _Resources(snapshot, nodes),
        _NodePreferences(nodes),
        _Spread(snapshot, nodes, pods),
        _PodAffinity(snapshot, nodes, pods),
    ]


class _Resources:
    """NodeResourcesFit and NodeResourcesBalancedAllocation. Arrays are resources x nodes."""

    def __init__(self, snapshot: Snapshot, nodes: ExistingNodes) -> None:
        self._resources = scoring.scored_resources(snapshot.cluster)
        self._requests: dict[PodShape, Floats] = {}
        allocatable = as_matrix((node.allocatable for node in nodes.state_nodes), self._resources).T.astype(float, "C")
        self._scorer = scoring.ResourceScorer(snapshot.cluster, self._resources, allocatable)

        requested = allocatable - nodes.free(self._resources).T
        self._at_start = np.stack([requested, requested])
        if incomplete := set(filter(_lacks_a_request, snapshot.shapes)):
            indexes_by_shape = defaultdict(list)
            for index, pod in _running(nodes, incomplete):
                indexes_by_shape[pod.shape].append(index)
            for shape, indexes in indexes_by_shape.items():
                stated, assumed = self._requests_of(shape)
                np.add.at(self._at_start[_ASSUMED].T, indexes, (assumed - stated)[:, 0])
        self.reset()

    def score(self, pod: Pod, feasible: Ints) -> Floats:
        requests = self._requests_of(pod.shape)
        fit = self._scorer.fit(self._requested[_ASSUMED], requests[_ASSUMED])
        balance = self._scorer.balance(self._requested[_STATED], requests[_STATED])
        return (fit + balance)[feasible]

    def bind(self, pod: Pod, node: int) -> None:
        self._requested[:, :, node] += self._requests_of(pod.shape)[:, :, 0]

    def reset(self) -> None:
        self._requested = self._at_start.copy()

    def _requests_of(self, shape: PodShape) -> Floats:
        """Returns two columns of requests: those that the pod states, and the same with `_ASSUMED_REQUESTS`."""
        if shape not in self._requests:
            rows = as_matrix((shape.requests, _ASSUMED_REQUESTS | shape.requests), self._resources)
            self._requests[shape] = rows[:, :, None].astype(float)
        return self._requests[shape]


class _NodePreferences:
    """NodeAffinity and TaintToleration, which do not depend on other pods."""

    def __init__(self, nodes: ExistingNodes) -> None:
        self._nodes = nodes
        self._soft_taints = [
            (index, taint)
            for index, node in enumerate(nodes.state_nodes)
            for taint in node.taints
            if taint.effect == "PreferNoSchedule"
        ]
        self._by_preferences: dict[Hashable, tuple[Floats, Floats]] = {}

    def score(self, pod: Pod, feasible: Ints) -> Floats | float:
        if not (pod.shape.preferred_node_affinity or self._soft_taints):
            return 0
        key = (pod.shape, pod.node_affinity_weights)
        if key not in self._by_preferences:
            self._by_preferences[key] = self._matched_weight(pod), self._untolerated(pod.shape)
        matched_weight, untolerated = self._by_preferences[key]
        return scoring.node_affinity_score(matched_weight[feasible]) + scoring.taint_score(untolerated[feasible])

    def bind(self, pod: Pod, node: int) -> None:
        pass

    def reset(self) -> None:
        pass

    def _matched_weight(self, pod: Pod) -> Floats:
        terms = pod.shape.preferred_node_affinity
        total = np.zeros(len(self._nodes.state_nodes))
        for term, weight in zip(terms, pod.node_affinity_weights or (1,) * len(terms), strict=False):
            total += weight * self._nodes.labels.satisfying(term)
        return total

    def _untolerated(self, shape: PodShape) -> Floats:
        count = np.zeros(len(self._nodes.state_nodes))
        for index, taint in self._soft_taints:
            count[index] += not any(toleration.tolerates(taint) for toleration in shape.tolerations)
        return count


class _Constraint(NamedTuple):
    """A spread that is only preferred, as it applies to one pod shape. The arrays are by node."""

    spread: TopologySpread
    domain: Ints
    has_key: Mask
    is_counted: Mask  # whether the node's pods count towards its domain


class _Spread:
    """PodTopologySpread: a pod's ScheduleAnyway constraints, or the default spread if it has no constraint at all.

    The default spread outweighs the resource scores, so it decides where most of a Deployment's pods land.
    """

    def __init__(self, snapshot: Snapshot, nodes: ExistingNodes, pods: list[Pod]) -> None:
        self._nodes = nodes
        self._constraints: dict[Hashable, tuple[list[_Constraint], Mask]] = {}
        shapes = {pod.shape for pod in pods}
        selectors = {spread.selector for shape in shapes for spread in shape.spreads if not spread.required}
        self._selecting = _Selectors(snapshot, selectors)

        # The pods on each node, by selector or, for the default spread, by workload.
        self._at_start: dict[PodSelector | str, Ints] = {
            selector: nodes.count_pods(selector, include_terminating=False) for selector in selectors
        }
        replicated = [pod for pod in pods if scoring.has_default_spread(pod)]
        indexes_by_workload: dict[str, list[int]] = {pod.workload: [] for pod in replicated}
        if owner_names := {pod.owner_name for pod in replicated}:
            for index, node in enumerate(nodes.state_nodes):
                for pod in node.pods:
                    if pod.owner_name in owner_names and pod.deletion_timestamp is None:
                        indexes_by_workload.get(pod.workload, []).append(index)
        for workload, indexes in indexes_by_workload.items():
            self._at_start[workload] = np.bincount(np.array(indexes, np.int64), minlength=len(nodes.state_nodes))
        self.reset()

    def score(self, pod: Pod, feasible: Ints) -> Floats | float:
        is_default = scoring.has_default_spread(pod)
        if not is_default and all(spread.required for spread in pod.shape.spreads):
            return 0
        constraints, is_eligible = self._constraints_of(pod.shape)
        is_scored = is_eligible[feasible]
        penalty = np.zeros(len(feasible))
        for spread, domain, has_key, is_counted in constraints:
            pods_by_node = self._pods[pod.workload if is_default else spread.selector]
            if spread.key == labels.HOSTNAME:
                pods_in_domain = pods_by_node[feasible]
                domain_count = np.count_nonzero(is_scored)
            else:
                domains = domain[feasible]
                pods_in_domain = np.bincount(domain, weights=pods_by_node * is_counted)[domains]
                domain_count = np.count_nonzero(np.bincount(domains[is_scored]))
            penalty += scoring.spread_penalty(pods_in_domain, int(domain_count), spread.max_skew) * has_key[feasible]
        return scoring.spread_score(penalty, is_scored)

    def bind(self, pod: Pod, node: int) -> None:
        keys: list[PodSelector | str] = [pod.workload, *self._selecting.of(pod)]
        for key in keys:
            if key in self._pods:
                self._pods[key][node] += 1

    def reset(self) -> None:
        self._pods = {key: counts.astype(float) for key, counts in self._at_start.items()}

    def _constraints_of(self, shape: PodShape) -> tuple[list[_Constraint], Mask]:
        """Returns the shape's constraints, and the nodes that get a score. Its own need a node to have every key."""
        key = shape if shape.spreads else shape.node_affinity  # all that the default spread depends on
        if key not in self._constraints:
            spreads = [spread for spread in shape.spreads or _DEFAULT_SPREADS if not spread.required]
            domains = [_domains(self._nodes, spread.key) for spread in spreads]
            is_eligible = np.ones(len(self._nodes.state_nodes), dtype=bool)
            if shape.spreads:
                is_eligible = np.all([has_key for _, has_key in domains], axis=0)

            constraints = []
            for spread, (domain, has_key) in zip(spreads, domains, strict=True):
                is_counted = is_eligible
                if spread.honors_affinity:
                    is_counted = is_counted & self._nodes.labels.satisfying_any(shape.node_affinity)
                if spread.honors_taints:
                    is_counted = is_counted & self._nodes.tolerated_by(shape)
                constraints.append(_Constraint(spread, domain, has_key, is_counted))
            self._constraints[key] = constraints, is_eligible
        return self._constraints[key]


class _PodAffinity:
    """InterPodAffinity: a pod's preferred terms, and the terms of the running pods that select it."""

    def __init__(self, snapshot: Snapshot, nodes: ExistingNodes, pods: list[Pod]) -> None:
        self._nodes = nodes
        own_shapes = {pod.shape for pod in pods}
        shapes = {shape for shape in snapshot.shapes | own_shapes if shape.affinity or shape.anti_affinity}
        self._selecting = _Selectors(snapshot, {term.selector for shape in shapes for term, _ in _weighted(shape)})

        # The selectors of the pods' preferred terms, and the selectors that select one of the pods.
        self._own = {term.selector for shape in own_shapes for term, _ in _weighted(shape) if term.weight}
        self._concerned = {selector for pod in pods for selector in self._selecting.of(pod)}
        owners = {shape for shape in shapes if any(term.selector in self._concerned for term, _ in _weighted(shape))}
        self._running_owners = list(_running(nodes, owners)) if owners else []
        self.reset()

    def score(self, pod: Pod, feasible: Ints) -> Floats | float:
        weights = [
            (term.key, weight * self._selected[term.selector]) for term, weight in _weighted(pod.shape) if term.weight
        ]
        for selector in self._selecting.of(pod):
            weights += self._weights[selector].items()
        if not weights:
            return 0
        attraction = np.zeros(len(feasible))
        for key, weight_by_node in weights:
            domain, has_key = _domains(self._nodes, key)
            attraction += np.bincount(domain, weights=weight_by_node * has_key)[domain[feasible]]
        return scoring.pod_affinity_score(attraction)

    def bind(self, pod: Pod, node: int) -> None:
        for selector in self._selecting.of(pod):
            if selector in self._selected:
                self._selected[selector][node] += 1
        self._add_terms(pod.shape, node)

    def reset(self) -> None:
        self._selected = {selector: self._nodes.count_pods(selector).astype(float) for selector in self._own}
        # By selector and then topology key: the summed weights of those terms among each node's pods.
        self._weights: dict[PodSelector, dict[str, Floats]] = {selector: {} for selector in self._concerned}
        for index, pod in self._running_owners:
            self._add_terms(pod.shape, index)

    def _add_terms(self, shape: PodShape, node: int) -> None:
        for term, weight in _weighted(shape):
            if (by_key := self._weights.get(term.selector)) is not None:
                if term.key not in by_key:
                    by_key[term.key] = np.zeros(len(self._nodes.state_nodes))
                by_key[term.key][node] += weight


class _Selectors:
    """Finds which of some selectors select a pod. Pods with equal labels share one answer."""

    def __init__(self, snapshot: Snapshot, selectors: set[PodSelector]) -> None:
        self._index = SelectorIndex(selectors, snapshot.namespaces) if selectors else None
        self._by_labels: dict[Hashable, list[PodSelector]] = {}

    def of(self, pod: Pod) -> list[PodSelector]:
        if self._index is None:
            return []
        key = (pod.namespace, *pod.labels.items())
        if key not in self._by_labels:
            self._by_labels[key] = list(dict.fromkeys(self._index.matching(pod.namespace, pod.labels)))
        return self._by_labels[key]


@lru_cache(maxsize=2**14)
def _weighted(shape: PodShape) -> list[tuple[PodAffinityTerm, int]]:
    """Returns the pod affinity terms that are scored, each with its weight, which is negative for anti-affinity."""
    affinity = [(term, term.weight or _REQUIRED_AFFINITY_WEIGHT) for term in shape.affinity]
    return affinity + [(term, -term.weight) for term in shape.anti_affinity if term.weight]


@lru_cache(maxsize=2**14)
def _lacks_a_request(shape: PodShape) -> bool:
    return not _ASSUMED_REQUESTS.keys() <= shape.requests.keys()


def _running(nodes: ExistingNodes, shapes: set[PodShape]) -> Iterator[tuple[int, Pod]]:
    """Yields the running pods of these shapes, each after its node's index."""
    return ((index, pod) for index, node in enumerate(nodes.state_nodes) for pod in node.pods if pod.shape in shapes)


def _domains(nodes: ExistingNodes, key: str) -> tuple[Ints, Mask]:
    """Returns the number of each node's topology domain, and whether the node has the label at all."""
    values, codes = nodes.labels.column(key)
    return codes, codes != (values.index(None) if None in values else -1)
