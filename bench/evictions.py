"""Cost against evictions: the same simulated days at several prices for an eviction, as a table and a chart."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bench import simulation
from bench.bench_pool import NARROW, BenchPool
from bench.results import RESULTS, Row

_SEEDS = (3, 4, 5)  # the defaults were chosen on seeds 0 to 2
_FIXED_PRICES = {
    f"{price:g}": {"pools": {"default": {"minSavingPerPod": price}}} for price in (0.0005, 0.01, 0.03, 0.1)
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "the defaults": {},
    "with steerScaleIn": {"steerScaleIn": {"namespaces": ["default"]}},
}
_COST, _EVICTIONS = "Over the bound, %", "Evictions per pod-day"


def run(data: Path | None) -> Iterator[Row]:
    pool = BenchPool.of(data, NARROW)
    days = [simulation.synthetic_day(500, seed) for seed in _SEEDS]
    points = {}
    for name, settings in (_DEFAULTS | _FIXED_PRICES).items():
        runs = [simulation.figures(pool, day, settings) for day in days]
        medians = {column: statistics.median(each[column] for each in runs) for column in runs[0]}
        points[name] = medians[_EVICTIONS], medians[_COST]
        each_day = ", ".join(f"{each[_COST]}% at {each[_EVICTIONS]}" for each in runs)
        yield {"Setting": name, **medians, "Each day": each_day}
    chart(points).savefig(RESULTS / "cost-against-evictions.png")


def chart(points: dict[str, tuple[float, float]]) -> Figure:
    """Draws each setting at its evictions and its cost. A line joins the fixed prices."""
    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.plot(
        *zip(*(points[name] for name in _FIXED_PRICES), strict=True), "o-", c="grey", label="a fixed minSavingPerPod"
    )
    for name in _FIXED_PRICES:
        axes.annotate(name, points[name], xytext=(6, 6), textcoords="offset points", color="dimgrey")
    for name, marker in zip(_DEFAULTS, "sD", strict=True):
        axes.plot(*points[name], marker, label=name)
    axes.margins(0.15)
    axes.set(xlabel=_EVICTIONS, ylabel="Cost over the lower bound, %", xlim=(0, None), ylim=(0, None))
    axes.legend()
    return figure
