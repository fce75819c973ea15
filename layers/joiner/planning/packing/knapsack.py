"""The knapsack heuristic: fills one node of every offering at once with the most valuable pods."""

import numpy as np

from joiner.planning.packing.problem import UNLIMITED, Floats, Ints, Problem

_ROUNDING = 1 + 1e-6  # so that a pod that just fits is never overlooked


def fill(problem: Problem, count: Ints, worth: Floats, first: Ints | None = None, share: Floats | None = None) -> Ints:
    """Returns two valuable patterns for each offering, in rows n and n + offerings. `worth` is rows x shapes.

    Each step picks the shape that would be worth most if it alone filled the rest of the node, and adds half as many
    pods as fit. The second half of the rows counts only whole pods when it picks. `first` names a shape for each
    offering to start from, and `share` how much of it each row takes; that finds shapes that complement each other.
    """
    is_requested = problem.size.any(0)
    size = problem.size[:, is_requested]
    # Shapes are compared in single precision, which is twice as fast. How many of the chosen shape fit is exact.
    pods_per_unit = np.where(size > 0, _ROUNDING / np.maximum(size, 1), 1e12).T.astype(np.float32)

    # Each of these has a row for each pattern that is still being filled.
    free = np.tile(problem.allocatable[:, is_requested], (2, 1))
    left = np.tile(problem.allowed.T * problem.capped(count).astype(np.float32), (2, 1))
    value = worth.astype(np.float32) * (left > 0)  # zero once a shape has no pod left
    open_rows = np.arange(len(free))
    halfway = len(problem.allocatable)  # the open rows before this one count fractions, from two pods up

    patterns = np.zeros(left.shape, dtype=np.int64)
    while len(open_rows):
        spare = (free + 0.5).astype(np.float32)
        fitting = spare[:, :1] * pods_per_unit[0]  # rows x shapes: how many pods would fit, with fractions
        for resource in range(1, len(pods_per_unit)):
            np.minimum(fitting, spare[:, resource, None] * pods_per_unit[resource], out=fitting)

        if first is not None and share is not None:
            chosen, part = np.tile(first, 2), share
            first = None
        else:
            score = np.floor(fitting)
            np.maximum(score[:halfway], fitting[:halfway] * (fitting[:halfway] >= 2), out=score[:halfway])
            score *= value
            chosen, part = score.argmax(1), np.array(0.5)

        row = np.arange(len(open_rows))
        requests = size[chosen]
        pods_left = left[row, chosen]
        stays_open = (pods_left > 0) & (fitting[row, chosen] >= 1)
        exact_fit = np.where(requests > 0, free // np.maximum(requests, 1), UNLIMITED).min(1)
        added = np.ceil(np.minimum(exact_fit, pods_left) * part).astype(np.int64)
        pods_left = (pods_left - added) * (added > 0)  # a shape that does not fit is ruled out
        left[row, chosen] = pods_left
        value[row, chosen] *= pods_left > 0
        patterns[open_rows, chosen] += added
        free -= added[:, None] * requests
        if problem.conflicts is not None:
            is_compatible = ~(problem.conflicts[chosen] & (added > 0)[:, None])
            left *= is_compatible
            value *= is_compatible

        if not stays_open.all():
            halfway = int(np.count_nonzero(stays_open[:halfway]))
            open_rows, free, left, value = (array[stays_open] for array in (open_rows, free, left, value))
    return patterns


def jitter(value: Floats, offerings: int, noise: float, rng: np.random.Generator) -> Floats:
    """Returns each shape's value for each row of `fill`. A little noise makes the rows try different shapes."""
    return value * (1 + noise * rng.standard_normal((2 * offerings, len(value)))) + 1e-12
