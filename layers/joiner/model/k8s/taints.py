"""Taints and tolerations."""

from collections.abc import Iterable, Sequence

from msgspec import Struct


class Taint(Struct, frozen=True, omit_defaults=True):
    """A taint on a Node. It prints as `kubectl taint` writes it."""

    key: str
    effect: str
    value: str = ""

    def same_as(self, other: "Taint") -> bool:
        """Whether the two taints have the same key and effect, which is how Kubernetes identifies a taint."""
        return (self.key, self.effect) == (other.key, other.effect)

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


class Toleration(Struct, frozen=True, order=True, omit_defaults=True):
    """A pod's toleration. An empty key or effect matches every key or effect."""

    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and (self.operator == "Exists" or self.value == taint.value)
        )


UNREGISTERED = Taint("karpenter.sh/unregistered", "NoExecute")  # on a new node, until Joiner has labelled it
DISRUPTED = Taint("karpenter.sh/disrupted", "NoSchedule")  # on a node that Joiner is about to drain
CORDONED = Taint("node.kubernetes.io/unschedulable", "NoSchedule")  # what `kubectl cordon` results in

# The keys of the taints that a node has for a moment while it boots.
BOOT_TAINT_KEYS = frozenset(
    {
        UNREGISTERED.key,
        "node.kubernetes.io/not-ready",
        "node.kubernetes.io/unreachable",
        "node.cloudprovider.kubernetes.io/uninitialized",
    }
)

_ISTIO_NOT_READY = "cni.istio.io/not-ready"
_AGENT_NOT_READY_SUFFIX = "/agent-not-ready"  # Cilium's, and those of the EBS, EFS, FSx and S3 CSI drivers
_READINESS_PREFIX = "readiness.k8s.io/"  # the Node Readiness Controller's


def is_passing(taint: Taint) -> bool:
    """Whether an agent is known to lift this taint once it runs on the node, so that no pool needs to declare it."""
    key = taint.key
    is_known = key == _ISTIO_NOT_READY or key.endswith(_AGENT_NOT_READY_SUFFIX) or key.startswith(_READINESS_PREFIX)
    return is_known and taint.effect != "PreferNoSchedule"


def first_untolerated(taints: Iterable[Taint], tolerations: Sequence[Toleration]) -> Taint | None:
    """Returns the first taint that keeps a pod with these tolerations off a node. PreferNoSchedule never does."""
    for taint in taints:
        if taint.effect == "PreferNoSchedule":
            continue
        if not any(toleration.tolerates(taint) for toleration in tolerations):
            return taint
    return None
