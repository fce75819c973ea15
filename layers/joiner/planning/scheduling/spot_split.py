"""How a pool's vCPUs are split between spot and the other capacity types."""

from collections.abc import Iterable
from typing import NamedTuple

from joiner.model.config.policies import SpotShare
from joiner.model.ec2.catalog import SPOT
from joiner.model.k8s.quantities import CPU
from joiner.model.plan import NewNode
from joiner.model.scenario import Scenario


class SpotSplit(NamedTuple):
    """A pool's spot CPU and its total CPU, in millicores."""

    spot: int
    total: int

    def excess(self, share: SpotShare) -> int:
        """Returns the spot millicores beyond the share. The result is negative if there is room for more spot."""
        return self.spot - share.max_spot(self.total)


def spot_split_of(scenario: Scenario, pool: str, launch: Iterable[NewNode] = ()) -> SpotSplit:
    """Returns the pool's split once the nodes in `launch` are added.

    EC2 may pick any of a new node's offerings, so this errs towards the largest spot share.
    """
    spot = 0
    total = 0
    for usage in scenario.usage_in_pool(pool):
        millicores = usage.limit_usage.get(CPU, 0)
        total += millicores
        if usage.offering.capacity_type == SPOT:
            spot += millicores

    instance_types = scenario.snapshot.catalog.types
    for node in launch:
        if node.pool != pool:
            continue
        sizes = [instance_types[offering.instance_type].vcpu * 1000 for offering in node.offerings]
        if node.offerings[0].capacity_type == SPOT:
            spot += max(sizes)
            total += sizes[0]
        else:
            total += min(sizes)
    return SpotSplit(spot, total)
