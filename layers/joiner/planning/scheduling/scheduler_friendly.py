"""Scheduler-aware packing for one pool: turns its pods into the arrays that `packing/scheduler_aware.py` takes."""

import numpy as np

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.planning.packing import scheduler_aware
from joiner.planning.packing.fleet_simulation import NO_WORKLOAD, NodeScoring, SchedulingQueue
from joiner.planning.packing.problem import Ints, Problem
from joiner.planning.scheduling.limit_pricing import Packing
from joiner.planning.scheduling.pod_matrix import PodMatrix
from joiner.planning.scheduling.pool_options import PoolOptions
from joiner.planning.simulation.scoring import has_default_spread


def friendly_packing(options: PoolOptions, matrix: PodMatrix, problem: Problem, patterns: Ints) -> Packing | None:
    """Returns other nodes for a small packing's pods, if kube-scheduler's placement would make those cheaper."""
    if not 2 <= len(patterns) <= scheduler_aware.MAX_NODES or patterns.sum() > scheduler_aware.MAX_PODS:
        return None
    scoring = NodeScoring(
        options.node_template.cluster,
        matrix.resources,
        np.column_stack([options.offerings.allocatable(resource) for resource in matrix.resources]),
        options.labels.column(labels.ZONE).codes,
    )
    planned = _split_by_zone(problem, scoring.zones, Packing(patterns, problem.cheapest(patterns)))
    friendly = [_friendly_part(matrix, problem, scoring, part.patterns) for part in planned]
    if not any(friendly):
        return None
    parts = [better or part for better, part in zip(friendly, planned, strict=True)]
    return Packing(np.vstack([part.patterns for part in parts]), np.concatenate([part.rows for part in parts]))


def _split_by_zone(problem: Problem, zones: Ints, packing: Packing) -> list[Packing]:
    """Returns each zone's nodes if every pod is kept to one zone, as under a zone spread, and otherwise all nodes.

    Each zone then needs spare room of its own, and a search that changes a node or two can give that to only one.
    """
    zone_of_node = zones[packing.rows]
    for pattern, zone in zip(packing.patterns, zone_of_node, strict=True):
        if problem.allowed[pattern > 0][:, zones != zone].any():
            return [packing]
    in_each_zone = [zone_of_node == zone for zone in np.unique(zone_of_node)]
    return [Packing(packing.patterns[nodes], packing.rows[nodes]) for nodes in in_each_zone]


def _friendly_part(matrix: PodMatrix, problem: Problem, scoring: NodeScoring, patterns: Ints) -> Packing | None:
    count = patterns.sum(0)
    packed_groups = np.flatnonzero(count)
    if len(patterns) < 2 or len(packed_groups) < 2:
        return None
    queue = _scheduling_queue(matrix, packed_groups, count[packed_groups])
    result = scheduler_aware.scheduler_friendly_nodes(
        problem.with_shapes(packed_groups), scoring, queue, patterns[:, packed_groups]
    )
    if result is None:
        return None
    full_patterns = np.zeros((len(result.patterns), len(count)), dtype=np.int64)
    full_patterns[:, packed_groups] = result.patterns
    return Packing(full_patterns, result.offerings)


def _scheduling_queue(matrix: PodMatrix, indexes: Ints, counts: Ints) -> SchedulingQueue:
    """Returns so many waiting pods of these groups, in kube-scheduler's order. A shape is a place in `indexes`."""
    entries: list[tuple[Pod, int]] = []
    for shape, (index, count) in enumerate(zip(indexes.tolist(), counts.tolist(), strict=True)):
        entries += [(pod, shape) for pod in matrix.waiting(index)[:count]]
    entries.sort(key=lambda entry: _queue_order(entry[0]))

    numbers: dict[str, int] = {}
    workloads = [
        numbers.setdefault(pod.workload, len(numbers)) if has_default_spread(pod) else NO_WORKLOAD for pod, _ in entries
    ]
    return SchedulingQueue(np.array([shape for _, shape in entries]), np.array(workloads))


def _queue_order(pod: Pod) -> tuple[int, float, int, str]:
    return -pod.priority, pod.created_at or 0, len(pod.name), pod.name
