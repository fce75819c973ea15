"""Adds to pods from files what the API server's admission would add from their RuntimeClass and PriorityClass."""

from collections.abc import Iterable

from msgspec.structs import replace

from joiner.kube import wire

# Every cluster has these PriorityClasses, so the input need not.
_BUILT_IN_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


class Admission:
    """Applies the input's RuntimeClasses and PriorityClasses. A class name that the input lacks changes nothing."""

    def __init__(
        self, runtime_classes: Iterable[wire.RuntimeClass], priority_classes: Iterable[wire.PriorityClass]
    ) -> None:
        self._runtime_classes = {runtime.metadata.name: runtime for runtime in runtime_classes}
        self._priorities = _BUILT_IN_PRIORITIES | {
            priority.metadata.name: priority.value for priority in priority_classes
        }

    def admit_pod(self, pod: wire.Pod) -> wire.Pod:
        """Returns the pod with its priority, and with its RuntimeClass's overhead, node selector and tolerations."""
        priority = self._priorities.get(pod.spec.priority_class_name, pod.spec.priority)
        spec = replace(pod.spec, priority=priority)
        if runtime := self._runtime_classes.get(spec.runtime_class_name):
            spec = replace(
                spec,
                overhead=runtime.overhead.pod_fixed,
                node_selector=spec.node_selector | runtime.scheduling.node_selector,
                tolerations=(*spec.tolerations, *runtime.scheduling.tolerations),
            )
        return replace(pod, spec=spec)

    def admit_workload(self, workload: wire.Workload) -> wire.Workload:
        """Returns the workload with `admit_pod` applied to its pod template."""
        return replace(workload, spec=replace(workload.spec, template=self.admit_pod(workload.spec.template)))
