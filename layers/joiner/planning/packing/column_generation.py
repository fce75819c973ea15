"""Column generation: a linear program with one column for each way of filling a node."""

from collections.abc import Callable

import numpy as np

from joiner.planning.packing.greedy import pod_values
from joiner.planning.packing.knapsack import fill, jitter
from joiner.planning.packing.lp import Covering, ResourcePrices
from joiner.planning.packing.problem import Floats, Ints, Problem, copies

_ROUNDS = 40
_TOLERANCE = 5e-4  # stop once six rounds together gain less than this share
_STARTS = 64


def whole_nodes(problem: Problem, count: Ints, rng: np.random.Generator, is_expired: Callable[[], bool]) -> Ints:
    """The program's solution, rounded down. Every count must be positive."""
    master = _Master(problem, count)
    amounts = master.optimize(rng, is_expired)
    left, nodes = count.copy(), []
    for column in np.flatnonzero(amounts > 1 - 1e-6):
        for _ in range(int(amounts[column] + 1e-6)):
            node = np.minimum(master.patterns[column], left)
            if node.any():
                nodes.append(node)
                left -= node
    return np.array(nodes, dtype=np.int64).reshape(-1, len(count))


class _Master:
    def __init__(self, problem: Problem, count: Ints) -> None:
        self._problem, self._count = problem, count
        self._lp = Covering(count.astype(float))
        self._seen: set[bytes] = set()
        self._cost: list[float] = []
        self.patterns: list[Ints] = []
        alone = np.array([copies(problem.allocatable, size) for size in problem.size])
        alone = np.minimum(alone, problem.capped(count)[:, None]) * problem.allowed
        self._add(np.diag(alone[np.arange(len(count)), (alone / problem.cost).argmax(1)]))

    def optimize(self, rng: np.random.Generator, is_expired: Callable[[], bool]) -> Floats:
        problem, count = self._problem, self._count
        total = count @ problem.size.astype(float)
        prices = ResourcePrices(problem.allocatable, problem.cost).dearest_for(total)
        base, bound = pod_values(problem, prices), total @ prices
        amounts, duals = self._lp.solve()
        merit, history = np.ones(len(problem.cost)), []
        for step in range(_ROUNDS):
            if is_expired():
                break
            if step % 3 == 0:
                offered, first, share = problem, None, None
            else:
                # Start from the shapes that the program finds dearest, on the most promising offerings.
                weight = (duals / base).argsort(kind="stable").argsort() ** 2 + 1.0
                first = rng.choice(len(base), _STARTS, p=weight / weight.sum())
                luck = rng.uniform(0.85, 1, (_STARTS, len(merit)))
                offered = problem.with_offerings((problem.allowed[first] * (merit + 1e-9) * luck).argmax(1))
                share = rng.uniform(0.3, 1, 2 * _STARTS)
            patterns = fill(offered, count, jitter(duals, len(offered.cost), 0.005, rng), first, share)
            gain = patterns @ duals / np.tile(offered.cost, 2)
            if first is None:
                merit = gain.reshape(2, -1).max(0)
            self._add(patterns[gain > 1 + 1e-6])
            amounts, duals = self._lp.solve()
            history.append(cost := amounts @ np.array(self._cost))
            if cost < bound * (1 + 4 * _TOLERANCE) or (step >= 8 and history[-7] - cost <= _TOLERANCE * cost):
                break
        return amounts

    def _add(self, patterns: Ints) -> None:
        fresh = {key: pattern for pattern in patterns if (key := pattern.tobytes()) not in self._seen}
        if fresh:
            self._seen |= fresh.keys()
            columns = np.array(list(fresh.values()))
            cost = self._problem.cost_of(columns)
            self._lp.add(columns.astype(float), cost)
            self.patterns += list(columns)
            self._cost += cost.tolist()
