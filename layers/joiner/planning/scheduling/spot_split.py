"""How a pool's vCPUs are split between spot and the rest."""

from collections.abc import Iterable
from typing import NamedTuple

from joiner.model.config.policies import SpotShare
from joiner.model.ec2.catalog import SPOT
from joiner.model.k8s.quantities import CPU
from joiner.model.plan import NewNode
from joiner.model.scenario import Scenario


class Split(NamedTuple):
    """In millicores."""

    spot: int
    total: int

    def excess(self, share: SpotShare) -> int:
        """Negative where there is room for more spot."""
        return self.spot - share.max_spot(self.total)


def split_of(scenario: Scenario, pool: str, launch: Iterable[NewNode] = ()) -> Split:
    """Of EC2's choices for the new nodes, this takes those that leave spot the largest share."""
    own, types = scenario.nodes_in(pool), scenario.snapshot.catalog.types
    spot = sum(each.limit_usage.get(CPU, 0) for each in own if each.offering.capacity_type == SPOT)
    total = sum(each.limit_usage.get(CPU, 0) for each in own)
    for node in (node for node in launch if node.pool == pool):
        sizes = [types[each.instance_type].vcpu * 1000 for each in node.offerings]
        is_spot = node.offerings[0].capacity_type == SPOT
        spot, total = spot + max(sizes) * is_spot, total + (sizes[0] if is_spot else min(sizes))
    return Split(spot, total)
