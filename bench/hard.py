"""How long a plan takes for the inputs that multiply the planner's work, from a snapshot to a validated plan."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from bench import hard_inputs
from bench.bench_pool import NODE_CLASS, NOW
from bench.results import Row, cpu_seconds, uncached
from joiner.manifests import reader
from joiner.model.ec2.catalog import Catalog
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner_cli import catalog_file, offline
from joiner_local.bundled_types import DEFAULT_ZONES


def run(data: Path | None) -> Iterator[Row]:
    catalog = catalog_file.read(str(data / "ec2-us-east-1.csv") if data else None, DEFAULT_ZONES)

    def row(name: str, documents: list[hard_inputs.Document], target: float) -> Row:
        return _timed(name, snapshot_of(documents, catalog), target)

    unlimited = row("2,000 Deployments with zone spread and anti-affinity", hard_inputs.spread_deployments(2000), 8)
    yield unlimited
    twice_that = 2 * float(unlimited["CPU seconds"])
    yield row("the same under a pool limit", hard_inputs.spread_deployments(2000, cpu_limit=4000), twice_that)
    yield row("2,000 Deployments that select one of 30 pools", hard_inputs.deployments_by_team(2000), 15)
    yield row("2,000 Deployments over 30 weighted pools", hard_inputs.deployments_over_weighted_pools(2000), 15)
    yield row("2,000 StatefulSet pods with volumes", hard_inputs.stateful_sets(2000), 8)
    yield row("3,000 pods that no pool of 30 can serve", hard_inputs.unservable_pods(3000), 3)
    yield row("20 pods under limits, priorities and policies", hard_inputs.few_pods_under_many_policies(), 1)


def snapshot_of(documents: list[hard_inputs.Document], catalog: Catalog) -> Snapshot:
    """Returns a snapshot of the documents, with the node class that their pools name."""
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": [NODE_CLASS, *documents]})
    manifests = reader.read(["-"], catalog.types, io.BytesIO(text.encode()), "bench")
    return offline.snapshot(manifests, catalog, DEFAULT_ZONES, NOW)


def _timed(name: str, snapshot: Snapshot, target: float) -> Row:
    seconds, plan = cpu_seconds(lambda: planner.plan_launches(uncached(snapshot)))
    return {
        "Input": name,
        "CPU seconds": seconds,
        "Target": target,
        "Nodes": len(plan.launch),
        "$/h": plan.hourly_cost,
        "Unschedulable pods": len(plan.unschedulable),
    }
