"""Greedy packing: keep buying the node whose pods are worth most per dollar."""

from collections.abc import Callable

import numpy as np

from joiner.planning.packing.knapsack import fill, jitter
from joiner.planning.packing.lp import ResourcePrices
from joiner.planning.packing.problem import Floats, Ints, Problem

_SHAPE_WINDOW = 96  # shapes considered per node
_OFFERING_WINDOW = 12  # offerings considered per node, once the shapes exceed their window


def greedy(
    problem: Problem, count: Ints, passes: int, rng: np.random.Generator, is_expired: Callable[[], bool]
) -> Ints:
    """Between passes, shapes that ended up on wasteful nodes gain value, and so are placed earlier.

    Pods are left over only if time runs out during the first.
    """
    pricing = ResourcePrices(problem.allocatable, problem.cost)
    base = pod_values(problem, pricing.dearest_for(count @ problem.size.astype(float)))
    bias = (base / base.max()) ** 0.02
    plans: list[tuple[float, int, Ints]] = []
    for attempt in range(passes):
        patterns = _one_pass(problem, pricing, count, bias, 0.01 * (attempt > 0), rng, is_expired)
        if (patterns.sum(0) < count).any():
            return min(plans)[2] if plans else patterns
        cost = problem.cost_of(patterns)
        plans.append((float(cost.sum()), attempt, patterns))
        waste = cost / (patterns @ (base * bias))
        bias = bias * np.where(count > 0, waste @ patterns / np.maximum(count, 1), 1) ** 0.5
    return min(plans)[2]


def pod_values(problem: Problem, prices: Floats) -> Floats:
    """A shape confined to dear offerings is worth more, so it is placed first and others fill in around it."""
    markup = problem.cost / np.maximum(problem.allocatable @ prices, problem.cost * 1e-3)
    values: Floats = problem.size @ prices * np.where(problem.allowed, markup, 1e3).min(1) + 1e-9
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
    left, spent = count.copy(), 0.0
    nodes: list[Ints] = []
    ending_cost, ending = np.inf, (0, left)  # the cheapest way seen to finish with one last node
    size = problem.size.astype(float)
    while left.any() and not is_expired():
        total = left @ size
        if (total <= problem.allocatable.max(0)).all() and (
            cost := spent + problem.cost_of(left[None])[0]
        ) < ending_cost:
            ending_cost, ending = cost, (len(nodes), left.copy())
        prices = pricing.dearest_for(total)
        node = _best_node(problem, left, prices, pod_values(problem, prices) * bias, noise, rng)
        repeat = int((left[node > 0] // node[node > 0]).min())
        repeat -= repeat > 1  # leaves the last copy open to a better ending
        nodes += [node] * repeat
        left -= node * repeat
        spent += problem.cost_of(node[None])[0] * repeat
    if ending_cost <= spent:
        nodes = [*nodes[: ending[0]], ending[1]]
    return np.array(nodes, dtype=np.int64).reshape(-1, len(count))


def _best_node(
    problem: Problem, left: Ints, prices: Floats, value: Floats, noise: float, rng: np.random.Generator
) -> Ints:
    live = np.flatnonzero(left)
    if len(live) > _SHAPE_WINDOW:
        half, live = _SHAPE_WINDOW // 2, live[np.argsort(-value[live], kind="stable")]
        live = np.r_[live[:half], rng.choice(live[half:], half, replace=False)]
        offerings = np.flatnonzero(problem.allowed[live].any(0))
        merit = problem.allocatable[offerings] @ prices / problem.cost[offerings]
        offerings = offerings[np.argsort(-merit, kind="stable")[:_OFFERING_WINDOW]]
    else:
        offerings = np.flatnonzero(problem.allowed[live].any(0))
    window = problem.with_shapes(live).with_offerings(offerings)
    patterns = fill(window, left[live], jitter(value[live], len(offerings), noise, rng))
    node = np.zeros_like(left)
    node[live] = patterns[(patterns @ value[live] / np.tile(window.cost, 2)).argmax()]
    return node
