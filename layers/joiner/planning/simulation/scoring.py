"""kube-scheduler's default scoring, which every simulation of the scheduler shares."""

import numpy as np
from numpy.typing import NDArray


def default_score(free_fraction: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns each node's score for one pod. The scheduler binds the pod to the node that scores highest.

    The first axis of `free_fraction` is CPU and memory: the fraction of each that would be free with the pod bound.
    LeastAllocated is the mean of the two, and BalancedAllocation takes off half of their difference. Together that
    is the smaller of the two.
    """
    return np.asarray(free_fraction.min(axis=0))
