"""Putting emergencies first: the pods that are critical, or that have lost their node to an interruption.

A burst of launches can hold the lease for minutes, and a spot interruption leaves two.
"""

from joiner.model.k8s.pods import Pod
from joiner.model.records.backoffs import INTERRUPTED_PREFIX, BackOff, interrupted_key
from joiner.model.snapshot import Snapshot
from joiner.workflows.runtime.runtime import Runtime

_CHECK_SECONDS = 2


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
