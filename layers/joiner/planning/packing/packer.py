"""The packer's entry point: packs pods onto the cheapest nodes that it can find, choosing a method by problem size.

The methods are exhaustive packing, column generation, greedy packing and bulk packing. Each is seeded and stops after
counted work, so equal input gives an equal result.
"""

from collections.abc import Callable

import numpy as np

from joiner.planning.deadline import never
from joiner.planning.packing import bulk, exhaustive
from joiner.planning.packing.column_generation import whole_nodes
from joiner.planning.packing.greedy import greedy
from joiner.planning.packing.lp import ResourcePrices
from joiner.planning.packing.problem import Ints, Problem

_MIN_EXHAUSTIVE_SHAPES = 3  # for fewer, the search is quick too
_FEW_SHAPES = 100
_FEW_SHAPES_IF_QUICK = 8
_MAX_LP_SHAPES = 300
_MAX_SHAPES_FOR_EXTRA_PASSES = 1000
_MAX_GREEDY_NODES = 2000  # of the largest type
_MAX_NODES_KEPT_APART = 150
_SMALL_BATCH_PODS = 1000  # up to here, rounding the linear program can lose to greedy, so both are tried
_MERGE_WINDOW = 24  # how many of the cheapest nodes are considered for merging


def pack(problem: Problem, count: Ints, is_expired: Callable[[], bool] = never, is_quick: bool = False) -> Ints:
    """Returns patterns that together hold `count` pods of each shape. Some offering has to allow each such shape.

    `is_quick` gives up about a percent of cost for a fifth of the time. It is for a packing that is one of many.
    """
    present = np.flatnonzero(count)
    has_every_shape = len(present) == len(count)
    reduced = problem if has_every_shape else problem.with_shapes(present)
    reduced = reduced.with_offerings(reduced.undominated())
    if len(present) >= _MIN_EXHAUSTIVE_SHAPES and exhaustive.selection_count(count) <= exhaustive.MAX_SELECTIONS:
        best = exhaustive.pack(reduced, count[present])
    elif len(present) > _MAX_LP_SHAPES and _has_too_many_nodes(reduced, count[present]):
        best = bulk.pack(reduced, count[present])
    else:
        best = _search(reduced, count[present], is_expired, is_quick)
    if has_every_shape:
        return best
    patterns = np.zeros((len(best), len(count)), dtype=best.dtype)
    patterns[:, present] = best
    return patterns


def lower_bound(problem: Problem, count: Ints) -> float:
    """Returns a cost that no set of these offerings which holds the pods can go below."""
    present = np.flatnonzero(count)
    reduced = problem.with_shapes(present)
    reduced = reduced.with_offerings(reduced.undominated())
    requested = count[present] @ reduced.size.astype(float)
    by_resources = requested @ ResourcePrices(reduced.allocatable, reduced.cost).highest_for(requested)
    by_costliest_pod = reduced.cost[reduced.allowed.argmax(1)].max()
    return float(max(by_resources, by_costliest_pod))


def _has_too_many_nodes(problem: Problem, count: Ints) -> bool:
    """Whether to pack in bulk. That costs some percent more than greedy, and least where rules fix the node count."""
    least = bulk.least_nodes(problem, count)
    return least > _MAX_GREEDY_NODES or bulk.nodes_to_keep_apart(problem, count) >= max(least, _MAX_NODES_KEPT_APART)


def _search(problem: Problem, count: Ints, is_expired: Callable[[], bool], is_quick: bool) -> Ints:
    """Starts from the linear program's whole nodes, from no node, or from each. Returns the cheapest completion."""
    rng = np.random.default_rng(0)
    shapes = len(count)
    few_shapes = _FEW_SHAPES_IF_QUICK if is_quick else _FEW_SHAPES

    starts = []
    if shapes <= few_shapes or _repeats_patterns(problem, count):
        nodes = whole_nodes(problem, count, rng, is_expired)
        if len(nodes):
            starts.append(nodes)
    if not starts or count.sum() <= _SMALL_BATCH_PODS:
        starts.append(np.zeros((0, shapes), dtype=np.int64))

    # Further greedy passes pay where they are cheap, and where greedy does all the work.
    passes_are_cheap = shapes <= few_shapes / 2
    greedy_does_all = not is_quick and _MAX_LP_SHAPES < shapes <= _MAX_SHAPES_FOR_EXTRA_PASSES
    passes = 3 if passes_are_cheap or greedy_does_all else 1

    solutions = [
        _merge_small_nodes(problem, _complete(problem, count, start, passes, rng, is_expired)) for start in starts
    ]
    return min(solutions, key=lambda patterns: (round(float(problem.cost_of(patterns).sum()), 9), len(patterns)))


def _repeats_patterns(problem: Problem, count: Ints) -> bool:
    """Whether the linear program is worth solving for many shapes.

    Its solution has about one pattern for each shape, and only whole nodes are kept. So it needs many nodes.
    """
    shapes = len(count)
    return shapes <= _MAX_LP_SHAPES and shapes < 2 * bulk.least_nodes(problem, count)


def _complete(
    problem: Problem, count: Ints, start: Ints, passes: int, rng: np.random.Generator, is_expired: Callable[[], bool]
) -> Ints:
    """Returns the patterns of `start`, and more for the pods that those leave over."""
    parts = [start]
    left = count - start.sum(0)
    if left.any():
        parts.append(greedy(problem, left, passes, rng, is_expired))
        left -= parts[-1].sum(0)
    if left.any():  # time has run out
        parts.append(bulk.pack(problem, left))
    return np.vstack(parts)


def _merge_small_nodes(problem: Problem, patterns: Ints) -> Ints:
    """Merges pairs of the cheapest nodes, for as long as one node for both costs no more."""
    by_cost = np.argsort(problem.cost_of(patterns), kind="stable")
    small, rest = patterns[by_cost[:_MERGE_WINDOW]], patterns[by_cost[_MERGE_WINDOW:]]
    while len(small) > 1:
        cost = problem.cost_of(small)
        first, second = np.triu_indices(len(small), 1)  # every pair
        saving = cost[first] + cost[second] - problem.cost_of(small[first] + small[second])
        best = saving.argmax()
        if saving[best] < -1e-9:
            break
        small[first[best]] += small[second[best]]
        small = np.delete(small, second[best], axis=0)
    return np.vstack([rest, small])
