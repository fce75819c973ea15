"""Each NodePool's status: what the Cluster's policies, the pool's mode and any pause allow the pool to do now.

Sleep, shadow mode, hand-back, pauses, static pools and limits are resolved here, once for each snapshot. The planner
and the workflows read the result. A status is derived, and is not stored.

Two checks cannot wait for a snapshot. A workflow first asks whether the whole stack is in shadow mode or paused, and so
may write nothing. A drain reads the pauses again before each step.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from joiner.model.clock import rfc3339
from joiner.model.config.cluster import Cluster, Mode
from joiner.model.config.node_pool import NodePool
from joiner.model.config.policies import Sleep
from joiner.model.k8s.quantities import Resources
from joiner.model.plan import BlockCode, Blocker, UnschedulableCode, UnschedulableReason
from joiner.model.records.pauses import DRAIN_ALL, Pauses
from joiner.model.records.reasons import Reason


@dataclass(frozen=True)
class PoolDrain:
    """A request to drain every node of a pool."""

    reason: Reason
    detail: str
    pdb_timeout_seconds: float | None = None  # how long PodDisruptionBudgets may delay each node's drain


@dataclass(frozen=True, kw_only=True)
class PoolStatus:
    """What one pool may do and must do now."""

    mode: Mode
    is_observed_only: bool  # Joiner leaves its nodes alone: it is in shadow mode, or its live NodePool is invalid
    is_managed: bool  # Joiner launches its nodes, and no other autoscaler does
    accepts_pods: bool  # its nodes may be given evicted pods and headroom
    launch_blocker: UnschedulableReason | None  # why it launches no node
    disruption_blocker: Blocker | None  # why Joiner disrupts none of its nodes by choice
    pause: str | None  # the pause that covers it, in words
    must_drain: PoolDrain | None
    target_nodes: int | None  # the size of a static pool
    limits: Resources  # the NodePool's own, tightened by those that the Cluster sets for it
    termination_grace_period: float | None

    @property
    def may_launch(self) -> bool:
        return self.launch_blocker is None

    @property
    def may_disrupt(self) -> bool:
        return self.disruption_blocker is None

    @property
    def is_static(self) -> bool:
        return self.target_nodes is not None

    @property
    def is_handed_back(self) -> bool:
        return self.mode is Mode.HAND_BACK


class PoolStatuses:
    """Resolves the status of any pool by name, even of a removed pool that still has nodes."""

    def __init__(
        self,
        cluster: Cluster,
        pools: Mapping[str, NodePool],
        observed_only: Collection[str],
        pauses: Pauses,
        now: float,
    ) -> None:
        self._cluster = cluster
        self._pools = pools
        self._observed_only = observed_only
        self._pauses = pauses
        self._now = now
        self._resolved: dict[str, PoolStatus] = {}

    def __getitem__(self, name: str) -> PoolStatus:
        if name not in self._resolved:
            self._resolved[name] = self._resolve(name)
        return self._resolved[name]

    def _resolve(self, name: str) -> PoolStatus:
        pool = self._pools.get(name)
        mode = self._cluster.mode_of(name)
        is_managed = name not in self._observed_only and mode is not Mode.HAND_BACK
        pause = self._pauses.reason_for_pool(name, self._now)
        # A pause wakes the pool, because a pause promises that launches go on.
        sleep = self._current_sleep(name) if pool and is_managed and not pause else None
        return PoolStatus(
            mode=mode,
            is_observed_only=name in self._observed_only,
            is_managed=is_managed,
            accepts_pods=sleep is None,
            launch_blocker=self._launch_blocker(is_managed, sleep),
            disruption_blocker=self._disruption_blocker(name, mode, pause),
            pause=pause,
            must_drain=self._drain(name, mode, sleep),
            target_nodes=pool.replicas if pool else None,
            limits=self._limits(pool) if pool else {},
            termination_grace_period=pool.termination_grace_period if pool else None,
        )

    def _current_sleep(self, name: str) -> Sleep | None:
        """The open sleep window that covers the pool and ends last."""
        sleeps = [sleep for sleep in self._cluster.sleeps if sleep.covers(name) and sleep.window.is_open(self._now)]
        sleeps.sort(key=lambda sleep: sleep.window.next_change(self._now))
        return sleeps[-1] if sleeps else None

    def _launch_blocker(self, is_managed: bool, sleep: Sleep | None) -> UnschedulableReason | None:
        if not is_managed:
            return UnschedulableReason(UnschedulableCode.NO_POOL, "it is another autoscaler's")
        if sleep:
            wakes_at = sleep.window.next_change(self._now)
            return UnschedulableReason(UnschedulableCode.ASLEEP, f"it sleeps until {rfc3339(wakes_at)}")
        return None

    def _disruption_blocker(self, name: str, mode: Mode, pause: str | None) -> Blocker | None:
        if name in self._observed_only:
            if mode is Mode.SHADOW:
                return Blocker(BlockCode.SHADOW, f"pool {name} is in shadow mode")
            return Blocker(BlockCode.UNKNOWN_POOL, f"no valid NodePool {name} can be read from the cluster")
        if not self._pools and DRAIN_ALL not in self._pauses.scopes:
            return Blocker(BlockCode.UNKNOWN_POOL, "the configuration has no pool at all, which is taken for a mistake")
        if pause:
            return Blocker(BlockCode.PAUSED, pause)
        return None

    def _drain(self, name: str, mode: Mode, sleep: Sleep | None) -> PoolDrain | None:
        if not self._pools:
            return PoolDrain(Reason.POOL_REMOVED, "Joiner is being uninstalled")
        if name not in self._pools:
            return PoolDrain(Reason.POOL_REMOVED, f"its pool {name} has been removed")
        if mode is Mode.HAND_BACK:
            return PoolDrain(Reason.HANDED_BACK, f"pool {name} is being handed back")
        if sleep:
            return PoolDrain(Reason.ASLEEP, f"pool {name} is asleep", sleep.drain_seconds)
        return None

    def _limits(self, pool: NodePool) -> Resources:
        limits = dict(pool.limits)
        for resource, limit in self._cluster.pool_limits.get(pool.name, {}).items():
            limits[resource] = min(limit, limits.get(resource, limit))
        return limits
