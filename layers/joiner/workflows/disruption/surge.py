"""Surge: a pod that has opted in is detached from its ReplicaSet, and keeps running until its successor is Ready."""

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


def with_successors(runtime: Runtime, disruption: Disruption, observed: ObservedNode) -> ObservedNode:
    """Adds the Cluster's surge policy to an observed node, and which of its detached pods have a Ready successor.

    If these cannot be read, a forced disruption drains the node in the ordinary way, and any other raises.
    """
    if not any(pod.asks_to_surge for pod in observed.pods):
        return observed
    try:
        policy = runtime.config.cluster.surge
        detached = [pod for pod in observed.pods if pod.detached_at is not None and pod.surges_in(policy.namespaces)]
        succeeded = frozenset(pod.uid for pod in detached if kube_surge.has_ready_replacement(runtime.transport, pod))
    except (AwsError, ConfigError, KubeError):
        if not disruption.reason.rules.forced:
            raise
        return observed
    return replace(observed, surge=policy, with_ready_successor=succeeded)


def reattach(runtime: Runtime, pods: Iterable[Pod]) -> None:
    """Returns any detached pods to their ReplicaSets. Call it for the pods of a node that is staying.

    A failure is only logged, as each pass of consolidate tries again.
    """
    for pod in pods:
        if pod.detached_at is None or pod.deletion_timestamp is not None:
            continue
        try:
            kube_surge.reattach(runtime.transport, pod)
            runtime.telemetry.info("Pod given back to its ReplicaSet", pod=pod.key)
        except KubeError as error:
            runtime.telemetry.warning("Pod not given back to its ReplicaSet", pod=pod.key, error=str(error))
