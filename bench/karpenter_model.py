"""A model of Karpenter's published algorithm, for resource requests only. It is not Karpenter."""

from collections.abc import Sequence

import numpy as np

from joiner.planning.packing.problem import Ints, Problem, copies

_LARGEST_GROUP = 100


def pack(problem: Problem, count: Ints) -> Ints:
    """Largest pod first, onto the planned node with fewest pods that some type could still hold. Price comes last."""
    allocatable = np.unique(problem.allocatable[problem.allowed.any(0)], axis=0)
    largest = allocatable[(allocatable[None] >= allocatable[:, None]).all(2).sum(1) == 1]
    nodes, requested = np.zeros((0, len(count)), dtype=np.int64), np.zeros((0, allocatable.shape[1]), dtype=np.int64)
    for shape in (each for each in _largest_first(problem) if count[each]):
        size = problem.size[shape]
        free = largest - requested[:, None]
        space = (copies(free, size) * (free >= 0).all(2)).max(1)
        taken = _to_the_emptiest(requested[:, 2], space, int(count[shape]))
        if left := count[shape] - taken.sum():
            taken = np.r_[taken, np.diff(np.r_[0 : left : copies(largest, size).max(), left])]
            nodes, requested = (np.pad(each, ((0, len(taken) - len(each)), (0, 0))) for each in (nodes, requested))
        nodes[:, shape] = taken
        requested += taken[:, None] * size
    return nodes


class Consolidation:
    """Deletes nodes, or replaces a group by one cheaper node, until nothing changes.

    It is generous: it has no budgets or time limits, and evicted pods land where it meant them to.
    """

    def __init__(self, problem: Problem, offerings: Ints, nodes: Ints) -> None:
        self._problem, self._order = problem, _largest_first(problem)
        self._offerings, self._nodes = offerings.copy(), nodes.copy()
        self._free = problem.allocatable[offerings] - nodes @ problem.size
        self._is_alive = np.asarray(nodes.any(1))
        self.evictions = 0

    def run(self) -> float:
        """Returns the cost of the nodes that are left."""
        before = -1
        while self.evictions > before:
            before = self.evictions
            while group := self._longest_prefix():
                self._consolidate(group, for_real=True)
            for node in self._candidates():
                self._consolidate([node], for_real=True)
        return float(self._problem.cost[self._offerings[self._is_alive]].sum())

    def _candidates(self) -> list[int]:
        alive = np.flatnonzero(self._is_alive)
        merit = self._problem.cost[self._offerings[alive]] / (1 + self._nodes[alive].sum(1))
        return list(alive[np.argsort(-merit, kind="stable")])

    def _longest_prefix(self) -> list[int]:
        nodes, best = self._candidates()[:_LARGEST_GROUP], []
        low, high = 2, len(nodes)
        while low <= high:
            if self._consolidate(nodes[: (middle := (low + high) // 2)], for_real=False):
                best, low = nodes[:middle], middle + 1
            else:
                high = middle - 1
        return best

    def _consolidate(self, group: Sequence[int], for_real: bool) -> bool:
        problem, free, left = self._problem, self._free * self._is_alive[:, None], self._nodes[group].sum(0)
        free[group], arrivals = 0, []
        for shape in self._order[left[self._order] > 0]:
            taken = np.diff(np.minimum(copies(free, problem.size[shape]).cumsum(), left[shape]), prepend=0)
            free -= taken[:, None] * problem.size[shape]
            left[shape] -= taken.sum()
            arrivals.append((shape, taken))
        new, old = problem.cheapest(left[None])[0], self._offerings[group]
        if left.any() and (new < 0 or new in old or problem.cost[new] >= problem.cost[old].sum() - 1e-9):
            return False
        if for_real:
            self.evictions += int(self._nodes[group].sum())
            self._free, self._nodes[group], self._is_alive[group] = free, 0, False
            for shape, taken in arrivals:
                self._nodes[:, shape] += taken
            if left.any():
                self._offerings[group[0]], self._nodes[group[0]], self._is_alive[group[0]] = new, left, True
                self._free[group[0]] = problem.allocatable[new] - left @ problem.size
        return True


def _largest_first(problem: Problem) -> Ints:
    return np.lexsort((-problem.size[:, 1], -problem.size[:, 0]))


def _to_the_emptiest(held: Ints, space: Ints, pods: int) -> Ints:
    """Distributes pods as if each in turn went to the node with the fewest pods that has room for it."""
    if space.sum() <= pods:
        return space
    low, high = 0, int((held + space).max())
    while high - low > 1:
        level = (low + high) // 2
        low, high = (level, high) if np.clip(level - held, 0, space).sum() <= pods else (low, level)
    taken: Ints = np.clip(low - held, 0, space)
    taken[np.flatnonzero((taken < space) & (held + taken == low))[: pods - taken.sum()]] += 1
    return taken
