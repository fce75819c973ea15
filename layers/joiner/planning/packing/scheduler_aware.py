"""Choosing a small fleet by what kube-scheduler would make of it.

The scheduler spreads pods out, so it strands some of a tight plan's, and the nodes bought for those can add a fifth
to its cost. A fleet that is a little dearer, or just shaped differently, often takes them all.
"""

import numpy as np

from joiner.planning.packing.problem import Floats, Ints, Problem
from joiner.planning.simulation.scoring import default_score

MOST_PODS = 500
MOST_NODES = 16
# A top-up is only a forecast, so a plan may be dearer by no more than this share, or than this many pods cost.
_PREMIUM, _PREMIUM_PODS = 0.03, 4
_FLEETS, _FINALISTS = 300, 40
_KINDS = 40
_RUNS = 12  # half in order of creation, and half shuffled
_NOISE = 0.03
_NONE = -1  # in a fleet's row of offerings


def scheduler_friendly_nodes(problem: Problem, whole: Ints, queue: Ints, patterns: Ints) -> tuple[Ints, Ints] | None:
    """Other patterns and their offerings, if they promise to end cheaper.

    `whole` is each offering's allocatable CPU and memory, and `queue` each pod's shape, oldest first.
    """
    rng, planned = np.random.default_rng(0), problem.cheapest(patterns)
    orders = np.array([rng.permutation(queue) if run % 2 else queue for run in range(_RUNS)])
    (to_beat,), cost = _scored(problem, whole, planned[None], orders)[0], problem.cost[planned].sum()
    ceiling = min(to_beat, cost * (1 + max(_PREMIUM, _PREMIUM_PODS / len(queue))))
    if to_beat <= cost * 1.001 or not len(fleets := _candidates(problem, planned, problem.size[queue].sum(0), ceiling)):
        return None
    fleets = fleets[np.argsort(_scored(problem, whole, fleets, orders[:2])[0], kind="stable")[:_FINALISTS]]
    scores, placed = _scored(problem, whole, fleets, orders)
    is_whole = np.asarray(placed.sum((2, 3)) == len(queue))
    scores[~is_whole.any(1)] = np.inf
    if scores[best := scores.argmin()] >= to_beat - 1e-9:
        return None
    nodes = placed[best, is_whole[best].argmax()]
    return nodes[nodes.any(1)], fleets[best][nodes.any(1)]


def _candidates(problem: Problem, planned: Ints, total: Ints, ceiling: float) -> Ints:
    """Fleets with room enough: the planned one with a node changed or added, and many of one kind with two others."""
    useful = problem.undominated()
    useful = useful[problem.cost[useful] < ceiling]
    width = min(len(planned) + 2, MOST_NODES)
    changed = np.tile(np.r_[planned, [_NONE] * (width - len(planned))].astype(np.int64), (width, len(useful), 1))
    changed[np.arange(width), :, np.arange(width)] = useful
    needed = (total / np.maximum(problem.allocatable[useful], 1e-9)).max(1)
    best = np.argsort(np.maximum(needed, 1) * problem.cost[useful], kind="stable")[: _KINDS // 4]
    others = np.r_[_NONE, useful[np.linspace(0, len(useful) - 1, min(len(useful), _KINDS)).astype(int)]]
    pairs = others[np.column_stack(np.triu_indices(len(others)))]
    parts = [changed.reshape(-1, width)]
    for kind, full in zip(useful[best].tolist(), np.minimum(needed[best], width).astype(int).tolist(), strict=True):
        for count in range(max(min(full, width - 2) - 1, 0), min(full, width - 2) + 1):
            alike = np.array([kind] * count + [_NONE] * (width - 2 - count), dtype=np.int64)
            parts.append(np.hstack([np.tile(alike, (len(pairs), 1)), pairs]))
    fleets = np.vstack(parts)
    fleets = fleets[_cost(problem, fleets) < ceiling]
    fleets = np.unique(np.sort(fleets[(_room(problem, fleets).sum(1) >= total).all(1)]), axis=0)
    fleets = fleets[np.lexsort(((fleets != _NONE).sum(1), _cost(problem, fleets).round(9)))]
    return np.asarray(fleets[np.linspace(0, len(fleets) - 1, min(len(fleets), _FLEETS)).astype(int)])


def _scored(problem: Problem, whole: Ints, fleets: Ints, orders: Ints) -> tuple[Floats, Ints]:
    """Each fleet's cost with its top-ups, and its patterns in each order."""
    placed = _scheduled(problem, whole, fleets, orders)
    stranded = (np.bincount(orders[0], minlength=len(problem.size)) - placed.sum(2)).reshape(-1, len(problem.size))
    one_by_one = stranded @ np.where(problem.allowed.any(1), problem.cost[problem.allowed.argmax(1)], 0)
    top_ups = np.minimum(problem.cost_of(stranded), one_by_one).reshape(len(fleets), len(orders))
    return _cost(problem, fleets) + top_ups.mean(1), placed


def _scheduled(problem: Problem, whole: Ints, fleets: Ints, orders: Ints) -> Ints:
    """fleets x orders x nodes x shapes, by LeastAllocated and BalancedAllocation of the first two resources."""
    offerings, queues = np.repeat(fleets, len(orders), axis=0), np.tile(orders, (len(fleets), 1))
    free, runs = _room(problem, offerings).transpose(2, 0, 1).copy(), np.arange(len(offerings))
    per_unit = 1 / np.maximum(whole[offerings].transpose(2, 0, 1), 1)
    placed = np.zeros((*offerings.shape, len(problem.size)), dtype=np.int64)
    is_open = problem.allowed.T[offerings] & (offerings != _NONE)[:, :, None]
    # Real scores are rounded, and other plugins add theirs. A fleet must not depend on winning by a hair.
    luck = np.random.default_rng(0).uniform(0, _NOISE, (orders.shape[1], len(orders), fleets.shape[1]))
    for shape, bonus in zip(queues.T, luck, strict=True):
        after = free - problem.size[shape].T[:, :, None]
        fits = (after >= 0).all(0) & is_open[runs, :, shape]
        node = np.where(fits, default_score(after[:2] * per_unit) + np.tile(bonus, (len(fleets), 1)), -1).argmax(1)
        run = np.flatnonzero(fits[runs, node])
        node, own = node[run], shape[run]
        free[:, run, node] = after[:, run, node]
        placed[run, node, own] += 1
        if problem.most is not None:
            is_open[run, node, own] = placed[run, node, own] < problem.most[own]
        if problem.conflicts is not None:
            is_open[run, node] &= ~problem.conflicts[own]
    return placed.reshape(len(fleets), len(orders), *placed.shape[1:])


def _cost(problem: Problem, fleets: Ints) -> Floats:
    return np.asarray(np.r_[problem.cost, 0][fleets].sum(1))


def _room(problem: Problem, fleets: Ints) -> Ints:
    return np.asarray(np.vstack([problem.allocatable, 0 * problem.allocatable[:1]])[fleets])
