"""kube-scheduler's scores, which every simulation of the scheduler shares.

Each plugin gives a node a whole number from 0 to 100, and a pod is bound to a node with the highest weighted sum. The
functions here round as the scheduler does, and return weighted scores.

Arrays have an axis for the nodes, after that for resources if there is one. Any further axes are separate clusters.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from joiner.model.config.cluster import Cluster, minor_version
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, EPHEMERAL_STORAGE, MEMORY, PODS

Floats = NDArray[np.floating[Any]]  # exact with 64 bits; with 32, which is quicker, a score can be off by one
Mask = NDArray[np.bool_]

# The maxSkew, by topology key, of the spread that a replicated pod gets if it has no spread constraint of its own.
DEFAULT_MAX_SKEW = {labels.HOSTNAME: 3, labels.ZONE: 5}
# A pod's owner is a Deployment only if it was read from a manifest. In a cluster it is that Deployment's ReplicaSet.
_DEFAULT_SPREAD_OWNERS = ("Deployment", "Rollout", "ReplicaSet", "StatefulSet", "ReplicationController")

_MAX_SCORE = 100
# The plugins' weights. NodeResourcesFit and NodeResourcesBalancedAllocation each have a weight of 1.
_TAINT_WEIGHT = 3
_NODE_AFFINITY_WEIGHT = 2
_POD_AFFINITY_WEIGHT = 2
_SPREAD_WEIGHT = 2
_SCORES_CHANGE_IN_BALANCE_SINCE = (1, 36)


def scored_resources(cluster: Cluster) -> tuple[str, ...]:
    """Returns the resources that the cluster's scheduler scores, starting with CPU and memory."""
    return tuple(dict.fromkeys((CPU, MEMORY, *dict(cluster.scoring.weights))))


class ResourceScorer:
    """The plugins NodeResourcesFit and NodeResourcesBalancedAllocation, as one cluster has them, on given nodes.

    `resources` names the rows of `allocatable` and of the methods' arrays, and starts with CPU and memory.
    """

    def __init__(self, cluster: Cluster, resources: Sequence[str], allocatable: Floats) -> None:
        self._most_allocated = cluster.scoring.most_allocated
        self._scores_change_in_balance = minor_version(cluster.version or "0") >= _SCORES_CHANGE_IN_BALANCE_SINCE
        self._allocatable = np.maximum(allocatable, 1)

        # By row: a resource's weight on each node. One that a node lacks has none, nor has the number of pods.
        self._weights: dict[int, Floats] = {}
        self._extended_rows = []
        for resource, weight in cluster.scoring.weights:
            if resource in resources and resource != PODS:
                row = resources.index(resource)
                self._weights[row] = weight * np.sign(allocatable[row])
                if resource not in (CPU, MEMORY, EPHEMERAL_STORAGE):
                    self._extended_rows.append(row)
        self._total_weight = _sum_or_one(self._weights.values())

    def fit(self, requested: Floats, pod: Floats) -> Floats:
        """Returns the weighted mean share of each resource that would be free, or for MostAllocated in use.

        `requested` is what the nodes' other pods request. An extended resource counts only for a pod that requests it.
        """
        weights, total_weight = self._weights, self._total_weight
        if self._extended_rows:
            weights = weights | {row: weights[row] * (pod[row] > 0) for row in self._extended_rows}
            total_weight = _sum_or_one(weights.values())

        used = np.minimum(requested + pod, self._allocatable)
        shares = np.floor((used if self._most_allocated else self._allocatable - used) * _MAX_SCORE / self._allocatable)
        total = np.zeros(shares.shape[1:], shares.dtype)
        for row, weight in weights.items():
            total += shares[row] * weight
        return np.floor(total / total_weight)

    def balance(self, requested: Floats, pod: Floats) -> Floats:
        """Returns how alike the shares of CPU and memory in use would be, or since 1.36 how much more alike."""
        score = self._balance(requested[:2] + pod[:2])
        if self._scores_change_in_balance:
            half = _MAX_SCORE // 2
            score = half + np.floor((half + score - self._balance(requested[:2])) / 2)
        score *= pod[0] + pod[1] > 0  # the plugin skips a pod that requests neither
        return score

    def _balance(self, requested: Floats) -> Floats:
        shares = np.minimum(requested / self._allocatable[:2], 1)
        return np.asarray(np.floor((1 - np.abs(shares[0] - shares[1]) / 2) * _MAX_SCORE))


def _sum_or_one(weights: Iterable[Floats]) -> Floats:
    return np.asarray(np.maximum(sum(weights), 1))


def has_default_spread(pod: Pod) -> bool:
    """Whether the scheduler spreads the pod away from its controller's other pods, by `DEFAULT_MAX_SKEW`."""
    return pod.owner_kind in _DEFAULT_SPREAD_OWNERS and not pod.shape.spreads


def spread_penalty(pods_in_domain: Floats, domain_count: Floats | int, max_skew: int) -> Floats:
    """Returns what one spread constraint holds against each node. A pod counts for more among many domains."""
    return np.asarray(pods_in_domain * np.log(domain_count + 2) + (max_skew - 1))


def spread_score(penalty: Floats, is_scored: Mask) -> Floats:
    """Returns PodTopologySpread's score, from the sum of `spread_penalty` over a pod's constraints."""
    penalty = np.floor(penalty + 0.5) * is_scored
    highest = penalty.max(0)
    lowest = np.where(is_scored, penalty, highest).min(0)
    highest = np.maximum(highest, 1)  # so that nodes with no penalty at all get the full score
    return np.asarray(np.floor(_MAX_SCORE * (highest + lowest - penalty) / highest) * is_scored * _SPREAD_WEIGHT)


def node_affinity_score(matched_weight: Floats) -> Floats:
    """Returns NodeAffinity's score, from the summed weights of the preferred terms that each feasible node meets."""
    return _NODE_AFFINITY_WEIGHT * _share_of_highest(matched_weight)


def taint_score(untolerated: Floats) -> Floats:
    """Returns TaintToleration's score, from each feasible node's number of untolerated PreferNoSchedule taints."""
    return _TAINT_WEIGHT * (_MAX_SCORE - _share_of_highest(untolerated))


def pod_affinity_score(attraction: Floats) -> Floats:
    """Returns InterPodAffinity's score, from each feasible node's weights of affinity less those of anti-affinity."""
    above_lowest = attraction - attraction.min(0)
    return np.asarray(_POD_AFFINITY_WEIGHT * np.floor(_MAX_SCORE * (above_lowest / np.maximum(above_lowest.max(0), 1))))


def _share_of_highest(values: Floats) -> Floats:
    return np.asarray(np.floor(_MAX_SCORE * values / np.maximum(values.max(0), 1)))
