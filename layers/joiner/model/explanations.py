"""What the last pass made of each node and each pending pod, for `joiner explain`."""

from msgspec import Struct

from joiner.model.ec2.catalog import Offering


class Verdict(Struct, frozen=True):
    node: str
    instance_id: str
    pool: str
    offering: Offering | None
    goes: bool
    code: str  # a Reason if it goes, and otherwise a Hold
    reason: str
    is_shadow: bool = False  # so that it says only what Joiner would do


class Standing(Struct, frozen=True):
    """Where one of the Cluster's policies stands."""

    setting: str
    pool: str | None
    state: str


class Verdicts(Struct, frozen=True):
    at: float
    nodes: tuple[Verdict, ...]
    released: bool = False  # whether an uninstall has taken Joiner's marks off the nodes
    policies: tuple[Standing, ...] = ()
    format: int = 1


class PodVerdict(Struct, frozen=True):
    pod: str
    code: str  # an Obstacle, Launching or Fits
    reason: str
    pools: dict[str, str] = {}


class PodVerdicts(Struct, frozen=True):
    at: float
    pods: tuple[PodVerdict, ...]
    format: int = 1
