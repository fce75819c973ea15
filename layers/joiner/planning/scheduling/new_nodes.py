"""Choosing the nodes to buy from one menu."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from joiner.model.ec2.catalog import Offering
from joiner.model.k8s.pods import Pod
from joiner.model.plan import NewNode
from joiner.planning.packing import packer, scheduler_aware
from joiner.planning.packing.problem import Ints, Mask, Problem, copies, fits
from joiner.planning.scheduling.first_fit import hostname_affinities
from joiner.planning.scheduling.limits import RemainingLimits
from joiner.planning.scheduling.offerings import node_cost
from joiner.planning.scheduling.pod_matrix import PodMatrix
from joiner.planning.scheduling.pool_options import PoolOptions, RankedPoolOptions

SIMILAR_PRICE = 1.2  # alternatives may cost this much more than the planned offering
MIN_SPOT_OFFERINGS = 15  # with fewer, EC2 has too little choice to avoid pools that it is about to reclaim
MAX_TYPES = 60
_LIMIT_WEIGHTS = (0.25, 2, 16, 512)  # of the use of a limit against price, tried in turn


@dataclass
class _Purchase:
    rows: list[int]  # the planned offering, then those that minValues adds
    pattern: Ints
    holds: Mask  # the offerings with room for it
    pods: list[Pod]


class NewNodePacker:
    """The nodes bought from one menu in one attempt."""

    def __init__(
        self,
        ranked_options: RankedPoolOptions,
        options: PoolOptions,
        matrix: PodMatrix,
        remaining_limits: RemainingLimits,
        is_trial: bool,
    ) -> None:
        """A trial is for pods that are running, and is rehearsed later, on the whole cluster."""
        self._options, self._matrix, self._remaining_limits = options, matrix, remaining_limits
        self._pool, self._offerings = options.pool.name, options.offerings
        self._charges = options.offerings.charges(remaining_limits.names(self._pool))
        allowed = np.array([ranked_options.usable(options, pod_group) for pod_group in matrix.pod_groups])
        cost = options.offerings.price + node_cost(options.node_template)
        self._problem = matrix.problem(options.room_for(matrix), cost, allowed)
        self._is_expired, self._is_trial = ranked_options.deadline.is_over, is_trial
        self._pack = partial(packer.pack, is_expired=self._is_expired, is_trial=is_trial)
        self.bought: list[_Purchase] = []

    def buy(self) -> None:
        """Packs what the menu can hold, trims to the limits, and packs the rest again into what the limits leave."""
        matrix, is_reserved = self._matrix, self._offerings.is_reserved
        is_hard = self._remaining_limits.is_hard(self._pool)
        while is_reserved.any() and self._take_slots():
            pass
        while True:
            left, before = self._remaining_limits.left(self._pool), len(self.bought)
            allowed = self._problem.allowed & (self._charges <= left).all(1) & ~is_reserved
            allowed = self._without_needless_exotics(allowed)
            count = matrix.count * allowed.any(1) * ~matrix.is_colocated
            if not count.any():
                return
            problem = replace(self._problem, allowed=allowed)
            patterns, rows = _pack_within(problem, count, self._charges[:, is_hard], left[is_hard], self._pack)
            steadier = None if self._is_trial else self._steadier(problem, patterns, left)
            patterns, rows = steadier or (patterns, rows)
            holding = self._problem.holding(patterns)
            if steadier:  # its spare room is what keeps pods from being stranded
                holding &= fits(problem.allocatable[rows, :2], problem.allocatable[:, :2])
            fullness = (patterns @ matrix.size[:, 0]) * (not is_hard.all())  # the fullest get what is cheap and scarce
            for node in np.lexsort((-fullness, -problem.cost[rows], -self._urgency(patterns))).tolist():
                charge = self._charges[rows[node]]
                # Once a commitment or the spot share is used up, the rest is packed again at the prices that are left.
                if is_hard.all() or (charge <= self._remaining_limits.left(self._pool))[~is_hard].all():
                    self._accept(patterns[node], holding[node], (self._charges <= charge).all(1))
            if len(self.bought) == before:
                return

    def follow(self, index: int) -> None:
        """Adds a want to the nodes that have the pods it is drawn to, in equal shares, moving to larger types."""
        matrix = self._matrix
        targets = [
            np.array([w.is_target_of(g) for w in matrix.pod_groups])
            for g in hostname_affinities(matrix.pod_groups[index])
        ]
        nodes = [node for node in self.bought if all(node.pattern[each].any() for each in targets)]
        one = (np.arange(len(matrix.pod_groups)) == index).astype(np.int64)
        for is_fair in (True, False):
            for position, node in enumerate(nodes):
                self._remaining_limits.spend(self._pool, -self._charge(node.rows))
                share = -(-matrix.count[index] // (len(nodes) - position)) if is_fair else matrix.count[index]
                room = copies(self._problem.allocatable - node.pattern @ matrix.size, matrix.size[index]).max()
                for count in range(int(min(share, room, matrix.most[index])), 0, -1):
                    holds = self._holding(node.pattern + count * one)
                    if rows := self._rows(holds & self._like(node)):
                        node.rows, node.pattern, node.holds = rows, node.pattern + count * one, holds
                        node.pods += matrix.take(index, count)
                        break
                self._remaining_limits.spend(self._pool, self._charge(node.rows))

    def lower_bound(self) -> float:
        count = np.zeros(len(self._matrix.pod_groups), dtype=np.int64)
        for node in self.bought:
            count += node.pattern
        listed = replace(self._problem, cost=self._offerings.list_price)
        if (np.diff(listed.cost) < 0).any():
            listed = listed.with_offerings(np.argsort(listed.cost, kind="stable"))
        return packer.lower_bound(listed, count)

    def nodes(self, alike_in: set[str]) -> list[NewNode]:
        """Adds the other offerings that EC2 may pick. It may pick any, so the limits are charged for the largest.

        They agree with the planned offering in the labels `alike_in`.
        """
        nodes, known = [], dict[Hashable, tuple[list[int], tuple[Offering, ...]]]()
        for node in self.bought:
            self._remaining_limits.spend(self._pool, -self._charge(node.rows))
            holds = node.holds & self._affordable() & self._like(node)
            for codes in (self._options.labels.column(key)[1] for key in alike_in):
                holds &= codes == codes[node.rows[0]]
            if (key := (*node.rows, holds.tobytes())) not in known:
                rows = self._similar(node.rows, holds)
                known[key] = rows, tuple(self._offerings.listed[row] for row in rows)
            rows, offerings = known[key]
            self._remaining_limits.spend(self._pool, self._charge(rows))
            nodes.append(NewNode(self._pool, self._options.chosen, offerings, tuple(node.pods)))
        return nodes

    def _steadier(self, problem: Problem, patterns: Ints, left: Ints) -> tuple[Ints, Ints] | None:
        if not (
            1 < len(patterns) <= scheduler_aware.MOST_NODES
            and (count := patterns.sum(0)).sum() <= scheduler_aware.MOST_PODS
        ):
            return None
        if len(live := np.flatnonzero(count)) < 2 or self._is_expired():
            return None
        pods = [(pod, shape) for shape, index in enumerate(live.tolist()) for pod in self._matrix.waiting(index)]
        pods.sort(key=lambda each: (-each[0].priority, each[0].created_at or 0, len(each[0].name), each[0].name))
        whole = np.column_stack([self._offerings.allocatable(name) for name in self._matrix.resources[:2]])
        found = scheduler_aware.scheduler_friendly_nodes(
            problem.with_shapes(live), whole, np.array([shape for _, shape in pods]), patterns[:, live]
        )
        if found is None or (self._charges[found[1]].sum(0, dtype=float) > left).any():
            return None
        steadier = np.zeros((len(found[0]), len(count)), dtype=np.int64)
        steadier[:, live] = found[0]
        return steadier, found[1]

    def _accept(self, pattern: Ints, holds: Mask, frugal: Mask) -> None:
        """`frugal` are the offerings that use no more of the limits than the packer counted on."""
        for_sale = holds & ~self._offerings.is_reserved
        if rows := self._rows(frugal & for_sale) or self._rows(for_sale):
            self._add(rows, pattern, holds)
        elif self._options.pool.min_values and pattern.sum() > 1:
            # Too few types hold it for minValues, and more types hold half.
            half = np.diff(np.minimum(pattern.cumsum(), pattern.sum() // 2), prepend=0)
            for part in (half, pattern - half):
                self._accept(part, self._holding(part), frugal)

    def _take_slots(self) -> bool:
        """Packs into the reservations alone, and keeps the fullest nodes while slots last. Returns whether any did."""
        matrix, offerings, before = self._matrix, self._offerings, len(self.bought)
        # A pod that an ordinary type holds must not take a GPU's slot.
        is_needy = np.asarray(~(self._problem.allowed & ~offerings.is_accelerated_or_metal).any(1))
        allowed = self._problem.allowed & self._open_slots() & (~offerings.is_accelerated_or_metal | is_needy[:, None])
        if (count := matrix.count * allowed.any(1) * ~matrix.is_colocated).any():
            problem = replace(self._problem, allowed=allowed)
            patterns = self._pack(problem, count)
            holding, loads = problem.holding(patterns), patterns @ matrix.size[:, :2].astype(float)
            for node in np.lexsort((-(loads / np.maximum(loads.max(0), 1)).sum(1), -self._urgency(patterns))):
                for row in np.flatnonzero(holding[node] & self._open_slots())[:1].tolist():
                    self._remaining_limits.slots[offerings.listed[row].reservation] -= 1
                    self._add([row], patterns[node], self._holding(patterns[node]))
        return len(self.bought) > before

    def _open_slots(self) -> Mask:
        is_open = self._offerings.is_reserved & self._affordable()
        for row in np.flatnonzero(is_open):
            is_open[row] = self._remaining_limits.slots[self._offerings.listed[row].reservation] > 0
        return np.asarray(is_open)

    def _like(self, node: _Purchase) -> Mask:
        """What it could still become: a reserved node keeps its slot, and no other gets one."""
        is_reserved = self._offerings.is_reserved
        return np.arange(len(is_reserved)) == node.rows[0] if is_reserved[node.rows[0]] else ~is_reserved

    def _urgency(self, patterns: Ints) -> Ints:
        """The highest priority on each node."""
        priorities = self._matrix.priorities()
        if priorities.min() == priorities.max():
            return np.zeros(len(patterns), dtype=np.int64)
        return np.array([priorities[pattern > 0].max() for pattern in patterns])

    def _add(self, rows: list[int], pattern: Ints, holds: Mask) -> None:
        self._remaining_limits.spend(self._pool, self._charge(rows))
        pods, present = [], (pattern > 0).nonzero()[0]
        for index, count in zip(present.tolist(), pattern[present].tolist(), strict=True):
            pods += self._matrix.take(index, count)
        self.bought.append(_Purchase(rows, pattern, holds, pods))

    def _rows(self, holds: Mask) -> list[int] | None:
        holds = holds & self._affordable()
        return self._options.spanning(holds & ~self._offerings.is_accelerated_or_metal) or self._options.spanning(holds)

    def _holding(self, pattern: Ints) -> Mask:
        return np.asarray(self._problem.holding(pattern[None])[0])

    def _affordable(self) -> Mask:
        return np.asarray((self._charges <= self._remaining_limits.left(self._pool)).all(1))

    def _charge(self, rows: list[int]) -> Ints:
        return np.asarray(self._charges[rows].max(0))

    def _without_needless_exotics(self, allowed: Mask) -> Mask:
        is_accelerated_or_metal = self._offerings.is_accelerated_or_metal
        needy = (self._matrix.count > 0) & ~(allowed & ~is_accelerated_or_metal).any(1)
        kept: Mask = allowed & (~is_accelerated_or_metal | allowed[needy].any(0))
        return kept

    def _similar(self, needed: list[int], holds: Mask) -> list[int]:
        offerings, planned = self._offerings, needed[0]
        price, is_spot = offerings.price, offerings.is_spot
        ceiling = price[planned] * SIMILAR_PRICE
        holds = holds & (offerings.is_accelerated_or_metal <= offerings.is_accelerated_or_metal[planned])
        rows = np.flatnonzero(holds & (is_spot == is_spot[planned]))
        if is_spot[planned]:
            ceiling = max(ceiling, price[rows[:MIN_SPOT_OFFERINGS]].max(initial=0))
            ceiling = min(ceiling, max(price[holds & ~is_spot].min(initial=np.inf), price[planned]))
        ordered = list(dict.fromkeys([*needed, *rows[price[rows] <= ceiling].tolist()]))
        if offerings.is_committed.any():  # EC2 refuses a request that names an offering twice
            places = [(offerings.listed[row].instance_type, offerings.listed[row].zone) for row in ordered]
            ordered = [row for position, row in enumerate(ordered) if places.index(places[position]) == position]
        types = set(list(dict.fromkeys(offerings.type_of[ordered].tolist()))[: max(MAX_TYPES, len(needed))])
        return [row for row in ordered if offerings.type_of[row] in types]


def _pack_within(
    problem: Problem, count: Ints, charges: Ints, left: Ints, pack: Callable[[Problem, Ints], Ints]
) -> tuple[Ints, Ints]:
    """Patterns, and the offering of each. Where the cheapest plan is over a limit, what is limited is made dearer."""
    patterns = pack(problem, count)
    rows = problem.cheapest(patterns)
    binding = charges[rows].sum(0, dtype=float) > left
    share = (charges[:, binding] / np.maximum(left[binding], 1)).sum(1)
    surcharge = problem.cost[rows].sum() / max(share[rows].sum(), 1e-9) * share
    for weight in _LIMIT_WEIGHTS:
        if (charges[rows].sum(0, dtype=float) <= left).all():
            break
        cost = problem.cost + weight * surcharge
        order = np.argsort(cost, kind="stable")
        steered = replace(problem, cost=cost).with_offerings(order)
        frugal = pack(steered, count)
        frugal_rows = order[steered.cheapest(frugal)]
        if (
            share[frugal_rows].sum() < share[rows].sum() * 0.99
            or (charges[frugal_rows].sum(0, dtype=float) <= left).all()
        ):
            patterns, rows = frugal, frugal_rows
    return patterns, rows
