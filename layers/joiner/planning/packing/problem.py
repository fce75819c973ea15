"""What the packer sees: arrays only. A pattern is one node's pods, as a count per shape."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

UNLIMITED = 2**40
_BLOCK = 256  # patterns compared with every offering at once; bounds the memory used


@dataclass(frozen=True)
class Problem:
    """Offerings are in order of cost. Every shape needs some of at least one resource."""

    size: Ints  # shapes x resources
    room: Ints  # offerings x resources
    cost: Floats  # per offering
    allowed: Mask  # shapes x offerings; true only where one such pod fits, too
    most: Ints | None = None  # per shape: how many may share a node
    conflicts: Mask | None = None  # shapes x shapes, symmetric: which pairs may not share a node

    def with_offerings(self, keep: Ints) -> "Problem":
        return replace(self, room=self.room[keep], cost=self.cost[keep], allowed=self.allowed[:, keep])

    def with_shapes(self, keep: Ints) -> "Problem":
        most = None if self.most is None else self.most[keep]
        conflicts = None if self.conflicts is None else self.conflicts[np.ix_(keep, keep)]
        return Problem(self.size[keep], self.room, self.cost, self.allowed[keep], most, conflicts)

    def capped(self, count: Ints) -> Ints:
        return count if self.most is None else np.minimum(count, self.most)

    def holding(self, patterns: Ints) -> Mask:
        """patterns x offerings: which offerings could take each pattern."""
        used = np.flatnonzero(patterns.any(0))
        barred = (patterns[:, used] > 0).astype(np.float32) @ (~self.allowed[used]).astype(np.float32)
        holds: Mask = (barred == 0) & fits(patterns @ self.size, self.room)
        if self.most is not None:
            holds[(patterns > self.most).any(1)] = False
        if self.conflicts is not None:
            present = (patterns[:, used] > 0).astype(np.float32)
            holds[(present @ self.conflicts[np.ix_(used, used)].astype(np.float32) * present).any(1)] = False
        return holds

    def cheapest(self, patterns: Ints) -> Ints:
        """The cheapest offering that takes each pattern, or -1."""
        choice = np.empty(len(patterns), dtype=np.int64)
        for start in range(0, len(patterns), _BLOCK):
            holds = self.holding(patterns[start : start + _BLOCK])
            choice[start : start + _BLOCK] = np.where(holds.any(1), holds.argmax(1), -1)
        return choice

    def cost_of(self, patterns: Ints) -> Floats:
        choice = self.cheapest(patterns)
        return np.where(choice >= 0, self.cost[choice], np.inf)

    def undominated(self) -> Ints:
        """The offerings that no cheaper one matches both in room and in the shapes it allows."""
        classes = np.unique(np.packbits(self.allowed, axis=1), axis=0)
        merits = np.hstack([self.room, np.unpackbits(classes, axis=1, count=len(self.cost)).T])
        left, kept = np.flatnonzero(self.allowed.any(0)), []
        while len(left):
            kept.append(left[0])
            left = left[(merits[left] > merits[left[0]]).any(1)]
        return np.array(kept, dtype=np.int64)


def fits(loads: Ints, room: Ints) -> Mask:
    """loads x rooms. One resource at a time, which needs no three-dimensional array."""
    result = np.ones((len(loads), len(room)), dtype=bool)
    for resource in range(room.shape[1]):
        result &= loads[:, resource, None] <= room[None, :, resource]
    return result


def copies(free: Ints, size: Ints) -> Ints:
    """How many pods of one size fit in each row of `free`."""
    wanted = size > 0
    most: Ints = (free[..., wanted] // size[wanted]).min(-1, initial=UNLIMITED)
    return np.maximum(most, 0)
