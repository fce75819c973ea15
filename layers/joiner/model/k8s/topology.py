"""Pod affinity, pod anti-affinity and topology spread: the rules about where a pod runs relative to other pods."""

from collections.abc import Mapping

from msgspec import Struct

from joiner.model.k8s.requirements import Term, satisfied

Namespaces = Mapping[str, Mapping[str, str]]  # the labels of each namespace, by its name
_NAME_LABEL = "kubernetes.io/metadata.name"  # the API server gives every namespace this label


class PodSelector(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """The pods that an affinity term or a topology spread constraint counts."""

    labels: Term | None  # its labelSelector; None selects no pod
    namespaces: tuple[str, ...] = ()
    namespace_labels: Term | None = None  # its namespaceSelector, which adds to `namespaces`

    def matches(self, namespace: str, labels: Mapping[str, str], namespaces: Namespaces) -> bool:
        """Whether a pod in this namespace and with these labels is selected."""
        return (
            self.covers_namespace(namespace, namespaces) and self.labels is not None and satisfied(self.labels, labels)
        )

    def covers_namespace(self, namespace: str, namespaces: Namespaces) -> bool:
        """Whether the selector covers this namespace, by its name or by its labels."""
        if namespace in self.namespaces:
            return True
        if self.namespace_labels is None:
            return False
        return satisfied(self.namespace_labels, {**namespaces.get(namespace, {}), _NAME_LABEL: namespace})


class PodAffinityTerm(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """A PodAffinityTerm, of pod affinity or anti-affinity."""

    key: str  # topologyKey: the nodes that share a value of this label are one topology domain
    selector: PodSelector
    weight: int = 0  # of a preferred term; 0 means that the term is required


class TopologySpread(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """A TopologySpreadConstraint."""

    key: str  # topologyKey
    selector: PodSelector
    max_skew: int
    min_domains: int = 1
    honors_affinity: bool = True  # nodeAffinityPolicy is Honor: only the nodes that the pod selects count
    honors_taints: bool = False  # nodeTaintsPolicy is Honor: only the nodes whose taints it tolerates count
    required: bool = True  # whenUnsatisfiable is DoNotSchedule
