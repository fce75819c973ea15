"""Giving each new node the other offerings that EC2 may pick, so that a launch survives a shortage of one type.

Alternatives are added after all packing, so that they use only the part of a limit that no pod needs.
"""

from collections.abc import Hashable, Iterator

import numpy as np

from joiner.model.ec2.catalog import Offering
from joiner.model.plan import NewNode
from joiner.planning.packing.problem import Mask
from joiner.planning.scheduling.limits import PoolLimits, RemainingLimits
from joiner.planning.scheduling.new_nodes import NewNodePacker, PackedNode
from joiner.planning.scheduling.offerings import Offerings

# How many offerings a spot launch should name. With fewer, EC2 has too little choice to avoid the capacity that it is
# about to reclaim.
MIN_SPOT_OFFERINGS = 15
SIMILAR_PRICE = 1.2  # an alternative may cost this many times the planned offering's price
MAX_TYPES = 60  # instance types in one launch, unless minValues needs more


def with_alternative_offerings(
    packers: list[NewNodePacker], limits: RemainingLimits, fixed_labels: set[str]
) -> tuple[NewNode, ...]:
    """Returns the packers' nodes, each with its alternatives. `limits` is left unchanged.

    An alternative has the same values of `fixed_labels` as the planned offering.
    """
    if not packers:
        return ()
    limits = limits.copy()
    return tuple(node for packer in packers for node in _nodes_of(packer, limits, fixed_labels))


def _nodes_of(packer: NewNodePacker, remaining_limits: RemainingLimits, fixed_labels: set[str]) -> Iterator[NewNode]:
    options = packer.options
    offerings = options.offerings
    limits = PoolLimits(remaining_limits, offerings)
    # A large plan has many nodes that are alike, and they share one answer.
    cache: dict[Hashable, tuple[list[int], tuple[Offering, ...]]] = {}
    for node in packer.nodes:
        limits.refund(node.rows)
        candidates = node.holding & limits.within_limits() & node.interchangeable(offerings.is_reserved)
        for label in fixed_labels:
            codes = options.labels.column(label).codes
            candidates &= codes == codes[node.planned_row]

        key = (*node.rows, candidates.tobytes())
        if key not in cache:
            rows = _rows_with_alternatives(offerings, node, candidates)
            cache[key] = rows, tuple(offerings.listed[row] for row in rows)
        rows, node_offerings = cache[key]
        limits.spend(rows)
        yield NewNode(options.pool.name, options.custom_labels, node_offerings, tuple(node.pods))


def _rows_with_alternatives(offerings: Offerings, node: PackedNode, candidates: Mask) -> list[int]:
    """Returns the node's offerings, followed by the candidates of a similar price, cheapest first."""
    rows = list(dict.fromkeys([*node.rows, *_similarly_priced(offerings, node.planned_row, candidates)]))
    if offerings.is_committed.any():
        rows = _without_duplicates(offerings, rows)
    instance_types = list(dict.fromkeys(offerings.type_of[rows].tolist()))
    kept_types = set(instance_types[: max(MAX_TYPES, len(node.rows))])
    return [row for row in rows if offerings.type_of[row] in kept_types]


def _similarly_priced(offerings: Offerings, planned: int, candidates: Mask) -> list[int]:
    """Returns the candidates of the planned offering's capacity type that cost little more."""
    price = offerings.price
    is_spot = offerings.is_spot
    if not offerings.is_accelerated_or_metal[planned]:
        candidates = candidates & ~offerings.is_accelerated_or_metal
    rows = np.flatnonzero(candidates & (is_spot == is_spot[planned]))

    max_price = price[planned] * SIMILAR_PRICE
    if is_spot[planned]:
        # Pay more for a wide enough choice of spot, but no more than on-demand would cost.
        max_price = max(max_price, price[rows[:MIN_SPOT_OFFERINGS]].max(initial=0))
        on_demand_price = price[candidates & ~is_spot].min(initial=np.inf)
        max_price = min(max_price, max(on_demand_price, price[planned]))
    similar: list[int] = rows[price[rows] <= max_price].tolist()
    return similar


def _without_duplicates(offerings: Offerings, rows: list[int]) -> list[int]:
    """Returns the first row of each instance type and zone.

    An offering that a commitment covers has two rows, and EC2 refuses a request that names an offering twice.
    """
    first_rows: dict[tuple[str, str], int] = {}
    for row in rows:
        offering = offerings.listed[row]
        first_rows.setdefault((offering.instance_type, offering.zone), row)
    return list(first_rows.values())
