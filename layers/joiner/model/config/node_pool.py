"""A NodePool, in one form for all the versions of Karpenter's API that it can be written in."""

from msgspec import Struct, field

from joiner.model.k8s.labels import CAPACITY_TYPE, DERIVED
from joiner.model.k8s.quantities import Resources
from joiner.model.k8s.requirements import Term
from joiner.model.k8s.taints import Taint


class DisruptionBudget(Struct, frozen=True, omit_defaults=True):
    """One of a NodePool's disruption budgets."""

    nodes: str  # how many nodes may be disrupted at once: a count, or a percentage
    reasons: tuple[str, ...] = ()  # the disruption reasons that it limits; empty means DEFAULT_BUDGET_REASONS
    schedule: str | None = None  # a cron expression for when it becomes active; None means that it always is
    duration: float = 0  # how many seconds it then stays active


DEFAULT_BUDGETS = (DisruptionBudget("10%"),)  # as in Karpenter
# A budget limits repair only if it names Unhealthy, so that a freeze on planned disruption keeps no dead node.
DEFAULT_BUDGET_REASONS = ("Empty", "Underutilized", "Drifted")


class NodePool(Struct, frozen=True, omit_defaults=True):
    """A Karpenter NodePool. Durations are in seconds, and None means never."""

    name: str
    node_class: str
    requirements: Term = ()
    min_values: dict[str, int] = {}  # the minValues of its requirements, by label
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    startup_taints: tuple[Taint, ...] = ()
    weight: int = 0
    limits: Resources = {}
    consolidation_policy: str = "WhenEmptyOrUnderutilized"
    consolidate_after: float | None = 0
    # Whether consolidateAfter is unset. A node that is launched soon after a similar one was removed then waits longer
    # before it is consolidated; see `NodeClaim.adaptive_consolidate_after`.
    is_adaptive: bool = field(default=False, name="adapts")
    expire_after: float | None = None
    termination_grace_period: float | None = None
    budgets: tuple[DisruptionBudget, ...] = DEFAULT_BUDGETS
    replicas: int | None = None  # the size of a static pool; None for a pool that follows demand

    @property
    def min_values_per_launch(self) -> dict[str, int]:
        """How many values of each minValues label one CreateFleet call has to offer.

        A launch has one capacity type and one value of each custom label, so only one value of those is required.
        """
        return {key: least if key in DERIVED and key != CAPACITY_TYPE else 1 for key, least in self.min_values.items()}
