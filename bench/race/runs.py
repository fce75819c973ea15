"""The race's scenarios and contestants. A run is one contestant in one scenario, with one seed."""

import enum
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from bench.bench_pool import NARROW, WIDE

DAY_MINUTES = 30
BOOT_SECONDS = (2, 32, 12)  # of a node: the least, the most and the commonest


class RaceError(Exception):
    """The race cannot start, or a run has failed. The message is for the user."""


class Kind(enum.StrEnum):
    BATCH = "batch"
    DAY = "day"
    BURST = "burst"
    MIGRATION = "migration"


class Scenario(Struct, frozen=True):
    name: str
    kind: Kind
    workload: str
    pool: str

    @property
    def aliases(self) -> set[str]:
        """The words of ONLY that pick this scenario."""
        return {self.name, self.kind, *self.name.split("-")}


class Contestant(Struct, frozen=True):
    name: str
    is_tuned: bool = False
    placement: str | None = None  # Joiner's; Karpenter has none
    steers_scale_in: bool = False

    @property
    def is_joiner(self) -> bool:
        return self.placement is not None

    @property
    def plays_migration(self) -> bool:
        """The migration has both autoscalers in it, so it runs only once for each of Joiner's placements."""
        return self.is_joiner and not (self.is_tuned or self.steers_scale_in)


SCENARIOS = (
    *(
        Scenario(f"{workload}-{width}", Kind.BATCH, workload, pool)
        for workload in ("boutique", "microservices", "spread", "alibaba")
        for width, pool in (("wide", WIDE), ("narrow", NARROW))
    ),
    Scenario("day", Kind.DAY, "day", NARROW),
    Scenario("burst", Kind.BURST, "burst", NARROW),
    Scenario("migration", Kind.MIGRATION, "migration", NARROW),
)
CONTESTANTS = (
    Contestant("karpenter"),
    Contestant("joiner-bind", placement="bind"),
    Contestant("joiner-steered", placement="bind", steers_scale_in=True),
    Contestant("joiner", placement="scheduler"),
    Contestant("karpenter-tuned", is_tuned=True),
    Contestant("joiner-bind-tuned", is_tuned=True, placement="bind"),
    Contestant("joiner-steered-tuned", is_tuned=True, placement="bind", steers_scale_in=True),
    Contestant("joiner-tuned", is_tuned=True, placement="scheduler"),
)


class Run(Struct, frozen=True):
    scenario: Scenario
    contestant: Contestant
    seed: int
    scale: float = 1  # of every Deployment's replicas
    minutes: float = DAY_MINUTES

    @property
    def title(self) -> str:
        """The scenario's name, with any change of size, so that a small trial is never taken for the real race."""
        title = self.scenario.name
        if self.scenario.kind is Kind.DAY and self.minutes != DAY_MINUTES:
            title += f"-{self.minutes:g}min"
        if self.scale != 1:
            title += f"-x{self.scale:g}"
        return title

    @property
    def name(self) -> str:
        return f"{self.title}/seed-{self.seed}/{self.contestant.name}"


class Job(Struct, frozen=True):
    """A run, with the absolute paths that its process needs."""

    run: Run
    controller: str
    crds: str
    data: str
    results: str

    def file(self, suffix: str) -> Path:
        return Path(self.results, self.run.name + suffix)


def scenarios_named(words: Sequence[str]) -> list[Scenario]:
    """Returns the scenarios that any of the words picks, or all of them if there is no word."""
    known = {alias for scenario in SCENARIOS for alias in scenario.aliases}
    if unknown := [word for word in words if word not in known]:
        raise RaceError(f"ONLY: no scenario is called {unknown[0]!r}; there are {', '.join(sorted(known))}")
    return [scenario for scenario in SCENARIOS if not words or scenario.aliases.intersection(words)]


def contestants_named(words: Sequence[str]) -> list[Contestant]:
    known = [contestant.name for contestant in CONTESTANTS]
    if unknown := [word for word in words if word not in known]:
        raise RaceError(f"CONTESTANTS: none is called {unknown[0]!r}; there are {', '.join(known)}")
    return [contestant for contestant in CONTESTANTS if not words or contestant.name in words]


def every(
    scenarios: Sequence[Scenario], contestants: Sequence[Contestant], seeds: Sequence[int], scale: float, minutes: float
) -> list[Run]:
    """Returns the runs seed by seed, with rivals side by side, so that they meet the same load on the machine."""
    return [
        Run(scenario, contestant, seed, scale, minutes)
        for seed in seeds
        for scenario in scenarios
        for contestant in contestants
        if scenario.kind is not Kind.MIGRATION or contestant.plays_migration
    ]
