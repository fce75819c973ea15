"""kube-scheduler's default scoring, which every simulation of the scheduler shares.

The scheduler binds a pod to the node that scores highest. In both functions, the first axis of `free_fraction` is CPU
and memory: the fraction of each that a node would have free with the pod bound.
"""

import numpy as np
from numpy.typing import NDArray

CPU_AND_MEMORY = slice(2)  # the resources that are scored; they come first in each of the planner's arrays


def score_by_plugin(free_fraction: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns each node's score as the scheduler's two plugins define it. The benchmarks' scheduler uses this."""
    cpu, memory = free_fraction
    least_allocated = (cpu + memory) / 2
    balanced_allocation = -np.abs(cpu - memory) / 2
    return np.asarray(least_allocated + balanced_allocation)


def default_score(free_fraction: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns `score_by_plugin` in one step, for the planner: the two plugins add up to the smaller fraction."""
    return np.asarray(free_fraction.min(axis=0))
