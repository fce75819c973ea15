"""The race's day as `joiner simulate` plays it, beside what the real scheduler and Joiner's handlers did."""

from pathlib import Path

from bench.bench_pool import BenchPool
from bench.race.measures import Result
from bench.race.runs import BOOT_SECONDS, Job
from bench.results import Row, percent_over
from joiner.manifests import reader
from joiner_cli.simulation import engine, report, trace
from joiner_cli.simulation.clock import Timings
from joiner_local.bundled_types import DEFAULT_ZONES

_TIMINGS = Timings(boot=BOOT_SECONDS, shutdown=1, pod_start=1, pod_stop=1, first_tick=1)


def row(job: Job, raced: Result) -> Row:
    """Simulates the manifests and the trace that one of Joiner's runs has written."""
    bench_pool = BenchPool.of(Path(job.data), job.run.scenario.pool)
    manifests = reader.read([str(job.file(".yaml"))], bench_pool.catalog.types)
    played = trace.read(str(job.file("").with_name("trace.csv")))
    result = engine.simulate(manifests, bench_pool.catalog, DEFAULT_ZONES, played, _TIMINGS, job.run.seed)
    summary = report.as_json(result, has_formula_prices=False)
    node_hours = sum(node["until"] - node["from"] for node in summary["nodes"]) / 3600
    dollars = summary["cost"] + node_hours * bench_pool.node_cost  # the race counts root volumes
    return {
        "Run": job.run.name,
        "Cost against the race, %": percent_over(dollars, raced.phases["trace"].dollars),
        "Evictions": summary["evictions"],
        "Evictions in the race": raced.phases["trace"].evictions,
    }
