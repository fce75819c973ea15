"""The packing problem, as arrays. The packer knows nothing of Kubernetes or EC2.

A pattern is one node's pods, as a count for each pod shape. A solution is an array of patterns: nodes x shapes.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

UNLIMITED = 2**40
_BLOCK_SIZE = 256  # patterns compared with every offering at once, which bounds the memory used


class DistinctAllowed(NamedTuple):
    """The different sets of offerings that a problem's shapes may run on."""

    rows: Mask  # sets x offerings
    row_of_shape: Ints


@dataclass(frozen=True)
class Problem:
    """Pod shapes, and the offerings that could hold them, cheapest first. Every shape requests some resource."""

    size: Ints  # shapes x resources: one pod's requests
    allocatable: Ints  # offerings x resources, less what DaemonSets take
    cost: Floats  # for each offering
    allowed: Mask  # shapes x offerings: whether one such pod may run there, and fits
    max_per_node: Ints | None = None  # for each shape: how many of its pods may share a node
    conflicts: Mask | None = None  # shapes x shapes, symmetric: the pairs that may not share a node

    def with_offerings(self, keep: Ints) -> "Problem":
        """Returns the problem with only the offerings at these indexes, in this order."""
        return replace(self, allocatable=self.allocatable[keep], cost=self.cost[keep], allowed=self.allowed[:, keep])

    def with_shapes(self, keep: Ints) -> "Problem":
        """Returns the problem with only the shapes at these indexes, in this order."""
        most = None if self.max_per_node is None else self.max_per_node[keep]
        conflicts = None if self.conflicts is None else self.conflicts[np.ix_(keep, keep)]
        return Problem(self.size[keep], self.allocatable, self.cost, self.allowed[keep], most, conflicts)

    def capped(self, count: Ints) -> Ints:
        """Returns how many of each shape's `count` pods may be on one node."""
        return count if self.max_per_node is None else np.minimum(count, self.max_per_node)

    def holding(self, patterns: Ints) -> Mask:
        """Returns patterns x offerings: whether each offering could run each pattern."""
        holds = np.ones((len(patterns), len(self.cost)), dtype=bool)
        for start in range(0, len(patterns), _BLOCK_SIZE):
            block = patterns[start : start + _BLOCK_SIZE]
            # Most of a pattern is zeros, so work on a list of its other entries, and reduce that node by node.
            node, shape = np.divmod(np.flatnonzero(block > 0), block.shape[1])
            pods = block[node, shape]
            nodes, first_entries = np.unique(node, return_index=True)
            allowed_bits = np.bitwise_and.reduceat(self._allowed_bits[shape], first_entries)
            allows_all = np.unpackbits(allowed_bits, axis=1, count=len(self.cost)).view(bool)
            requested = np.add.reduceat(self.size[shape] * pods[:, None], first_entries)
            holds[start + nodes] = allows_all & fits(requested, self.allocatable)
            if self.max_per_node is not None:
                holds[start + node[pods > self.max_per_node[shape]]] = False
            if self.conflicts is not None:
                clashes = self._conflict_bits[shape] & np.packbits(block > 0, axis=1)[node]
                holds[start + node[clashes.any(1)]] = False
        return holds

    def cheapest(self, patterns: Ints) -> Ints:
        """Returns the index of the cheapest offering that can run each pattern, or -1 if none can."""
        holds = self.holding(patterns)
        return np.where(holds.any(1), holds.argmax(1), -1)

    def cost_of(self, patterns: Ints) -> Floats:
        """Returns the cost of each pattern's cheapest offering, or infinity if it has none."""
        offering = self.cheapest(patterns)
        return np.where(offering >= 0, self.cost[offering], np.inf)

    def undominated(self) -> Ints:
        """Returns the offerings worth considering: no cheaper one has as much of everything and allows their shapes."""
        allows = self.distinct_allowed.rows.T  # offerings x distinct shapes
        # Many offerings allow the same set of shapes, so each set is compared with the others only once.
        shape_sets, set_of = _distinct_rows(np.packbits(allows, axis=1))
        allows_more = np.asarray((shape_sets[None] & ~shape_sets[:, None]).any(2))  # [a, b]: b has a shape that a lacks
        varies = np.ptp(self.allocatable, axis=0) > 0
        allocatable = self.allocatable[:, varies].T.copy()  # resources x offerings

        is_undominated = np.asarray(allows.any(1))
        kept = []
        for offering in range(len(self.cost)):
            if is_undominated[offering]:
                kept.append(offering)
                is_larger = (allocatable > allocatable[:, offering, None]).any(0)
                is_undominated &= allows_more[set_of[offering]][set_of] | is_larger
        return np.array(kept, dtype=np.int64)

    @cached_property
    def distinct_allowed(self) -> DistinctAllowed:
        """`allowed` without repeated rows. Thousands of shapes mostly have only a few different ones."""
        bits, row_of_shape = _distinct_rows(self._allowed_bits)
        return DistinctAllowed(np.unpackbits(bits, axis=1, count=len(self.cost)).view(bool), row_of_shape)

    @cached_property
    def _allowed_bits(self) -> NDArray[np.uint8]:
        return np.packbits(self.allowed, axis=1)

    @cached_property
    def _conflict_bits(self) -> NDArray[np.uint8]:
        assert self.conflicts is not None
        return np.packbits(self.conflicts, axis=1)


def _distinct_rows(bits: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], Ints]:
    """Returns the distinct rows, and the index among them of each row. Hashing is far quicker than `np.unique`."""
    bits = np.ascontiguousarray(bits)  # the rows of a transposed array are slow to read one by one
    index_by_content: dict[bytes, int] = {}
    indexes = np.array([index_by_content.setdefault(row.tobytes(), len(index_by_content)) for row in bits], np.int64)
    _, first_rows = np.unique(indexes, return_index=True)
    return bits[first_rows], indexes


def fits(requested: Ints, allocatable: Ints) -> Mask:
    """Returns whether each row of `requested` fits in each row of `allocatable`.

    It goes one resource at a time, which needs no three-dimensional array, and skips resources that always fit.
    """
    result = np.ones((len(requested), len(allocatable)), dtype=bool)
    for resource in np.flatnonzero(requested.max(0, initial=0) > allocatable.min(0, initial=UNLIMITED)):
        result &= requested[:, resource, None] <= np.ascontiguousarray(allocatable[:, resource])
    return result


def copies(free: Ints, size: Ints) -> Ints:
    """Returns how many pods with the requests `size` fit in each row of `free`."""
    is_requested = size > 0
    count: Ints = (free[..., is_requested] // size[is_requested]).min(-1, initial=UNLIMITED)
    return np.maximum(count, 0)
