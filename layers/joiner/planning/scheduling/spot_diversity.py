"""Keeping spot launches off offerings that EC2 has just reclaimed, and most of a pool's spot off any one instance type.

Both are preferences, which give way where the other offerings cost over MAX_PREMIUM times as much. They apply twice:
new_nodes.py sizes nodes for the other offerings, and alternative_offerings.py lets EC2 pick only those.

They steer only new nodes. A running node counts at its own price, so they never make a consolidation pay that
otherwise would not, and consolidation cannot loop over them.
"""

from collections.abc import Hashable, Mapping

import numpy as np

from joiner.model.config.pricing import UNBOUNDED
from joiner.model.k8s.quantities import SPOT_CPU
from joiner.planning.packing.problem import Ints, Mask
from joiner.planning.scheduling.offerings import Offerings
from joiner.planning.scheduling.pool_options import PoolOptions

MAX_PREMIUM = 1.2
_SMALL_POOL = 16_000  # spot millicores; a pool with no more may have one type, and is not split into tiny nodes


class SpotDiversity:
    """How many more spot millicores each of a pool's instance types may take before it has over half of them."""

    def __init__(self, offerings: Offerings, running: Mapping[str, int], new_millicores: int) -> None:
        """`running` is the pool's spot millicores by instance type, and the plan adds `new_millicores` to those."""
        self._offerings = offerings
        self._millicores = spot_millicores(offerings)
        total = sum(running.values()) + new_millicores
        self._most = total // 2 if total > _SMALL_POOL else UNBOUNDED
        self._room = np.array([self._most - running.get(name, 0) for name in offerings.type_names], dtype=np.int64)
        self._too_small_for: dict[Hashable, Mask] = {}  # by kind of node: the offerings that cannot take them all

    def add(self, rows: list[int]) -> None:
        """Counts a node with these offerings. EC2 may pick any of them, so it counts once against each type."""
        self._room[self._offerings.type_of[rows]] -= self._millicores[rows]

    def remove(self, rows: list[int]) -> None:
        """Undoes `add`, so that a node's offerings can be chosen again."""
        self._room[self._offerings.type_of[rows]] += self._millicores[rows]

    def is_crowded(self, row: int) -> bool:
        """Whether this is a spot offering whose type has no room for one more node."""
        return bool(self._offerings.is_spot[row] and self._millicores[row] > self._room[self._offerings.type_of[row]])

    def crowded(self, nodes: int = 1) -> Mask:
        """Returns the spot offerings whose type has no room for this many more nodes."""
        return np.asarray(self._offerings.is_spot & (nodes * self._millicores > self._room[self._offerings.type_of]))

    def narrow(self, options: PoolOptions, planned: int, candidates: Mask, kind: Hashable, alike: int) -> Mask:
        """Returns the candidates for a spot node, less those that it can avoid for a modest premium.

        The plan has `alike` nodes of this `kind`. If they can, they all get the same answer, and so share a request.
        """
        offerings = self._offerings
        price = offerings.price
        on_demand_price = price[candidates & ~offerings.is_spot].min(initial=np.inf)
        max_price = min(price[planned] * MAX_PREMIUM, max(on_demand_price, price[planned]))

        crowded = self.crowded()
        # If every affordable type is crowded, as by one very large node, the node still keeps off other nodes' types.
        shared = crowded & (self._room[offerings.type_of] < self._most)
        is_other_type = offerings.type_of != offerings.type_of[planned]
        if kind not in self._too_small_for:
            self._too_small_for[kind] = self.crowded(alike) & is_other_type
        for avoided in (
            offerings.recently_interrupted,
            crowded,
            shared,
            shared & is_other_type,
            self._too_small_for[kind],
        ):
            if (candidates & avoided).any():
                cheapest = options.cheapest_meeting_min_values(candidates & ~avoided & offerings.is_spot)
                if cheapest and price[cheapest[0]] <= max_price:
                    candidates = candidates & ~avoided
        return candidates


def spot_millicores(offerings: Offerings) -> Ints:
    """Returns the millicores of each spot offering, and 0 for the others."""
    return offerings.limit_usage((SPOT_CPU,)).ravel()
