"""The pods of one attempt, as the arrays that filling and packing work on."""

from collections.abc import Iterable, Mapping

import numpy as np

from joiner.model import labels
from joiner.model.pods import Pod
from joiner.model.quantities import CPU, MEMORY, PODS
from joiner.model.topology import PodSelector
from joiner.planning.packing.problem import UNLIMITED, Floats, Ints, Mask, Problem
from joiner.planning.wants import Groups, Want

BASIC_RESOURCES = (CPU, MEMORY, PODS)


class Demand:
    """Each stage of the planner takes pods out. Wants are in order of size, largest first.

    `ordered` are the wants that bind in a set order. The others bind last, so no spread by hostname has to count them.
    """

    def __init__(self, groups: Groups, ordered: Iterable[Want] = ()) -> None:
        self.wants = sorted(groups, key=lambda want: (-want.needs.get(CPU, 0), -want.needs.get(MEMORY, 0)))
        self._pods = [groups[want] for want in self.wants]
        self.count = np.array([len(pods) for pods in self._pods], dtype=np.int64)
        others = {resource for want in self.wants for resource in want.needs} - set(BASIC_RESOURCES)
        self.resources = (*BASIC_RESOURCES, *sorted(others))
        self.follows = np.array([want.follows for want in self.wants], dtype=bool)

        self._counted = set(ordered)
        self.most = np.full(len(self.wants), UNLIMITED, dtype=np.int64)
        self.conflicts = np.zeros((len(self.wants),) * 2, dtype=bool)
        self.shared_caps: list[tuple[PodSelector, int]] = []  # each is a further column, after the resources
        self._relate_by_hostname()
        shared = [self.members(selector) for selector, _ in self.shared_caps]
        self.size: Ints = np.column_stack([as_matrix((want.needs for want in self.wants), self.resources), *shared])

    def members(self, selector: PodSelector) -> Mask:
        return np.array([selector in w.matched_by and w.unpinned in self._counted for w in self.wants], dtype=bool)

    def problem(self, room: Ints, cost: Floats, allowed: Mask) -> Problem:
        most = self.most if (self.most < UNLIMITED).any() else None
        return Problem(self.size, room, cost, allowed, most, self.conflicts if self.conflicts.any() else None)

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

    def _relate_by_hostname(self) -> None:
        """A new node starts empty, so a spread by hostname is a cap of maxSkew on each node."""
        caps: dict[tuple[PodSelector, int], None] = {}
        for index, want in enumerate(self.wants):
            for term in (term for term in want.anti_affinities if term.key == labels.HOSTNAME):
                self.conflicts[index] |= [other.is_repelled_by(term) for other in self.wants]
            caps |= {(each.selector, each.max_skew): None for each in want.spreads if each.key == labels.HOSTNAME}
        self.conflicts |= self.conflicts.T
        self.most[self.conflicts.diagonal()] = 1
        np.fill_diagonal(self.conflicts, False)
        for selector, skew in caps:
            members = self.members(selector)
            # Parts of one want that are pinned to different domains never meet, so they need no shared column.
            if len({self.wants[index].unpinned for index in np.flatnonzero(members)}) > 1:
                self.shared_caps.append((selector, skew))
            else:
                self.most[members] = np.minimum(self.most[members], skew)


def as_matrix(rows: Iterable[Mapping[str, int]], columns: tuple[str, ...]) -> Ints:
    values = [[row.get(name, 0) for name in columns] for row in rows]
    return np.array(values, dtype=np.int64).reshape(len(values), len(columns))
