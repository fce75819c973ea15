"""The cost of one plan for an empty cluster, against a lower bound."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from bench import bounds, workloads
from bench.bench_pool import NARROW, WIDE, BenchPool
from bench.results import Row, percent_over
from joiner.planning import planner


def run(data: Path | None) -> Iterator[Row]:
    for pool in (WIDE, NARROW):
        for workload in (each for each in workloads.every(data) if pool == WIDE or not each.needs_gpus):
            bench_pool = BenchPool.of(data, pool, workload.needs_gpus)
            snapshot, problem = bench_pool.snapshot(workload.pending()), bench_pool.problem(workload)
            # With `placement: bind`, the plan is the packer's, and has no extra room for the scheduler's choices.
            plan = planner.plan_launches(replace(snapshot, cluster=replace(snapshot.cluster, binds_pods=True)))
            assert not plan.unschedulable
            cost = plan.hourly_cost + len(plan.launch) * bench_pool.node_cost
            yield {
                "Pool": pool,
                "Workload (pods)": workload.title,
                "Joiner, $/h": cost,
                "Nodes": len(plan.launch),
                "Over the bound, %": percent_over(cost, bounds.lower_bound(problem, workload.count)),
            }
