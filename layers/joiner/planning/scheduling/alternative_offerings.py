"""Giving each new node the other offerings that EC2 may pick, so that a launch survives a shortage of one type.

Alternatives are added after all packing, so that they use only the part of a limit that no pod needs.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from joiner.model.ec2.catalog import Offering
from joiner.model.plan import NewNode
from joiner.planning.packing.problem import Mask
from joiner.planning.scheduling.limits import PoolLimits, RemainingLimits
from joiner.planning.scheduling.new_nodes import NewNodePacker, PackedNode
from joiner.planning.scheduling.offerings import Offerings
from joiner.planning.scheduling.pool_options import PoolOptions
from joiner.planning.scheduling.spot_diversity import SpotDiversity, spot_millicores

# How many offerings a spot launch should name. With fewer, EC2 has too little choice to avoid the capacity that it is
# about to reclaim.
MIN_SPOT_OFFERINGS = 15
SIMILAR_PRICE = 1.2  # an alternative may cost this many times the planned offering's price
MAX_TYPES = 60  # instance types in one launch, unless minValues needs more


def with_alternative_offerings(
    packers: list[NewNodePacker], limits: RemainingLimits, fixed_labels: set[str]
) -> tuple[NewNode, ...]:
    """Returns the packers' nodes, each with its alternatives. `limits` is left unchanged.

    An alternative has the same values of `fixed_labels` as the planned offering. A spot node can lose its planned
    offering to one of its alternatives: see spot_diversity.py.
    """
    if not packers:
        return ()
    limits = limits.copy()
    diversity = _spot_diversity_by_pool(packers, limits)
    return tuple(node for packer in packers for node in _nodes_of(packer, limits, fixed_labels, diversity))


def _spot_diversity_by_pool(packers: list[NewNodePacker], limits: RemainingLimits) -> dict[Offerings, SpotDiversity]:
    """Returns one for each pool that launches spot, by the pool's offerings, with the planned offerings counted."""
    planned_rows: dict[Offerings, list[int]] = defaultdict(list)
    for packer in packers:  # a pool has one for each choice of its custom labels
        planned_rows[packer.options.offerings] += [node.planned_row for node in packer.nodes]
    by_pool = {}
    for offerings, rows in planned_rows.items():
        if offerings.is_spot[rows].any():
            running = limits.running_spot[offerings.node_template.pool.name]
            by_pool[offerings] = SpotDiversity(offerings, running, int(spot_millicores(offerings)[rows].sum()))
            for row in rows:
                by_pool[offerings].add([row])
    return by_pool


def _nodes_of(
    packer: NewNodePacker,
    remaining_limits: RemainingLimits,
    fixed_labels: set[str],
    diversity: dict[Offerings, SpotDiversity],
) -> Iterator[NewNode]:
    options = packer.options
    offerings = options.offerings
    limits = PoolLimits(remaining_limits, offerings)
    # A large plan has many nodes that are alike, and they share one answer.
    cache: dict[Hashable, tuple[list[int], tuple[Offering, ...]]] = {}
    alike = Counter(map(_kind_of, packer.nodes))
    for node in packer.nodes:
        limits.refund(node.rows)
        candidates = node.holding & limits.within_limits() & node.interchangeable(offerings.is_reserved)
        for label in fixed_labels:
            codes = options.labels.column(label).codes
            candidates &= codes == codes[node.planned_row]
        if not offerings.is_accelerated_or_metal[node.planned_row]:
            candidates &= ~offerings.is_accelerated_or_metal
        is_spot = offerings.is_spot[node.planned_row]
        if is_spot:
            diversity[offerings].remove([node.planned_row])
            kind = _kind_of(node)
            candidates = diversity[offerings].narrow(options, node.planned_row, candidates, kind, alike[kind])

        key = (*node.rows, candidates.tobytes())
        if key not in cache:
            rows = _rows_with_alternatives(options, node, candidates)
            cache[key] = rows, tuple(offerings.listed[row] for row in rows)
        rows, node_offerings = cache[key]
        limits.spend(rows)
        if is_spot:
            diversity[offerings].add(rows)
        yield NewNode(options.pool.name, options.custom_labels, node_offerings, tuple(node.pods))


def _kind_of(node: PackedNode) -> Hashable:
    """Returns what nodes have in common if the same offerings suit them."""
    return node.planned_row, node.holding.tobytes()


def _rows_with_alternatives(options: PoolOptions, node: PackedNode, candidates: Mask) -> list[int]:
    """Returns the node's offerings, followed by the candidates of a similar price, cheapest first."""
    offerings = options.offerings
    needed = node.rows
    if offerings.is_spot[node.planned_row] and not candidates[needed].all():
        needed = options.cheapest_meeting_min_values(candidates & offerings.is_spot) or needed
    rows = list(dict.fromkeys([*needed, *_similarly_priced(offerings, needed[0], candidates)]))
    if offerings.is_committed.any():
        rows = _without_duplicates(offerings, rows)
    instance_types = list(dict.fromkeys(offerings.type_of[rows].tolist()))
    kept_types = set(instance_types[: max(MAX_TYPES, len(needed))])
    return [row for row in rows if offerings.type_of[row] in kept_types]


def _similarly_priced(offerings: Offerings, planned: int, candidates: Mask) -> list[int]:
    """Returns the candidates of the planned offering's capacity type that cost little more."""
    price = offerings.price
    is_spot = offerings.is_spot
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
