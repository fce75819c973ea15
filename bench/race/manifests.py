"""The manifests of a run. Karpenter and Joiner get the same NodePool and EC2NodeClass."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from bench.bench_pool import NARROW, NODE_CLASS, NODE_POOL, BenchPool
from bench.race.runs import Kind, Run
from bench.race.services import Service
from bench.workloads import Workload
from joiner_sandbox.kube_client import Object

CLUSTER = "bench"
TUNED_WAIT_SECONDS = 300

_TUNED_VCPUS = 16  # a 4xlarge


def node_pool(run: Run, bench_pool: BenchPool, services: Sequence[Service]) -> Object:
    """Returns the pool with Karpenter's defaults, or as careful users tune it."""
    pool: dict[str, Any] = copy.deepcopy(NODE_POOL)
    requirements = pool["spec"]["template"]["spec"]["requirements"]
    disruption = pool["spec"]["disruption"]
    disruption["budgets"] = [{"nodes": "10%"}]
    if run.scenario.pool == NARROW:  # the mock EC2 offers nothing else, but `joiner simulate` needs to be told
        requirements.append(
            {"key": "karpenter.k8s.aws/instance-family", "operator": "In", "values": NARROW.split(", ")}
        )
    is_migration = run.scenario.kind is Kind.MIGRATION
    if run.contestant.is_tuned or is_migration:  # the migration would otherwise have just one node to adopt
        vcpus = max(_TUNED_VCPUS, _vcpus_for_every_pod(bench_pool, services))
        requirements.append({"key": "karpenter.k8s.aws/instance-cpu", "operator": "Lt", "values": [str(vcpus + 1)]})
    if run.contestant.is_tuned:
        disruption["consolidationPolicy"] = "Balanced"
        disruption["consolidateAfter"] = f"{TUNED_WAIT_SECONDS // 60}m"
    if is_migration:  # so that a pod that moves was moved by the migration
        disruption["consolidationPolicy"] = "WhenEmpty"
    return pool


def for_joiner(run: Run, pool: Object, mode: str = "active") -> list[Object]:
    spec: Object = {"mode": mode, "placement": run.contestant.placement or "scheduler"}
    if run.contestant.steers_scale_in:
        spec["steerScaleIn"] = {"namespaces": ["default"]}
    cluster = {"apiVersion": "joiner.dev/v1", "kind": "Cluster", "metadata": {"name": CLUSTER}, "spec": spec}
    return [cluster, pool, NODE_CLASS]


def _vcpus_for_every_pod(bench_pool: BenchPool, services: Sequence[Service]) -> int:
    """Returns the lowest cap on a node's vCPUs that leaves every pod some instance type."""
    workload = Workload.of("", np.array([(each.cpu_milli, each.memory_mib, 0) for each in services]))
    offerings = bench_pool.options.offerings.listed
    vcpus = np.array([bench_pool.catalog.types[offerings[row].instance_type].vcpu for row in bench_pool.rows])
    return max(int(vcpus[holds_pod].min()) for holds_pod in bench_pool.problem(workload).allowed)
