"""Builds the terminal tables that the commands print."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from joiner_cli.output import printable

POLICY_COLUMNS = ("Setting", "Pool", "State")
_LONG_COLUMNS = ("Pods", "Reason", "State", "Types")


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
