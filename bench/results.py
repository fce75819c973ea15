"""What a benchmark returns, and how its time is taken."""

import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from joiner.model.snapshot import Snapshot

RESULTS = Path("build/bench")

Row = dict[str, str | float]
Result = TypeVar("Result")


def cpu_seconds(work: Callable[[], Result], runs: int = 3) -> tuple[float, Result]:
    """Returns the median CPU time of several runs, and the last run's result."""
    taken = []
    for _ in range(runs):
        gc.collect()
        start = time.process_time()
        result = work()
        taken.append(time.process_time() - start)
    return round(statistics.median(taken), 2), result


def uncached(snapshot: Snapshot) -> Snapshot:
    """Returns a copy for which no earlier plan has cached anything, as in a cold Lambda."""
    return replace(snapshot, catalog=replace(snapshot.catalog))


def percent_over(cost: float, other: float) -> float:
    return round(100 * (cost / other - 1), 1) + 0.0  # never -0


def as_markdown(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([_cell(row.get(column, "")) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
