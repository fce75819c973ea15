"""How long a plan takes, from a snapshot to a checked result."""

import random
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from bench import workloads
from bench.bench_pool import BenchPool
from bench.results import Row, cpu_seconds, uncached
from joiner.model.ec2.catalog import Catalog, InstanceType
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import CPU, MEMORY, MIB, PODS
from joiner.model.k8s.requirements import equal_to
from joiner.model.k8s.topology import PodAffinityTerm, PodSelector, TopologySpread
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner_local.bundled_types import DEFAULT_ZONES


def run(data: Path | None) -> Iterator[Row]:
    bench_pool = BenchPool.of(data)
    for pods in (10_000, 100_000):
        yield _timed("200 shapes", bench_pool.snapshot(workloads.in_200_shapes(pods).pending()))
    for pods in (5_000, 20_000):
        yield _timed("the mix of Karpenter's benchmark", karpenters_benchmark(pods))


def karpenters_benchmark(pods: int) -> Snapshot:
    """Type n of 400 has n CPUs, 2n GiB and 10n pods. A fifth of the pods has no rule, and each other fifth has one."""
    types = [InstanceType(f"n1.size{n}", "amd64", n, 2048 * n, 2, 5 * n, DEFAULT_ZONES) for n in range(1, 401)]
    prices = {kind.name: 0.1 * kind.vcpu + 0.1 * kind.memory_mib * MIB / 1e9 for kind in types}
    draw = random.Random(0)
    bench_pool = BenchPool(Catalog({kind.name: kind for kind in types}, prices), has_daemons=False)
    return bench_pool.snapshot(_pod(draw, number, 5 * number // pods) for number in range(pods))


def _pod(draw: random.Random, number: int, fifth: int) -> Pod:
    def selecting(own: dict[str, str]) -> PodSelector:
        return PodSelector(equal_to(own), ("default",))

    cpu, memory = draw.choice([100, 250, 500, 1000, 1500]), draw.choice([100, 256, 512, 1024, 2048, 4096])
    shape, own = PodShape(((CPU, cpu), (MEMORY, memory * MIB), (PODS, 1))), {"group": draw.choice("abcdefg")}
    if fifth in (1, 2):
        key = labels.ZONE if fifth == 1 else labels.HOSTNAME
        shape = replace(shape, spreads=(TopologySpread(key, selecting({"group": draw.choice("abcdefg")}), 1),))
    elif fifth == 3:
        own = {"friends": own["group"]}
        shape = replace(shape, affinity=(PodAffinityTerm(labels.ZONE, selecting(own)),))
    elif fifth == 4:
        own = {"app": "loner"}
        shape = replace(shape, anti_affinity=(PodAffinityTerm(labels.HOSTNAME, selecting(own)),))
    return Pod("default", f"pod-{number}", shape, uid=str(number), labels=own, unschedulable=True)


def _timed(name: str, snapshot: Snapshot) -> Row:
    seconds, plan = cpu_seconds(lambda: planner.plan_launches(uncached(snapshot)))
    assert not plan.unschedulable
    pods = len(snapshot.pods)
    return {
        "Workload": name,
        "Pods": pods,
        "CPU seconds": seconds,
        "Pods a second": round(pods / seconds),
        "Nodes": len(plan.launch),
        "$/h": plan.hourly_cost,
    }
