"""What the packer sees: arrays only. A pattern is one node's pods, as a count per shape."""

from dataclasses import dataclass, replace
from functools import cached_property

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
    allocatable: Ints  # offerings x resources
    cost: Floats  # per offering
    allowed: Mask  # shapes x offerings; true only where one such pod fits, too
    most: Ints | None = None  # per shape: how many may share a node
    conflicts: Mask | None = None  # shapes x shapes, symmetric: which pairs may not share a node

    def with_offerings(self, keep: Ints) -> "Problem":
        return replace(self, allocatable=self.allocatable[keep], cost=self.cost[keep], allowed=self.allowed[:, keep])

    def with_shapes(self, keep: Ints) -> "Problem":
        most = None if self.most is None else self.most[keep]
        conflicts = None if self.conflicts is None else self.conflicts[np.ix_(keep, keep)]
        return Problem(self.size[keep], self.allocatable, self.cost, self.allowed[keep], most, conflicts)

    def capped(self, count: Ints) -> Ints:
        return count if self.most is None else np.minimum(count, self.most)

    def holding(self, patterns: Ints) -> Mask:
        """patterns x offerings: which offerings could take each pattern."""
        holds = np.ones((len(patterns), len(self.cost)), dtype=bool)
        for start in range(0, len(patterns), _BLOCK):
            block = patterns[start : start + _BLOCK]
            node, shape = np.divmod(np.flatnonzero(block > 0), block.shape[1])  # most of a pattern is zeros
            nodes, starts = np.unique(node, return_index=True)
            amount = block[node, shape]
            bits = np.bitwise_and.reduceat(self._allowed_bits[shape], starts)
            loads = np.add.reduceat(self.size[shape] * amount[:, None], starts)
            holds[start + nodes] = np.unpackbits(bits, axis=1, count=len(self.cost)).view(bool) & fits(
                loads, self.allocatable
            )
            if self.most is not None:
                holds[start + node[amount > self.most[shape]]] = False
            if self.conflicts is not None:
                clashes = self._conflict_bits[shape] & np.packbits(block > 0, axis=1)[node]
                holds[start + node[clashes.any(1)]] = False
        return holds

    def cheapest(self, patterns: Ints) -> Ints:
        """The cheapest offering that takes each pattern, or -1."""
        holds = self.holding(patterns)
        return np.where(holds.any(1), holds.argmax(1), -1)

    def cost_of(self, patterns: Ints) -> Floats:
        choice = self.cheapest(patterns)
        return np.where(choice >= 0, self.cost[choice], np.inf)

    def undominated(self) -> Ints:
        """The offerings that no cheaper one matches both in room and in the shapes it allows."""
        classes = np.array(list({row.tobytes(): row for row in self._allowed_bits}.values()))
        allows = np.unpackbits(classes, axis=1, count=len(self.cost)).T
        # Offerings that allow the same shapes are many, so each set of shapes is compared with the others once.
        sets, which = np.unique(np.packbits(allows, axis=1), axis=0, return_inverse=True)
        adds_shapes, which = np.asarray((sets[None] & ~sets[:, None]).any(2)), which.ravel()
        room = self.allocatable[:, np.ptp(self.allocatable, axis=0) > 0].T.copy()
        is_left, kept = np.asarray(allows.any(1)), []
        for offering in range(len(self.cost)):
            if is_left[offering]:
                kept.append(offering)
                is_left &= adds_shapes[which[offering]][which] | (room > room[:, offering, None]).any(0)
        return np.array(kept, dtype=np.int64)

    @cached_property
    def _allowed_bits(self) -> NDArray[np.uint8]:
        return np.packbits(self.allowed, axis=1)

    @cached_property
    def _conflict_bits(self) -> NDArray[np.uint8]:
        assert self.conflicts is not None
        return np.packbits(self.conflicts, axis=1)


def fits(loads: Ints, room: Ints) -> Mask:
    """loads x rooms. One resource at a time, which needs no three-dimensional array."""
    result = np.ones((len(loads), len(room)), dtype=bool)
    for resource in np.flatnonzero(loads.max(0, initial=0) > room.min(0, initial=UNLIMITED)):
        result &= loads[:, resource, None] <= np.ascontiguousarray(room[:, resource])
    return result


def copies(free: Ints, size: Ints) -> Ints:
    """How many pods of one size fit in each row of `free`."""
    wanted = size > 0
    most: Ints = (free[..., wanted] // size[wanted]).min(-1, initial=UNLIMITED)
    return np.maximum(most, 0)
