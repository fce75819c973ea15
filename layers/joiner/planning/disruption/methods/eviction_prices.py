"""The price of an eviction: the dollars an hour that a consolidation has to save for each pod that it moves.

Where demand changes, a saving lasts only until the next change, and the same pods would be moved again and again. So a
pool that has grown in the last day prices an eviction by what its pods cost. One that has grown in the last hour also
keeps some spare room, which the next pods would otherwise need a launch for. docs/performance.md has the measurements.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from joiner.model.config.cluster import Thresholds
from joiner.model.plan import BlockCode, Blocker
from joiner.model.snapshot import Snapshot
from joiner.planning import growth
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.methods.ranking import priced_waste
from joiner.planning.scheduling.pool_options import OptionsCache

_SHARE_OF_POD_COST = 1.2
_SPARE_SHARE = 0.11  # of a growing pool's cost


class _PoolUse(NamedTuple):
    """How well the nodes that stay in a pool are used."""

    wasted_share: float  # of their cost
    pod_cost: float  # the dollars an hour of an average pod, without waste


class EvictionPrices:
    """The price of an eviction in each pool. `candidates` are all of Joiner's nodes."""

    def __init__(self, snapshot: Snapshot, candidates: Sequence[Candidate], options_cache: OptionsCache) -> None:
        self._snapshot = snapshot
        nodes_by_pool = defaultdict(list)
        for node in candidates:
            if node.claim.instance_id not in snapshot.leaving:
                nodes_by_pool[node.claim.pool].append(node)
        self._changing = {
            pool: _use_of(nodes, options_cache)
            for pool, nodes in nodes_by_pool.items()
            if growth.is_changing(snapshot.state, pool, snapshot.now)
            and not snapshot.cluster.thresholds.get(pool, Thresholds()).is_saving_fixed
        }

    def of(self, group: Sequence[Candidate]) -> float:
        """Returns what the removal of these nodes has to save, to pay for the eviction of their pods."""
        return sum(self._price_for_pod_of(node) * len(node.workload_pods) for node in group)

    def blocker(self, node: Candidate) -> Blocker | None:
        """Blocks a node of a growing pool that has little spare room, in which no saving would last."""
        pool = node.claim.pool
        use = self._changing.get(pool)
        if use and use.wasted_share < _SPARE_SHARE and growth.is_growing(self._snapshot, pool):
            return Blocker(BlockCode.GROWING, f"pool {pool} has grown in the last hour, and has little spare room")
        return None

    def _price_for_pod_of(self, node: Candidate) -> float:
        use = self._changing.get(node.claim.pool)
        return max(node.thresholds.saving_per_pod, _SHARE_OF_POD_COST * use.pod_cost if use else 0)


def _use_of(nodes: list[Candidate], options_cache: OptionsCache) -> _PoolUse:
    priced = priced_waste(nodes, options_cache)
    waste = sum(priced[node] if node in priced else node.cost * (1 - min(node.utilization, 1)) for node in nodes)
    cost = sum(node.cost for node in nodes)
    pod_count = sum(len(node.workload_pods) for node in nodes)
    return _PoolUse(waste / cost if cost else 0, (cost - waste) / max(pod_count, 1))
