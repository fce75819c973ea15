"""Putting emergencies first: the pods that are critical, or that have lost their node to an interruption.

A burst of launches can hold the lease for minutes, and a spot interruption leaves two.
"""

import contextlib

from joiner.kube.transport import KubeError
from joiner.model.k8s.pods import Pod
from joiner.model.records.backoffs import INTERRUPTED_PREFIX, BackOff, interrupted_key
from joiner.model.records.disruptions import Disruption
from joiner.model.snapshot import Snapshot
from joiner.state.table import StaleError
from joiner.workflows.runtime.runtime import Runtime

_FLAG_SECONDS = 300  # how long the pods of an interrupted workload go first
_CHECK_SECONDS = 2


def flag_workloads_on(runtime: Runtime, interruption: Disruption) -> None:
    """Stores a record that marks the workloads on an interrupted node. Call it before the drain.

    Nothing else links a pending pod to the node that its predecessor left, which may be gone by the next pass.
    """
    target = interruption.target
    # Without the record, the pods only lose their place in the queue. A copy of the notice may have stored it already.
    with contextlib.suppress(KubeError, StaleError):
        _, pods = runtime.kube.node_and_pods(target.node, target.instance_id)
        if keys := {interrupted_key(pod.workload) for pod in pods if pod.returns_after_eviction}:
            flag = BackOff(
                id=INTERRUPTED_PREFIX + target.instance_id,
                keys=tuple(sorted(keys)),
                reason=interruption.reason,
                until=runtime.clock.now() + _FLAG_SECONDS,
            )
            runtime.table.save(flag)


def is_urgent(snapshot: Snapshot, pod: Pod) -> bool:
    """Whether the pod is critical, is on a node that is forced to end, or may succeed a pod from such a node."""
    if pod.is_critical or pod.node in snapshot.forced_nodes:
        return True
    return interrupted_key(pod.workload) in snapshot.active_backoffs


class InterruptionCheck:
    """Tells a long loop of calls when to stop, so that a new pass can plan for an interruption."""

    def __init__(self, runtime: Runtime, snapshot: Snapshot) -> None:
        self._runtime = runtime
        self._known_ids = {backoff.id for backoff in snapshot.state.backoffs}
        self._checked_at = runtime.clock.now()

    def has_new_interruption(self) -> bool:
        """Whether pods have been interrupted since the snapshot. It reads the table at most every two seconds."""
        now = self._runtime.clock.now()
        if now < self._checked_at + _CHECK_SECONDS:
            return False
        self._checked_at = now
        flags = self._runtime.table.find(BackOff, INTERRUPTED_PREFIX)
        return any(flag.id not in self._known_ids for flag in flags)
