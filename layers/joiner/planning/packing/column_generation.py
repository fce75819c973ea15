"""Column generation: a linear program with one column for each way of filling a node.

The program says how many nodes of each known pattern cover the pods most cheaply, and what each shape is then worth.
The knapsack heuristic finds new patterns that are worth more than they cost, and the program is solved again.
"""

from collections.abc import Callable

import numpy as np

from joiner.planning.packing.greedy import pod_values
from joiner.planning.packing.knapsack import fill, jitter
from joiner.planning.packing.lp import Covering, ResourcePrices
from joiner.planning.packing.problem import Floats, Ints, Problem, copies

_MAX_ROUNDS = 40
_TOLERANCE = 5e-4  # stop once six rounds together gain less than this share of the cost
_RANDOM_STARTS = 64
_NOISE = 0.005
_EPSILON = 1e-6


def whole_nodes(problem: Problem, count: Ints, rng: np.random.Generator, is_expired: Callable[[], bool]) -> Ints:
    """Returns the program's solution, rounded down to whole nodes, so it may leave pods over. No count may be 0."""
    program = _MasterProgram(problem, count)
    amounts = program.optimize(rng, is_expired)
    left = count.copy()
    nodes = []
    for column in np.flatnonzero(amounts > 1 - _EPSILON):
        for _ in range(int(amounts[column] + _EPSILON)):
            node = np.minimum(program.patterns[column], left)
            if node.any():
                nodes.append(node)
                left -= node
    return np.array(nodes, dtype=np.int64).reshape(-1, len(count))


class _MasterProgram:
    """The linear program over the patterns found so far."""

    def __init__(self, problem: Problem, count: Ints) -> None:
        self._problem = problem
        self._count = count
        self._program = Covering(count.astype(float))
        self._seen: set[bytes] = set()
        self._costs: list[float] = []
        self.patterns: list[Ints] = []

        # The first patterns hold one shape each, on the offering that holds most of it for each dollar.
        pods_alone = np.array([copies(problem.allocatable, size) for size in problem.size])  # shapes x offerings
        pods_alone = np.minimum(pods_alone, problem.capped(count)[:, None]) * problem.allowed
        best_offering = (pods_alone / problem.cost).argmax(1)
        self._add(np.diag(pods_alone[np.arange(len(count)), best_offering]))

    def optimize(self, rng: np.random.Generator, is_expired: Callable[[], bool]) -> Floats:
        """Adds patterns until the cost stops falling. Returns how many nodes of each pattern to use, with fractions."""
        problem, count = self._problem, self._count
        requested = count @ problem.size.astype(float)
        resource_prices = ResourcePrices(problem.allocatable, problem.cost).highest_for(requested)
        base_values = pod_values(problem, resource_prices)
        lower_bound = requested @ resource_prices

        amounts, shape_prices = self._program.solve()
        offering_merit = np.ones(len(problem.cost))  # the best worth for each dollar that each offering last reached
        costs = []
        for number in range(_MAX_ROUNDS):
            if is_expired():
                break
            if number % 3 == 0:
                patterns, gain = self._new_patterns(problem, shape_prices, rng)
                offering_merit = gain.reshape(2, -1).max(0)
            else:
                patterns, gain = self._random_patterns(shape_prices, base_values, offering_merit, rng)
            self._add(patterns[gain > 1 + _EPSILON])
            amounts, shape_prices = self._program.solve()

            cost = amounts @ np.array(self._costs)
            costs.append(cost)
            is_near_bound = cost < lower_bound * (1 + 4 * _TOLERANCE)
            has_stalled = number >= 8 and costs[-7] - cost <= _TOLERANCE * cost
            if is_near_bound or has_stalled:
                break
        return amounts

    def _random_patterns(
        self, shape_prices: Floats, base_values: Floats, offering_merit: Floats, rng: np.random.Generator
    ) -> tuple[Ints, Floats]:
        """Fills nodes that start from the shapes which the program prices highest, on promising offerings."""
        rank = (shape_prices / base_values).argsort(kind="stable").argsort()
        weight = rank**2 + 1.0
        first = rng.choice(len(base_values), _RANDOM_STARTS, p=weight / weight.sum())
        luck = rng.uniform(0.85, 1, (_RANDOM_STARTS, len(offering_merit)))
        offerings = (self._problem.allowed[first] * (offering_merit + 1e-9) * luck).argmax(1)
        share = rng.uniform(0.3, 1, 2 * _RANDOM_STARTS)
        return self._new_patterns(self._problem.with_offerings(offerings), shape_prices, rng, first, share)

    def _new_patterns(
        self,
        problem: Problem,
        shape_prices: Floats,
        rng: np.random.Generator,
        first: Ints | None = None,
        share: Floats | None = None,
    ) -> tuple[Ints, Floats]:
        """Returns two patterns for each of the problem's offerings, and each pattern's worth over its cost."""
        patterns = fill(problem, self._count, jitter(shape_prices, len(problem.cost), _NOISE, rng), first, share)
        return patterns, patterns @ shape_prices / np.tile(problem.cost, 2)

    def _add(self, patterns: Ints) -> None:
        by_content = {pattern.tobytes(): pattern for pattern in patterns}
        new = [pattern for content, pattern in by_content.items() if content not in self._seen]
        if not new:
            return
        self._seen |= by_content.keys()
        columns = np.array(new)
        costs = self._problem.cost_of(columns)
        self._program.add(columns.astype(float), costs)
        self.patterns += list(columns)
        self._costs += costs.tolist()
