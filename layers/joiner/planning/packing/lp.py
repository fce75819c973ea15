"""The packer's two linear programs, solved by HiGHS."""

import highspy
import numpy as np

from joiner.planning.packing.problem import Floats, Ints

_PRIMAL_SIMPLEX = 4


class Covering:
    """Minimize cost . x subject to columns . x >= demand, warm-started as columns or demand change."""

    def __init__(self, demand: Floats) -> None:
        self._rows = np.arange(len(demand), dtype=np.int32)
        self._highs = highspy.Highs()
        self._highs.setOptionValue("output_flag", False)
        self._highs.setOptionValue("threads", 1)
        self._highs.setOptionValue("simplex_strategy", _PRIMAL_SIMPLEX)  # new columns keep its basis feasible
        self._highs.addRows(len(demand), demand, np.full(len(demand), np.inf), 0, np.zeros_like(self._rows), [], [])

    def add(self, columns: Floats, cost: Floats) -> None:
        count = len(columns)
        column, row = np.nonzero(columns)
        starts = np.searchsorted(column, np.arange(count)).astype(np.int32)
        bounds = np.zeros(count), np.full(count, np.inf)
        self._highs.addCols(count, cost, *bounds, len(row), starts, row.astype(np.int32), columns[column, row])

    def demand(self, demand: Floats) -> None:
        self._highs.changeRowsBounds(len(demand), self._rows, demand, np.full(len(demand), np.inf))

    def solve(self) -> tuple[Floats, Floats]:
        """x, and the price of each row."""
        self._highs.run()
        solution = self._highs.getSolution()
        return np.array(solution.col_value), np.maximum(np.array(solution.row_dual), 0)


class ResourcePrices:
    """Prices per unit of each resource under which no offering is worth more than it costs."""

    def __init__(self, room: Ints, cost: Floats) -> None:
        self._allocatable, self._cost = room, cost
        self._unit = np.maximum(room.max(0), 1).astype(float)  # bytes and cores in one matrix would upset the solver
        self._lp = Covering(np.zeros(room.shape[1]))
        self._lp.add(room / self._unit, cost)

    def dearest_for(self, total: Floats) -> Floats:
        """The prices that value `total` highest. That value is a lower bound on the cost of holding it."""
        demand = total / self._unit
        self._lp.demand(demand / demand.max())
        prices: Floats = self._lp.solve()[1] / self._unit
        # Exactly feasible, whatever the solver's tolerance.
        return prices / max(float((self._allocatable @ prices / self._cost).max()), 1e-12)
