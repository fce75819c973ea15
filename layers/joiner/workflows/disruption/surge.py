"""What a drain needs to know about the pods that stay until their successors are Ready, and undoing a detachment."""

from collections.abc import Iterable

from msgspec.structs import replace

from joiner.aws.clients import AwsError
from joiner.kube import surge as kube_surge
from joiner.kube.transport import KubeError
from joiner.model.k8s.pods import Pod
from joiner.model.records.disruptions import Disruption
from joiner.planning.disruption.drain_steps import ObservedNode
from joiner.state.bucket import ConfigError
from joiner.workflows.runtime.runtime import Runtime


def with_successors(runtime: Runtime, disruption: Disruption, seen: ObservedNode) -> ObservedNode:
    """A node that is going in any case is drained in the ordinary way where this cannot be read."""
    if not any(pod.asks_to_surge for pod in seen.pods):
        return seen
    try:
        surge = runtime.config.cluster.surge
        detached = (pod for pod in seen.pods if pod.detached_at is not None and pod.surges_in(surge.namespaces))
        succeeded = frozenset(pod.uid for pod in detached if kube_surge.has_successor(runtime.transport, pod))
    except (AwsError, ConfigError, KubeError):
        if not disruption.reason.rules.forced:
            raise
        return seen
    return replace(seen, surge=surge, succeeded=succeeded)


def reattach(runtime: Runtime, pods: Iterable[Pod]) -> None:
    """For pods whose node stays. Each pass of consolidate tries again."""
    for pod in (pod for pod in pods if pod.detached_at is not None and pod.deleted_by is None):
        try:
            kube_surge.reattach(runtime.transport, pod)
            runtime.telemetry.info("Pod given back to its ReplicaSet", pod=pod.key)
        except KubeError as error:
            runtime.telemetry.warning("Pod not given back to its ReplicaSet", pod=pod.key, error=str(error))
