"""The benchmarks' figures are only as good as the model of Karpenter and the bound that they are measured against."""

import numpy as np
import pytest

from bench import bounds, karpenter_model
from joiner.planning.packing.problem import Problem, fits
from tests.planning.test_packer import optimum, random_problem


def case(seed, shapes, most):
    problem, count = random_problem(seed, shapes, 12, most)
    allowed = fits(problem.size, problem.allocatable)
    return Problem(problem.size, problem.allocatable, problem.cost, allowed), np.maximum(count, 1) * allowed.any(1)


@pytest.mark.parametrize("seed", range(8))
def test_the_model_of_karpenter_packs_as_going_pod_by_pod_would(seed):
    problem, count = case(seed, 5, 40)
    nodes = []
    for shape in sorted(range(5), key=lambda each: tuple(-problem.size[each])):
        for _ in range(count[shape]):
            with_room = [
                n for n in nodes if (n @ problem.size + problem.size[shape] <= problem.allocatable).all(1).any()
            ]
            nodes += [] if with_room else [np.zeros(5, dtype=int)]
            min(with_room or nodes[-1:], key=np.sum)[shape] += 1

    assert karpenter_model.pack(problem, count).tolist() == np.array(nodes).tolist()


def test_its_consolidation_makes_one_node_of_two_and_never_splits_one():
    problem = Problem(
        np.array([[1, 1, 1]]), np.array([[2, 2, 9], [8, 8, 9]]), np.array([1.0, 5.0]), np.ones((1, 2), bool)
    )

    model = karpenter_model.Consolidation(problem, np.array([1, 1]), np.array([[2], [2]]))

    assert (model.run(), model.evictions) == (5, 2)


@pytest.mark.parametrize("seed", range(8))
def test_the_bound_is_never_above_the_exhaustive_optimum_and_not_far_below(seed):
    problem, count = case(seed, 3, 3)

    assert 0.7 < bounds.lower_bound(problem, count) / optimum(problem, count) <= 1 + 1e-9
