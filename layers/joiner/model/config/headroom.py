"""Spare capacity, as pods that exist only in plans."""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from joiner.model.config.policies import Window
from joiner.model.k8s import labels
from joiner.model.k8s.pods import PLACEHOLDER, Pod, PodShape
from joiner.model.k8s.quantities import PODS, Resources
from joiner.model.k8s.requirements import equal_to
from joiner.model.k8s.taints import Taint, Toleration
from joiner.model.k8s.topology import PodSelector

MAX_PLACEHOLDERS = 10_000  # of one buffer
_LABEL = "joiner.dev/headroom"
_LOWEST_PRIORITY = -(2**31) - 1


class PodTemplate(Struct, frozen=True):
    """The pods of a PodTemplate, or of a workload."""

    shape: PodShape
    labels: dict[str, str] = {}
    replicas: int = 0


class CapacityBuffer(Struct, frozen=True, omit_defaults=True):
    """A CapacityBuffer, or one entry of a pool's headroom."""

    namespace: str
    name: str
    replicas: int | None = None
    percent: int | None = None
    limits: Resources = {}
    window: Window | None = None
    pool: str = ""
    template: PodTemplate | None = None  # where the manifests have it
    source: tuple[str, str] = ("", "")  # otherwise, the kind and name of an object in its namespace

    @property
    def source_key(self) -> str:
        return "/".join((self.namespace, *self.source))

    def template_in(self, read: Mapping[str, PodTemplate]) -> PodTemplate | None:
        return self.template or read.get(self.source_key)

    def count(self, template: PodTemplate, now: float) -> int:
        if self.window and not self.window.is_open(now):
            return 0
        wishes = [self.replicas, None if self.percent is None else -(-template.replicas * self.percent // 100)]
        caps = [most // need for name, most in self.limits.items() if (need := template.shape.requests.get(name))]
        wanted = max((each for each in wishes if each is not None), default=min(caps, default=0))
        return min(wanted, *caps, MAX_PLACEHOLDERS)


def shape_in(pool: str, requests: Resources, taints: tuple[Taint, ...] = ()) -> PodShape:
    tolerations = tuple(sorted(Toleration(each.key, "Exists") for each in taints))
    needs = tuple(sorted(each for each in (requests | {PODS: 1}).items() if each[1]))
    return PodShape(needs, (equal_to({labels.NODE_POOL: pool}),), tolerations)


def placeholders(namespace: str, name: str, template: PodTemplate, count: int) -> Iterator[Pod]:
    """They bear none of the template's labels, so that no real pod's spread, affinity or budget counts them."""
    own = {_LABEL: name}
    shape = _among_themselves(template, namespace, PodSelector(equal_to(own), (namespace,)))
    for index in range(count):
        yield Pod(
            namespace,
            f"headroom:{name}-{index}",  # which no real pod can be called
            shape,
            labels=own,
            owner_kind=PLACEHOLDER,
            owner_name=name,
            priority=_LOWEST_PRIORITY,
            unschedulable=True,
        )


def _among_themselves(template: PodTemplate, namespace: str, own: PodSelector) -> PodShape:
    def is_about_itself(selector: PodSelector) -> bool:
        return selector.matches(namespace, template.labels, {})

    shape = template.shape
    apart = (replace(each, selector=own) for each in shape.anti_affinity if is_about_itself(each.selector))
    spreads = (replace(each, selector=own) if is_about_itself(each.selector) else each for each in shape.spreads)
    return replace(shape, anti_affinity=(*shape.anti_affinity, *apart), spreads=tuple(spreads))
