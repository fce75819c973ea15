"""`joiner simulate` on long traces: a week of real demand curves, and a synthetic day of 2,000 pods."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import traces
from bench.bench_pool import DAEMON_SETS, NARROW, NODE_CLASS, NODE_POOL, BenchPool
from bench.results import Row, cpu_seconds, percent_over
from joiner_cli.simulation import engine, report, trace
from joiner_local.bundled_types import DEFAULT_ZONES

_SERVICES = "services-snowflake-2023.csv"


def run(data: Path | None) -> Iterator[Row]:
    pool = BenchPool.of(data, NARROW)
    yield {"Trace": "a day of 2,000 pods"} | figures(pool, synthetic_day(2000, seed=0), {})
    if data and (data / _SERVICES).is_file():
        yield {"Trace": "a week of services"} | figures(pool, trace.read(str(data / _SERVICES)), {})


def synthetic_day(pods: int, seed: int) -> trace.Trace:
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        traces.write(traces.generate(pods, seed=seed), file)
        file.flush()
        return trace.read(file.name)


def figures(pool: BenchPool, played: trace.Trace, settings: dict[str, Any]) -> dict[str, float]:
    """Plays a trace on the pool, with Karpenter's default budget, `placement: bind` and a Cluster's settings."""
    catalog = pool.catalog
    spec = {"placement": "bind"} | settings
    cluster = {"apiVersion": "joiner.dev/v1", "kind": "Cluster", "metadata": {"name": "bench"}, "spec": spec}
    manifests = pool.read([cluster, NODE_POOL, NODE_CLASS, *DAEMON_SETS])

    seconds, result = cpu_seconds(lambda: engine.simulate(manifests, catalog, DEFAULT_ZONES, played), runs=1)
    summary = report.as_json(result, catalog.has_formula_prices)
    return {
        "Cost, $": summary["cost"],
        "Over the bound, %": percent_over(summary["cost"], summary["lowerBound"]),
        "Evictions per pod-day": round(summary["evictions"] / summary["podDays"], 2),
        "Pending pod-seconds": summary["pendingPodSeconds"],
        "CPU seconds": seconds,
    }
