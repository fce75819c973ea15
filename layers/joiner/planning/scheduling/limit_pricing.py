"""Steering the packer under a limit. The packer knows only prices, so a limited resource is given a surcharge."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from joiner.planning.packing.problem import Ints, Mask, Problem

_SURCHARGE_WEIGHTS = (0.25, 2, 16, 512)  # the surcharge as a multiple of the first packing's cost, tried in turn
_WORTHWHILE_USAGE = 0.99  # a packing that is still over a limit is kept only if it saves 1% of the usage


class Packing(NamedTuple):
    """New nodes, as the packer describes them."""

    patterns: Ints  # nodes x groups: how many pods of each group the node holds
    rows: Ints  # by node: its offering


def pack_within_limits(
    problem: Problem, count: Ints, usage: Ints, left: Ints, pack: Callable[[Problem, Ints], Ints]
) -> Packing:
    """Packs `count` pods of each group, and packs again with a rising surcharge while the nodes exceed a limit.

    `usage` is offerings x limits, and `left` is what remains of each limit. The result can still exceed a limit.
    """

    def exceeded_limits(rows: Ints) -> Mask:
        return np.asarray(usage[rows].sum(0, dtype=float) > left)

    patterns = pack(problem, count)
    best = Packing(patterns, problem.cheapest(patterns))

    # By offering: the fraction of the exceeded limits that one node takes, and a surcharge in proportion to it.
    is_exceeded = exceeded_limits(best.rows)
    fraction = (usage[:, is_exceeded] / np.maximum(left[is_exceeded], 1)).sum(1)
    surcharge = problem.cost[best.rows].sum() / max(fraction[best.rows].sum(), 1e-9) * fraction

    for weight in _SURCHARGE_WEIGHTS:
        if not exceeded_limits(best.rows).any():
            break
        cost = problem.cost + weight * surcharge
        order = np.argsort(cost, kind="stable")  # the packer needs the offerings in order of cost
        surcharged = replace(problem, cost=cost).with_offerings(order)
        patterns = pack(surcharged, count)
        rows = order[surcharged.cheapest(patterns)]
        uses_less = fraction[rows].sum() < fraction[best.rows].sum() * _WORTHWHILE_USAGE
        if uses_less or not exceeded_limits(rows).any():
            best = Packing(patterns, rows)
    return best
