"""What the last pass made of each node and each pending pod, for `joiner explain`."""

from msgspec import Struct

from joiner.model.ec2.catalog import Offering


class Explanation(Struct, frozen=True):
    node: str
    instance_id: str
    pool: str
    offering: Offering | None
    goes: bool
    code: str  # a Reason if it goes, and otherwise a Hold
    reason: str
    is_shadow: bool = False  # so that it says only what Joiner would do


class PolicyStatus(Struct, frozen=True):
    """Where one of the Cluster's policies stands."""

    setting: str
    pool: str | None
    state: str


class Explanations(Struct, frozen=True):
    at: float
    nodes: tuple[Explanation, ...]
    released: bool = False  # whether an uninstall has taken Joiner's marks off the nodes
    policies: tuple[PolicyStatus, ...] = ()
    format: int = 1


class PodExplanation(Struct, frozen=True):
    pod: str
    code: str  # an Obstacle, Launching or Fits
    reason: str
    pools: dict[str, str] = {}


class PodExplanations(Struct, frozen=True):
    at: float
    pods: tuple[PodExplanation, ...]
    format: int = 1
