"""The race's results as Markdown tables. Each figure is the median over the seeds."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from bench.race.measures import Result
from bench.race.runs import Kind
from bench.results import Row, as_markdown, percent_over

# For each kind of scenario, the phases whose costs are compared with Karpenter's, by column.
_COMPARED = {
    Kind.BATCH: {"At rest against Karpenter, %": "at_rest", "At 60% against Karpenter, %": "scaled_down"},
    Kind.DAY: {"Against Karpenter, %": "day"},
    Kind.BURST: {"Against Karpenter, %": "first_fleet"},
    Kind.MIGRATION: {},
}


def tables(results: Sequence[Result]) -> str:
    sections = []
    for kind in Kind:
        if own := [result for result in results if result.run.scenario.kind is kind]:
            sections.append(f"## {kind}\n\n{as_markdown(rows(own))}")
    return "\n\n".join(sections)


def rows(results: Sequence[Result]) -> list[Row]:
    """Returns a row for each scenario and contestant. All the results are of one kind of scenario."""
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.run.title, result.run.contestant.name].append(result)
    table = []
    for (title, contestant), group in groups.items():
        row: Row = {"Scenario": title, "Contestant": contestant, "Seeds": len(group)}
        row |= _medians(_figures(result) | _against_karpenter(result, results) for result in group)
        if restless := sum(any(phase.is_cut_short for phase in each.phases.values()) for each in group):
            row["Runs not at rest"] = restless
        if failures := sum(len(each.failures) for each in group):
            row["Failed invocations and boots"] = failures
        table.append(row)
    return table


def _figures(result: Result) -> dict[str, float | None]:
    phases, kind = result.phases, result.run.scenario.kind
    if kind is Kind.MIGRATION:
        return {
            "Nodes adopted": sum(phases["adoption"].nodes.values()),
            "Evictions in adoption": phases["adoption"].evictions,
            "Hand-back, s": phases["hand_back"].seconds,
            "Evictions in hand-back": phases["hand_back"].evictions,
            "Pending pod-seconds in hand-back": phases["hand_back"].pending_pod_seconds,
        }
    first_cost, planned = phases["first_fleet"].hourly_cost, result.planned_hourly_cost
    figures = {
        "First fleet, $/h": first_cost,
        "Over Joiner's plan, %": percent_over(first_cost, planned) if planned else None,
    }
    if kind is Kind.DAY:
        counted = [phases["day"]]
        figures["The day, $"] = phases["day"].dollars
    elif kind is Kind.BURST:
        counted = [phases["first_fleet"]]
        figures["Last launch, s"] = max(each.launched_at for each in result.instances)
        figures["Last pod bound, s"] = phases["first_fleet"].last_binding
    else:
        counted = list(phases.values())
        figures["At rest, $/h"] = phases["at_rest"].hourly_cost
        figures["At 60%, $/h"] = phases["scaled_down"].hourly_cost
    figures["Evictions"] = sum(phase.evictions for phase in counted)
    figures["Pending pod-seconds"] = sum(phase.pending_pod_seconds for phase in counted)
    return figures


def _against_karpenter(result: Result, results: Sequence[Result]) -> dict[str, float | None]:
    """Compares a run of Joiner's with Karpenter's on the same manifests and seed, if there is one."""

    def conditions(of: Result) -> tuple[str, int, bool]:
        return of.run.title, of.run.seed, of.run.contestant.is_tuned

    def cost(of: Result, phase: str) -> float:
        return of.phases[phase].dollars if of.run.scenario.kind is Kind.DAY else of.phases[phase].hourly_cost

    rivals = [each for each in results if not each.run.contestant.is_joiner and conditions(each) == conditions(result)]
    if not (rivals and result.run.contestant.is_joiner):
        return {}
    compared = _COMPARED[result.run.scenario.kind]
    return {column: percent_over(cost(result, phase), cost(rivals[0], phase)) for column, phase in compared.items()}


def _medians(figures_of_runs: Iterable[dict[str, float | None]]) -> Row:
    values: dict[str, list[float]] = defaultdict(list)
    for figures in figures_of_runs:
        for column, value in figures.items():
            values[column] += [] if value is None else [value]
    return {column: statistics.median(each) if each else "" for column, each in values.items()}
