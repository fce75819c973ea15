"""What may still be launched under the limits of the cluster and of each pool.

A hard limit can keep a pod waiting. Commitments and spot caps are soft limits: they only close some offerings, and
the pods are then packed into the others.
"""

import copy
from collections import Counter, defaultdict

import numpy as np

from joiner.model.availability import OfferingAvailability
from joiner.model.config.pricing import UNBOUNDED
from joiner.model.ec2.catalog import SPOT
from joiner.model.k8s.quantities import COMMITMENT_PREFIX, CPU, NODES, SPOT_CPU, Resources
from joiner.model.pool_status import PoolStatus
from joiner.model.scenario import Scenario
from joiner.planning.packing.problem import Ints, Mask
from joiner.planning.scheduling.offerings import Offerings
from joiner.planning.scheduling.spot_split import spot_split_of


class RemainingLimits:
    """The limits, less what the existing nodes use. An attempt spends them as it adds nodes."""

    def __init__(self, scenario: Scenario) -> None:
        snapshot = scenario.snapshot
        self._cluster = dict(snapshot.cluster.limits)
        self._pools = {pool: _limits_of(snapshot.pool_statuses[pool]) for pool in snapshot.node_templates}
        # The spot millicores of the existing nodes, by pool and then instance type.
        self.running_spot: dict[str, Counter[str]] = defaultdict(Counter)
        for usage in scenario.usage_by_claim.values():
            self.spend(usage.pool, usage.limit_usage)
            if usage.offering.capacity_type == SPOT:
                self.running_spot[usage.pool][usage.offering.instance_type] += usage.limit_usage.get(CPU, 0)

        # The limits from here on already allow for the existing nodes.
        self._cluster |= {COMMITMENT_PREFIX + name: left for name, left in scenario.coverage.unused.items()}
        for pool, cap in scenario.spot_caps.items():
            self._pools[pool][SPOT_CPU] = max(cap - spot_split_of(scenario, pool).spot, 0)
        availability = OfferingAvailability(snapshot)
        # By capacity reservation.
        self.free_slots = Counter(availability.free_reservation_slots) - Counter(scenario.reservation_slots_taken)
        for pool, template in snapshot.node_templates.items():
            if availability.is_on_probation(template):  # its last nodes never joined, so it launches one at a time
                self._pools[pool][NODES] = min(1, self._pools[pool].get(NODES, 1))

    def names(self, pool: str) -> tuple[str, ...]:
        """Returns the resources that are limited for the pool, by the cluster or by the pool itself."""
        return tuple(sorted(self._cluster.keys() | self._pools[pool].keys()))

    def left(self, pool: str) -> Ints:
        """Returns what is left of each limit, in the order of `names`.

        An amount is negative once a limit has been lowered below what runs, which stops all launches.
        """
        scopes = (self._cluster, self._pools[pool])
        amounts = [min(scope[name] for scope in scopes if name in scope) for name in self.names(pool)]
        return np.array(amounts, dtype=np.int64)

    def is_hard(self, pool: str) -> Mask:
        """Returns whether each limit is hard, in the order of `names`."""
        return np.array([not name.startswith((SPOT_CPU, COMMITMENT_PREFIX)) for name in self.names(pool)], dtype=bool)

    def nodes_left(self, pool: str) -> int:
        """Returns how many more nodes the pool's own limits allow."""
        return self._pools[pool].get(NODES, UNBOUNDED)

    def spend(self, pool: str, usage: Resources) -> None:
        """Subtracts a node's usage from the limits of the cluster, and of its pool if the pool still exists."""
        for scope in (self._cluster, self._pools.get(pool, {})):
            for name in scope:
                scope[name] -= usage.get(name, 0)

    def copy(self) -> "RemainingLimits":
        """Returns limits that can be spent without changing these."""
        return copy.deepcopy(self)


def _limits_of(status: PoolStatus) -> Resources:
    """Returns the pool's limits. A static pool's size is a limit on its nodes."""
    limits = dict(status.limits)
    if status.target_nodes is not None:
        limits[NODES] = min(status.target_nodes, limits.get(NODES, UNBOUNDED))
    return limits


class PoolLimits:
    """The remaining limits as they apply to one pool's offerings. A row is an index into those offerings."""

    def __init__(self, remaining: RemainingLimits, offerings: Offerings) -> None:
        self._remaining = remaining
        self._offerings = offerings
        self._pool = offerings.node_template.pool.name
        self.names = remaining.names(self._pool)
        self.usage = offerings.limit_usage(self.names)  # offerings x limits
        self.is_hard = remaining.is_hard(self._pool)

    def left(self) -> Ints:
        return self._remaining.left(self._pool)

    def within_limits(self) -> Mask:
        """Returns the offerings of which one more node is within every limit."""
        return np.asarray((self.usage <= self.left()).all(1))

    def is_within_soft_limits(self, row: int) -> bool:
        return bool(self.is_hard.all() or (self.usage[row] <= self.left())[~self.is_hard].all())

    def with_free_slot(self) -> Mask:
        """Returns the reserved offerings that are within the limits and whose reservation has a free slot."""
        has_slot = self._offerings.is_reserved & self.within_limits()
        for row in np.flatnonzero(has_slot):
            has_slot[row] = self._remaining.free_slots[self._offerings.listed[row].reservation] > 0
        return has_slot

    def take_slot(self, row: int) -> None:
        self._remaining.free_slots[self._offerings.listed[row].reservation] -= 1

    def spend(self, rows: list[int]) -> None:
        """Counts one node with these offerings against the limits. EC2 may pick any, so the largest usage counts."""
        self._spend(self.usage[rows].max(0))

    def refund(self, rows: list[int]) -> None:
        """Undoes `spend`, so that a node's offerings can be chosen again."""
        self._spend(-self.usage[rows].max(0))

    def _spend(self, amounts: Ints) -> None:
        self._remaining.spend(self._pool, dict(zip(self.names, amounts.tolist(), strict=True)))
