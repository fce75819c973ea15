"""Packing pods into new nodes of one pool: its capacity reservations first, then its other offerings, within limits.

A row is an index into the pool's offerings. A pattern is one node's pods, as a count for each pod group.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import divide_rounding_up
from joiner.model.scenario import Scenario
from joiner.planning.packing import packer
from joiner.planning.packing.cache import PackingCache
from joiner.planning.packing.problem import Ints, Mask, Problem, copies, fits
from joiner.planning.scheduling.effort import Effort
from joiner.planning.scheduling.limit_pricing import LimitPricing, Packing, Queue
from joiner.planning.scheduling.limits import PoolLimits, RemainingLimits
from joiner.planning.scheduling.offerings import node_cost
from joiner.planning.scheduling.pod_matrix import PodMatrix, take_in_order
from joiner.planning.scheduling.pool_options import PoolOptions, RankedPoolOptions
from joiner.planning.scheduling.scheduler_friendly import friendly_packing
from joiner.planning.scheduling.spot_diversity import MAX_PREMIUM, SpotDiversity, spot_millicores

# Columns of a pod matrix's resources.
_CPU = 0
_CPU_AND_MEMORY = slice(2)
_LARGER_SIZE = 1.4  # times a type's CPU; less than that is the same size in another family


class TooExpensiveError(Exception):
    """The new nodes of a scenario would cost more than its `max_launch_cost`."""


@dataclass
class PackedNode:
    """A node to launch, before its alternative offerings are added."""

    rows: list[int]  # the planned offering, then the offerings that minValues adds
    pattern: Ints
    holding: Mask  # the offerings that could hold the pods
    pods: list[Pod]

    @property
    def planned_row(self) -> int:
        return self.rows[0]

    def interchangeable(self, is_reserved: Mask) -> Mask:
        """Returns the offerings that the node may change to: a reserved node keeps its slot, and no other gets one."""
        if is_reserved[self.planned_row]:
            return np.asarray(np.arange(len(is_reserved)) == self.planned_row)
        return ~is_reserved


class NewNodePacker:
    """Moves pods from a matrix onto new nodes of one pool, and spends the limits on those nodes."""

    def __init__(
        self,
        ranked_options: RankedPoolOptions,
        options: PoolOptions,
        matrix: PodMatrix,
        remaining_limits: RemainingLimits,
        packings: PackingCache,
        effort: Effort,
        earlier_pools: int,
        scenario: Scenario,
    ) -> None:
        self.options = options
        self.nodes: list[PackedNode] = []
        self._offerings = options.offerings
        self._matrix = matrix
        self._limits = PoolLimits(remaining_limits, options.offerings)
        self._running_spot = remaining_limits.running_spot[options.pool.name]
        self._ranked_options = ranked_options
        self._deadline = ranked_options.deadline
        self._packings = packings
        self._effort = effort
        self._earlier_pools = earlier_pools  # how many pools already have nodes in this attempt
        self._is_what_if = scenario.is_what_if
        self._max_cost = scenario.max_launch_cost
        self._is_only_pool = len(scenario.snapshot.pools) == 1
        self._binds_pods = scenario.snapshot.binds_pods
        self._has_left_nodes_out = False  # of a round's packing, because they were crowding one spot type

        allowed = np.zeros((len(matrix.pod_groups), len(options.offerings)), dtype=bool)
        for index in np.flatnonzero(matrix.count).tolist():
            usable = ranked_options.usable(matrix.pod_groups[index])
            if options in usable:
                allowed[index] = usable[options]
        cost = options.offerings.price + node_cost(options.node_template)
        self._problem = matrix.problem(options.free_resources(matrix.resources), cost, allowed)

    def pack(self) -> None:
        """Packs the pods that the pool can hold, trims to the limits, and packs the rest into what the limits leave.

        Reservations are filled in rounds of their own. Were a reservation just a cheap offering, the packer would put
        every pod there and leave the overflow badly packed.
        """
        while self._offerings.is_reserved.any() and self._pack_reserved():
            pass
        while self._pack_unreserved():
            pass

    def place_colocated(self, index: int) -> None:
        """Adds a group's pods to the nodes that hold a target of each of its affinities by hostname.

        The nodes first get equal shares, and then whatever else fits. A node moves to a larger type if it must.
        """
        matrix = self._matrix
        target_masks = [
            np.array([group.is_target_of(affinity) for group in matrix.pod_groups])
            for affinity in matrix.pod_groups[index].hostname_affinities
        ]
        nodes = [node for node in self.nodes if all(node.pattern[is_target].any() for is_target in target_masks)]
        for position, node in enumerate(nodes):
            share_rounded_up = divide_rounding_up(matrix.count[index], len(nodes) - position)
            self._grow(node, index, share_rounded_up)
        for node in nodes:
            self._grow(node, index, matrix.count[index])

    def enlarge(self, millicores: float, mix: Callable[[], Ints]) -> None:
        """Moves the largest node to a larger type, if the nodes together then have at most this much CPU.

        It takes the type that holds most for its price of `mix`, which is the CPU and memory that pods request.
        """
        offerings = self._offerings
        room = self._problem.allocatable[:, _CPU_AND_MEMORY]
        node = max(self.nodes, key=lambda node: int(room[node.planned_row, _CPU]))
        row = node.planned_row
        most = millicores - sum(room[other.planned_row, _CPU] for other in self.nodes if other is not node)
        is_larger = (room[:, _CPU] > room[row, _CPU] * _LARGER_SIZE) & (room[:, _CPU] <= most)
        is_ordinary = ~(offerings.is_accelerated_or_metal | offerings.is_reserved)
        if not (is_ordinary[row] and is_larger.any()):
            return

        self._limits.refund(node.rows)
        alike = node.holding & is_ordinary & (offerings.is_spot == offerings.is_spot[row])
        if (candidates := alike & is_larger & self._limits.within_limits()).any():
            value = (room / np.maximum(mix(), 1)).min(1) / np.maximum(self._problem.cost, 1e-9)
            holding = alike & (room >= room[np.where(candidates, value, -1).argmax()]).all(1)
            if rows := self._choose_rows(holding):
                node.rows, node.holding = rows, holding
        self._limits.spend(node.rows)

    def lower_bound(self) -> float:
        """Returns a cost, at list prices, below which no set of the pool's nodes could hold the packed pods."""
        count = np.zeros(len(self._matrix.pod_groups), dtype=np.int64)
        for node in self.nodes:
            count += node.pattern
        problem = replace(self._problem, cost=self._offerings.list_price)
        if (np.diff(problem.cost) < 0).any():  # effective prices have changed the order of the offerings
            problem = problem.with_offerings(np.argsort(problem.cost, kind="stable"))
        return packer.lower_bound(problem, count)

    def _pack_reserved(self) -> bool:
        """Packs into reservations alone, keeping the fullest nodes while slots last. Returns whether it kept any."""
        # A pod that an ordinary type can hold must not take the slot of an accelerated or metal type.
        is_ordinary = ~self._offerings.is_accelerated_or_metal
        fits_no_ordinary_type = np.asarray(~(self._problem.allowed & is_ordinary).any(1))
        allowed = self._problem.allowed & self._limits.with_free_slot() & (is_ordinary | fits_no_ordinary_type[:, None])
        count = self._matrix.packable_count() * allowed.any(1)
        if not count.any():
            return False

        problem = replace(self._problem, allowed=allowed)
        patterns = self._run_packer(problem, count)
        holding = problem.holding(patterns)
        requested = patterns @ self._matrix.size[:, _CPU_AND_MEMORY].astype(float)
        fullness = (requested / np.maximum(requested.max(0), 1)).sum(1)
        nodes_before = len(self.nodes)
        for node in np.lexsort((-fullness, -self._highest_priorities(patterns))):  # by priority, then by fullness
            rows = np.flatnonzero(holding[node] & self._limits.with_free_slot()).tolist()
            if rows:
                cheapest = rows[0]
                self._limits.take_slot(cheapest)
                self._add_node([cheapest], patterns[node], self._holding(patterns[node]))
        return len(self.nodes) > nodes_before

    def _pack_unreserved(self) -> bool:
        """Packs the waiting pods once, and keeps the nodes that are within the limits. Returns whether it kept any."""
        limits = self._limits
        allowed = self._problem.allowed & (limits.within_limits() & ~self._offerings.is_reserved)
        allowed = self._without_needless_accelerated_or_metal(allowed)
        count = self._matrix.packable_count() * allowed.any(1)
        if not count.any():
            return False

        problem = replace(self._problem, allowed=allowed)
        self._check_least_cost(problem, count)
        packing, avoided = self._pack_avoiding_spot(problem, count)
        if avoided.any():  # a scheduler-friendly packing must do without those that the packer did without
            is_used = np.isin(np.arange(len(avoided)), packing.rows)
            problem = replace(problem, allowed=allowed & (is_used | ~avoided))
        is_partial = packing.patterns.sum() < count.sum()  # then the limits leave no room for larger nodes
        crowding = set() if is_partial else self._crowding_nodes(packing, avoided)
        self._has_left_nodes_out |= bool(crowding)  # then no one packing has all the pods that the scheduler will see
        keeps_packing = is_partial or self._binds_pods or self._has_left_nodes_out
        scheduler_friendly = None if keeps_packing else self._scheduler_friendly_packing(problem, packing.patterns)
        if scheduler_friendly and self._crowding_nodes(scheduler_friendly, avoided):
            scheduler_friendly = None
        packing = scheduler_friendly or packing
        holding = self._problem.holding(packing.patterns)  # nodes x offerings
        if scheduler_friendly:  # its spare room is what keeps pods from being left pending, so no smaller type will do
            room = problem.allocatable[:, _CPU_AND_MEMORY]
            holding &= fits(room[packing.rows], room)

        other_spot = self._offerings.is_spot & ~avoided
        nodes_before = len(self.nodes)
        for node in self._order_of_acceptance(packing):
            row = packing.rows[node]
            # Once a commitment or the spot cap is used up, the next round packs the rest at the prices that are left.
            if node not in crowding and limits.is_within_soft_limits(row):
                preferred = (limits.usage <= limits.usage[row]).all(1)
                if other_spot[row] and avoided.any():
                    preferred &= other_spot
                self._accept(packing.patterns[node], holding[node], preferred)
        return len(self.nodes) > nodes_before

    def _check_least_cost(self, problem: Problem, count: Ints) -> None:
        """Raises if the pods' nodes must cost too much. Under a limit they need not, as pods may go to other pools."""
        is_checked = self._max_cost < math.inf and (self._is_only_pool or not self._limits.names)
        if is_checked and packer.lower_bound(problem, count) > self._max_cost:
            raise TooExpensiveError

    def _pack_avoiding_spot(self, problem: Problem, count: Ints) -> tuple[Packing, Mask]:
        """Returns a packing, and the spot offerings that it was to avoid: the crowded and the recently interrupted."""
        offerings = self._offerings
        avoided = np.zeros(len(offerings), dtype=bool)
        if offerings.is_spot.any() and not self._deadline.is_expired():
            spot_count = count * (problem.allowed & offerings.is_spot).any(1)
            if spot_count.any():
                requested = int(spot_count @ self._matrix.size[:, _CPU])
                avoided = self._spot_diversity(requested).crowded() | offerings.recently_interrupted
        packing = self._pack_within_hard_limits(problem, count, avoided)

        # Requests understate the new nodes' vCPUs, so a type that seemed crowded may have been the better choice.
        if avoided[packing.rows].any() and packing.patterns.sum() == count.sum():
            packed = int(spot_millicores(offerings)[packing.rows].sum())
            still_avoided = self._spot_diversity(packed).crowded() | offerings.recently_interrupted
            if (avoided & ~still_avoided).any():
                return self._pack_within_hard_limits(problem, count, still_avoided), still_avoided
        return packing, avoided

    def _crowding_nodes(self, packing: Packing, avoided: Mask) -> set[int]:
        """Returns the nodes that would put most of the pool's spot on one type, and are to be left out.

        The next round packs their pods for other types. That can take more of a limit, so near one all nodes stay. So
        do those of an offering that the packer chose although it was avoided.
        """
        limits = self._limits
        is_near_limit = (limits.usage[packing.rows].sum(0, dtype=float) * MAX_PREMIUM > limits.left())[limits.is_hard]
        if not self._offerings.is_spot[packing.rows].any() or is_near_limit.any() or self._deadline.is_expired():
            return set()
        diversity = self._spot_diversity(int(spot_millicores(self._offerings)[packing.rows].sum()))
        crowding = set()
        for node in self._order_of_acceptance(packing):
            row = int(packing.rows[node])
            if avoided[row] or not diversity.is_crowded(row):
                diversity.add([row])
            else:
                crowding.add(node)
        return crowding if len(crowding) < len(packing.rows) else set()

    def _spot_diversity(self, new_millicores: int) -> SpotDiversity:
        """Returns the room of each type, beside the pool's existing nodes and those of earlier rounds."""
        offerings = self._offerings
        millicores = spot_millicores(offerings)
        by_type = Counter(self._running_spot)
        for node in self.nodes:
            by_type[offerings.type_names[offerings.type_of[node.planned_row]]] += int(millicores[node.planned_row])
        return SpotDiversity(offerings, by_type, new_millicores)

    def _pack_within_hard_limits(self, problem: Problem, count: Ints, avoided: Mask) -> Packing:
        """Packs as if the avoided offerings cost the premium that is worth paying, unless a pod would then wait."""
        limits = self._limits
        usage = limits.usage[:, limits.is_hard]
        left = limits.left()[limits.is_hard]
        pricing = LimitPricing(problem, usage, left, self._run_packer, self._effort, self._deadline)
        if avoided.any() and not pricing.sure_to_exceed(count).any():
            packing = pricing.pack_with_surcharge(count, avoided * self._offerings.price * (MAX_PREMIUM - 1))
            if not pricing.exceeded_limits(packing).any():
                return packing
        return pricing.pack(count, self._queue_for_limits)

    def _run_packer(self, problem: Problem, count: Ints) -> Ints:
        is_quick = self._is_what_if or self._effort.is_quick(int(np.count_nonzero(count)), self._earlier_pools)
        return self._packings.pack(problem, count, is_quick)

    def _queue_for_limits(self) -> Queue:
        """Returns the waiting groups in the order in which they get a limit that cannot hold them all.

        That is by priority, then those with the fewest pools to choose from, and then workload by workload. A
        workload that gets a node for every pod keeps to its topology spread.
        """
        sort_keys = {}
        for index in np.flatnonzero(self._matrix.count).tolist():
            pod = self._matrix.next_pod(index)
            choices = len(self._ranked_options.usable(self._matrix.pod_groups[index]))
            sort_keys[index] = (-pod.priority, choices, pod.namespace, pod.owner_name, pod.name)
        order = sorted(sort_keys, key=sort_keys.__getitem__)
        has_spread = any(self._matrix.pod_groups[index].spreads for index in order)
        return Queue(np.array(order, dtype=np.int64), has_spread)

    def _without_needless_accelerated_or_metal(self, allowed: Mask) -> Mask:
        """Returns `allowed` with only the accelerated or metal offerings that some waiting pod cannot do without."""
        is_ordinary = ~self._offerings.is_accelerated_or_metal
        waiting = allowed[self._matrix.count > 0]
        fits_no_ordinary_type = ~(waiting & is_ordinary).any(1)
        return np.asarray(allowed & (is_ordinary | waiting[fits_no_ordinary_type].any(0)))

    def _scheduler_friendly_packing(self, problem: Problem, patterns: Ints) -> Packing | None:
        """Returns other nodes within the limits, if kube-scheduler's placement would make those cheaper.

        A what-if gets none: its pods are running, and their rescheduling is simulated later, on the whole cluster.
        """
        if self._is_what_if or self._deadline.is_expired():
            return None
        packing = friendly_packing(self.options, self._matrix, problem, patterns)
        if packing is None or (self._limits.usage[packing.rows].sum(0, dtype=float) > self._limits.left()).any():
            return None
        return packing

    def _order_of_acceptance(self, packing: Packing) -> list[int]:
        """Returns the nodes in the order in which they get the limits: highest priority, then most expensive.

        Under a soft limit, ties go to the fullest nodes, so that those get the offerings that are cheap and scarce.
        """
        sort_keys = [-self._problem.cost[packing.rows], -self._highest_priorities(packing.patterns)]  # the last leads
        if not self._limits.is_hard.all():
            sort_keys.insert(0, -(packing.patterns @ self._matrix.size[:, _CPU]))
        order: list[int] = np.lexsort(sort_keys).tolist()
        return order

    def _highest_priorities(self, patterns: Ints) -> Ints:
        """Returns the highest pod priority on each node, or zeros if all groups have the same priority."""
        priorities = self._matrix.priorities()
        if priorities.min() == priorities.max():
            return np.zeros(len(patterns), dtype=np.int64)
        return np.array([priorities[pattern > 0].max() for pattern in patterns])

    def _accept(self, pattern: Ints, holding: Mask, preferred: Mask) -> None:
        """Adds a node for the pattern, if the limits and minValues allow any unreserved offering that holds it.

        `preferred` are the offerings that use no more of the limits than the packer counted on, less any it avoided.
        """
        unreserved = holding & ~self._offerings.is_reserved
        rows = self._choose_rows(preferred & unreserved) or self._choose_rows(unreserved)
        if not rows and self._may_relax_min_values(pattern):
            rows = self.options.cheapest_allowed(unreserved & self._limits.within_limits())
        if rows:
            self._add_node(rows, pattern, holding)
        elif self.options.pool.min_values and pattern.sum() > 1:
            # Too few types hold the pods to meet minValues. More types hold half of them.
            first_half = take_in_order(pattern, pattern.sum() // 2)
            for half in (first_half, pattern - first_half):
                self._accept(half, self._holding(half), preferred)

    def _may_relax_min_values(self, pattern: Ints) -> bool:
        """Whether the policy is BestEffort, and one of these pods could not meet minValues even on a node to itself."""
        if not self.options.snapshot.cluster.relaxes_min_values:
            return False
        holding_one_pod = self._problem.allowed[pattern > 0] & ~self._offerings.is_reserved
        return any(self._choose_rows(holding) is None for holding in holding_one_pod)

    def _add_node(self, rows: list[int], pattern: Ints, holding: Mask) -> None:
        self._limits.spend(rows)
        indexes = np.flatnonzero(pattern > 0)
        pods = []
        for index, count in zip(indexes.tolist(), pattern[indexes].tolist(), strict=True):
            pods += self._matrix.take(index, count)
        self.nodes.append(PackedNode(rows, pattern, holding, pods))

    def _grow(self, node: PackedNode, index: int, most_pods: int) -> None:
        """Adds as many of a group's pods to the node as some offering within the limits holds, up to `most_pods`."""
        matrix = self._matrix
        self._limits.refund(node.rows)
        most_that_fit = copies(self._problem.allocatable - node.pattern @ matrix.size, matrix.size[index]).max()
        for count in range(int(min(most_pods, most_that_fit, matrix.hostname_rules.max_per_node[index])), 0, -1):
            pattern = node.pattern.astype(np.int64)
            pattern[index] += count
            holding = self._holding(pattern)
            candidates = holding & node.interchangeable(self._offerings.is_reserved) & self._limits.within_limits()
            if rows := self._choose_rows(candidates) or self.options.cheapest_allowed(candidates):
                node.rows = rows
                node.pattern = pattern
                node.holding = holding
                node.pods += matrix.take(index, count)
                break
        self._limits.spend(node.rows)

    def _choose_rows(self, candidates: Mask) -> list[int] | None:
        """Returns the cheapest candidates that are within the limits and meet minValues: ordinary types, if any do."""
        candidates = candidates & self._limits.within_limits()
        ordinary = candidates & ~self._offerings.is_accelerated_or_metal
        return self.options.cheapest_meeting_min_values(ordinary) or self.options.cheapest_meeting_min_values(
            candidates
        )

    def _holding(self, pattern: Ints) -> Mask:
        """Returns the offerings that could hold the pattern."""
        return np.asarray(self._problem.holding(pattern[None])[0])
