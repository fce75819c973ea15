import dataclasses
import itertools
from functools import cache

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from joiner.model.config.cluster import Cluster
from joiner.planning.packing import bulk, packer, scheduler_aware
from joiner.planning.packing.fleet_simulation import NodeScoring, SchedulingQueue
from joiner.planning.packing.problem import Problem, fits


def random_problem(seed, shapes, offerings, most):
    rng = np.random.default_rng(seed)
    cores = 2 ** rng.integers(1, 7, offerings)
    gib = cores * rng.choice([2, 4, 8], offerings)
    cost = (0.03 * cores + 0.004 * gib) * rng.uniform(0.85, 1.15, offerings)
    order = np.argsort(cost)
    allocatable = np.column_stack([cores * 1000 - 70, (gib * 0.9 * 2**30).astype(np.int64), 10 + 4 * cores])[order]
    size = np.column_stack(
        [rng.integers(0, 4000, shapes), rng.integers(0, 2**33, shapes), np.ones(shapes, dtype=np.int64)]
    )
    allowed = fits(size, allocatable) & (rng.random((shapes, offerings)) < rng.choice([0.4, 1], (shapes, 1)))
    return Problem(size, allocatable, cost[order], allowed), rng.integers(1, most + 1, shapes) * allowed.any(1)


def cost_of_valid(problem, count, patterns):
    assert (patterns >= 0).all()
    assert (patterns.sum(0) == count).all()
    total = 0
    for pattern in patterns:
        can_hold = (problem.allocatable >= pattern @ problem.size).all(1) & problem.allowed[pattern > 0].all(0)
        total += problem.cost[can_hold].min()
        assert problem.max_per_node is None or (pattern <= problem.max_per_node).all()
        assert problem.conflicts is None or not problem.conflicts[np.ix_(pattern > 0, pattern > 0)].any()
    return total


@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(1, 30), st.sampled_from([1, 5, 300]))
def test_every_pod_is_placed_once_on_an_allowed_offering_and_the_bound_holds(seed, shapes, offerings, most):
    problem, count = random_problem(seed, shapes, offerings, most)
    if count.any():
        assert packer.lower_bound(problem, count) <= cost_of_valid(problem, count, packer.pack(problem, count)) + 1e-9


def optimum(problem, count):
    @cache
    def best(left):
        patterns = np.array(list(itertools.product(*(range(n + 1) for n in left)))[1:])
        if not len(patterns):
            return 0
        return min(
            cost + best(tuple(left - each)) for each, cost in zip(patterns, problem.cost_of(patterns), strict=True)
        )

    return best(tuple(count))


def test_small_batches_come_close_to_the_exhaustive_optimum():
    cases = [case for seed in range(60) if (case := random_problem(seed, 3, 12, 4))[1].any()]
    ratios = [cost_of_valid(*case, packer.pack(*case)) / optimum(*case) for case in cases]

    assert min(ratios) > 1 - 1e-9
    assert np.mean(ratios) < 1.02


def unmasked(shapes, most):
    problem, count = random_problem(1, shapes, 40, most)
    return Problem(problem.size, problem.allocatable, problem.cost, fits(problem.size, problem.allocatable)), count


def test_a_large_batch_comes_close_to_the_bound_and_repeats_exactly():
    problem, count = unmasked(30, 300)

    patterns = packer.pack(problem, count)

    assert cost_of_valid(problem, count, patterns) < 1.04 * packer.lower_bound(problem, count)
    assert (packer.pack(problem, count) == patterns).all()


def test_with_too_many_shapes_for_column_generation_greedy_comes_close_to_it(monkeypatch):
    problem, count = unmasked(350, 3)

    by_greedy = cost_of_valid(problem, count, packer.pack(problem, count))
    monkeypatch.setattr(packer, "_MAX_LP_SHAPES", 1000)

    assert by_greedy < 1.01 * cost_of_valid(problem, count, packer.pack(problem, count))


def test_among_plans_of_equal_cost_it_takes_fewer_nodes():
    problem = Problem(
        np.array([[1, 1]]), np.array([[2, 9], [4, 9], [8, 9]]), np.array([1.0, 2.0, 4.0]), np.ones((1, 3), bool)
    )

    assert packer.pack(problem, np.array([8])).tolist() == [[8]]


def with_rules(seed, shapes, most):
    problem, count = random_problem(seed, shapes, 20, most)
    rng = np.random.default_rng(seed)
    conflicts = np.triu(rng.random((shapes, shapes)) < 0.1, 1)
    return dataclasses.replace(
        problem, max_per_node=rng.choice([1, 3, 99], shapes), conflicts=conflicts | conflicts.T
    ), count


@given(st.integers(0, 10**6), st.integers(1, 12), st.sampled_from([1, 5, 60]), st.integers(0, 5))
def test_whenever_time_runs_out_every_pod_still_gets_a_valid_place(seed, shapes, most, checks):
    problem, count = with_rules(seed, shapes, most)
    asked = itertools.count()
    if count.any():
        assert cost_of_valid(problem, count, packer.pack(problem, count, lambda: next(asked) >= checks)) > 0


def test_where_rules_call_for_many_nodes_bulk_packing_is_about_as_cheap_as_greedy(monkeypatch):
    problem, count = unmasked(400, 5)
    port = (np.arange(400) % 4 == 0)[:, None]
    problem = dataclasses.replace(
        problem,
        size=np.hstack([problem.size, port]),
        allocatable=np.pad(problem.allocatable, ((0, 0), (0, 1)), constant_values=1),
    )
    assert bulk.nodes_to_keep_apart(problem, count) > 150

    in_bulk = cost_of_valid(problem, count, packer.pack(problem, count))
    monkeypatch.setattr(packer, "_MAX_NODES_KEPT_APART", 10**6)

    assert in_bulk < 1.05 * cost_of_valid(problem, count, packer.pack(problem, count))


def test_a_pod_that_fits_to_the_byte_is_taken_and_one_byte_more_is_not():
    allocatable, cost = np.array([[3 * 2**36 + 3, 9]]), np.array([1.0])

    def nodes(size):
        return len(packer.pack(Problem(np.array([[size, 1]]), allocatable, cost, np.ones((1, 1), bool)), np.array([3])))

    assert (nodes(2**36 + 1), nodes(2**36 + 2)) == (1, 2)


def scheduler_friendly_nodes(problem, shapes, patterns):
    """Each shape is one Deployment, and every offering is in one zone."""
    zones = np.zeros(len(problem.cost), np.int64)
    scoring = NodeScoring(Cluster("test"), ("cpu", "memory"), problem.allocatable[:, :2], zones)
    return scheduler_aware.scheduler_friendly_nodes(problem, scoring, SchedulingQueue(shapes, shapes), patterns)


def test_nodes_on_which_the_scheduler_would_leave_a_pod_pending_give_way_to_slightly_more_expensive_ones():
    """The two small pods would go one to each node, and leave neither with room for the large one."""
    size, allocatable = np.array([[2, 2, 1], [4, 4, 1]]), np.array([[4, 4, 9], [8, 8, 9]])
    problem = Problem(size, allocatable, np.array([1.0, 2.05]), np.ones((2, 2), bool))
    tight = packer.pack(problem, np.array([2, 1]))

    patterns, offerings = scheduler_friendly_nodes(problem, np.array([0, 0, 1]), tight)

    assert (len(tight), patterns.tolist(), offerings.tolist()) == (2, [[2, 1]], [1])


@given(st.integers(0, 10**6), st.integers(2, 6))
def test_a_scheduler_aware_plan_is_valid_on_the_offerings_that_it_names(seed, shapes):
    problem, count = with_rules(seed, shapes, 4)
    if count.all() and len(tight := packer.pack(problem, count)) <= scheduler_aware.MAX_NODES:
        found = scheduler_friendly_nodes(problem, np.repeat(np.arange(shapes), count), tight)
        patterns, offerings = found or (tight, problem.cheapest(tight))
        assert cost_of_valid(problem, count, patterns) <= problem.cost[offerings].sum() + 1e-9
        assert problem.holding(patterns)[np.arange(len(patterns)), offerings].all()
