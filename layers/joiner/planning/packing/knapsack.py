"""Filling one node of every offering at once."""

import numpy as np

from joiner.planning.packing.problem import UNLIMITED, Floats, Ints, Problem

_ROUNDING = 1 + 1e-6  # so that a pod that just fits is never overlooked


def fill(problem: Problem, count: Ints, worth: Floats, first: Ints | None = None, share: Floats | None = None) -> Ints:
    """Two valuable patterns per offering, in rows n and n + offerings. `worth` is rows x shapes.

    Each step adds the shape that would be worth most if it alone filled the remaining room, and takes half of what
    fits. The second half of the rows counts only whole pods. `first` names a shape for each offering to start from,
    and `share` how much of it to take; that finds pairs of shapes that complement each other.
    """
    used = problem.size.any(0)
    size, free = problem.size[:, used], np.tile(problem.allocatable[:, used], (2, 1))
    # Shapes are compared in single precision, which is twice as fast. How many of the chosen one fit is exact.
    pods_per_unit = np.where(size > 0, _ROUNDING / np.maximum(size, 1), 1e12).T.astype(np.float32)
    left = np.tile(problem.allowed.T * problem.capped(count).astype(np.float32), (2, 1))
    taken, rows, value = np.zeros(left.shape, dtype=np.int64), np.arange(len(free)), worth.astype(np.float32)
    partial_from = np.repeat(np.array([2, np.inf], dtype=np.float32), len(problem.allocatable))[:, None]
    while len(rows):
        spare = (free + 0.5).astype(np.float32)
        fit = spare[:, :1] * pods_per_unit[0]
        for resource in range(1, len(pods_per_unit)):
            np.minimum(fit, spare[:, resource, None] * pods_per_unit[resource], out=fit)
        if first is not None and share is not None:
            best, part, first = np.tile(first, 2), share, None
        else:
            score = np.where(fit < partial_from, np.floor(fit), fit)
            score *= value
            score *= left > 0
            best, part = score.argmax(1), np.array(0.5)
        each, need = np.arange(len(rows)), size[best]
        was_open = (left[each, best] > 0) & (fit[each, best] >= 1)
        take = np.ceil(
            np.minimum(np.where(need > 0, free // np.maximum(need, 1), UNLIMITED).min(1), left[each, best]) * part
        )
        left[each, best] = (left[each, best] - take) * (take > 0)
        taken[rows, best] += (take := take.astype(np.int64))
        free -= take[:, None] * need
        if problem.conflicts is not None:
            left *= ~(problem.conflicts[best] & (take > 0)[:, None])
        if not was_open.all():
            rows, free, left, value, partial_from = (a[was_open] for a in (rows, free, left, value, partial_from))
    return taken


def jitter(value: Floats, offerings: int, noise: float, rng: np.random.Generator) -> Floats:
    """`value` as each row of `fill` is to see it. A little noise makes the rows try different shapes."""
    return value * (1 + noise * rng.standard_normal((2 * offerings, len(value)))) + 1e-12
