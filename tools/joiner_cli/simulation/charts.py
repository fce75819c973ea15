"""The charts of a simulation's page. Each has a bounded number of points, however long the trace is."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from joiner.planning.packing.problem import Floats
from joiner_cli.simulation.engine import Result
from joiner_cli.simulation.report import Json

_MAX_INTERVALS = 300
_MAX_TIME_MARKS = 8
_ROUND_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, *(days * 1440 for days in (1, 2, 5, 10, 20, 50, 100)))


class Line(NamedTuple):
    name: str
    style: str  # its CSS class
    points: str  # for an SVG polyline in a box of 100 by 100


class Chart(NamedTuple):
    title: str
    top: float  # the value at the top of the box; the bottom is 0
    lines: list[Line]


def charts_of(report: Json, result: Result) -> list[Chart]:
    start, end = report["from"], report["until"]
    interval = _round_seconds((end - start) / _MAX_INTERVALS)
    edges = np.array([*range(start, end, interval), end], dtype=float)
    nodes = report["nodes"]
    ends = [*(second for second, _ in result.hourly_bounds[1:]), end]
    bounds = [(since, until, hourly) for (since, hourly), until in zip(result.hourly_bounds, ends, strict=True)]
    seconds, evictions, waiting = np.array(result.totals, dtype=float).T

    cost = _means(edges, ((node["from"], node["until"], node["hourlyPrice"]) for node in nodes))
    pods = _means(edges, ((pod.arrives_at, min(pod.leaves_at, end), 1) for pod in result.trace.pods))
    node_count = _means(edges, ((node["from"], node["until"], 1) for node in nodes))
    evicted = np.diff(np.interp(edges, seconds, evictions))
    pending = np.diff(np.interp(edges, seconds, waiting)) / np.diff(edges)
    return [
        _chart("Dollars an hour", edges, ("Lower bound", "bound", _means(edges, bounds)), ("Cost", "cost", cost)),
        _chart("Pods in the trace", edges, ("Pods", "count", pods)),
        _chart("Nodes", edges, ("Nodes", "count", node_count)),
        _chart(f"Evictions per {duration(interval).removeprefix('1 ')}", edges, ("Evictions", "harm", evicted)),
        _chart("Pending pods", edges, ("Pending pods", "harm", pending)),
    ]


def time_marks(report: Json) -> list[tuple[float, str]]:
    """Returns the marks of the time axis: each one's place in percent, and the time since the trace began."""
    seconds = report["until"] - report["from"]
    step = _round_seconds(seconds / _MAX_TIME_MARKS)
    return [(100 * mark / seconds, duration(mark) if mark else "0") for mark in range(0, seconds + 1, step)]


def duration(seconds: float) -> str:
    """Returns a length of time in a unit that suits it, such as "90 min" or "1.5 h"."""
    for unit, size, least in (("d", 86400, 2), ("h", 3600, 1), ("min", 60, 1)):
        if seconds >= least * size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{seconds:g} s"


def _round_seconds(at_least: float) -> int:
    return next(minutes * 60 for minutes in _ROUND_MINUTES if minutes * 60 >= at_least)


def _means(edges: Floats, spans: Iterable[tuple[float, float, float]]) -> Floats:
    """Returns the mean, between each two edges, of a sum of amounts that each last from a start to an end."""
    changes = sorted(change for start, end, amount in spans for change in ((start, amount), (end, -amount)))
    times, amounts = np.array([(edges[0], 0), *changes], dtype=float).T
    integral = np.concatenate([[0], np.cumsum(np.cumsum(amounts)[:-1] * np.diff(times))])
    means: Floats = np.diff(np.interp(edges, times, integral)) / np.diff(edges)
    return means.clip(0)


def _chart(title: str, edges: Floats, *series: tuple[str, str, Floats]) -> Chart:
    highest = max(float(values.max()) for _, _, values in series) or 1
    magnitude = 10 ** math.floor(math.log10(highest))
    top = next(step * magnitude for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10) if step * magnitude >= highest)
    across = np.repeat(100 * (edges - edges[0]) / (edges[-1] - edges[0]), 2)[1:-1]
    lines = []
    for name, style, values in series:
        down = np.repeat(100 - 100 * values / top, 2)
        lines.append(Line(name, style, " ".join(f"{x:.2f},{y:.1f}" for x, y in zip(across, down, strict=True))))
    return Chart(title, top, lines)
