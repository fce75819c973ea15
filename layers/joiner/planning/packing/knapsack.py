"""Filling one node of every offering at once."""

import numpy as np

from joiner.planning.packing.problem import Floats, Ints, Problem


def fill(problem: Problem, count: Ints, worth: Floats, first: Ints | None = None, share: Floats | None = None) -> Ints:
    """Two valuable patterns per offering, in rows n and n + offerings. `worth` is rows x shapes.

    Each step adds the shape that would be worth most if it alone filled the remaining room, and takes half of what
    fits. The second half of the rows counts only whole pods. `first` names a shape for each offering to start from,
    and `share` how much of it to take; that finds pairs of shapes that complement each other.
    """
    size = problem.size.astype(float)
    pods_per_unit = 1 / np.maximum(size, 1e-9).T
    free = np.tile(problem.room, (2, 1)).astype(float)
    available = np.tile(problem.allowed.T * problem.capped(count), (2, 1))
    left, taken = available.astype(float), np.zeros_like(available)
    whole = np.arange(len(free)) >= len(problem.room)
    rows = np.arange(len(free))
    while len(rows):
        spare = free[rows] + 0.5  # sizes are integers, so this only absorbs rounding
        fit = spare[:, :1] * pods_per_unit[0]
        for resource in range(1, len(pods_per_unit)):
            np.minimum(fit, spare[:, resource, None] * pods_per_unit[resource], out=fit)
        floor = np.floor(fit)
        possible = np.minimum(floor, left[rows])
        if first is not None and share is not None:
            best, part, first = np.tile(first, 2), share, None
        else:
            score = worth[rows] * np.where(whole[rows, None] | (fit < 2), floor, fit)
            best, part = np.where(possible > 0, score, -1).argmax(1), np.array(0.5)
        take = np.ceil(possible[np.arange(len(rows)), best] * part)
        left[rows, best] -= take
        taken[rows, best] += take.astype(np.int64)
        if problem.conflicts is not None:
            left[rows] *= ~problem.conflicts[best]
        free[rows] -= take[:, None] * size[best]
        rows = rows[take > 0]
    return taken


def jitter(value: Floats, offerings: int, noise: float, rng: np.random.Generator) -> Floats:
    """`value` as each row of `fill` is to see it. A little noise makes the rows try different shapes."""
    return value * (1 + noise * rng.standard_normal((2 * offerings, len(value)))) + 1e-12
