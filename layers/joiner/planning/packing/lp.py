"""The packer's linear programs, solved by HiGHS."""

from typing import NamedTuple

import highspy
import numpy as np

from joiner.planning.packing.problem import Floats, Ints

_PRIMAL_SIMPLEX = 4


class Solution(NamedTuple):
    """The optimum of a covering program."""

    amounts: Floats  # of each column
    prices: Floats  # of each row: the duals


class Covering:
    """The program: minimize cost . x, subject to columns . x >= demand. It is warm-started as either one changes."""

    def __init__(self, demand: Floats) -> None:
        self._rows = np.arange(len(demand), dtype=np.int32)
        self._highs = highspy.Highs()
        self._highs.setOptionValue("output_flag", False)
        self._highs.setOptionValue("threads", 1)
        self._highs.setOptionValue("simplex_strategy", _PRIMAL_SIMPLEX)  # new columns keep its basis feasible
        self._highs.addRows(len(demand), demand, np.full(len(demand), np.inf), 0, np.zeros_like(self._rows), [], [])

    def add(self, columns: Floats, cost: Floats) -> None:
        """Adds one column for each row of `columns`. HiGHS takes them in compressed sparse form."""
        count = len(columns)
        column, row = np.nonzero(columns)
        starts = np.searchsorted(column, np.arange(count)).astype(np.int32)
        lower, upper = np.zeros(count), np.full(count, np.inf)
        self._highs.addCols(count, cost, lower, upper, len(row), starts, row.astype(np.int32), columns[column, row])

    def set_demand(self, demand: Floats) -> None:
        self._highs.changeRowsBounds(len(demand), self._rows, demand, np.full(len(demand), np.inf))

    def solve(self) -> Solution:
        self._highs.run()
        solution = self._highs.getSolution()
        return Solution(np.array(solution.col_value), np.maximum(np.array(solution.row_dual), 0))


class ResourcePrices:
    """Finds prices for one unit of each resource, under which no offering is worth more than it costs."""

    def __init__(self, allocatable: Ints, cost: Floats) -> None:
        self._allocatable = allocatable
        self._cost = cost
        # Each resource is scaled to at most 1, because bytes and cores in one matrix would upset the solver.
        self._scale = np.maximum(allocatable.max(0), 1).astype(float)
        self._program = Covering(np.zeros(allocatable.shape[1]))
        self._program.add(allocatable / self._scale, cost)

    def highest_for(self, requested: Floats) -> Floats:
        """Returns the prices that value these requests highest. That value is a lower bound on the cost of any fit."""
        demand = requested / self._scale
        self._program.set_demand(demand / demand.max())
        prices: Floats = self._program.solve().prices / self._scale
        # Rescaled so that the best offering is worth exactly its cost, whatever the solver's tolerance.
        return prices / max(float((self._allocatable @ prices / self._cost).max()), 1e-12)
