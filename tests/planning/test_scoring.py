"""The models of kube-scheduler's scores. tests/conformance/test_scores.py compares them with the real scheduler."""

import random
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from joiner.model.config.cluster import Cluster, Scoring
from joiner.model.k8s.quantities import CPU, MEMORY, PODS
from joiner.model.scenario import scenario_of
from joiner.model.state_nodes import state_nodes_of
from joiner.planning import planner
from joiner.planning.disruption.rescheduling import left_pending
from joiner.planning.packing.fleet_simulation import NO_WORKLOAD, NodeScoring, SchedulingQueue, Trials, bind_pods
from joiner.planning.packing.problem import Problem
from joiner.planning.scheduling.kube_scheduler import KubeScheduler
from joiner.planning.scheduling.pod_matrix import as_matrix
from joiner.planning.simulation.scoring import ResourceScorer
from tests import documents as d

GPU = "nvidia.com/gpu"


def node(name, zone=0, cpu=8, memory=32, taints=()):
    resources = {"cpu": str(cpu), "memory": f"{memory}Gi", "pods": "110"}
    status = {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]}
    return d.node(name, pool=None, labels={d.ZONE: d.ZONES[zone]}, spec={"taints": list(taints)}, status=status)


def snapshot_of(*documents, **cluster):
    snapshot = d.snapshot_of(d.node_pool(), *documents)
    return replace(snapshot, cluster=replace(snapshot.cluster, **cluster))


def scheduler_of(snapshot):
    return KubeScheduler(snapshot, state_nodes_of(snapshot), snapshot.pending_pods)


def best_nodes(*documents, **cluster):
    snapshot = snapshot_of(*documents, **cluster)
    return scheduler_of(snapshot).best_nodes(snapshot.pending_pods[0])


def column(*amounts):
    return np.array(amounts, dtype=float)[:, None]


@pytest.mark.parametrize(
    ("scoring", "gpus", "expected"),
    [
        (Scoring(), 1, (75 + 50) // 2),
        (Scoring(True), 1, (25 + 50) // 2),
        (Scoring(True, ((CPU, 3), (MEMORY, 1))), 1, (3 * 25 + 50) // 4),
        (Scoring(True, ((CPU, 1), (GPU, 9))), 1, (25 + 9 * 75) // 10),
        (Scoring(True, ((CPU, 1), (GPU, 9))), 0, 25),
        (Scoring(True, (("example.com/absent", 1),)), 1, 0),
    ],
)
def test_resource_fit_follows_the_strategy_and_its_weights(scoring, gpus, expected):
    scorer = ResourceScorer(Cluster("test", scoring=scoring), (CPU, MEMORY, GPU), column(8, 8, 4))

    assert scorer.fit(column(1, 2, 2), column(1, 2, gpus)).tolist() == [expected]


@pytest.mark.parametrize(("version", "expected"), [(None, "even"), ("1.35", "even"), ("1.36", "uneven")])
def test_from_1_36_the_node_whose_balance_improves_wins_over_the_one_that_is_balanced(version, expected):
    running = [d.pod("a", "3", "12Gi", nodeName="even"), d.pod("b", "6", "1Mi", nodeName="uneven")]

    best = best_nodes(node("even"), node("uneven"), *running, d.pod("new", "100m", "4Gi"), version=version)

    assert best == [expected]


@pytest.mark.parametrize(("strategy", "expected"), [("LeastAllocated", "empty"), ("MostAllocated", "busy")])
def test_the_clusters_strategy_chooses_between_an_empty_and_a_busy_node(strategy, expected):
    documents = [node("busy"), node("empty"), d.pod("old", "4", "16Gi", nodeName="busy"), d.pod("new")]

    assert best_nodes(d.cluster(scheduler={"scoring": strategy}), *documents) == [expected]


@pytest.mark.parametrize(("weights", "expected"), [((60, 40, 30), "b"), ((80, 40, 30), "a")])
def test_the_weights_of_preferred_node_affinity_add_up(weights, expected):
    terms = [
        {"weight": weight, "preference": {"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}}
        for weight, (key, value) in zip(
            weights, [(d.HOSTNAME, "a"), (d.HOSTNAME, "b"), (d.ZONE, d.ZONES[1])], strict=True
        )
    ]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms[::-1]}}

    assert best_nodes(node("a"), node("b", 1), d.pod("new", affinity=affinity)) == [expected]


def drawn_cluster(seed, preferences):
    draw = random.Random(seed)
    soft = [{"key": "example.com/old", "effect": "PreferNoSchedule"}] if preferences else []
    nodes = [
        node(f"node-{index}", draw.randrange(3), draw.choice([4, 8]), draw.choice([16, 32]), soft * (index == 0))
        for index in range(6)
    ]
    rules = [
        {"affinity": d.preferred("podAffinity", d.pod_term("app-1", d.ZONE))},
        {"affinity": d.preferred("podAntiAffinity", d.pod_term("app-0"), d.pod_term("app-1"))},
        {"topologySpreadConstraints": [d.spread("app-2", whenUnsatisfiable="ScheduleAnyway")]},
    ]
    specs = [*(rules if preferences else [{}] * 3), {}, {}]
    sizes = [(f"{draw.randint(300, 2000)}m", f"{draw.randint(500, 6000)}Mi") for _ in range(3)]
    deployments = [d.deployment(f"app-{index}", 7, *sizes[index % 3], **spec) for index, spec in enumerate(specs)]
    bare = [d.pod(f"bare-{index}", *sizes[0]) for index in range(4)]
    snapshot = snapshot_of(
        *nodes, *deployments, *bare, scoring=Scoring(seed % 2 == 1), version="1.36" if seed % 4 >= 2 else "1.34"
    )
    pods = (replace(pod, owner_kind="") if pod.name.startswith("bare") else pod for pod in snapshot.pods)
    snapshot = replace(snapshot, pods=tuple(pods))
    return snapshot, draw.sample(snapshot.pending_pods, len(snapshot.pending_pods))


@pytest.mark.parametrize("seed", range(4))
def test_a_pod_that_the_model_has_bound_counts_as_a_running_pod_does(seed):
    snapshot, queue = drawn_cluster(seed, preferences=True)
    scheduler = scheduler_of(snapshot)
    scheduler.schedule(queue[::-1])  # which must leave no trace

    bindings = scheduler.schedule(queue).bindings

    assert len(bindings) > 15
    for pod, name in bindings:
        assert name == scheduler_of(snapshot).best_nodes(pod)[0]
        pods = (replace(each, node=name) if each.key == pod.key else each for each in snapshot.pods)
        snapshot = replace(snapshot, pods=tuple(pods))


@pytest.mark.parametrize("seed", range(8))
def test_the_simulation_of_fleets_binds_as_the_pod_by_pod_model_does(seed):
    snapshot, pods = drawn_cluster(seed, preferences=False)
    nodes, resources = state_nodes_of(snapshot), (CPU, MEMORY, PODS)
    shapes, owners = list({pod.shape: 0 for pod in pods}), list({pod.owner_name: 0 for pod in pods if pod.owner_kind})
    allocatable = as_matrix((each.allocatable for each in nodes), resources)
    size = as_matrix((shape.requests for shape in shapes), resources)
    problem = Problem(size, allocatable, np.ones(6), np.ones((len(shapes), 6), bool))
    zones = np.array([d.ZONES.index(each.labels[d.ZONE]) for each in nodes])
    queue = SchedulingQueue(
        np.array([shapes.index(pod.shape) for pod in pods]),
        np.array([owners.index(pod.owner_name) if pod.owner_kind else NO_WORKLOAD for pod in pods]),
    )
    orders = np.array([np.arange(len(pods)), np.arange(len(pods))[::-1]])
    first_node_wins_ties = np.broadcast_to(np.linspace(0.9, 0.1, 6), (*orders.shape, 6))
    trials = Trials(orders, np.full((2, 6), -1), first_node_wins_ties, np.zeros((2, 6), int))
    scoring = NodeScoring(snapshot.cluster, resources, allocatable, zones)

    (bound,) = bind_pods(problem, scoring, queue, np.arange(6)[None], trials)

    for order, counts in zip(orders, bound, strict=True):
        bindings = scheduler_of(snapshot).schedule([pods[index] for index in order]).bindings
        expected = Counter((name, pod.shape) for pod, name in bindings)
        assert counts.tolist() == [[expected[each.name, shape] for shape in shapes] for each in nodes]


@pytest.mark.parametrize("zones", [0, 3], ids=["default spread", "zone spread"])
def test_deployments_get_nodes_on_which_the_scheduler_leaves_no_pod_pending(monkeypatch, zones):
    """The cheapest plan gives each its own kind of node. The scheduler would mix them, and do so in every zone."""

    def deployment(name, replicas, *requests):
        spreads = [d.spread(name, minDomains=zones)] if zones else []
        return d.deployment(name, replicas * max(zones, 1), *requests, topologySpreadConstraints=spreads)

    snapshot = snapshot_of(deployment("encoder", 24, "1", "1Gi"), deployment("cache", 20, "500m", "4Gi"))

    def stranded(plan):
        return left_pending(scenario_of(snapshot), plan, [])

    aware = planner.plan(snapshot)
    monkeypatch.setattr("joiner.planning.packing.scheduler_aware.MAX_PODS", 0)
    tight = planner.plan(snapshot)

    assert stranded(tight)
    assert not stranded(aware)
    assert aware.hourly_cost < tight.hourly_cost * 1.15
