"""The pods of one attempt, as the arrays that filling and packing work on."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import combinations, starmap

import numpy as np

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, MEMORY, PODS
from joiner.model.k8s.topology import PodSelector, PodTerm
from joiner.planning.packing.problem import UNLIMITED, Floats, Ints, Mask, Problem
from joiner.planning.scheduling.pod_groups import PodGroup, PodsByGroup

BASIC_RESOURCES = (CPU, MEMORY, PODS)


class PodMatrix:
    """Each stage of the planner takes pods out. Wants are in order of size, largest first.

    `ordered` are the wants that bind in a set order. The others bind last, so no spread by hostname has to count them.
    """

    def __init__(self, groups: PodsByGroup, ordered: Iterable[PodGroup] = ()) -> None:
        self.pod_groups = sorted(
            groups, key=lambda pod_group: (-pod_group.requests.get(CPU, 0), -pod_group.requests.get(MEMORY, 0))
        )
        self._pods = [groups[pod_group] for pod_group in self.pod_groups]
        self.count = np.array([len(pods) for pods in self._pods], dtype=np.int64)
        others = {
            name for pod_group in self.pod_groups for name, _ in pod_group.shape.request_items + pod_group.attachments
        } - set(BASIC_RESOURCES)
        self.resources = (*BASIC_RESOURCES, *sorted(others))
        self.is_colocated = np.array([pod_group.is_colocated for pod_group in self.pod_groups], dtype=bool)

        counted = set(ordered)
        self._is_counted = np.array(
            [bool(counted) and pod_group.without_topology in counted for pod_group in self.pod_groups], dtype=bool
        )
        self._matching: dict[PodSelector, list[int]] = defaultdict(list)
        for index, pod_group in enumerate(self.pod_groups):
            for selector in pod_group.matched_by:
                self._matching[selector].append(index)
        self.most = np.full(len(self.pod_groups), UNLIMITED, dtype=np.int64)
        self.conflicts: Mask | None = None
        self.shared_caps: list[tuple[PodSelector, int]] = []  # each is a further column, after the resources
        self._relate_by_hostname()
        self.size: Ints = np.column_stack(
            [
                as_matrix((pod_group.requests for pod_group in self.pod_groups), self.resources),
                *(self._members(s) for s, _ in self.shared_caps),
            ]
        )

    def problem(self, room: Ints, cost: Floats, allowed: Mask) -> Problem:
        return Problem(
            self.size, room, cost, allowed, self.most if (self.most < UNLIMITED).any() else None, self.conflicts
        )

    def waiting(self, index: int) -> list[Pod]:
        return self._pods[index][len(self._pods[index]) - self.count[index] :]

    def placed(self, index: int) -> int:
        return len(self._pods[index]) - int(self.count[index])

    def priorities(self) -> Ints:
        """Of the next pod of each want."""
        return np.array([pods[-left].priority for pods, left in zip(self._pods, self.count, strict=True)])

    def take(self, index: int, count: int) -> list[Pod]:
        start = self.placed(index)
        self.count[index] -= count
        return self._pods[index][start : start + count]

    def _members(self, selector: PodSelector) -> Mask:
        members = np.zeros(len(self.pod_groups), dtype=bool)
        members[self._matching[selector]] = True
        members &= self._is_counted
        return members

    def _relate_by_hostname(self) -> None:
        """A new node starts empty, so a spread by hostname is a cap of maxSkew on each node."""
        caps: dict[tuple[PodSelector, int], None] = {}
        owners: dict[PodTerm, list[int]] = defaultdict(list)
        for index, pod_group in enumerate(self.pod_groups):
            for term in pod_group.anti_affinities:
                if term.key == labels.HOSTNAME:
                    owners[term].append(index)
            for spread in pod_group.spreads:
                if spread.key == labels.HOSTNAME:
                    caps[spread.selector, spread.max_skew] = None
        for term, own in owners.items():
            repelled = [
                other for other in self._matching[term.selector] if self.pod_groups[other].is_anti_affine_to(term)
            ]
            if own == repelled == self._matching[term.selector] and self._is_counted[own].all():
                caps[term.selector, 1] = None  # which the packer can put a price on, as it cannot on a conflict
            elif repelled:
                self._set_apart(own, repelled)
        for selector, skew in caps:
            members = np.flatnonzero(self._members(selector))
            # Parts of one want that are pinned to different domains never meet, so they need no shared column.
            if self._may_meet(members):
                self.shared_caps.append((selector, skew))
            else:
                self.most[members] = np.minimum(self.most[members], skew)

    def _may_meet(self, members: Ints) -> bool:
        parts = [self.pod_groups[index] for index in members]
        return len({part.without_topology for part in parts}) > 1 or not all(
            starmap(_are_apart, combinations(parts, 2))
        )

    def _set_apart(self, some: list[int], others: list[int]) -> None:
        if self.conflicts is None:
            self.conflicts = np.zeros((len(self.pod_groups),) * 2, dtype=bool)
        self.conflicts[np.ix_(some, others)] = self.conflicts[np.ix_(others, some)] = True
        both = np.intersect1d(some, others)
        self.most[both], self.conflicts[both, both] = 1, False


def _are_apart(one: PodGroup, other: PodGroup) -> bool:
    pairs = (
        (mine, theirs)
        for mine in one.topology_requirements
        for theirs in other.topology_requirements
        if mine.key == theirs.key
    )
    return any(a.operator == b.operator == "In" and set(a.values).isdisjoint(b.values) for a, b in pairs)


def as_matrix(rows: Iterable[Mapping[str, int]], columns: tuple[str, ...]) -> Ints:
    values = [[row.get(name, 0) for name in columns] for row in rows]
    return np.array(values, dtype=np.int64).reshape(len(values), len(columns))
