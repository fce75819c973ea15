"""Exhaustive packing, for a handful of pods: dynamic programming over every selection of them.

It finds the cheapest nodes there are, and for so few pods it is several times quicker than the other methods.
"""

import math

import numpy as np

from joiner.planning.packing.problem import Ints, Problem

MAX_SELECTIONS = 1024
_TIE_BREAK = 1e-9  # added to each node's cost, so that of equally cheap packings the one with fewest nodes wins


def selection_count(count: Ints) -> int:
    """Returns in how many ways some of these pods can be selected."""
    return math.prod(pods + 1 for pods in count.tolist())


def pack(problem: Problem, count: Ints) -> Ints:
    """Returns the cheapest patterns that hold `count` pods of each shape."""
    # Selections are numbered like an odometer, so taking one from another subtracts their numbers.
    selections = np.indices((count + 1).tolist()).reshape(len(count), -1).T
    node_cost = np.r_[np.inf, problem.cost_of(selections[1:]) + _TIE_BREAK]
    possible_nodes = np.flatnonzero(np.isfinite(node_cost))[::-1]  # the fullest first, to win ties
    is_part = np.ones((len(selections), len(possible_nodes)), dtype=bool)
    for pods in selections.T:
        is_part &= pods[:, None] >= pods[possible_nodes]

    least_cost = np.zeros(len(selections))
    first_node = np.zeros(len(selections), dtype=np.int64)
    for selection in range(1, len(selections)):
        nodes = possible_nodes[is_part[selection]]
        costs = node_cost[nodes] + least_cost[selection - nodes]
        best = costs.argmin()
        least_cost[selection], first_node[selection] = costs[best], nodes[best]

    chosen = []
    left = len(selections) - 1
    while left:
        chosen.append(first_node[left])
        left -= first_node[left]
    return np.asarray(selections[chosen])
