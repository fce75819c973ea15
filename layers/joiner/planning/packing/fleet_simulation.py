"""kube-scheduler binding one batch of pods, simulated on many fleets of new nodes at once.

A fleet is a row of offering indexes, one for each node. A trial is one guess at what a plan cannot know: the order in
which the scheduler takes the pods, the zones that EC2 picks, when each node opens, and how close scores fall.
"""

from typing import NamedTuple

import numpy as np

from joiner.model.config.cluster import Cluster
from joiner.model.k8s import labels
from joiner.planning.packing.problem import Ints, Mask, Problem
from joiner.planning.simulation.scoring import (
    DEFAULT_MAX_SKEW,
    Floats,
    ResourceScorer,
    scored_resources,
    spread_penalty,
    spread_score,
)

NO_NODE = -1  # pads a fleet's row
NO_WORKLOAD = -1  # for a pod without the default spread
# The real scheduler breaks ties at random, and has further plugins. So a fleet must not depend on a narrow win.
_SCORE_NOISE = 3
# Nodes lose their taints one after another, and the scheduler does not wait for the rest. By the time that the last
# one opens, it can have bound this share of the pods.
_MAX_HEAD_START = 0.5


class SchedulingQueue(NamedTuple):
    """A batch's pods, in the order in which the scheduler is expected to take them."""

    shapes: Ints
    workloads: Ints  # numbered from 0; one shape can have pods of several


class NodeScoring(NamedTuple):
    """What the scheduler's scores depend on, and a packing problem does not say."""

    cluster: Cluster
    resources: tuple[str, ...]  # the problem's first resources, starting with CPU and memory
    allocatable: Ints  # offerings x those resources, before DaemonSets
    zones: Ints  # the number of each offering's zone


class Trials(NamedTuple):
    """Some trials. Every fleet is put to the same ones, so that luck favours none."""

    orders: Ints  # trials x pods: positions in the queue
    zones: Ints  # trials x nodes: a zone's number, or -1 for that of the node's offering
    noise: Floats  # trials x pods x nodes
    opens_after: Ints  # trials x nodes: how many pods are bound before the node opens, if others have room for them

    @classmethod
    def draw(cls, count: int, pods: int, nodes: int, zones: int) -> "Trials":
        """Half of the trials shuffle the queue, half scatter the nodes over zones, and a third open them in turn."""
        rng = np.random.default_rng(0)
        orders = [rng.permutation(pods) if trial % 2 else np.arange(pods) for trial in range(count)]
        is_scattered = np.arange(count)[:, None] % 4 >= 2
        scattered = np.where(is_scattered, rng.integers(zones, size=(count, nodes)), -1)
        noise = rng.uniform(0, _SCORE_NOISE, (count, pods, nodes))
        is_staggered = np.arange(count)[:, None] % 3 == 2
        opens_after = rng.integers(int(pods * _MAX_HEAD_START) + 1, size=(count, nodes)) * is_staggered
        return cls(np.array(orders), scattered, noise, opens_after)

    def first(self, count: int) -> "Trials":
        return Trials(self.orders[:count], self.zones[:count], self.noise[:count], self.opens_after[:count])


def bind_pods(problem: Problem, scoring: NodeScoring, queue: SchedulingQueue, fleets: Ints, trials: Trials) -> Ints:
    """Returns fleets x trials x nodes x shapes: how many pods the scheduler binds there.

    Every fleet binds its next pod in every trial together. The arrays in between end in nodes x trials x fleets.
    """
    offerings = np.repeat(fleets.T[:, None], len(trials.orders), axis=1)
    node_count, trial_count, _ = offerings.shape
    each_trial = np.arange(trial_count)
    free = problem.allocatable.T[:, offerings].astype(float, order="C")

    # Whether a pod fits is exact. Scores need not be, and are quicker with 32 bits.
    scored = [resource for resource in scored_resources(scoring.cluster) if resource in scoring.resources]
    rows = [scoring.resources.index(resource) for resource in scored]
    allocatable = scoring.allocatable.T[rows][:, offerings].astype(np.float32, order="C")
    requested = allocatable - free[rows].astype(np.float32)
    scorer = ResourceScorer(scoring.cluster, scored, allocatable)

    accepts = problem.allowed[:, offerings] & (offerings != NO_NODE)
    accepts = accepts.transpose(0, 2, 1, 3).copy()  # shapes x trials x nodes x fleets, as `bound` is
    bound = np.zeros(accepts.shape, dtype=np.int16)

    drawn_zones = trials.zones.T[:node_count, :, None]
    zones = np.where(drawn_zones < 0, scoring.zones[offerings], drawn_zones)
    spread = _DefaultSpread(zones, queue.workloads.max() + 1) if (queue.workloads != NO_WORKLOAD).any() else None

    # Each step has one pod for each trial.
    shapes_by_step = queue.shapes[trials.orders.T]
    requests_by_step = problem.size[shapes_by_step].astype(float).transpose(0, 2, 1)[:, :, None, :, None]
    noise_by_step = trials.noise.transpose(1, 2, 0)[:, :node_count, :, None]
    scored_by_step = requests_by_step[:, rows].astype(np.float32)
    workloads_by_step = queue.workloads[trials.orders.T]
    steps = zip(shapes_by_step, workloads_by_step, requests_by_step, scored_by_step, noise_by_step, strict=True)
    opens_after = trials.opens_after.T[:node_count, :, None]
    all_open_after = opens_after.max()
    for step, (shapes, workloads, requests, scored_requests, noise) in enumerate(steps):
        is_feasible = np.asarray((free >= requests).all(0))
        is_feasible &= accepts[shapes, each_trial].swapaxes(0, 1)
        if step < all_open_after:
            is_open = is_feasible & (opens_after <= step)
            is_feasible &= is_open | ~is_open.any(0)

        score = scorer.fit(requested, scored_requests) + scorer.balance(requested, scored_requests)
        if spread:
            score += spread.score(workloads, is_feasible)
        score = (score + noise) * is_feasible
        is_chosen = is_feasible & (score == score.max(0))  # the noise leaves no tie

        free -= requests * is_chosen
        requested += scored_requests * is_chosen
        bound[shapes, each_trial] += is_chosen.swapaxes(0, 1)
        if spread:
            spread.bind(workloads, is_chosen)
        if problem.max_per_node is not None:
            accepts[shapes, each_trial] &= bound[shapes, each_trial] < problem.max_per_node[shapes, None, None]
        if problem.conflicts is not None:
            accepts &= ~(problem.conflicts[shapes].T[:, :, None, None] & is_chosen.swapaxes(0, 1))
    return bound.transpose(3, 1, 2, 0).astype(np.int64)


class _DefaultSpread:
    """How many pods of each workload are on each node, and in its zone. Only the fleet's own nodes are counted."""

    def __init__(self, zones: Ints, workload_count: int) -> None:
        node_count, trial_count, fleet_count = zones.shape
        self._zone_bits = (1 << zones).astype(np.min_scalar_type(1 << zones.max()))
        self._each_trial = np.arange(trial_count)
        # The extra workload at the end is what NO_WORKLOAD indexes. It is kept empty, so it favours no node.
        self._on_node = np.zeros((workload_count + 1, trial_count, node_count, fleet_count), dtype=np.float32)
        self._in_zone = self._on_node.copy()

    def score(self, workloads: Ints, is_feasible: Mask) -> Floats:
        on_node = self._on_node[workloads, self._each_trial].swapaxes(0, 1).copy()
        in_zone = self._in_zone[workloads, self._each_trial].swapaxes(0, 1).copy()
        zone_count = np.bitwise_count(self._zones_of(is_feasible)).astype(np.float32)
        penalty = spread_penalty(on_node, is_feasible.sum(0, dtype=np.float32), DEFAULT_MAX_SKEW[labels.HOSTNAME])
        penalty += spread_penalty(in_zone, zone_count, DEFAULT_MAX_SKEW[labels.ZONE])
        return spread_score(penalty, is_feasible)

    def bind(self, workloads: Ints, is_chosen: Mask) -> None:
        is_in_zone = self._zone_bits == self._zones_of(is_chosen)
        self._on_node[workloads, self._each_trial] += is_chosen.swapaxes(0, 1)
        self._in_zone[workloads, self._each_trial] += is_in_zone.swapaxes(0, 1)
        self._on_node[NO_WORKLOAD] = self._in_zone[NO_WORKLOAD] = 0

    def _zones_of(self, nodes: Mask) -> Ints:
        """Returns the zones that these nodes are in, as a bit for each."""
        return np.asarray(np.bitwise_or.reduce(self._zone_bits * nodes, axis=0))
