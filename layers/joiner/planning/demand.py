"""The pods that need a place, grouped into shapes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from joiner.model.pods import Pod, Shape
from joiner.model.quantities import CPU, HOST_PORT_PREFIX, MEMORY, PODS
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.problem import Ints

BASIC_RESOURCES = (CPU, MEMORY, PODS)


def pods_needing_a_place(snapshot: Snapshot) -> list[Pod]:
    leaving = {node.name for node in snapshot.nodes if node.instance_id in snapshot.leaving}
    return [pod for pod in snapshot.pods if pod.needs_node or (pod.node in leaving and pod.returns_after_eviction)]


class Demand:
    """Each stage of the planner takes pods out. Shapes are in order of size, largest first."""

    def __init__(self, pods: Iterable[Pod]) -> None:
        groups: dict[Shape, list[Pod]] = defaultdict(list)
        for pod in sorted(pods, key=lambda pod: (-pod.priority, pod.namespace, len(pod.name), pod.name)):
            groups[pod.shape].append(pod)
        self.shapes = sorted(groups, key=lambda shape: (-shape.needs.get(CPU, 0), -shape.needs.get(MEMORY, 0)))
        self.position = {shape: index for index, shape in enumerate(self.shapes)}
        others = {resource for shape in self.shapes for resource, _ in shape.requests} - set(BASIC_RESOURCES)
        self.resources = (*BASIC_RESOURCES, *sorted(others))
        self.size = self.matrix(shape.needs for shape in self.shapes)
        self._pods = [groups[shape] for shape in self.shapes]
        self.count = np.array([len(pods) for pods in self._pods], dtype=np.int64)
        # Every node has each host port once, without saying so.
        self.ports = np.array([name.startswith(HOST_PORT_PREFIX) for name in self.resources], dtype=np.int64)

    def matrix(self, rows: Iterable[Mapping[str, int]]) -> Ints:
        return as_matrix(rows, self.resources)

    def waiting(self, shape: int) -> list[Pod]:
        return self._pods[shape][len(self._pods[shape]) - self.count[shape] :]

    def priorities(self) -> Ints:
        """Of the next pod of each shape."""
        return np.array([pods[-left].priority for pods, left in zip(self._pods, self.count, strict=True)])

    def take(self, shape: int, count: int) -> list[Pod]:
        start = len(self._pods[shape]) - self.count[shape]
        self.count[shape] -= count
        return self._pods[shape][start : start + count]


def as_matrix(rows: Iterable[Mapping[str, int]], columns: tuple[str, ...]) -> Ints:
    values = [[row.get(name, 0) for name in columns] for row in rows]
    return np.array(values, dtype=np.int64).reshape(len(values), len(columns))
