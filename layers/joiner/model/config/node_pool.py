"""A NodePool, whichever dialect it was written in."""

from msgspec import Struct, field

from joiner.model.k8s.labels import CAPACITY_TYPE, DERIVED
from joiner.model.k8s.quantities import Resources
from joiner.model.k8s.requirements import Term
from joiner.model.k8s.taints import Taint


class Budget(Struct, frozen=True, omit_defaults=True):
    nodes: str  # a count, or a percentage
    reasons: tuple[str, ...] = ()  # empty means all
    schedule: str | None = None
    duration: float = 0


DEFAULT_BUDGETS = (Budget("10%"),)


class NodePool(Struct, frozen=True, omit_defaults=True):
    """Durations are in seconds, and None means never."""

    name: str
    node_class: str
    requirements: Term = ()
    min_values: dict[str, int] = {}
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    startup_taints: tuple[Taint, ...] = ()
    weight: int = 0
    limits: Resources = {}
    consolidation_policy: str = "WhenEmptyOrUnderutilized"
    consolidate_after: float | None = 0
    is_adaptive: bool = field(
        default=False, name="adapts"
    )  # consolidateAfter is unset, so a node that was bought back quickly lingers
    expire_after: float | None = None
    termination_grace_period: float | None = None
    budgets: tuple[Budget, ...] = DEFAULT_BUDGETS
    replicas: int | None = None  # of a static pool

    @property
    def min_values_per_launch(self) -> dict[str, int]:
        """How many values of each minValues label one CreateFleet call has to offer.

        A launch has one capacity type and one value of each custom label, so only one value of those is required.
        """
        return {key: least if key in DERIVED and key != CAPACITY_TYPE else 1 for key, least in self.min_values.items()}
