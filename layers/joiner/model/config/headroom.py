"""Headroom: spare capacity, which is represented by placeholder pods that exist only in plans."""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from joiner.model.config.policies import Window
from joiner.model.k8s import labels
from joiner.model.k8s.pods import PLACEHOLDER_KIND, Pod, PodShape
from joiner.model.k8s.quantities import PODS, Resources, divide_rounding_up
from joiner.model.k8s.requirements import equal_to
from joiner.model.k8s.taints import Taint, Toleration
from joiner.model.k8s.topology import PodSelector

MAX_PLACEHOLDERS = 10_000  # for each buffer in the files, and for all live buffers together
_LABEL = "joiner.dev/headroom"
_LOWEST_PRIORITY = -(2**31) - 1  # below that of any real pod, whose priority is a 32-bit integer


class PodTemplate(Struct, frozen=True):
    """The pod that a CapacityBuffer keeps room for: that of a PodTemplate object, or of a workload's template."""

    shape: PodShape
    labels: dict[str, str] = {}
    replicas: int = 0  # of the workload, for a buffer that is sized as a percentage


class CapacityBuffer(Struct, frozen=True, omit_defaults=True):
    """A request for headroom: a Karpenter CapacityBuffer, or one entry of a pool's `headroom` in the Cluster."""

    namespace: str
    name: str
    replicas: int | None = None  # the number of pods to keep room for
    percent: int | None = None  # the same, as a percentage of the workload's replicas
    limits: Resources = {}  # on the placeholders' total requests
    window: Window | None = None  # when the buffer applies; None means always
    pool: str = ""  # set for a pool's `headroom`
    template: PodTemplate | None = None  # set if the manifests hold the template
    source: tuple[str, str] = ("", "")  # otherwise, the kind and name of the object in `namespace` to read it from
    is_live: bool = False  # whether it comes from the cluster, and not from Joiner's files

    @property
    def source_key(self) -> str:
        """The key of the source object in `Snapshot.pod_templates`: "namespace/kind/name"."""
        return "/".join((self.namespace, *self.source))

    def resolve_template(self, cluster_templates: Mapping[str, PodTemplate]) -> PodTemplate | None:
        """Returns the buffer's template from the manifests, or else from the templates read from the cluster."""
        return self.template or cluster_templates.get(self.source_key)

    def count(self, template: PodTemplate, now: float) -> int:
        """Returns how many placeholder pods the buffer asks for now.

        That is the larger of `replicas` and `percent`, capped by `limits`. With only limits, it is as many as fit.
        """
        if self.window and not self.window.is_open(now):
            return 0
        sizes = []
        if self.replicas is not None:
            sizes.append(self.replicas)
        if self.percent is not None:
            sizes.append(divide_rounding_up(template.replicas * self.percent, 100))
        requests = template.shape.requests
        caps = [limit // requests[resource] for resource, limit in self.limits.items() if requests.get(resource)]
        wanted = max(sizes) if sizes else min(caps, default=0)
        return min(wanted, *caps, MAX_PLACEHOLDERS)


def shape_for_pool(pool: str, requests: Resources, taints: tuple[Taint, ...] = ()) -> PodShape:
    """Returns the shape of a pod with these requests that selects the pool and tolerates these taints."""
    tolerations = tuple(sorted(Toleration(taint.key, "Exists") for taint in taints))
    request_items = tuple(sorted((resource, amount) for resource, amount in (requests | {PODS: 1}).items() if amount))
    return PodShape(request_items, (equal_to({labels.NODE_POOL: pool}),), tolerations)


def placeholders(namespace: str, name: str, template: PodTemplate, count: int) -> Iterator[Pod]:
    """Yields the placeholder pods of the buffer with this namespace and name.

    They have none of the template's labels, so no real pod's topology spread, affinity or PodDisruptionBudget counts
    them.
    """
    placeholder_labels = {_LABEL: name}
    siblings = PodSelector(equal_to(placeholder_labels), (namespace,))
    shape = _placeholder_shape(template, namespace, siblings)
    for index in range(count):
        yield Pod(
            namespace,
            f"headroom:{name}-{index}",  # no real pod's name can have a colon
            shape,
            labels=placeholder_labels,
            owner_kind=PLACEHOLDER_KIND,
            owner_name=name,
            priority=_LOWEST_PRIORITY,
            unschedulable=True,
        )


def _placeholder_shape(template: PodTemplate, namespace: str, siblings: PodSelector) -> PodShape:
    """Returns the template's shape, with its rules about its own replicas applied to the buffer's placeholders.

    Such an anti-affinity term is repeated for the placeholders, so that they avoid both each other and the real pods.
    Such a spread constraint counts the placeholders in place of the real pods.
    """

    def selects_template(selector: PodSelector) -> bool:
        return selector.matches(namespace, template.labels, {})

    shape = template.shape
    sibling_terms = [
        replace(term, selector=siblings) for term in shape.anti_affinity if selects_template(term.selector)
    ]
    spreads = [
        replace(spread, selector=siblings) if selects_template(spread.selector) else spread for spread in shape.spreads
    ]
    return replace(shape, anti_affinity=(*shape.anti_affinity, *sibling_terms), spreads=tuple(spreads))
