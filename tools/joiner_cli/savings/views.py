"""The savings report as tables, and as one page that needs nothing else."""

import importlib.resources
from pathlib import Path

import jinja2
from rich.console import Console

from joiner_cli.deployed import CommandError
from joiner_cli.plan_report import table
from joiner_cli.savings.report import HOURS_A_MONTH, Json, used_share

_LISTED = 15
_RULES = {"podAntiAffinity": "its pods must be on different nodes", "hostPort": "its pods share a host port"}


def print_tables(report: Json, console: Console) -> None:
    costs = [
        (title, "" if nodes is None else str(nodes), f"{cost:.4f}", f"{cost * HOURS_A_MONTH:,.0f}")
        for title, nodes, cost in _costs(report)
    ]
    marked = ", at illustrative prices" * report["illustrativePrices"]
    console.print(f"Cluster: {report['cluster']}", markup=False, soft_wrap=True)
    console.print(table(f"Cost{marked}", ("Fleet", "Nodes", "$/h", "$ a month"), costs), "")
    blockers = [
        (each["code"], str(len(each["nodes"])), f"{each['idleHourlyCost']:.4f}", each["reason"])
        for each in report["blockers"]
    ]
    rules = [(each["workload"], str(each["nodes"]), _RULES[each["rule"]]) for each in report["rules"]]
    for title, columns, rows in (
        ("What holds nodes", ("Code", "Nodes", "Idle $/h", "Reason"), blockers),
        ("Workloads that need a node for each pod", ("Workload", "Nodes", "Reason"), rules),
    ):
        if rows:
            more = f"and {len(rows) - _LISTED} more, in -o json\n" if len(rows) > _LISTED else ""
            console.print(table(title, columns, rows[:_LISTED]), more)
    console.print(headline(report), markup=False, soft_wrap=True)


def headline(report: Json) -> str:
    if (saving := report["monthlySaving"]) <= 0:
        return "Joiner would not make this fleet cheaper, as it is now."
    share = saving / HOURS_A_MONTH / report["hourlyCost"]["now"]
    return f"Joiner would save ${saving:,.0f} a month ({share:.0%}), by moving {report['podsMoved']:,} pod(s)."


def write_page(report: Json, path: Path) -> None:
    source = (importlib.resources.files("joiner_cli.savings") / "page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    everything = [*report["before"], *report["after"]]
    page = environment.from_string(source).render(
        **report,
        headline=headline(report),
        costs=_costs(report),
        hours=HOURS_A_MONTH,
        dearest=max([1e-9, *(each["hourlyPrice"] for each in everything)]),
        used_share=used_share,
        rule_texts=_RULES,
    )
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}; give --html another path") from None


def _costs(report: Json) -> list[tuple[str, int | None, float]]:
    cost = report["hourlyCost"]
    return [
        ("Now", len(report["before"]), cost["now"]),
        ("With Joiner", len(report["after"]), cost["joiner"]),
        ("Lower bound", None, cost["lowerBound"]),
    ]
