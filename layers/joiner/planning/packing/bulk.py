"""Packing for batches with too many shapes and nodes to choose each node by itself.

It opens the cheapest fleet of one type that would hold the pods, and deals each shape out over it, so that every node
gets about the average mix. The work grows with shapes times nodes, and not with offerings too.
"""

import numpy as np

from joiner.planning.packing.greedy import pod_values
from joiner.planning.packing.lp import ResourcePrices
from joiner.planning.packing.problem import Floats, Ints, Problem

_FEW_NODES = 8
_WELL_FILLED = 0.95  # what a node's pods are worth, over its cost


def least_nodes(problem: Problem, count: Ints) -> float:
    """However large they are."""
    by_size = count @ problem.size.astype(float) / np.maximum(problem.allocatable.max(0), 1)
    return max(float(by_size.max()), nodes_to_keep_apart(problem, count))


def nodes_to_keep_apart(problem: Problem, count: Ints) -> float:
    """For caps, and for what every offering has the same amount of, such as a host port."""
    fixed = np.ptp(problem.allocatable, axis=0) == 0
    by_slots = count @ problem.size[:, fixed].astype(float) / np.maximum(problem.allocatable[0, fixed], 1)
    return float(max(by_slots.max(initial=0), (count / np.maximum(problem.capped(count), 1)).max()))


def pack(problem: Problem, count: Ints) -> Ints:
    """Each round keeps the better filled half of its nodes, and deals the others' pods again."""
    pricing, size = ResourcePrices(problem.allocatable, problem.cost), problem.size.astype(float)
    rounds, left = [], count.copy()
    while left.any():
        live = np.flatnonzero(left)
        rest = problem.with_shapes(live)
        value = pod_values(rest, pricing.dearest_for(left @ size))
        nodes = _one_round(rest, left[live], value)
        if len(nodes) > _FEW_NODES:
            merit = nodes @ value / rest.cost_of(nodes)
            nodes = nodes[merit >= min(np.median(merit), _WELL_FILLED)]
        rounds.append(np.zeros((len(nodes), len(count)), dtype=np.int32))
        rounds[-1][:, live] = nodes
        left[live] -= nodes.sum(0, dtype=np.int32)
    return np.vstack(rounds)


def _one_round(problem: Problem, count: Ints, value: Floats) -> Ints:
    offerings, tightness = _fleet(problem, count, count * value)
    room = np.maximum(problem.allocatable[offerings[0]], 1)
    share = problem.size / room
    free = problem.allocatable[offerings].T.copy()
    nodes = np.zeros((len(offerings), len(count)), dtype=np.int32)
    live = np.flatnonzero(count * problem.allowed[:, np.unique(offerings)].any(1))
    caps = problem.capped(count)
    for shape in live[np.lexsort((-share[live] @ tightness, -(share[live] * tightness).max(1)))].tolist():
        size, left, is_open = problem.size[shape], int(count[shape]), problem.allowed[shape].take(offerings)
        if problem.conflicts is not None and (foes := np.flatnonzero(problem.conflicts[shape])).size:
            is_open &= ~nodes[:, foes].any(1)
        used = size.nonzero()[0]
        need, weight = size[used, None], share[shape, used] / room[used]
        for _ in range(caps[shape]):
            spare = free[used]
            is_open &= (spare >= need).all(0)
            chosen = is_open.nonzero()[0]
            if len(chosen) > left:  # those with most of what this shape needs
                chosen = chosen[(weight @ spare)[chosen].argpartition(-left)[-left:]]
            free[used[:, None], chosen] -= need
            nodes[chosen, shape] += 1
            left -= len(chosen)
            if not (left and len(chosen)):
                break
    return np.asarray(nodes[(free != problem.allocatable[offerings].T).any(0)])


def _fleet(problem: Problem, count: Ints, worth: Floats) -> tuple[Ints, Floats]:
    """Each node's offering, and how much of each resource the pods would use. The offerings differ only in zone."""
    loads = count[:, None] * problem.size.astype(float)
    _, first, kind = np.unique(
        np.column_stack([problem.cost, problem.allocatable]), axis=0, return_index=True, return_inverse=True
    )
    by_kind = np.argsort(kind.ravel(), kind="stable")
    takes = np.logical_or.reduceat(
        problem.allowed[:, by_kind], np.searchsorted(kind.ravel()[by_kind], range(len(first))), 1
    )
    needed = takes.T.astype(float) @ loads / np.maximum(problem.allocatable[first], 1)
    apart = (takes * (count / np.maximum(problem.capped(count), 1))[:, None]).max(0)
    nodes = np.maximum(np.maximum(needed.max(1), apart), 1)
    best = (worth @ takes / (nodes * problem.cost[first])).argmax()
    twins = np.flatnonzero(kind.ravel() == best)
    allowed = problem.allowed[:, twins]
    wanted = (worth / np.maximum(allowed.sum(1), 1)) @ allowed
    ends = np.round(wanted.cumsum() / wanted.sum() * int(nodes[best])).astype(np.int64)
    return np.repeat(twins, np.diff(ends, prepend=0)), needed[best] / nodes[best]
