"""Steering the packer under a limit. The packer knows only prices, so a limited resource is given a surcharge."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from joiner.planning.deadline import Deadline
from joiner.planning.packing import packer
from joiner.planning.packing.problem import Floats, Ints, Mask, Problem
from joiner.planning.scheduling.effort import Effort

_SURCHARGE_WEIGHTS = (0.25, 2, 16, 512)  # the surcharge as a multiple of the first packing's cost, tried in turn
# When there is no effort left to try them all, one weight is used alone. It is high if that may get every pod a node.
_SINGLE_WEIGHT = 16
_OVERFLOW_WEIGHT = 0.25  # if some pods are sure to get none
# How much of a limit the pods that are packed may request. More pods give the packer a choice. But the nodes that are
# then trimmed would leave spreads uneven, so those pods are packed in rounds that each stay within the limit.
_SHARE_WITHOUT_SPREAD = 1.3
_SHARE_WITH_SPREAD = 0.93
_FEW_PODS = 100  # are packed in one round, spread or not
_WORTHWHILE_USAGE = 0.99  # a packing that is still over a limit is kept only if it saves 1% of the usage


class Packing(NamedTuple):
    """New nodes, as the packer describes them."""

    patterns: Ints  # nodes x groups: how many pods of each group the node holds
    rows: Ints  # by node: its offering


class Queue(NamedTuple):
    """The order in which pod groups get a limit that cannot hold them all."""

    groups: Ints
    has_spread: bool  # whether any of the groups has a topology spread constraint


class LimitPricing:
    """Packs one problem under limits. `usage` is offerings x limits, and `left` is what remains of each limit."""

    def __init__(
        self,
        problem: Problem,
        usage: Ints,
        left: Ints,
        pack: Callable[[Problem, Ints], Ints],
        effort: Effort,
        deadline: Deadline,
    ) -> None:
        self._problem = problem
        self._usage = usage
        self._left = left
        self._pack = pack
        self._effort = effort
        self._deadline = deadline

    def pack(self, count: Ints, queue: Callable[[], Queue]) -> Packing:
        """Packs `count` pods of each group. The result can still exceed a limit.

        If the pods are sure to exceed a limit, and are too many to pack several times, it packs only as many as the
        limits could hold, from the front of the `queue`.
        """
        is_sure_to_exceed = self.sure_to_exceed(count)
        if not is_sure_to_exceed.any() or self._may_try_every_weight(count):
            return self._pack_with_rising_surcharge(count)
        count = self._first_within_limits(count, queue())
        surcharge = packer.lower_bound(self._problem, count) * self._fraction(is_sure_to_exceed)
        return self.pack_with_surcharge(count, _OVERFLOW_WEIGHT * surcharge)

    def sure_to_exceed(self, count: Ints) -> Mask:
        """Returns the limits that no packing of these pods could keep to."""
        return np.asarray(self._least_usage(count @ self._problem.size.astype(float)) > self._left)

    def _pack_with_rising_surcharge(self, count: Ints) -> Packing:
        """Packs at the plain prices, and packs again with a rising surcharge while the nodes exceed a limit."""
        problem = self._problem
        patterns = self._pack(problem, count)
        best = Packing(patterns, problem.cheapest(patterns))
        is_exceeded = self.exceeded_limits(best)
        if not is_exceeded.any():
            return best

        fraction = self._fraction(is_exceeded)
        surcharge = problem.cost[best.rows].sum() / max(fraction[best.rows].sum(), 1e-9) * fraction
        for weight in _SURCHARGE_WEIGHTS if self._may_try_every_weight(count) else (_SINGLE_WEIGHT,):
            if not self.exceeded_limits(best).any() or self._deadline.is_expired():
                break
            self._effort.spend(int(np.count_nonzero(count)))
            packing = self.pack_with_surcharge(count, weight * surcharge)
            uses_less = fraction[packing.rows].sum() < fraction[best.rows].sum() * _WORTHWHILE_USAGE
            if uses_less or not self.exceeded_limits(packing).any():
                best = packing
        return best

    def pack_with_surcharge(self, count: Ints, surcharge: Floats) -> Packing:
        """Packs as if each offering cost this much more."""
        present = np.flatnonzero(count)
        cost = self._problem.cost + surcharge
        order = np.argsort(cost, kind="stable")  # the packer needs the offerings in order of cost
        surcharged = replace(self._problem, cost=cost).with_shapes(present).with_offerings(order)
        packed = self._pack(surcharged, count[present])
        patterns = np.zeros((len(packed), len(count)), dtype=packed.dtype)
        patterns[:, present] = packed
        return Packing(patterns, order[surcharged.cheapest(packed)])

    def _may_try_every_weight(self, count: Ints) -> bool:
        return self._effort.allows(len(_SURCHARGE_WEIGHTS), int(np.count_nonzero(count)))

    def exceeded_limits(self, packing: Packing) -> Mask:
        return np.asarray(self._usage[packing.rows].sum(0, dtype=float) > self._left)

    def _fraction(self, limits: Mask) -> Floats:
        """Returns, by offering, the fraction of these limits that one node takes. A surcharge is in proportion."""
        return np.asarray((self._usage[:, limits] / np.maximum(self._left[limits], 1)).sum(1))

    def _least_usage(self, requested: Floats) -> Floats:
        """Returns the least of each limit that nodes for these requests could use, whichever offerings they have."""
        if not len(self._left):
            return np.zeros(0)
        offerings = self._problem.allowed.any(0)
        allocatable = self._problem.allocatable[offerings]
        usage = self._usage[offerings]
        least = np.zeros((*requested.shape[:-1], len(self._left)))
        for resource in np.flatnonzero(allocatable.any(0)):
            has_resource = allocatable[:, resource] > 0
            usage_per_unit = (usage[has_resource] / allocatable[has_resource, resource, None]).min(0)
            least = np.maximum(least, requested[..., resource, None] * usage_per_unit)
        return least

    def _first_within_limits(self, count: Ints, queue: Queue) -> Ints:
        """Returns, by group, the pods from the front of the queue that the limits could hold. There is at least one."""
        group_of_pod = np.repeat(queue.groups, count[queue.groups])
        requested_so_far = self._problem.size[group_of_pod].cumsum(0, dtype=float)
        least_usage = self._least_usage(requested_so_far)

        def pods_within(share: float) -> int:
            return int((least_usage <= self._left * share).all(1).sum())

        if queue.has_spread:
            pod_count = max(pods_within(_SHARE_WITH_SPREAD), min(pods_within(1), _FEW_PODS))
        else:
            pod_count = pods_within(_SHARE_WITHOUT_SPREAD)
        return np.bincount(group_of_pod[: max(pod_count, 1)], minlength=len(count))
