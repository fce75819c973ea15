"""Builds the terminal tables that the commands print."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from joiner_cli.output import printable

POLICY_COLUMNS = ("Setting", "Pool", "State")
_LONG_COLUMNS = ("Pods", "Reason", "State", "To", "Types", "Which")
_MAX_NAMED_PODS = 2
_MAX_POD_PREFIXES = 3


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Returns a borderless table. Only columns of long text, and price columns with their long headings, may wrap."""
    result = Table(title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    for column in columns:
        may_wrap = column in _LONG_COLUMNS or "$" in column
        result.add_column(column, overflow="fold", no_wrap=not may_wrap)
    for row in rows:
        # As Text, so that brackets in a name are not read as markup.
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def policy_rows(policies: list[dict[str, Any]], price_note: str = "") -> list[tuple[str, ...]]:
    """Returns a row of POLICY_COLUMNS for each policy status. `price_note` follows any state that quotes a price."""
    rows: list[tuple[str, ...]] = []
    for policy in policies:
        state = policy["state"]
        if "$" in state:
            state += price_note
        rows.append((policy["setting"], policy["pool"] or "all", state))
    return rows


def summarize_pods(pods: list[str]) -> str:
    """Returns the names of a few pods. Many pods are counted by prefix instead, as in "default/web-* (40)"."""
    if len(pods) <= _MAX_NAMED_PODS:
        return ", ".join(pods)
    commonest = Counter(map(_name_pattern, pods)).most_common(_MAX_POD_PREFIXES)
    text = ", ".join(f"{pattern} ({count})" for pattern, count in commonest)
    if others := len(pods) - sum(count for _, count in commonest):
        text += f" and {others} more"
    return text


def _name_pattern(pod_key: str) -> str:
    """Returns "namespace/name" with the name's last hyphenated part, if it has one, replaced by "*"."""
    name = pod_key.partition("/")[2]
    return pod_key.rpartition("-")[0] + "-*" if "-" in name else pod_key
