"""The price of an eviction: the dollars an hour that a consolidation has to save for each pod that it moves.

Where demand changes, a saving lasts only until the next change, and the same pods would be moved again and again. So a
pool that has grown in the last day prices an eviction by what its pods cost. One that has grown in the last hour also
keeps its spare room until demand falls, as the next pods would need it. A Job's pod starts again from the
beginning, so its price also rises with the time that it has run. docs/performance.md has the measurements.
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

_SHARE_OF_POD_COST = 0.4
_SHARE_WITH_REPLACEMENT = 1.2  # a new node is billed beside the old ones at first, and is soon the wrong size
_PAYBACK_SECONDS = 3600  # in which a saving has to pay for the work that Jobs lose
_MIN_FALL_IN_DEMAND = 0.04  # a smaller fall is an HPA's noise
_MAX_SPARE_SHARE = 0.25  # of a growing pool's cost


class _PoolUse(NamedTuple):
    """How well the nodes that stay in a pool are used."""

    wasted_share: float  # of their cost
    pod_cost: float  # the dollars an hour of an average pod, without waste


class EvictionPrices:
    """The price of an eviction in each pool. `candidates` are all of Joiner's nodes."""

    def __init__(self, snapshot: Snapshot, candidates: Sequence[Candidate], options_cache: OptionsCache) -> None:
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
        self._keeping_room = {
            pool
            for pool, use in self._changing.items()
            if growth.is_growing(snapshot, pool)
            and use.wasted_share < _MAX_SPARE_SHARE
            and growth.fall_in_demand(snapshot, pool) < _MIN_FALL_IN_DEMAND
        }

    def of(self, group: Sequence[Candidate], is_replaced: bool) -> float:
        """Returns what the removal of these nodes has to save, to pay for the eviction of their pods."""
        share = _SHARE_WITH_REPLACEMENT if is_replaced else _SHARE_OF_POD_COST
        return sum(self._price_for_pod_of(node, share) * len(node.workload_pods) + _lost_work(node) for node in group)

    def blocker(self, node: Candidate) -> Blocker | None:
        """Blocks a node of a pool whose demand has not fallen since it grew, in which no saving would last."""
        pool = node.claim.pool
        if pool in self._keeping_room:
            return Blocker(BlockCode.GROWING, f"pool {pool} has grown in the last hour, and its demand has not fallen")
        return None

    def _price_for_pod_of(self, node: Candidate, share: float) -> float:
        use = self._changing.get(node.claim.pool)
        return max(node.thresholds.saving_per_pod, share * use.pod_cost if use else 0)


def _lost_work(node: Candidate) -> float:
    """Returns the dollars an hour that pay for running a node's Jobs again. Its pods share its cost equally."""
    starts = [pod.started_at for pod in node.workload_pods if pod.owner_kind == "Job" and pod.started_at]
    if not starts or node.thresholds.is_saving_fixed:
        return 0
    seconds_run = sum(max(node.snapshot.now - start, 0) for start in starts)
    return node.cost / len(node.workload_pods) * seconds_run / _PAYBACK_SECONDS


def _use_of(nodes: list[Candidate], options_cache: OptionsCache) -> _PoolUse:
    priced = priced_waste(nodes, options_cache)
    waste = sum(priced[node] if node in priced else node.cost * (1 - min(node.utilization, 1)) for node in nodes)
    cost = sum(node.cost for node in nodes)
    pod_count = sum(len(node.workload_pods) for node in nodes)
    return _PoolUse(waste / cost if cost else 0, (cost - waste) / max(pod_count, 1))
