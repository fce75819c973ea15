"""The topology spread that kube-scheduler applies to a replicated pod which has no spread constraint of its own.

It is only a preference, but it outweighs the resource scores. So it decides where most of a Deployment's pods land.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.state_nodes import StateNode

_OWNER_KINDS = ("ReplicaSet", "StatefulSet", "ReplicationController")
_HOSTNAME_MAX_SKEW = 3
_ZONE_MAX_SKEW = 5
_PLUGIN_WEIGHT = 2  # each of the two resource scores has a weight of 1


class DefaultSpread:
    """How many pods of each workload every node runs, and the PodTopologySpread score that follows from it."""

    def __init__(self, nodes: Sequence[StateNode], pods_to_bind: Iterable[Pod]) -> None:
        zones = [node.labels.get(labels.ZONE, "") for node in nodes]
        self._zone_of_node = np.unique(zones, return_inverse=True)[1]
        self._running: dict[str, list[int]] = {  # by workload, the index of each pod's node
            pod.workload: [] for pod in pods_to_bind if pod.owner_kind in _OWNER_KINDS and not pod.shape.spreads
        }
        if self._running:
            for index, node in enumerate(nodes):
                for pod in node.pods:
                    if pod.deletion_timestamp is None and pod.workload in self._running:
                        self._running[pod.workload].append(index)
        self.reset()

    def reset(self) -> None:
        """Forgets the pods that `bind` has counted."""
        self._pods_by_node = {
            workload: np.bincount(np.array(indexes, dtype=np.int64), minlength=len(self._zone_of_node))
            for workload, indexes in self._running.items()
        }

    def bind(self, pod: Pod, node_index: int) -> None:
        if pod.workload in self._pods_by_node:
            self._pods_by_node[pod.workload][node_index] += 1

    def score(self, pod: Pod, feasible: NDArray[np.int64]) -> NDArray[np.float64]:
        """Returns the score of each node with these indexes, on the scale of `default_score`."""
        pods_by_node = self._pods_by_node.get(pod.workload)
        if pods_by_node is None or not len(feasible):
            return np.zeros(len(feasible))
        zones = self._zone_of_node[feasible]
        pods_by_zone = np.bincount(self._zone_of_node, weights=pods_by_node)
        zone_count = np.count_nonzero(np.bincount(zones))

        # A pod counts for more where there are many domains. The lowest penalty gets the full score.
        hostname_penalty = pods_by_node[feasible] * math.log(len(feasible) + 2) + _HOSTNAME_MAX_SKEW - 1
        zone_penalty = pods_by_zone[zones] * math.log(zone_count + 2) + _ZONE_MAX_SKEW - 1
        penalty = np.round(hostname_penalty + zone_penalty)
        return np.asarray(_PLUGIN_WEIGHT * (1 - (penalty - penalty.min()) / penalty.max()))
