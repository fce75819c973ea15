"""Scheduler-aware packing: chooses the nodes of a small plan by what kube-scheduler would do with them.

The scheduler spreads pods out, so it leaves some of a tight plan's pods pending, and the extra nodes for those can
add a fifth to the cost. A fleet that costs a little more, or is just shaped differently, often takes every pod.

A fleet here is a row of offering indexes, one for each node. Many fleets are simulated at once.
"""

from typing import NamedTuple

import numpy as np

from joiner.planning.packing.problem import Floats, Ints, Problem
from joiner.planning.simulation.scoring import CPU_AND_MEMORY, default_score

MAX_PODS = 500
MAX_NODES = 16
# The extra nodes are only a forecast, so a fleet may cost only this share more, or as much more as this many pods.
_MAX_PREMIUM = 0.03
_MAX_PREMIUM_PODS = 4
_MAX_FLEETS = 300
_FINALISTS = 40
_SAMPLED_OFFERINGS = 40
_POD_ORDERS = 12  # half in order of creation, and half shuffled
_SCORE_NOISE = 0.03
_NO_NODE = -1  # pads a fleet's row


class FriendlyNodes(NamedTuple):
    """A fleet on which the simulated scheduler bound every pod."""

    patterns: Ints  # nodes x shapes
    offerings: Ints  # for each node


class _Outcomes(NamedTuple):
    """What the simulated scheduler made of each fleet."""

    expected_cost: Floats  # for each fleet, with the extra nodes for its pending pods, as a mean over the pod orders
    bound: Ints  # fleets x pod orders x nodes x shapes


def scheduler_friendly_nodes(problem: Problem, whole: Ints, queue: Ints, patterns: Ints) -> FriendlyNodes | None:
    """Returns other nodes for the pods of `patterns`, if those are expected to end up cheaper.

    `whole` is each offering's allocatable CPU and memory, before DaemonSets. `queue` is each pod's shape, oldest first.
    """
    rng = np.random.default_rng(0)
    pod_orders = np.array([rng.permutation(queue) if number % 2 else queue for number in range(_POD_ORDERS)])
    planned = problem.cheapest(patterns)
    planned_cost = problem.cost[planned].sum()
    (cost_to_beat,) = _simulate(problem, whole, planned[None], pod_orders).expected_cost
    if cost_to_beat <= planned_cost * 1.001:
        return None

    ceiling = min(cost_to_beat, planned_cost * (1 + max(_MAX_PREMIUM, _MAX_PREMIUM_PODS / len(queue))))
    fleets = _alternative_fleets(problem, planned, problem.size[queue].sum(0), ceiling)
    if not len(fleets):
        return None

    # Two pod orders are enough to pick the finalists.
    rough_cost = _simulate(problem, whole, fleets, pod_orders[:2]).expected_cost
    fleets = fleets[np.argsort(rough_cost, kind="stable")[:_FINALISTS]]
    expected_cost, bound = _simulate(problem, whole, fleets, pod_orders)
    binds_every_pod = np.asarray(bound.sum((2, 3)) == len(queue))  # fleets x pod orders
    expected_cost[~binds_every_pod.any(1)] = np.inf
    best = expected_cost.argmin()
    if expected_cost[best] >= cost_to_beat - 1e-9:
        return None
    nodes = bound[best, binds_every_pod[best].argmax()]
    is_used = nodes.any(1)
    return FriendlyNodes(nodes[is_used], fleets[best][is_used])


def _alternative_fleets(problem: Problem, planned: Ints, requested: Ints, ceiling: float) -> Ints:
    """Returns a sample, cheapest first, of the fleets that are large enough and cost less than `ceiling`."""
    offerings = problem.undominated()
    offerings = offerings[problem.cost[offerings] < ceiling]
    width = min(len(planned) + 2, MAX_NODES)
    fleets = np.vstack(
        [_with_one_node_changed(planned, offerings, width), *_mostly_one_offering(problem, offerings, requested, width)]
    )
    fleets = fleets[_cost(problem, fleets) < ceiling]
    is_large_enough = (_allocatable(problem, fleets).sum(1) >= requested).all(1)
    fleets = np.unique(np.sort(fleets[is_large_enough]), axis=0)
    node_count = (fleets != _NO_NODE).sum(1)
    fleets = fleets[np.lexsort((node_count, _cost(problem, fleets).round(9)))]
    return _sample_evenly(fleets, _MAX_FLEETS)


def _with_one_node_changed(planned: Ints, offerings: Ints, width: int) -> Ints:
    """Returns the planned fleet with one node changed to, or one node added of, each offering."""
    padded = np.r_[planned, [_NO_NODE] * (width - len(planned))].astype(np.int64)
    fleets = np.tile(padded, (width, len(offerings), 1))  # changed position x offering x nodes
    fleets[np.arange(width), :, np.arange(width)] = offerings
    return fleets.reshape(-1, width)


def _mostly_one_offering(problem: Problem, offerings: Ints, requested: Ints, width: int) -> list[Ints]:
    """Returns fleets of about enough nodes of one of the most economical offerings, with up to two other nodes."""
    nodes_needed = (requested / np.maximum(problem.allocatable[offerings], 1e-9)).max(1)
    total_cost = np.maximum(nodes_needed, 1) * problem.cost[offerings]
    economical = np.argsort(total_cost, kind="stable")[: _SAMPLED_OFFERINGS // 4]
    others = np.r_[_NO_NODE, _sample_evenly(offerings, _SAMPLED_OFFERINGS)]
    pairs = others[np.column_stack(np.triu_indices(len(others)))]

    fleets = []
    for index in economical.tolist():
        full_nodes = int(min(nodes_needed[index], width - 2))
        for count in range(max(full_nodes - 1, 0), full_nodes + 1):
            alike = np.array([offerings[index]] * count + [_NO_NODE] * (width - 2 - count), dtype=np.int64)
            fleets.append(np.hstack([np.tile(alike, (len(pairs), 1)), pairs]))
    return fleets


def _simulate(problem: Problem, whole: Ints, fleets: Ints, pod_orders: Ints) -> _Outcomes:
    bound = _bind_pods(problem, whole, fleets, pod_orders)
    shapes = len(problem.size)
    pending = (np.bincount(pod_orders[0], minlength=shapes) - bound.sum(2)).reshape(-1, shapes)
    # Pending pods get one extra node together, or a node each if that is cheaper.
    cost_alone = np.where(problem.allowed.any(1), problem.cost[problem.allowed.argmax(1)], 0)
    extra_cost = np.minimum(problem.cost_of(pending), pending @ cost_alone).reshape(len(fleets), len(pod_orders))
    return _Outcomes(_cost(problem, fleets) + extra_cost.mean(1), bound)


def _bind_pods(problem: Problem, whole: Ints, fleets: Ints, pod_orders: Ints) -> Ints:
    """Returns fleets x pod orders x nodes x shapes: where the scheduler's default scoring binds the pods.

    A run is one fleet with one pod order. All runs bind their next pod together.
    """
    offerings = np.repeat(fleets, len(pod_orders), axis=0)  # runs x nodes
    queues = np.tile(pod_orders, (len(fleets), 1))  # runs x pods
    runs = np.arange(len(offerings))
    free = _allocatable(problem, offerings).transpose(2, 0, 1).copy()  # resources x runs x nodes
    share_per_unit = 1 / np.maximum(whole[offerings].transpose(2, 0, 1), 1)
    accepts = problem.allowed.T[offerings] & (offerings != _NO_NODE)[:, :, None]  # runs x nodes x shapes
    bound = np.zeros((*offerings.shape, len(problem.size)), dtype=np.int64)
    # Real scores are rounded, and other plugins add theirs. So a fleet must not depend on a node winning narrowly.
    noise = np.random.default_rng(0).uniform(0, _SCORE_NOISE, (pod_orders.shape[1], len(pod_orders), fleets.shape[1]))

    for next_shape, pod_noise in zip(queues.T, noise, strict=True):
        free_after = free - problem.size[next_shape].T[:, :, None]
        is_feasible = (free_after >= 0).all(0) & accepts[runs, :, next_shape]
        score = default_score(free_after[CPU_AND_MEMORY] * share_per_unit) + np.tile(pod_noise, (len(fleets), 1))
        best_node = np.where(is_feasible, score, -1).argmax(1)

        run = np.flatnonzero(is_feasible[runs, best_node])  # the runs in which the pod finds a node
        node, shape = best_node[run], next_shape[run]
        free[:, run, node] = free_after[:, run, node]
        bound[run, node, shape] += 1
        if problem.max_per_node is not None:
            accepts[run, node, shape] = bound[run, node, shape] < problem.max_per_node[shape]
        if problem.conflicts is not None:
            accepts[run, node] &= ~problem.conflicts[shape]
    return bound.reshape(len(fleets), len(pod_orders), *bound.shape[1:])


def _sample_evenly(rows: Ints, most: int) -> Ints:
    return np.asarray(rows[np.linspace(0, len(rows) - 1, min(len(rows), most)).astype(int)])


def _cost(problem: Problem, fleets: Ints) -> Floats:
    """Returns each fleet's cost. The appended 0 is what `_NO_NODE` indexes."""
    return np.asarray(np.r_[problem.cost, 0][fleets].sum(1))


def _allocatable(problem: Problem, fleets: Ints) -> Ints:
    """Returns fleets x nodes x resources. The appended row of zeros is what `_NO_NODE` indexes."""
    return np.asarray(np.vstack([problem.allocatable, 0 * problem.allocatable[:1]])[fleets])
