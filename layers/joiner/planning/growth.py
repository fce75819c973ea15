"""Growth: a pool that already had a ready node has had to launch for new pods.

It shows that the pool's demand changes. A saving from consolidation then lasts only until the next change, and the
pods that will come next are best served by a node that is already there. So growth is stored, as a back-off that lasts
a day, and both consolidation and the size of new nodes depend on it.
"""

import math
import statistics
from collections.abc import Iterator, Sequence

from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, MEMORY
from joiner.model.plan import NewNode
from joiner.model.records.backoffs import BackOff, growth_key, interrupted_key
from joiner.model.records.disruptions import DisruptionPhase
from joiner.model.records.state import State
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import total_requests

_CHANGING_SECONDS = 25 * 3600  # a little over a day, so that a pool with a daily peak never stops counting
_GROWING_SECONDS = 3600
_FIRST_BATCH_SECONDS = 60  # pods that come this soon after a pool's first node are still its first batch
_LAUNCH_SHARE = 0.075  # of a growing pool's CPU


def growing_pools(snapshot: Snapshot, launched: Sequence[NewNode]) -> set[str]:
    """Returns the pools that grow by these launches. The successors of evicted pods are no growth."""
    first_ready: dict[str, float] = {}
    for claim in snapshot.state.claims:
        first_ready[claim.pool] = min(first_ready.get(claim.pool, math.inf), claim.ready_at or math.inf)
    draining = (disruption for disruption in snapshot.leaving.values() if disruption.phase is DisruptionPhase.DRAINING)
    evicted = {workload for disruption in draining for workload in disruption.workloads}

    def is_new(pod: Pod, pool: str) -> bool:
        is_first_batch = (pod.created_at or 0) <= first_ready.get(pool, math.inf) + _FIRST_BATCH_SECONDS
        if pod.node or is_first_batch or pod.workload in evicted:
            return False
        return interrupted_key(pod.workload) not in snapshot.active_backoffs

    return {node.pool for node in launched if any(is_new(pod, node.pool) for pod in node.real_pods)}


def records_of(snapshot: Snapshot, pools: set[str]) -> Iterator[BackOff]:
    """Yields the record of each pool's growth, which replaces its last."""
    for pool in sorted(pools):
        key, earlier = growth_key(pool), _record(snapshot.state, pool)
        yield BackOff(
            id=key,
            revision=earlier.revision if earlier else "",
            keys=(key,),
            reason=f"pool {pool} has grown in the last day",
            until=snapshot.now + _CHANGING_SECONDS,
            demand=_demand(snapshot, pool),
        )


def is_changing(state: State, pool: str, now: float) -> bool:
    """Whether the pool has grown in the last day."""
    return now < _grew_at(state, pool) + _CHANGING_SECONDS


def is_growing(snapshot: Snapshot, pool: str) -> bool:
    """Whether the pool has grown in the last hour."""
    return snapshot.now < _grew_at(snapshot.state, pool) + _GROWING_SECONDS


def fall_in_demand(snapshot: Snapshot, pool: str) -> float:
    """Returns the share by which the pool's demand has fallen since it last grew, as the mean of CPU and memory."""
    record = _record(snapshot.state, pool)
    before, now = record.demand if record else {}, _demand(snapshot, pool)
    falls = [1 - now[resource] / amount for resource, amount in before.items() if amount]
    return statistics.mean(falls) if falls else 1


def pods_in(snapshot: Snapshot, pool: str) -> list[Pod]:
    """Returns the workload pods on the pool's nodes."""
    nodes = (snapshot.node_of(claim) for claim in snapshot.state.claims if claim.pool == pool)
    return [pod for node in nodes for pod in snapshot.pods_on(node) if pod.is_running_workload]


def launch_millicores(snapshot: Snapshot, pool: str) -> float:
    """Returns how much CPU a launch may have although its pods need less, which is 0 unless the pool is growing."""
    if not is_growing(snapshot, pool):
        return 0
    staying = (claim for claim in snapshot.state.claims if claim.instance_id not in snapshot.leaving)
    return _LAUNCH_SHARE * sum(claim.limit_usage.get(CPU, 0) for claim in staying if claim.pool == pool)


def _demand(snapshot: Snapshot, pool: str) -> dict[str, float]:
    """Returns what the pool's pods request. Pods without a node count too, so that a move does not look like a fall."""
    unbound = [pod for pod in snapshot.pods if not pod.node and pod.is_running_workload]
    requested = total_requests([*pods_in(snapshot, pool), *unbound], snapshot.storage)
    return {resource: float(requested.get(resource, 0)) for resource in (CPU, MEMORY)}


def _grew_at(state: State, pool: str) -> float:
    record = _record(state, pool)
    return record.until - _CHANGING_SECONDS if record else -math.inf


def _record(state: State, pool: str) -> BackOff | None:
    return next((backoff for backoff in state.backoffs if backoff.id == growth_key(pool)), None)
