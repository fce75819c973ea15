"""Taints and tolerations."""

from collections.abc import Iterable, Sequence

from msgspec import Struct


class Taint(Struct, frozen=True, omit_defaults=True):
    key: str
    effect: str
    value: str = ""

    def same_as(self, other: "Taint") -> bool:
        """Kubernetes identifies a taint by key and effect."""
        return (self.key, self.effect) == (other.key, other.effect)

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


class Toleration(Struct, frozen=True, order=True, omit_defaults=True):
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


UNREGISTERED = Taint("karpenter.sh/unregistered", "NoExecute")
DISRUPTED = Taint("karpenter.sh/disrupted", "NoSchedule")
CORDONED = Taint("node.kubernetes.io/unschedulable", "NoSchedule")

# Keys of taints that every node wears for a moment while it boots.
BOOTING = frozenset(
    {
        UNREGISTERED.key,
        "node.kubernetes.io/not-ready",
        "node.kubernetes.io/unreachable",
        "node.cloudprovider.kubernetes.io/uninitialized",
    }
)


def first_untolerated(taints: Iterable[Taint], tolerations: Sequence[Toleration]) -> Taint | None:
    for taint in taints:
        if taint.effect != "PreferNoSchedule" and not any(each.tolerates(taint) for each in tolerations):
            return taint
    return None
