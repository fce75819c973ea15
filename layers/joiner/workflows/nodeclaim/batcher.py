"""Batching a burst of pods. Planning for each pod as it arrived would launch one small node at a time."""

from collections.abc import Sequence

from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.plan import NewNode
from joiner.model.records.disruptions import Disruption
from joiner.model.snapshot import Snapshot
from joiner.workflows.nodeclaim.emergencies import is_urgent
from joiner.workflows.runtime.runtime import Runtime

QUIET_SECONDS = 0.5  # a burst is over after this long without a new pod
FIRST_WAIT_SECONDS = 2  # the longest wait before a burst's first launch
PLAN_GAP_SECONDS = 10  # the least time between launches while a burst goes on


class Batcher:
    """Delays a launch while pods keep arriving, so that a burst is packed together.

    Each invocation has a Batcher. The first pods that it delays are launched for when the wait ends. Later pods bring
    events, and so invocations, of their own.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._started_at = runtime.clock.now()
        self._delayed_uids: set[str] = set()
        self._wait_until: float | None = None  # set from when a launch is delayed until `wait` is called
        self._burst_shapes: set[PodShape] = set()
        self._foreseen_workloads: set[str] = set()  # those whose further pods are in the plan already
        self._seen_demand: set[str] = set()  # pods' uids and disruptions' ids

    def allows(self, snapshot: Snapshot, nodes: Sequence[NewNode]) -> bool:
        """Whether to launch these nodes now. If not, call `wait` once the lease is released, and plan again.

        This takes a finished plan, so that the time spent observing and planning counts as quiet time.
        """
        clock = self._runtime.clock
        pods = [pod for node in nodes for pod in node.pods]
        has_waited = self._wait_until is None and any(pod.uid in self._delayed_uids for pod in pods)
        if has_waited or any(pod.is_critical for pod in pods):
            return True
        launch_by = self._batch_deadline(snapshot, pods)
        if clock.now() >= launch_by:
            return True

        quiet_seconds_left = snapshot.now + QUIET_SECONDS - clock.now()
        if quiet_seconds_left > 0:
            clock.sleep(quiet_seconds_left)
        self._burst_shapes = {pod.shape for pod in pods}
        self._foreseen_workloads = {pod.workload for pod in snapshot.pending_pods if pod.is_uncreated}
        self._seen_demand = {pod.uid for pod in snapshot.pods_to_schedule}
        self._seen_demand |= {disruption.id for disruption in snapshot.state.disruptions}
        if not self._has_demand_grown():
            return True

        if not self._delayed_uids:
            self._delayed_uids = {pod.uid for pod in pods}
            self._wait_until = launch_by
        return False

    def wait(self) -> bool:
        """Sleeps until the burst is over or its time is up. Returns whether there was a delayed launch to wait for."""
        clock = self._runtime.clock
        until = self._wait_until
        if until is None:
            return False
        self._wait_until = None
        while (seconds_left := until - clock.now()) > 0:
            clock.sleep(min(seconds_left, QUIET_SECONDS))
            if not self._has_demand_grown():
                break
        return True

    def _batch_deadline(self, snapshot: Snapshot, pods: Sequence[Pod]) -> float:
        """Returns when to launch even if pods keep arriving. During an interruption, launches need no gap."""
        first_wait_ends_at = self._started_at + FIRST_WAIT_SECONDS
        if snapshot.has_forced_disruption or any(is_urgent(snapshot, pod) for pod in pods):
            return first_wait_ends_at
        last_launch_at = max((claim.created_at for claim in snapshot.state.claims if claim.shapes), default=0)
        return max(first_wait_ends_at, last_launch_at + PLAN_GAP_SECONDS)

    def _has_demand_grown(self) -> bool:
        """Whether a pending pod or a forced disruption has appeared since the last check.

        A pod that kube-scheduler has yet to try counts if other pods of its shape need a node.
        """
        unbound_pods = self._runtime.kube.cached_unbound_pods()
        unbound_pods = [pod for pod in unbound_pods if pod.workload not in self._foreseen_workloads]
        demand = {pod.uid for pod in unbound_pods if pod.needs_node or pod.shape in self._burst_shapes}
        disruptions = self._runtime.table.find(Disruption)
        demand |= {disruption.id for disruption in disruptions if disruption.reason.rules.forced}
        has_grown = not demand.issubset(self._seen_demand)
        self._seen_demand |= demand
        return has_grown
