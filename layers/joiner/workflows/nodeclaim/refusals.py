"""Counting the launches that EC2 refuses during one pass, so that the pass's next plan looks elsewhere."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from joiner.model.ec2.catalog import RESERVED

_MAX_REFUSED_PLANS = 16
_TRIES_PER_SOURCE = 2  # a wide pool has too many offerings to ask for them all while pods wait


class CapacitySource(NamedTuple):
    """Where a launch asks for capacity."""

    pool: str
    capacity_type: str


class Refusals:
    """The refusals of one pass."""

    def __init__(self) -> None:
        self.refused_plans = 0
        self._counts = Counter[CapacitySource]()

    def add(self, sources: Iterable[CapacitySource]) -> None:
        """Records where the launches of one plan were refused."""
        self.refused_plans += 1
        self._counts.update(sources)

    @property
    def may_plan_again(self) -> bool:
        return self.refused_plans < _MAX_REFUSED_PLANS

    @property
    def to_avoid(self) -> list[CapacitySource]:
        """The sources that have had their tries. Reserved capacity is never avoided, so each reservation is tried."""
        return [
            source
            for source, count in self._counts.items()
            if count >= _TRIES_PER_SOURCE and source.capacity_type != RESERVED
        ]
