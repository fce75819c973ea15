"""What may still be bought under the limits of the cluster and of each pool."""

import copy
from collections import Counter

import numpy as np

from joiner.model.availability import OfferingAvailability
from joiner.model.config.pricing import UNBOUNDED
from joiner.model.k8s.quantities import COMMITMENT_PREFIX, NODES, SPOT_CPU, Resources
from joiner.model.scenario import Scenario
from joiner.planning.packing.problem import Ints, Mask
from joiner.planning.scheduling.spot_split import split_of


class RemainingLimits:
    def __init__(self, scenario: Scenario) -> None:
        snapshot = scenario.snapshot
        self._cluster = dict(snapshot.cluster.limits)
        self._pools: dict[str, Resources] = {}
        for pool in snapshot.node_templates:
            status = snapshot.pool_statuses[pool]
            limits = self._pools[pool] = dict(status.limits)
            if status.target_nodes is not None:
                limits[NODES] = min(status.target_nodes, limits.get(NODES, UNBOUNDED))
        for pool, charge, _ in scenario.usage_by_claim.values():
            self._spend(pool, charge)
        self._cluster |= {COMMITMENT_PREFIX + name: left for name, left in scenario.coverage.left.items()}
        for pool, cap in scenario.spot_caps.items():
            self._pools[pool][SPOT_CPU] = max(cap - split_of(scenario, pool).spot, 0)
        availability = OfferingAvailability(snapshot)
        self.slots = Counter(availability.free_slots) - Counter(scenario.slots_taken)  # by reservation
        for pool in (
            pool
            for pool, node_template in snapshot.node_templates.items()
            if availability.is_on_probation(node_template)
        ):
            self._pools[pool][NODES] = min(1, self._pools[pool].get(NODES, 1))

    def names(self, pool: str) -> tuple[str, ...]:
        return tuple(sorted(self._cluster.keys() | self._pools[pool].keys()))

    def is_hard(self, pool: str) -> Mask:
        """In the order of `names`: the limits that can keep a pod waiting."""
        return np.array([not name.startswith((SPOT_CPU, COMMITMENT_PREFIX)) for name in self.names(pool)], dtype=bool)

    def left(self, pool: str) -> Ints:
        """In the order of `names`. Negative once a limit has been lowered below what runs, which stops all buying."""
        scopes = (self._cluster, self._pools[pool])
        amounts = [min(scope[name] for scope in scopes if name in scope) for name in self.names(pool)]
        return np.array(amounts, dtype=np.int64)

    def nodes_left(self, pool: str) -> int:
        return self._pools[pool].get(NODES, UNBOUNDED)

    def spend(self, pool: str, charge: Ints) -> None:
        self._spend(pool, dict(zip(self.names(pool), charge.tolist(), strict=True)))

    def saved(self) -> tuple[Resources, dict[str, Resources]]:
        return copy.deepcopy((self._cluster, self._pools))

    def restore(self, saved: tuple[Resources, dict[str, Resources]]) -> None:
        self._cluster, self._pools = copy.deepcopy(saved)

    def _spend(self, pool: str, charge: Resources) -> None:
        for scope in (self._cluster, self._pools.get(pool, {})):
            for name in scope:
                scope[name] -= charge.get(name, 0)
