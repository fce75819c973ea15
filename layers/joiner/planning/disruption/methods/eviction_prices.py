"""The price of an eviction: the dollars an hour that a consolidation has to save for each pod that it moves.

Where demand changes, a saving lasts only until the next change, and the same pods would be moved again and again. So
in a pool that has grown lately, the price is nearly what an average pod of the pool costs. docs/performance.md has the
curve from which that share was chosen.
"""

from collections import defaultdict
from collections.abc import Sequence

from joiner.model.snapshot import Snapshot
from joiner.planning import growth
from joiner.planning.disruption.candidates import Candidate

_SHARE_OF_POD_COST = 1.2


class EvictionPrices:
    """The price of an eviction in each pool. `candidates` are all of Joiner's nodes."""

    def __init__(self, snapshot: Snapshot, candidates: Sequence[Candidate]) -> None:
        self._snapshot = snapshot
        self._nodes_by_pool: dict[str, list[Candidate]] = defaultdict(list)
        for candidate in candidates:
            self._nodes_by_pool[candidate.claim.pool].append(candidate)
        self._per_pod: dict[str, float] = {}

    def of(self, group: Sequence[Candidate]) -> float:
        """Returns what the removal of these nodes has to save, to pay for the eviction of their pods."""
        for node in group:
            if node.claim.pool not in self._per_pod:
                self._per_pod[node.claim.pool] = self._price_in_pool_of(node)
        return sum(self._per_pod[node.claim.pool] * len(node.workload_pods) for node in group)

    def _price_in_pool_of(self, node: Candidate) -> float:
        pool, least = node.claim.pool, node.thresholds.saving_per_pod
        if node.thresholds.is_saving_fixed or not growth.is_changing(self._snapshot.state, pool, self._snapshot.now):
            return least
        # Only the used part of each node counts, or waste would raise the price of removing it.
        nodes = [other for other in self._nodes_by_pool[pool] if other.workload_pods]
        used_cost = sum(other.cost * min(other.utilization, 1) for other in nodes)
        pod_count = sum(len(other.workload_pods) for other in nodes)
        return max(least, _SHARE_OF_POD_COST * used_cost / max(pod_count, 1))
