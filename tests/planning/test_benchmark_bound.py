"""The benchmarks' figures are only as good as the bound that they are measured against."""

import numpy as np
import pytest

from bench import bounds
from joiner.planning.packing.problem import Problem, fits
from tests.planning.test_packer import optimum, random_problem


def case(seed, shapes, most):
    problem, count = random_problem(seed, shapes, 12, most)
    allowed = fits(problem.size, problem.allocatable)
    return Problem(problem.size, problem.allocatable, problem.cost, allowed), np.maximum(count, 1) * allowed.any(1)


@pytest.mark.parametrize("seed", range(8))
def test_the_bound_is_never_above_the_exhaustive_optimum_and_not_far_below(seed):
    problem, count = case(seed, 3, 3)

    assert 0.7 < bounds.lower_bound(problem, count) / optimum(problem, count) <= 1 + 1e-9
