"""Shows a simulation's report as terminal tables, and as a self-contained HTML page."""

import importlib.resources
from collections import Counter
from pathlib import Path

import jinja2
from rich.console import Console

from joiner_cli.deployed import CommandError
from joiner_cli.simulation import charts
from joiner_cli.simulation.engine import Result
from joiner_cli.simulation.report import Json
from joiner_cli.tables import table

_MAX_ROWS = 10
_TYPE_COLUMNS = ("Type", "Capacity", "Nodes", "Node-hours", "$")


def print_tables(report: Json, console: Console) -> None:
    """Prints the figures, the instance types that cost most, why nodes stayed, and the pods that could get no node."""
    price_note = ", at illustrative prices" if report["illustrativePrices"] else ""
    console.print(table(f"{_span(report)}{price_note}", ("Measure", "Total", ""), _figures(report)))
    unschedulable = [(row["group"], str(row["pods"]), row["code"], row["reason"]) for row in report["unschedulable"]]
    for title, columns, rows in (
        ("Instance types", _TYPE_COLUMNS, _type_rows(report)),
        ("Why nodes stayed (docs/commands.md explains the codes)", ("Keep code", "Node-hours"), _kept_rows(report)),
        ("Pods that could get no node", ("Group", "Count", "Code", "Reason"), unschedulable),
    ):
        if rows:
            console.print("", table(title, columns, rows[:_MAX_ROWS]))
        if len(rows) > _MAX_ROWS:
            console.print(f"and {len(rows) - _MAX_ROWS} more, in -o json")


def write_page(report: Json, result: Result, path: Path) -> None:
    """Writes the report as an HTML page with charts. Raises CommandError if the file cannot be written."""
    template = (importlib.resources.files("joiner_cli.simulation") / "page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(template).render(
        **report,
        span=_span(report),
        figures=_figures(report),
        charts=charts.charts_of(report, result),
        time_marks=charts.time_marks(report),
        type_columns=_TYPE_COLUMNS,
        type_rows=_type_rows(report)[:_MAX_ROWS],
        kept_rows=_kept_rows(report)[:_MAX_ROWS],
        most_evicted=list(report["evictionsByGroup"].items())[:_MAX_ROWS],
    )
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}; give --html another path") from None


def _span(report: Json) -> str:
    seconds = report["until"] - report["from"]
    pods = round(report["podDays"] * 86400 / seconds)
    return f"{charts.duration(seconds)} of {pods:,} pod{'' if pods == 1 else 's'} on average"


def _figures(report: Json) -> list[tuple[str, str, str]]:
    """Returns each measure's name, its total, and the total put in proportion."""
    cost, bound, pod_days = report["cost"], report["lowerBound"], report["podDays"]
    nodes, pending = report["nodes"], report["pendingPodSeconds"]
    node_seconds = sum(node["until"] - node["from"] for node in nodes)
    gap = f"{abs(cost / bound - 1):.1%} {'over' if cost >= bound else 'under'} the bound" if bound else ""
    eviction_rate = f"{report['evictions'] / pod_days:,.2f} a pod-day" if pod_days else ""
    seconds, speed = report["until"] - report["from"], report["meanCpuSpeed"]
    return [
        ("Cost", f"${_rounded(cost, 2)}", gap),
        ("Lower bound", f"${_rounded(bound, 2)}", ""),
        ("Evictions", f"{report['evictions']:,}", eviction_rate),
        ("Pending pod-seconds", f"{pending:,}", f"{_rounded(pending / seconds, 1)} pods at a time"),
        ("Nodes launched", f"{len(nodes):,}", f"{node_seconds / seconds:,.1f} at a time"),
        *([("Mean CPU speed", f"{speed:.2f}", "with c7i as 1")] if speed else []),
    ]


def _rounded(number: float, decimals: int) -> str:
    """Returns a number with these decimals, or with two more where it would otherwise show under two digits."""
    is_small = 0 < number < 10 ** (1 - decimals)
    return f"{number:,.{decimals + 2 if is_small else decimals}f}"


def _kept_rows(report: Json) -> list[tuple[str, str]]:
    return [(code, _rounded(hours, 1)) for code, hours in report["keptNodeHours"].items()]


def _type_rows(report: Json) -> list[tuple[str, ...]]:
    """Returns a row of _TYPE_COLUMNS for each instance type and capacity type, the costliest first."""
    counts: Counter[tuple[str, str]] = Counter()
    hours: dict[tuple[str, str], float] = {}
    costs: dict[tuple[str, str], float] = {}
    for node in report["nodes"]:
        key = (node["instanceType"], node["capacityType"])
        node_hours = (node["until"] - node["from"]) / 3600
        counts[key] += 1
        hours[key] = hours.get(key, 0) + node_hours
        costs[key] = costs.get(key, 0) + node_hours * node["hourlyPrice"]
    costliest_first = sorted(costs, key=lambda key: -costs[key])
    return [(*key, f"{counts[key]:,}", _rounded(hours[key], 1), _rounded(costs[key], 2)) for key in costliest_first]
