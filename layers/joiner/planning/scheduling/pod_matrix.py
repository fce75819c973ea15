"""The pods of one attempt, as the arrays that first fit and the packer work on."""

from collections.abc import Iterable, Mapping

import numpy as np

from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, MEMORY, PODS
from joiner.planning.packing.problem import UNLIMITED, Floats, Ints, Mask, Problem
from joiner.planning.scheduling.hostname_rules import HostnameRules
from joiner.planning.scheduling.pod_groups import PodGroup, PodsByGroup

BASIC_RESOURCES = (CPU, MEMORY, PODS)  # always the first columns, in this order


class PodMatrix:
    """Pod groups as rows, largest requests first. Each step of the scheduler takes out the pods that it places.

    `ordered` are the groups that bind in a set order, as `HostnameRules` needs to know.
    """

    def __init__(self, groups: PodsByGroup, ordered: Iterable[PodGroup] = ()) -> None:
        self.pod_groups = sorted(groups, key=_largest_first)
        self._pods = [groups[group] for group in self.pod_groups]
        self.count = np.array([len(pods) for pods in self._pods], dtype=np.int64)  # by group: the pods still waiting
        self.is_colocated = np.array([group.is_colocated for group in self.pod_groups], dtype=bool)
        self.hostname_rules = HostnameRules(self.pod_groups, self.count, set(ordered))

        requests = [group.requests for group in self.pod_groups]
        other_resources = {name for amounts in requests for name in amounts} - set(BASIC_RESOURCES)
        self.resources = (*BASIC_RESOURCES, *sorted(other_resources))
        # groups x (resources, then shared caps): what one pod takes of a node
        cap_columns = [self.hostname_rules.counted_by(cap.selector) for cap in self.hostname_rules.shared_caps]
        self.size: Ints = np.column_stack([as_matrix(requests, self.resources), *cap_columns])

    def problem(self, free_resources: Ints, cost: Floats, allowed: Mask) -> Problem:
        """Returns the problem of packing these groups into new nodes.

        `free_resources` is offerings x resources, `cost` is by offering, and `allowed` is groups x offerings.
        """
        rules = self.hostname_rules
        cap_columns = [np.full(len(free_resources), cap.max_pods) for cap in rules.shared_caps]
        room = np.column_stack([free_resources, *cap_columns])
        max_per_node = rules.max_per_node if (rules.max_per_node < UNLIMITED).any() else None
        return Problem(self.size, room, cost, allowed, max_per_node, rules.conflicts)

    def packable_count(self) -> Ints:
        """Returns, by group, the waiting pods that nodes may be launched for. Colocated pods only join other pods."""
        return np.where(self.is_colocated, 0, self.count)

    def placed_count(self, index: int) -> int:
        return len(self._pods[index]) - int(self.count[index])

    def waiting(self, index: int) -> list[Pod]:
        """Returns the pods of one group that have no node yet."""
        return self._pods[index][self.placed_count(index) :]

    def next_pod(self, index: int) -> Pod:
        """Returns the first of a group's waiting pods."""
        return self._pods[index][self.placed_count(index)]

    def unplaced(self) -> PodsByGroup:
        """Returns all the pods that have no node yet."""
        return {group: self.waiting(index) for index, group in enumerate(self.pod_groups) if self.count[index]}

    def priorities(self) -> Ints:
        """Returns the priority of each group's next pod, or of its first pod if none is waiting."""
        return np.array([pods[-waiting].priority for pods, waiting in zip(self._pods, self.count, strict=True)])

    def take(self, index: int, count: int) -> list[Pod]:
        """Returns a group's next `count` pods, which are then no longer waiting."""
        start = self.placed_count(index)
        self.count[index] -= count
        return self._pods[index][start : start + count]


def _largest_first(group: PodGroup) -> tuple[int, int]:
    requests = group.requests
    return -requests.get(CPU, 0), -requests.get(MEMORY, 0)


def as_matrix(rows: Iterable[Mapping[str, int]], columns: tuple[str, ...]) -> Ints:
    """Returns the amounts as rows x columns, with 0 where a row lacks a column's name."""
    values = [[row.get(name, 0) for name in columns] for row in rows]
    return np.array(values, dtype=np.int64).reshape(len(values), len(columns))


def take_in_order(available: Ints, total: int) -> Ints:
    """Returns how much to take from each entry of `available`, first entries first, to have `total` at most."""
    return np.asarray(np.diff(np.minimum(available.cumsum(), total), prepend=0))
