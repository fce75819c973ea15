"""Scheduler-aware packing: chooses the nodes of a small plan by what kube-scheduler would do with them.

The scheduler spreads pods out, so it leaves some of a tight plan's pods pending, and the extra nodes for those can
add a fifth to the cost. A Deployment's pods go to every node alike, so nodes whose ratio of CPU to memory is that of
the whole batch often take every pod, and cost less in the end.

A fleet here is a row of offering indexes, one for each node. `fleet_simulation.py` simulates many at once.
"""

from typing import NamedTuple

import numpy as np

from joiner.planning.packing.fleet_simulation import NO_NODE, NodeScoring, SchedulingQueue, Trials, bind_pods
from joiner.planning.packing.problem import Floats, Ints, Problem

MAX_PODS = 500
MAX_NODES = 16
# The extra nodes are only a forecast, so a fleet may cost only this share more, or as much more as this many pods.
_MAX_PREMIUM = 0.15
_MAX_PREMIUM_PODS = 4
_SECOND_BOOT_COST = 0.02  # what it is worth that no pod waits for an extra node, as a share of the fleet's cost
_MAX_FLEETS = 300
_FINALISTS = 20
_SAMPLED_OFFERINGS = 40
_TRIALS = 12
_ROUGH_TRIALS = 2  # enough to pick the finalists


class FriendlyNodes(NamedTuple):
    """A fleet on which the simulated scheduler bound every pod."""

    patterns: Ints  # nodes x shapes
    offerings: Ints  # for each node


class _Outcomes(NamedTuple):
    """What the simulated scheduler made of each fleet."""

    expected_cost: Floats  # for each fleet, with the extra nodes for its pending pods, as a mean over the trials
    bound: Ints  # fleets x trials x nodes x shapes


def scheduler_friendly_nodes(
    problem: Problem, scoring: NodeScoring, queue: SchedulingQueue, patterns: Ints
) -> FriendlyNodes | None:
    """Returns other nodes for the pods of `patterns`, if those are expected to end up cheaper."""
    pod_count = len(queue.shapes)
    trials = Trials.draw(_TRIALS, pod_count, MAX_NODES, scoring.zones.max() + 1)
    planned = problem.cheapest(patterns)
    planned_cost = problem.cost[planned].sum()
    (cost_to_beat,) = _simulate(problem, scoring, queue, planned[None], trials).expected_cost
    if cost_to_beat <= planned_cost * 1.001:
        return None

    ceiling = min(cost_to_beat, planned_cost * (1 + max(_MAX_PREMIUM, _MAX_PREMIUM_PODS / pod_count)))
    fleets = _alternative_fleets(problem, planned, problem.size[queue.shapes].sum(0), ceiling)
    if not len(fleets):
        return None

    rough_cost = _simulate(problem, scoring, queue, fleets, trials.first(_ROUGH_TRIALS)).expected_cost
    fleets = fleets[np.argsort(rough_cost, kind="stable")[:_FINALISTS]]
    expected_cost, bound = _simulate(problem, scoring, queue, fleets, trials)
    binds_every_pod = np.asarray(bound.sum((2, 3)) == pod_count)  # fleets x trials
    expected_cost[~binds_every_pod.any(1)] = np.inf
    best = expected_cost.argmin()
    if expected_cost[best] >= cost_to_beat - 1e-9:
        return None
    nodes = bound[best, binds_every_pod[best].argmax()]
    used = np.flatnonzero(nodes.any(1))
    return FriendlyNodes(nodes[used], fleets[best, used])


def _alternative_fleets(problem: Problem, planned: Ints, requested: Ints, ceiling: float) -> Ints:
    """Returns a sample of the fleets that are large enough and cost less than `ceiling`.

    It has every fleet of one node, as the scheduler cannot scatter pods on that.
    """
    offerings = problem.undominated()
    offerings = offerings[problem.cost[offerings] < ceiling]
    width = min(len(planned) + 2, MAX_NODES)
    fleets = np.vstack(
        [_with_one_node_changed(planned, offerings, width), *_mostly_one_offering(problem, offerings, requested, width)]
    )
    fleets = fleets[_cost(problem, fleets) < ceiling]
    is_large_enough = (_allocatable(problem, fleets).sum(1) >= requested).all(1)
    fleets = np.unique(np.sort(fleets[is_large_enough])[:, ::-1], axis=0)  # with the padding last
    node_count = (fleets != NO_NODE).sum(1)
    order = np.lexsort((node_count, _cost(problem, fleets).round(9)))
    fleets, is_one_node = fleets[order], node_count[order] == 1
    return np.vstack([fleets[is_one_node], _sample_evenly(fleets[~is_one_node], _MAX_FLEETS)])


def _with_one_node_changed(planned: Ints, offerings: Ints, width: int) -> Ints:
    """Returns the planned fleet with one node changed to, or one node added of, each offering."""
    padded = np.r_[planned, [NO_NODE] * (width - len(planned))].astype(np.int64)
    fleets = np.tile(padded, (width, len(offerings), 1))  # changed position x offering x nodes
    fleets[np.arange(width), :, np.arange(width)] = offerings
    return fleets.reshape(-1, width)


def _mostly_one_offering(problem: Problem, offerings: Ints, requested: Ints, width: int) -> list[Ints]:
    """Returns fleets of about enough nodes of one of the most economical offerings, with up to two other nodes."""
    nodes_needed = (requested / np.maximum(problem.allocatable[offerings], 1e-9)).max(1)
    total_cost = np.maximum(nodes_needed, 1) * problem.cost[offerings]
    economical = np.argsort(total_cost, kind="stable")[: _SAMPLED_OFFERINGS // 4]
    others = np.r_[NO_NODE, _sample_evenly(offerings, _SAMPLED_OFFERINGS)]
    pairs = others[np.column_stack(np.triu_indices(len(others)))]

    fleets = []
    for index in economical.tolist():
        full_nodes = int(min(nodes_needed[index], width - 2))
        for count in range(max(full_nodes - 1, 0), full_nodes + 1):
            alike = np.array([offerings[index]] * count + [NO_NODE] * (width - 2 - count), dtype=np.int64)
            fleets.append(np.hstack([np.tile(alike, (len(pairs), 1)), pairs]))
    return fleets


def _simulate(
    problem: Problem, scoring: NodeScoring, queue: SchedulingQueue, fleets: Ints, trials: Trials
) -> _Outcomes:
    fleets = fleets[:, : (fleets != NO_NODE).sum(1).max()]
    bound = bind_pods(problem, scoring, queue, fleets, trials)
    shapes = len(problem.size)
    pending = (np.bincount(queue.shapes, minlength=shapes) - bound.sum(2)).reshape(-1, shapes)
    # Pending pods get one extra node together, or a node each if that is cheaper.
    cost_alone = np.where(problem.allowed.any(1), problem.cost[problem.allowed.argmax(1)], 0)
    extra_cost = np.minimum(problem.cost_of(pending), pending @ cost_alone).reshape(len(fleets), -1)
    leaves_pods = pending.any(1).reshape(len(fleets), -1)
    fleet_cost = _cost(problem, fleets) * (1 + _SECOND_BOOT_COST * leaves_pods.mean(1))
    return _Outcomes(fleet_cost + extra_cost.mean(1), bound)


def _sample_evenly(rows: Ints, most: int) -> Ints:
    return np.asarray(rows[np.linspace(0, len(rows) - 1, min(len(rows), most)).astype(int)])


def _cost(problem: Problem, fleets: Ints) -> Floats:
    """Returns each fleet's cost. The appended 0 is what `NO_NODE` indexes."""
    return np.asarray(np.r_[problem.cost, 0][fleets].sum(1))


def _allocatable(problem: Problem, fleets: Ints) -> Ints:
    """Returns fleets x nodes x resources. The appended row of zeros is what `NO_NODE` indexes."""
    return np.asarray(np.vstack([problem.allocatable, 0 * problem.allocatable[:1]])[fleets])
