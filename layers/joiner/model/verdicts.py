"""What the last pass made of each node, for `joiner explain`."""

from msgspec import Struct

from joiner.model.catalog import Offering


class Verdict(Struct, frozen=True):
    node: str
    instance_id: str
    pool: str
    offering: Offering | None
    goes: bool
    code: str  # a Reason if it goes, and otherwise a Hold
    reason: str


class Verdicts(Struct, frozen=True):
    at: float
    nodes: tuple[Verdict, ...]
    format: int = 1
