"""What the API server would add to a pod from its RuntimeClass and PriorityClass, for pods that come from files."""

from collections.abc import Iterable

from msgspec.structs import replace

from joiner.kube import wire

_BUILT_IN_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


class Admission:
    def __init__(self, runtimes: Iterable[wire.RuntimeClass], priorities: Iterable[wire.PriorityClass]) -> None:
        self._runtimes = {each.metadata.name: each for each in runtimes}
        self._priorities = _BUILT_IN_PRIORITIES | {each.metadata.name: each.value for each in priorities}

    def pod(self, source: wire.Pod) -> wire.Pod:
        spec = replace(
            source.spec, priority=self._priorities.get(source.spec.priority_class_name, source.spec.priority)
        )
        if runtime := self._runtimes.get(spec.runtime_class_name):
            spec = replace(
                spec,
                overhead=runtime.overhead.pod_fixed,
                node_selector=spec.node_selector | runtime.scheduling.node_selector,
                tolerations=(*spec.tolerations, *runtime.scheduling.tolerations),
            )
        return replace(source, spec=spec)

    def workload(self, source: wire.Workload) -> wire.Workload:
        return replace(source, spec=replace(source.spec, template=self.pod(source.spec.template)))
