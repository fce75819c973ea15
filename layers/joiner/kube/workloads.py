"""How many pods a ReplicaSet or a Job wants, and how many more its namespace's ResourceQuotas would admit."""

from collections import Counter

from joiner.kube import wire
from joiner.kube.api import KubeApi
from joiner.kube.parsing import parse
from joiner.kube.transport import Transport
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import PODS

# The controllers that create all their missing pods at once. A StatefulSet's pods wait for their volumes.
OWNER_PATHS = {
    "ReplicaSet": "/apis/apps/v1/namespaces/{namespace}/replicasets/{name}",
    "Job": "/apis/batch/v1/namespaces/{namespace}/jobs/{name}",
}
# Conditions under which the controller is being refused, or has stopped creating pods.
_STOPPED = {"ReplicaFailure", "Failed", "FailureTarget", "Complete", "SuccessCriteriaMet"}


class _OwnerStatus(wire.WorkloadStatus, frozen=True):
    succeeded: int = 0


class _Owner(wire.Workload, frozen=True):
    """A ReplicaSet or a Job."""

    status: _OwnerStatus = _OwnerStatus()


class _QuotaStatus(wire.Wire, frozen=True):
    hard: dict[str, wire.Quantity] = {}
    used: dict[str, wire.Quantity] = {}


class _ResourceQuota(wire.Wire, frozen=True):
    status: _QuotaStatus = _QuotaStatus()


def wanted_pods(transport: Transport, pod: Pod) -> int:
    """Returns how many active pods the pod's controller wants, or 0 if it is not going to create any."""
    path = OWNER_PATHS[pod.owner_kind].format(namespace=pod.namespace, name=pod.owner_name)
    owner = parse(transport.request("GET", path), _Owner)
    spec, status = owner.spec, owner.status
    has_stopped = any(each.type in _STOPPED and each.status == "True" for each in status.conditions)
    if has_stopped or spec.suspend or owner.metadata.deletion_timestamp:
        return 0
    if pod.owner_kind == "ReplicaSet":
        return spec.replicas
    if spec.completions is None:  # a work queue, which starts no pod after the first success
        return 0 if status.succeeded else spec.parallelism
    return min(spec.parallelism, spec.completions - status.succeeded)


class Quotas:
    """What is left of one namespace's ResourceQuotas. Scopes are ignored, which can only admit too few pods."""

    def __init__(self, kube: KubeApi, namespace: str) -> None:
        self._kube = kube
        self._left: dict[str, int] = {}  # in thousandths, by a quota's name for the resource
        for quota in kube.items(f"/api/v1/namespaces/{namespace}/resourcequotas", _ResourceQuota):
            for name, hard in quota.status.hard.items():
                left = hard - quota.status.used.get(name, 0)
                self._left[name] = min(left, self._left.get(name, left))

    def admit(self, pod: Pod, count: int) -> int:
        """Returns how many of `count` more pods like this one the quotas admit, and takes those from what is left."""
        if not self._left:
            return count
        usage = {name: amount for name, amount in self._usage_of(pod).items() if amount and name in self._left}
        admitted = max(min([count, *(self._left[name] // amount for name, amount in usage.items())]), 0)
        for name, amount in usage.items():
            self._left[name] -= admitted * amount
        return admitted

    def _usage_of(self, pod: Pod) -> Counter[str]:
        """Returns at least what the pod counts against quotas. Its shape has no limits, so the pod is read again."""
        usage = Counter({f"count/{PODS}": 1000})
        for resource, amount in pod.shape.request_items:
            usage[resource] = usage[f"requests.{resource}"] = amount if resource == "cpu" else amount * 1000
        query = {"fieldSelector": f"metadata.name={pod.name}"}
        for source in self._kube.items(f"/api/v1/namespaces/{pod.namespace}/pods", wire.Pod, query):
            spec = source.spec
            limits = [container.resources.limits for container in (*spec.containers, *spec.init_containers)]
            for quantities in (*limits, spec.overhead, spec.resources.limits if spec.resources else {}):
                usage.update({f"limits.{resource}": amount for resource, amount in quantities.items()})
        return usage
