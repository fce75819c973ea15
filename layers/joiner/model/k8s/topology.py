"""Rules about where a pod runs relative to other pods."""

from collections.abc import Mapping

from msgspec import Struct

from joiner.model.k8s.requirements import Term, satisfied

Namespaces = Mapping[str, Mapping[str, str]]  # each one's labels
_NAME_LABEL = "kubernetes.io/metadata.name"


class PodSelector(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    labels: Term | None  # None selects no pod
    namespaces: tuple[str, ...] = ()
    namespace_labels: Term | None = None  # selects further namespaces

    def matches(self, namespace: str, labels: Mapping[str, str], namespaces: Namespaces) -> bool:
        return self.looks_in(namespace, namespaces) and self.labels is not None and satisfied(self.labels, labels)

    def looks_in(self, namespace: str, namespaces: Namespaces) -> bool:
        if namespace in self.namespaces or self.namespace_labels is None:
            return namespace in self.namespaces
        return satisfied(self.namespace_labels, {**namespaces.get(namespace, {}), _NAME_LABEL: namespace})


class PodTerm(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """One term of pod affinity or anti-affinity. A domain is the nodes that share a value of `key`."""

    key: str
    selector: PodSelector
    weight: int = 0  # 0 where it is required


class Spread(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    key: str
    selector: PodSelector
    max_skew: int
    min_domains: int = 1
    honors_affinity: bool = True  # whether only the nodes that the pod selects count
    honors_taints: bool = False  # whether only the nodes that it tolerates count
    required: bool = True
