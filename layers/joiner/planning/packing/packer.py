"""Price-aware packing. Searches stop after counted work and are seeded, so equal input gives an equal plan."""

import numpy as np

from joiner.planning.packing.columns import whole_nodes
from joiner.planning.packing.greedy import greedy
from joiner.planning.packing.lp import ResourcePrices
from joiner.planning.packing.problem import Ints, Problem

_MAX_LP_SHAPES = 300
_SMALL_BATCH_PODS = 1000  # up to here rounding the LP can lose to greedy, so both are tried
_MERGE_WINDOW = 24


def pack(problem: Problem, count: Ints) -> Ints:
    """Patterns that together hold every pod. Each shape that has pods must be allowed somewhere."""
    live = np.flatnonzero(count)
    reduced, wanted = problem.with_shapes(live), count[live]
    reduced = reduced.with_offerings(reduced.undominated())
    rng = np.random.default_rng(0)
    # Further passes pay where they are cheap, and where greedy has all the work.
    passes = 3 if len(live) <= 50 or _MAX_LP_SHAPES < len(live) <= 1000 else 1
    plans = []
    if len(live) > _MAX_LP_SHAPES or wanted.sum() <= _SMALL_BATCH_PODS:
        plans.append(greedy(reduced, wanted, passes, rng))
    if len(live) <= _MAX_LP_SHAPES and len(nodes := whole_nodes(reduced, wanted, rng)):
        left = wanted - nodes.sum(0)
        plans.append(np.vstack([nodes, greedy(reduced, left, passes, rng)]) if left.any() else nodes)
    plans = [_merged(reduced, plan) for plan in plans or [greedy(reduced, wanted, passes, rng)]]
    best = min(plans, key=lambda plan: (round(float(reduced.cost_of(plan).sum()), 9), len(plan)))
    patterns = np.zeros((len(best), len(count)), dtype=np.int64)
    patterns[:, live] = best
    return patterns


def lower_bound(problem: Problem, count: Ints) -> float:
    """No fleet of these offerings that holds the pods costs less."""
    live = np.flatnonzero(count)
    reduced = problem.with_shapes(live)
    reduced = reduced.with_offerings(reduced.undominated())
    total = count[live] @ reduced.size.astype(float)
    by_resources = total @ ResourcePrices(reduced.room, reduced.cost).dearest_for(total)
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
