"""Shows the savings report as terminal tables, and as a self-contained HTML page."""

import importlib.resources
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import jinja2
from rich.console import Console

from joiner_cli.cpu_speeds import describe_slowdown
from joiner_cli.deployed import CommandError
from joiner_cli.savings.causes import TITLES
from joiner_cli.savings.report import HOURS_A_MONTH, Json, used_share
from joiner_cli.tables import table

_MAX_ROWS = 15
_RULE_TEXTS = {"podAntiAffinity": "its pods must be on different nodes", "hostPort": "its pods share a host port"}


class _CostRow(NamedTuple):
    title: str
    node_count: int | None  # None for the lower bound
    hourly_cost: float
    cpu_speed: float | None  # None for the lower bound, and for a fleet with no node


def print_tables(report: Json, console: Console) -> None:
    """Prints the costs, their split, what would move, what holds nodes, and the headline."""
    costs = [
        (
            title,
            "" if nodes is None else str(nodes),
            f"{cost:.4f}",
            f"{cost * HOURS_A_MONTH:,.0f}",
            f"{speed:.2f}" if speed else "",
        )
        for title, nodes, cost, speed in _cost_rows(report)
    ]
    price_note = ", at illustrative prices" if report["illustrativePrices"] else ""
    console.print(f"Cluster: {report['cluster']}", markup=False, soft_wrap=True)
    console.print(table(f"Cost{price_note}", ("Fleet", "Nodes", "$/h", "$ a month", "CPU speed (c7i is 1)"), costs), "")
    blockers = [
        (blocker["code"], str(len(blocker["nodes"])), f"{blocker['idleHourlyCost']:.4f}", blocker["reason"])
        for blocker in report["blockers"]
    ]
    rules = [(rule["workload"], str(rule["nodes"]), _RULE_TEXTS[rule["rule"]]) for rule in report["rules"]]
    by_cause = [(title, f"{amount:,.0f}") for title, amount in _causes(report)]
    moves = [(move["workload"], str(len(move["pods"])), ", ".join(move["to"])) for move in report["moves"]]
    drifted = [(str(count), reason) for reason, count in _drifts(report).items()]
    for title, columns, rows in (
        ("By pool", ("Pool", "Nodes now", "With Joiner", "Saving, $ a month"), list(map(_pool_row, report["byPool"]))),
        ("By cause", ("Cause", "Saving, $ a month"), by_cause),
        ("Nodes that have drifted, and are replaced at any price", ("Nodes", "Reason"), drifted),
        ("What would move", ("Workload", "Pods", "To"), moves),
        ("What holds nodes", ("Code", "Nodes", "Idle $/h", "Reason"), blockers),
        ("Workloads that need a node for each pod", ("Workload", "Nodes", "Reason"), rules),
    ):
        if rows:
            more = f"and {len(rows) - _MAX_ROWS} more, in -o json\n" if len(rows) > _MAX_ROWS else ""
            console.print(table(title, columns, rows[:_MAX_ROWS]), more)
    console.print(headline(report), markup=False, soft_wrap=True)
    if report["cpuSlowdown"]:
        console.print(describe_slowdown(report["cpuSlowdown"]), markup=False, soft_wrap=True)


def headline(report: Json) -> str:
    """Returns the report's conclusion in one sentence."""
    saving = report["monthlySaving"]
    speed = report["cpuSpeed"]
    if saving < 0 and report["drifted"]:
        return f"Joiner would spend ${-saving:,.0f} a month more, as {len(report['drifted'])} node(s) have drifted."
    if saving < 0 and (speed["joiner"] or 0) > (speed["now"] or 0):
        return f"Joiner would spend ${-saving:,.0f} a month more, on faster processors."
    if saving <= 0:
        return "Joiner would not make this fleet cheaper, as it is now."
    share = saving / HOURS_A_MONTH / report["hourlyCost"]["now"]
    sentence = f"Joiner would save ${saving:,.0f} a month ({share:.0%}), by moving {report['podsMoved']:,} pod(s)."
    if (by_hand := report["byCause"]["nodeGroups"]) > 0:
        sentence += f" ${by_hand:,.0f} of that needs you to shrink node groups."
    return sentence


def write_page(report: Json, path: Path) -> None:
    """Writes the report as an HTML page with charts. Raises CommandError if the file cannot be written."""
    template = (importlib.resources.files("joiner_cli.savings") / "page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(template).render(
        **report,
        headline=headline(report),
        costs=_cost_rows(report),
        hours=HOURS_A_MONTH,
        causes=_causes(report),
        pool_savings=[(pool["pool"], pool["monthlySaving"]) for pool in report["byPool"]],
        drifts=_drifts(report),
        used_share=used_share,
        describe_slowdown=describe_slowdown,
        rule_texts=_RULE_TEXTS,
    )
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}; give --html another path") from None


def _causes(report: Json) -> list[tuple[str, float]]:
    """Returns the title and the monthly saving of each cause that comes to a dollar."""
    return [(TITLES[cause], amount) for cause, amount in report["byCause"].items() if round(amount)]


def _drifts(report: Json) -> Counter[str]:
    return Counter(node["reason"] for node in report["drifted"])


def _pool_row(pool: Json) -> tuple[str, ...]:
    return pool["pool"], str(pool["nodes"]["now"]), str(pool["nodes"]["joiner"]), f"{round(pool['monthlySaving']):,}"


def _cost_rows(report: Json) -> list[_CostRow]:
    cost = report["hourlyCost"]
    return [
        _CostRow("Now", len(report["before"]), cost["now"], report["cpuSpeed"]["now"]),
        _CostRow("With Joiner", len(report["after"]), cost["joiner"], report["cpuSpeed"]["joiner"]),
        _CostRow("Lower bound", None, cost["lowerBound"], None),
    ]
