"""Greedy packing: keeps adding the node whose pods are worth most for each dollar."""

from collections.abc import Callable

import numpy as np

from joiner.planning.packing.knapsack import fill, jitter
from joiner.planning.packing.lp import ResourcePrices
from joiner.planning.packing.problem import Floats, Ints, Problem

_SHAPE_WINDOW = 96  # shapes considered for each node
_OFFERING_WINDOW = 12  # offerings considered for each node, once the shapes exceed their window
_NOISE = 0.01  # in the shapes' values, from the second pass on


def greedy(
    problem: Problem, count: Ints, passes: int, rng: np.random.Generator, is_expired: Callable[[], bool]
) -> Ints:
    """Returns the cheapest patterns of several passes. Pods are left over only if time runs out during the first.

    Between passes, shapes that ended up on wasteful nodes gain value, and so are placed earlier.
    """
    pricing = ResourcePrices(problem.allocatable, problem.cost)
    values = pod_values(problem, pricing.highest_for(count @ problem.size.astype(float)))
    bias = (values / values.max()) ** 0.02  # slightly favours large pods

    best, best_cost = None, np.inf
    for number in range(passes):
        patterns = _one_pass(problem, pricing, count, bias, _NOISE if number else 0.0, rng, is_expired)
        if (patterns.sum(0) < count).any():
            return patterns if best is None else best
        cost = problem.cost_of(patterns)
        if best is None or cost.sum() < best_cost:
            best, best_cost = patterns, cost.sum()
        node_waste = cost / (patterns @ (values * bias))
        shape_waste = np.where(count > 0, node_waste @ patterns / np.maximum(count, 1), 1)
        bias = bias * shape_waste**0.5
    assert best is not None
    return best


def pod_values(problem: Problem, prices: Floats) -> Floats:
    """Returns what one pod of each shape is worth at these resource prices.

    A shape that only expensive offerings allow is worth more, so it is placed first and other pods fill in around it.
    """
    markup = problem.cost / np.maximum(problem.allocatable @ prices, problem.cost * 1e-3)
    allowed, row_of_shape = problem.distinct_allowed
    least_markup = np.where(allowed, markup, 1e3).min(1)[row_of_shape]
    values: Floats = problem.size @ prices * least_markup + 1e-9
    return values


def _one_pass(
    problem: Problem,
    pricing: ResourcePrices,
    count: Ints,
    bias: Floats,
    noise: float,
    rng: np.random.Generator,
    is_expired: Callable[[], bool],
) -> Ints:
    """Adds the best node until no pod is left. It ends early where one last node for all the rest is cheaper."""
    size = problem.size.astype(float)
    left = count.copy()
    nodes: list[Ints] = []
    spent = 0.0
    # The cheapest way seen to finish: keep this many nodes, and add this last one.
    finish_cost, finish_after, finish_with = np.inf, 0, left

    while left.any() and not is_expired():
        requested = left @ size
        if (requested <= problem.allocatable.max(0)).all():
            cost = spent + problem.cost_of(left[None])[0]
            if cost < finish_cost:
                finish_cost, finish_after, finish_with = cost, len(nodes), left.copy()

        prices = pricing.highest_for(requested)
        node = _best_node(problem, left, prices, pod_values(problem, prices) * bias, noise, rng)
        repeats = int((left[node > 0] // node[node > 0]).min())
        if repeats > 1:
            repeats -= 1  # leaves the last copy's pods open to a better finish
        nodes += [node] * repeats
        left -= node * repeats
        spent += problem.cost_of(node[None])[0] * repeats

    if finish_cost <= spent:
        nodes = [*nodes[:finish_after], finish_with]
    return np.array(nodes, dtype=np.int64).reshape(-1, len(count))


def _best_node(
    problem: Problem, left: Ints, prices: Floats, value: Floats, noise: float, rng: np.random.Generator
) -> Ints:
    """Returns the pattern that is worth most for each dollar. With many shapes, it looks at only some of them."""
    shapes = np.flatnonzero(left)
    if len(shapes) > _SHAPE_WINDOW:
        # Half of the window is the most valuable shapes, and half is drawn at random from the rest.
        half = _SHAPE_WINDOW // 2
        by_value = shapes[np.argsort(-value[shapes], kind="stable")]
        shapes = np.r_[by_value[:half], rng.choice(by_value[half:], half, replace=False)]
        offerings = np.flatnonzero(problem.allowed[shapes].any(0))
        worth = problem.allocatable[offerings] @ prices
        if problem.max_per_node is not None:  # the window's pods may be too few to fill the largest types
            shape_worth = problem.capped(left)[shapes] * (problem.size[shapes] @ prices)
            worth = np.minimum(worth, shape_worth @ problem.allowed[np.ix_(shapes, offerings)])
        worth_per_dollar = worth / problem.cost[offerings]
        offerings = offerings[np.argsort(-worth_per_dollar, kind="stable")[:_OFFERING_WINDOW]]
    else:
        offerings = np.flatnonzero(problem.allowed[shapes].any(0))

    window = problem.with_shapes(shapes).with_offerings(offerings)
    patterns = fill(window, left[shapes], jitter(value[shapes], len(offerings), noise, rng))
    node = np.zeros_like(left)
    node[shapes] = patterns[(patterns @ value[shapes] / np.tile(window.cost, 2)).argmax()]
    return node
