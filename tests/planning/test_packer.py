import itertools
from functools import cache

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from joiner.planning.packing import packer
from joiner.planning.packing.problem import Problem, fits


def random_problem(seed, shapes, offerings, most):
    rng = np.random.default_rng(seed)
    cores = 2 ** rng.integers(1, 7, offerings)
    gib = cores * rng.choice([2, 4, 8], offerings)
    cost = (0.03 * cores + 0.004 * gib) * rng.uniform(0.85, 1.15, offerings)
    order = np.argsort(cost)
    room = np.column_stack([cores * 1000 - 70, (gib * 0.9 * 2**30).astype(np.int64), 10 + 4 * cores])[order]
    size = np.column_stack(
        [rng.integers(0, 4000, shapes), rng.integers(0, 2**33, shapes), np.ones(shapes, dtype=np.int64)]
    )
    allowed = fits(size, room) & (rng.random((shapes, offerings)) < rng.choice([0.4, 1], (shapes, 1)))
    return Problem(size, room, cost[order], allowed), rng.integers(1, most + 1, shapes) * allowed.any(1)


def cost_of_valid(problem, count, patterns):
    assert (patterns >= 0).all()
    assert (patterns.sum(0) == count).all()
    total = 0
    for pattern in patterns:
        holds = (problem.room >= pattern @ problem.size).all(1) & problem.allowed[pattern > 0].all(0)
        total += problem.cost[holds].min()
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
    return Problem(problem.size, problem.room, problem.cost, fits(problem.size, problem.room)), count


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
