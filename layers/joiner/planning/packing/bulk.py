"""Packing for batches with too many shapes and nodes to choose each node by itself.

It opens the cheapest fleet of one type that would hold the pods, and deals each shape out over it, so that every node
gets about the average mix. The work grows with shapes times nodes, and not with offerings too.
"""

import numpy as np

from joiner.planning.packing.greedy import pod_values
from joiner.planning.packing.lp import ResourcePrices
from joiner.planning.packing.problem import Floats, Ints, Problem


def least_nodes(problem: Problem, count: Ints) -> float:
    """However large they are."""
    by_size = count @ problem.size.astype(float) / np.maximum(problem.room.max(0), 1)
    return float(max(by_size.max(), (count / np.maximum(problem.capped(count), 1)).max()))


def one_round(problem: Problem, count: Ints) -> Ints:
    """Patterns that hold some of the pods, and as a rule most."""
    offerings, tightness = _fleet(problem, count)
    room = np.maximum(problem.room[offerings[0]], 1)
    share = problem.size / room
    free = problem.room[offerings].T.copy()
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
    return np.asarray(nodes[(free != problem.room[offerings].T).any(0)])


def _fleet(problem: Problem, count: Ints) -> tuple[Ints, Floats]:
    """Each node's offering, and how much of each resource the pods would use. The offerings differ only in zone."""
    loads = count[:, None] * problem.size.astype(float)
    worth = count * pod_values(problem, ResourcePrices(problem.room, problem.cost).dearest_for(loads.sum(0)))
    _, first, kind = np.unique(
        np.column_stack([problem.cost, problem.room]), axis=0, return_index=True, return_inverse=True
    )
    by_kind = np.argsort(kind.ravel(), kind="stable")
    takes = np.logical_or.reduceat(
        problem.allowed[:, by_kind], np.searchsorted(kind.ravel()[by_kind], range(len(first))), 1
    )
    needed = takes.T.astype(float) @ loads / np.maximum(problem.room[first], 1)
    apart = (takes * (count / np.maximum(problem.capped(count), 1))[:, None]).max(0)
    nodes = np.maximum(np.maximum(needed.max(1), apart), 1)
    best = (worth @ takes / (nodes * problem.cost[first])).argmax()
    twins = np.flatnonzero(kind.ravel() == best)
    allowed = problem.allowed[:, twins]
    wanted = (worth / np.maximum(allowed.sum(1), 1)) @ allowed
    ends = np.round(wanted.cumsum() / wanted.sum() * int(nodes[best])).astype(np.int64)
    return np.repeat(twins, np.diff(ends, prepend=0)), needed[best] / nodes[best]
