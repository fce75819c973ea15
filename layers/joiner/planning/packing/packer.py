"""Price-aware packing. Searches stop after counted work and are seeded, so equal input gives an equal plan."""

from collections.abc import Callable

import numpy as np

from joiner.planning.packing import bulk
from joiner.planning.packing.column_generation import whole_nodes
from joiner.planning.packing.greedy import greedy
from joiner.planning.packing.lp import ResourcePrices
from joiner.planning.packing.problem import Ints, Problem

_FEW_SHAPES, _FEW_SHAPES_IN_A_TRIAL = 100, 8
_MAX_LP_SHAPES = 300
_MAX_GREEDY_NODES = 2000  # of the largest type
_MAX_NODES_KEPT_APART = 150
_SMALL_BATCH_PODS = 1000  # up to here rounding the LP can lose to greedy, so both are tried
_MERGE_WINDOW = 24


def pack(problem: Problem, count: Ints, is_expired: Callable[[], bool] = bool, is_trial: bool = False) -> Ints:
    """Patterns that together hold every pod. Each shape that has pods must be allowed somewhere.

    A trial is one of many, and gives up about a percent for a fifth of the time.
    """
    live = np.flatnonzero(count)
    reduced = problem.with_shapes(live) if len(live) < len(count) else problem
    reduced, wanted = reduced.with_offerings(reduced.undominated()), count[live]
    if len(live) > _MAX_LP_SHAPES and _has_too_many_nodes(reduced, wanted):
        best = bulk.pack(reduced, wanted)
    else:
        best = _searched(reduced, wanted, is_expired, is_trial)
    if len(live) == len(count):
        return best
    patterns = np.zeros((len(best), len(count)), dtype=best.dtype)
    patterns[:, live] = best
    return patterns


def _has_too_many_nodes(problem: Problem, count: Ints) -> bool:
    """Bulk packing costs some percent more than greedy, and least so where rules set the number of nodes."""
    least = bulk.least_nodes(problem, count)
    return least > _MAX_GREEDY_NODES or bulk.nodes_to_keep_apart(problem, count) >= max(least, _MAX_NODES_KEPT_APART)


def _searched(problem: Problem, count: Ints, is_expired: Callable[[], bool], is_trial: bool) -> Ints:
    rng, shapes = np.random.default_rng(0), len(count)
    # Further passes pay where they are cheap, and where greedy has all the work.
    few = _FEW_SHAPES_IN_A_TRIAL if is_trial else _FEW_SHAPES
    passes = 3 if shapes <= few / 2 or (_MAX_LP_SHAPES < shapes <= 1000 and not is_trial) else 1
    # The program's solution has about one pattern for each shape, and only whole nodes of them are kept.
    uses_program = shapes <= few or bulk.least_nodes(problem, count) * 2 > shapes <= _MAX_LP_SHAPES
    starts = []
    if uses_program and len(nodes := whole_nodes(problem, count, rng, is_expired)):
        starts.append(nodes)
    if not starts or count.sum() <= _SMALL_BATCH_PODS:
        starts.append(np.zeros((0, shapes), dtype=np.int64))
    plans = [_merged(problem, _finished(problem, count, start, passes, rng, is_expired)) for start in starts]
    return min(plans, key=lambda plan: (round(float(problem.cost_of(plan).sum()), 9), len(plan)))


def _finished(
    problem: Problem, count: Ints, start: Ints, passes: int, rng: np.random.Generator, is_expired: Callable[[], bool]
) -> Ints:
    parts, left = [start], count - start.sum(0)
    if left.any():
        parts.append(greedy(problem, left, passes, rng, is_expired))
        left -= parts[-1].sum(0)
    if left.any():  # time has run out
        parts.append(bulk.pack(problem, left))
    return np.vstack(parts)


def lower_bound(problem: Problem, count: Ints) -> float:
    """No fleet of these offerings that holds the pods costs less."""
    live = np.flatnonzero(count)
    reduced = problem.with_shapes(live)
    reduced = reduced.with_offerings(reduced.undominated())
    total = count[live] @ reduced.size.astype(float)
    by_resources = total @ ResourcePrices(reduced.allocatable, reduced.cost).dearest_for(total)
    by_dearest_pod = reduced.cost[reduced.allowed.argmax(1)].max()
    return float(max(by_resources, by_dearest_pod))


def _merged(problem: Problem, patterns: Ints) -> Ints:
    """Joins pairs of the smallest nodes while one node for both costs no more."""
    order = np.argsort(problem.cost_of(patterns), kind="stable")
    small, rest = patterns[order[:_MERGE_WINDOW]], patterns[order[_MERGE_WINDOW:]]
    while len(small) > 1:
        cost = problem.cost_of(small)
        first, second = np.triu_indices(len(small), 1)
        saving = cost[first] + cost[second] - problem.cost_of(small[first] + small[second])
        best = saving.argmax()
        if saving[best] < -1e-9:
            break
        small[first[best]] += small[second[best]]
        small = np.delete(small, second[best], axis=0)
    return np.vstack([rest, small])
