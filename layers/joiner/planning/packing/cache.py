"""Remembering packings. Attempts differ in only a few pods, so most of them give a pool the same problem again."""

import hashlib
from collections.abc import Callable

import numpy as np

from joiner.planning.packing import packer
from joiner.planning.packing.problem import Ints, Problem


class PackingCache:
    """The packer, with its answers kept by the content of the problem."""

    def __init__(self, is_expired: Callable[[], bool]) -> None:
        self._is_expired = is_expired
        self._patterns: dict[tuple[bytes, bool], Ints] = {}

    def pack(self, problem: Problem, count: Ints, is_quick: bool) -> Ints:
        """Returns what `packer.pack` does."""
        present = np.flatnonzero(count)
        reduced = problem.with_shapes(present)
        key = (_digest(reduced, count[present]), is_quick)
        if key not in self._patterns:
            self._patterns[key] = packer.pack(reduced, count[present], self._is_expired, is_quick)
        packed = self._patterns[key]
        patterns = np.zeros((len(packed), len(count)), dtype=packed.dtype)
        patterns[:, present] = packed
        return patterns


def _digest(problem: Problem, count: Ints) -> bytes:
    digest = hashlib.sha256()
    allowed = np.packbits(problem.allowed)
    for array in (count, problem.size, problem.allocatable, problem.cost, allowed, problem.max_per_node):
        digest.update(b"none" if array is None else repr(array.shape).encode() + array.tobytes())
    if problem.conflicts is not None:
        digest.update(np.packbits(problem.conflicts).tobytes())
    return digest.digest()
