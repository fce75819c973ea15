"""Shows the report of `joiner diff` as terminal tables, and as Markdown for a pull request."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.console import Console

from joiner_cli.output import printable
from joiner_cli.savings.report import Json
from joiner_cli.tables import table

_MAX_ROWS = 25  # of a table; a comment on a pull request has a limited size
_MAX_NAMED = 3
_MAX_CELL_LENGTH = 500
_MARKUP = re.compile(r"[\\`*_\[\]<>|#~&$!]")


class _Table(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def print_tables(report: Json, console: Console) -> None:
    for title, columns, rows in _tables(report):
        console.print(table(title, columns, rows), "")
    console.print(" ".join(_summary(report)), markup=False, soft_wrap=True)


def as_markdown(report: Json) -> str:
    lines = [f"### Joiner: {_as_text(report['cluster'])}", ""]
    lines += [f"- {_as_text(sentence)}" for sentence in _summary(report)]
    for title, columns, rows in _tables(report):
        lines += ["", f"**{title}**", "", _markdown_row(columns), "|" + "---|" * len(columns)]
        lines += map(_markdown_row, rows)
    lines += ["", "**What could not be judged**", ""]
    lines += [f"- {_as_text(note)}" for note in report["notes"]]
    return "\n".join(lines)


def _summary(report: Json) -> list[str]:
    """Returns the report's three conclusions, each as a sentence."""
    drifted, cost = report["drifted"], report["monthlyCost"]
    if drifted:
        replaced = f"{len(drifted)} of {report['nodes']} node(s) would be replaced"
        replaced += f", which restarts {report['podsRestarted']:,} pod(s)."
        if held_up := sum(node["blockedBy"] is not None for node in drifted):
            replaced += f" But {held_up} of those node(s) would be held up, as things stand."
    else:
        replaced = f"None of the {report['nodes']} node(s) is known to drift."
    unschedulable = len(report["unschedulable"])
    fit = "Every pod would still fit."
    if unschedulable:
        fit = f"{unschedulable:,} pod(s) would no longer fit: they would get no new node once they left their own."
    change = round(cost["head"]) - round(cost["base"])
    difference = f"${abs(change):,} {'more' if change > 0 else 'less'}" if change else "no change"
    prices = ", at illustrative prices" if report["illustrativePrices"] else ""
    settled = f"Once settled, the nodes cost ${cost['base']:,.0f} a month before and ${cost['head']:,.0f} after"
    settled += f" ({difference}){prices}. Today they cost ${cost['now']:,.0f}."
    return [replaced, fit, settled]


def _tables(report: Json) -> Iterator[_Table]:
    """Yields the tables that have rows. Nodes or pods with the same reason share a row."""
    replaced, blocked, unschedulable = defaultdict(list), defaultdict(list), defaultdict(list)
    for node in report["drifted"]:
        replaced[node["pool"], node["reason"]].append(node)
        if blocker := node["blockedBy"]:
            blocked[blocker["code"], blocker["reason"]].append(node["node"])
    for pod in report["unschedulable"]:
        unschedulable[pod["workload"], pod["code"], pod["reason"]].append(pod)
    replaced_rows = [
        (pool, _count_and_names([node["node"] for node in nodes]), str(sum(node["pods"] for node in nodes)), reason)
        for (pool, reason), nodes in replaced.items()
    ]
    blocked_rows = [(_count_and_names(nodes), code, reason) for (code, reason), nodes in blocked.items()]
    pod_rows = [(workload, str(len(pods)), code, reason) for (workload, code, reason), pods in unschedulable.items()]
    for title, columns, rows in (
        _Table("Nodes that would be replaced", ("Pool", "Which", "Pods", "Reason"), replaced_rows),
        _Table("Replacements that would be held up", ("Which", "Code", "Reason"), blocked_rows),
        _Table("Pods that would no longer fit", ("Workload", "Pods", "Code", "Reason"), pod_rows),
    ):
        if len(rows) > _MAX_ROWS:
            last_row = (*[""] * (len(columns) - 1), f"and {len(rows) - _MAX_ROWS} more rows, in -o json")
            rows = [*rows[:_MAX_ROWS], last_row]
        if rows:
            yield _Table(title, columns, rows)


def _count_and_names(nodes: list[str]) -> str:
    more = f" and {len(nodes) - _MAX_NAMED} more" if len(nodes) > _MAX_NAMED else ""
    return ", ".join(nodes[:_MAX_NAMED]) + more


def _markdown_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(_as_text, cells)) + " |"


def _as_text(text: str) -> str:
    """Returns the text on one line, with Markdown's and HTML's special characters escaped."""
    one_line = printable(" ".join(text.split()))[:_MAX_CELL_LENGTH]
    return _MARKUP.sub(lambda match: "\\" + match[0], one_line)
