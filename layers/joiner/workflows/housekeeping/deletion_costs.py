"""Writes the pod deletion costs that steer scale-in. planning/deletion_costs.py chooses them."""

from joiner.kube.transport import KubeError
from joiner.model.snapshot import Snapshot
from joiner.planning import deletion_costs
from joiner.workflows.runtime.runtime import Runtime

MOST_PER_PASS = 200
_MOST_SECONDS = 3  # the drains' next steps wait for these writes


def write(runtime: Runtime, snapshot: Snapshot) -> None:
    """Annotates some of the pods that need it, and leaves the rest to later passes.

    A failure is only logged, and passes over the pod's namespace, as Joiner may lack the right to patch there.
    """
    stop_at = runtime.clock.now() + _MOST_SECONDS
    failed_namespaces = set()
    written = 0
    for pod, cost in deletion_costs.changes(snapshot):
        if written == MOST_PER_PASS or runtime.clock.now() >= stop_at:
            break
        if pod.namespace in failed_namespaces:
            continue
        try:
            runtime.kube.set_deletion_cost(pod, cost)
            written += 1
        except KubeError as error:
            failed_namespaces.add(pod.namespace)
            runtime.telemetry.warning("Deletion cost not written", pod=pod.key, error=str(error))
