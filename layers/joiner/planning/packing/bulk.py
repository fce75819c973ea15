"""Bulk packing, for batches with too many shapes and nodes to choose each node by itself.

It takes enough nodes of the one instance type that would hold the pods most cheaply, and distributes each shape over
them, so that every node gets about the average mix. The work grows with shapes times nodes, and not with offerings.
"""

import numpy as np

from joiner.planning.packing.greedy import pod_values
from joiner.planning.packing.lp import ResourcePrices
from joiner.planning.packing.problem import Floats, Ints, Problem

_FEW_NODES = 8
_WELL_FILLED = 0.95  # what a node's pods are worth, over its cost


def least_nodes(problem: Problem, count: Ints) -> float:
    """Returns a lower bound on the number of nodes, however large they are."""
    by_resource = count @ problem.size.astype(float) / np.maximum(problem.allocatable.max(0), 1)
    return max(float(by_resource.max()), nodes_to_keep_apart(problem, count))


def nodes_to_keep_apart(problem: Problem, count: Ints) -> float:
    """Returns how many nodes the rules alone call for: caps for each node, and resources such as a host port."""
    is_same_everywhere = np.ptp(problem.allocatable, axis=0) == 0
    requested = count @ problem.size[:, is_same_everywhere].astype(float)
    by_resource = requested / np.maximum(problem.allocatable[0, is_same_everywhere], 1)
    by_cap = count / np.maximum(problem.capped(count), 1)
    return float(max(by_resource.max(initial=0), by_cap.max()))


def pack(problem: Problem, count: Ints) -> Ints:
    """Returns patterns that hold every pod. Each round keeps its better filled nodes, and packs the rest again."""
    pricing = ResourcePrices(problem.allocatable, problem.cost)
    size = problem.size.astype(float)
    left = count.copy()
    rounds = []
    while left.any():
        shapes = np.flatnonzero(left)
        remaining = problem.with_shapes(shapes)
        value = pod_values(remaining, pricing.highest_for(left @ size))
        nodes = _one_round(remaining, left[shapes], value)
        if len(nodes) > _FEW_NODES:
            worth_per_dollar = nodes @ value / remaining.cost_of(nodes)
            nodes = nodes[worth_per_dollar >= min(np.median(worth_per_dollar), _WELL_FILLED)]
        patterns = np.zeros((len(nodes), len(count)), dtype=np.int32)
        patterns[:, shapes] = nodes
        rounds.append(patterns)
        left[shapes] -= nodes.sum(0, dtype=np.int32)
    return np.vstack(rounds)


def _one_round(problem: Problem, count: Ints, value: Floats) -> Ints:
    """Distributes the pods over nodes of one instance type, the shapes that take most of a scarce resource first."""
    offerings, utilization = _choose_nodes(problem, count, count * value)
    allocatable = np.maximum(problem.allocatable[offerings[0]], 1)
    share_of_node = problem.size / allocatable  # shapes x resources
    shapes = np.flatnonzero(count * problem.allowed[:, np.unique(offerings)].any(1))
    order = np.lexsort((-share_of_node[shapes] @ utilization, -(share_of_node[shapes] * utilization).max(1)))

    free = problem.allocatable[offerings].T.copy()  # resources x nodes
    nodes = np.zeros((len(offerings), len(count)), dtype=np.int32)
    most_per_node = problem.capped(count)
    for shape in shapes[order].tolist():
        is_open = problem.allowed[shape].take(offerings)
        if problem.conflicts is not None and problem.conflicts[shape].any():
            is_open &= ~nodes[:, np.flatnonzero(problem.conflicts[shape])].any(1)
        resources = problem.size[shape].nonzero()[0]
        requests = problem.size[shape][resources, None]
        weight = share_of_node[shape, resources] / allocatable[resources]

        # Each step gives one more pod to every node that has room for it.
        left = int(count[shape])
        for _ in range(most_per_node[shape]):
            spare = free[resources]
            is_open &= (spare >= requests).all(0)
            chosen = is_open.nonzero()[0]
            if len(chosen) > left:  # then the nodes with most of what this shape needs get the pods
                chosen = chosen[(weight @ spare)[chosen].argpartition(-left)[-left:]]
            free[resources[:, None], chosen] -= requests
            nodes[chosen, shape] += 1
            left -= len(chosen)
            if not (left and len(chosen)):
                break
    is_used = (free != problem.allocatable[offerings].T).any(0)
    return np.asarray(nodes[is_used])


def _choose_nodes(problem: Problem, count: Ints, worth: Floats) -> tuple[Ints, Floats]:
    """Returns the offering of each node to fill, and the share of each resource that the pods would use.

    Offerings with equal cost and allocatable are taken to be one instance type in several zones. The type whose
    nodes would hold most worth for each dollar wins, and its nodes are split over its zones by what each zone allows.
    """
    _, first_offering, type_of = np.unique(
        np.column_stack([problem.cost, problem.allocatable]), axis=0, return_index=True, return_inverse=True
    )
    type_of = type_of.ravel()
    by_type = np.argsort(type_of, kind="stable")
    type_starts = np.searchsorted(type_of[by_type], range(len(first_offering)))
    type_allows = np.logical_or.reduceat(problem.allowed[:, by_type], type_starts, 1)  # shapes x types

    requested = count[:, None] * problem.size.astype(float)
    nodes_by_resource = type_allows.T.astype(float) @ requested / np.maximum(problem.allocatable[first_offering], 1)
    nodes_by_cap = (type_allows * (count / np.maximum(problem.capped(count), 1))[:, None]).max(0)
    node_count = np.maximum(np.maximum(nodes_by_resource.max(1), nodes_by_cap), 1)
    best = (worth @ type_allows / (node_count * problem.cost[first_offering])).argmax()

    offerings = np.flatnonzero(type_of == best)
    allowed = problem.allowed[:, offerings]
    worth_by_offering = (worth / np.maximum(allowed.sum(1), 1)) @ allowed
    cumulative_nodes = np.round(worth_by_offering.cumsum() / worth_by_offering.sum() * int(node_count[best]))
    nodes_by_offering = np.diff(cumulative_nodes.astype(np.int64), prepend=0)
    return np.repeat(offerings, nodes_by_offering), nodes_by_resource[best] / node_count[best]
