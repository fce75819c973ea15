"""A lower bound that is tighter than the planner's own, and too slow for a Lambda."""

from typing import Any

import highspy
import numpy as np

from joiner.planning.packing import packer
from joiner.planning.packing.lp import Covering
from joiner.planning.packing.problem import Floats, Ints, Problem, copies

_ROUNDS = 30
_MOST_SHAPES = 200  # beyond which pods are small or many, and the bound by resources is as good
_SEARCH_NODES = 200


def lower_bound(problem: Problem, count: Ints) -> float:
    """Farley's bound: for any values given to the pods, no node holds more value for each dollar than the best one."""
    problem = problem.with_offerings(problem.undominated())
    best = max(packer.lower_bound(problem, count), _by_whole_nodes(problem, count))
    if len(count) >= _MOST_SHAPES:
        return best
    program, patterns = Covering(count.astype(float)), np.unique(packer.pack(problem, count), axis=0)
    costs, anchor, anchor_bound = list[float](), None, 0.0
    for _ in range(_ROUNDS):
        costs += problem.cost_of(patterns).tolist()
        program.add(patterns.astype(float), np.array(costs[-len(patterns) :]))
        amounts, duals = program.solve()
        if best > 0.99 * (amounts @ costs):
            break
        worth = duals if anchor is None else (duals + anchor) / 2  # duals alone swing from round to round
        limits, found = zip(
            *(_knapsack(allocatable, problem.size, count, worth) for allocatable in problem.allocatable), strict=True
        )
        bound = float(worth @ count / (np.array(limits) / problem.cost).max())
        if anchor is None or bound > anchor_bound:
            anchor, anchor_bound = worth, bound
        best, patterns = max(best, bound), np.array([each for each in found if each.any()])
    return best


def _by_whole_nodes(problem: Problem, count: Ints) -> float:
    """The cheapest nodes whose allocatable adds up to the pods' requests, as if a pod could be split."""
    solver, total = _integers(np.full(len(problem.cost), count.sum()), problem.cost), count @ problem.size.astype(float)
    for resource in np.flatnonzero(total):
        solver.addRow(
            1e3,
            np.inf,
            len(problem.cost),
            np.arange(len(problem.cost), dtype=np.int32),
            problem.allocatable[:, resource] / total[resource] * 1e3,
        )
    solver.run()
    return float(solver.getInfo().mip_dual_bound)


def _integers(most: Ints, cost: Floats) -> Any:
    solver, columns = highspy.Highs(), np.arange(len(most), dtype=np.int32)
    for option, value in {
        "output_flag": False,
        "threads": 1,
        "mip_max_nodes": _SEARCH_NODES,
        "mip_rel_gap": 1e-3,
    }.items():
        solver.setOptionValue(option, value)
    solver.addVars(len(most), np.zeros(len(most)), most.astype(float))
    solver.changeColsCost(len(most), columns, cost)
    solver.changeColsIntegrality(len(most), columns, np.ones(len(most), dtype=np.uint8))
    return solver


def _knapsack(allocatable: Ints, size: Ints, count: Ints, worth: Floats) -> tuple[float, Ints]:
    """A proven limit on the worth of one node's pods, and the best pattern found."""
    most = np.minimum(count, [copies(allocatable, each) for each in size])
    if not (most * worth).any():
        return 0, 0 * count
    solver, shapes = _integers(most, -worth * 1e3), np.arange(len(size), dtype=np.int32)
    for resource in np.flatnonzero(allocatable):
        solver.addRow(0, 1e3, len(size), shapes, size[:, resource] / allocatable[resource] * 1e3)
    solver.run()
    pattern = np.round(solver.getSolution().col_value).astype(np.int64)
    return -solver.getInfo().mip_dual_bound / 1e3, pattern * (pattern @ size <= allocatable).all()
