"""Adds to pods from files what admission would add on EKS.

That comes from their RuntimeClass and PriorityClass, and from the webhook of the VPC resource controller.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from joiner.kube import shapes, wire
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import POD_ENI, WINDOWS_ADDRESS
from joiner.model.k8s.requirements import Requirement, equal_to, satisfied

# Every cluster has these PriorityClasses, so the input need not.
_BUILT_IN_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}
_ONE = wire.Quantity(1000)


class Admission:
    """Applies the input's classes and SecurityGroupPolicies. A class name that the input lacks changes nothing."""

    def __init__(
        self,
        runtime_classes: Iterable[wire.RuntimeClass],
        priority_classes: Iterable[wire.PriorityClass],
        security_group_policies: Iterable[wire.SecurityGroupPolicy],
        service_accounts: Iterable[wire.ServiceAccount],
    ) -> None:
        self._security_group_policies = list(security_group_policies)
        self._account_labels = {
            (account.metadata.namespace or "default", account.metadata.name): account.metadata.labels
            for account in service_accounts
        }
        self._runtime_classes = {runtime.metadata.name: runtime for runtime in runtime_classes}
        self._priorities = _BUILT_IN_PRIORITIES | {
            priority.metadata.name: priority.value for priority in priority_classes
        }

    def admit_pod(self, pod: wire.Pod, namespace: str = "") -> wire.Pod:
        """Returns the pod with its priority, its RuntimeClass's settings, and the VPC resource that it takes.

        `namespace` is for a pod template, which names none.
        """
        priority = self._priorities.get(pod.spec.priority_class_name, pod.spec.priority)
        spec = replace(pod.spec, priority=priority)
        if runtime := self._runtime_classes.get(spec.runtime_class_name):
            spec = replace(
                spec,
                overhead=runtime.overhead.pod_fixed,
                node_selector=spec.node_selector | runtime.scheduling.node_selector,
                tolerations=(*spec.tolerations, *runtime.scheduling.tolerations),
            )
        pod = replace(pod, spec=spec)
        resource = self._vpc_resource(pod, namespace or pod.metadata.namespace or "default")
        if resource is None:
            return pod
        first, *others = spec.containers
        resources = replace(first.resources, requests=first.resources.requests | {resource: _ONE})
        return replace(pod, spec=replace(spec, containers=(replace(first, resources=resources), *others)))

    def admit_workload(self, workload: wire.Workload) -> wire.Workload:
        """Returns the workload with `admit_pod` applied to its pod template."""
        template = self.admit_pod(workload.spec.template, workload.metadata.namespace)
        return replace(workload, spec=replace(workload.spec, template=template))

    def _vpc_resource(self, pod: wire.Pod, namespace: str) -> str | None:
        """Returns the resource that the webhook would request for the pod, unless the pod has been through it."""
        spec = pod.spec
        requested = {name for each in spec.containers for name in (*each.resources.requests, *each.resources.limits)}
        is_admitted = pod.metadata.uid or spec.node_name or requested & {POD_ENI, WINDOWS_ADDRESS}
        if is_admitted or spec.host_network or not spec.containers:
            return None
        if _selects_windows(spec):
            return WINDOWS_ADDRESS
        account_labels = self._account_labels.get((namespace, spec.service_account_name or "default"), {})
        for policy in self._security_group_policies:
            pairs = (
                (policy.spec.pod_selector, pod.metadata.labels),
                (policy.spec.service_account_selector, account_labels),
            )
            matches = [satisfied(shapes.label_selector(selector), own) for selector, own in pairs if selector]
            if (policy.metadata.namespace or "default") == namespace and matches and all(matches):
                return POD_ENI
        return None


def _selects_windows(spec: wire.PodSpec) -> bool:
    on_windows = [Requirement(key, "In", ("windows",)) for key in (labels.OS, "beta.kubernetes.io/os")]
    terms = shapes.node_terms(equal_to(spec.node_selector), spec.affinity.node_affinity.required)
    return any(requirement in on_windows for term in terms for requirement in term)
