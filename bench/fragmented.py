"""A cluster that has lost many of its pods, consolidated until nothing changes.

The planner is the real one. The scheduler is a model, as the real one would take hours over this many passes.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from bench import karpenter_model, workloads
from bench.bench_pool import NARROW, NOW, WIDE, BenchPool
from bench.results import Row, percent_over
from joiner.model.ec2.catalog import Offering
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.plan import Plan
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase, limit_usage_of
from joiner.model.records.state import State
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import state_nodes_of
from joiner.planning import planner
from joiner.planning.disruption.methods.consolidation_search import ROTATION_SECONDS
from joiner.planning.packing.problem import Ints
from joiner.planning.scheduling.kube_scheduler import KubeScheduler

NODES = 500
_TYPES = [f"{family}7i.{size}xlarge" for family in "cmr" for size in (2, 4, 8)]
_LEFT = 0.6  # the share of its pods that the cluster still has
_QUIET_PASSES = 12


def run(data: Path | None) -> Iterator[Row]:
    for pool in (WIDE, NARROW):
        bench_pool = BenchPool.of(data, pool)
        cluster = _fragmented(bench_pool)
        before, problem = cluster.cost, bench_pool.problem(cluster.workload)
        model = karpenter_model.Consolidation(problem, *cluster.as_arrays())
        fresh = planner.plan_launches(bench_pool.snapshot(cluster.workload.pending()))
        best = fresh.hourly_cost + len(fresh.launch) * bench_pool.node_cost
        cluster.consolidate()
        common: Row = {"Pool": pool, "Pods": len(cluster.homes), "Before, $/h": before, "Fresh plan": best}
        for name, cost, evictions in (
            ("Joiner", cluster.cost, cluster.evictions),
            ("Model of Karpenter", model.run(), model.evictions),
        ):
            yield common | {
                "By": name,
                "At rest": cost,
                "Over the fresh plan, %": percent_over(cost, best),
                "Evictions": evictions,
            }


class SimulatedCluster:
    def __init__(self, bench_pool: BenchPool, workload: workloads.Workload, offerings: Sequence[Offering]) -> None:
        self.workload, self._bench_pool, self._numbers = workload, bench_pool, itertools.count()
        self._pods, self._size = workload.pending(), workload.size[workload.queue]
        self.nodes: dict[str, Offering] = {}
        self.homes: dict[int, str] = {}  # by the pod's number
        self.evictions, self._now = 0, NOW
        self._add(offerings)

    @property
    def cost(self) -> float:
        return sum(each.price + self._bench_pool.node_cost for each in self.nodes.values())

    def as_arrays(self) -> tuple[Ints, Ints]:
        listed, names = (
            self._bench_pool.options.offerings.listed,
            {name: index for index, name in enumerate(self.nodes)},
        )
        columns = {listed[row].instance_type: column for column, row in enumerate(self._bench_pool.rows)}
        patterns = np.zeros((len(names), len(self.workload.size)), dtype=np.int64)
        for pod, node in self.homes.items():
            patterns[names[node], self.workload.queue[pod]] += 1
        return np.array([columns[each.instance_type] for each in self.nodes.values()]), patterns

    def schedule(self, pods: Sequence[int]) -> list[int]:
        """Binds pods as the model of kube-scheduler does. Returns the pods that fit nowhere."""
        snapshot, queue = self._snapshot(), [self._pods[pod] for pod in pods]
        outcome = KubeScheduler(snapshot, state_nodes_of(snapshot), queue).schedule(queue)
        numbers = {pod.key: number for pod, number in zip(queue, pods, strict=True)}
        self.homes |= {numbers[pod.key]: node for pod, node in outcome.bindings}
        return [numbers[pod.key] for pod in outcome.pending]

    def consolidate(self) -> None:
        quiet = 0
        while quiet < _QUIET_PASSES:
            self._now += ROTATION_SECONDS
            plan = planner.plan(self._snapshot())
            quiet = 0 if plan.commands else quiet + 1
            self._carry_out(plan)

    def _carry_out(self, plan: Plan) -> None:
        leaving = {each.node for each in plan.remove}
        evicted = sorted((pod for pod, node in self.homes.items() if node in leaving), key=self.homes.__getitem__)
        self.evictions += len(evicted)
        self.nodes = {name: each for name, each in self.nodes.items() if name not in leaving}
        self.homes = {pod: node for pod, node in self.homes.items() if node not in leaving}
        self._add([node.offerings[0] for command in plan.commands for node in command.plan.launch])
        by_size = sorted(evicted, key=lambda pod: (-self._size[pod, 0], -self._size[pod, 1]))
        while by_size := self.schedule(by_size):
            self._add([node.offerings[0] for node in planner.plan_launches(self._snapshot()).launch])

    def _add(self, offerings: Sequence[Offering]) -> None:
        self.nodes |= {f"node-{next(self._numbers):05}": each for each in offerings}

    def _snapshot(self) -> Snapshot:
        node_template, types, nodes, claims = (
            self._bench_pool.options.node_template,
            self._bench_pool.catalog.types,
            [],
            [],
        )
        for name, offering in self.nodes.items():
            kind = types[offering.instance_type]
            own, capacity = (
                node_template.node_labels({}, kind, offering) | {labels.HOSTNAME: name},
                node_template.capacity(kind),
            )
            nodes.append(Node(name, name, name, own, (), capacity, node_template.allocatable(kind), ready=True))
            claims.append(ready_claim(name, name, offering, capacity))
        pods = (
            replace(pod, node=self.homes[number], unschedulable=False) if number in self.homes else pod
            for number, pod in enumerate(self._pods)
        )
        return replace(self._bench_pool.snapshot(pods), now=self._now, nodes=tuple(nodes), state=State(tuple(claims)))


def ready_claim(node: str, instance_id: str, offering: Offering, capacity: dict[str, int]) -> NodeClaim:
    return NodeClaim(
        id=instance_id,
        pool="default",
        node_class="default",
        phase=NodeClaimPhase.READY,
        created_at=0,
        limit_usage=limit_usage_of(capacity, offering.price),
        instance_id=instance_id,
        offering=offering,
        node=node,
        ready_at=0,
    )


def _fragmented(bench_pool: BenchPool) -> SimulatedCluster:
    """Nodes of nine types are filled by the scheduler, and then pods leave at random."""
    rng, plenty = np.random.default_rng(0), workloads.in_200_shapes(12_000)
    available = [each for each in bench_pool.options.offerings.listed if each.instance_type in _TYPES]
    offerings = [available[index] for index in rng.integers(len(available), size=NODES)]
    full = SimulatedCluster(bench_pool, plenty, offerings)
    full.schedule(range(len(plenty.queue)))
    remaining_pods = [pod for pod in full.homes if rng.random() < _LEFT]
    cluster = SimulatedCluster(
        bench_pool, workloads.Workload(plenty.name, plenty.size, plenty.queue[remaining_pods]), offerings
    )
    cluster.homes = {number: full.homes[pod] for number, pod in enumerate(remaining_pods)}
    return cluster
