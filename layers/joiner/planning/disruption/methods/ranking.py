"""The order in which consolidation tries nodes: those that waste most money for each pod evicted come first."""

from collections import defaultdict

import numpy as np

from joiner.model.k8s import labels
from joiner.model.k8s.requirements import Term, equal_to
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.packing.lp import ResourcePrices
from joiner.planning.scheduling.offerings import node_cost
from joiner.planning.scheduling.pod_matrix import BASIC_RESOURCES, as_matrix
from joiner.planning.scheduling.pool_options import OptionsCache, PoolOptions

# Pods often insist on these labels, so a node is compared only with offerings that have the same values.
_COMPARED_WITHIN = (labels.ARCH, labels.CAPACITY_TYPE)
_MIN_WASTE = 0.01  # of the node's cost, so that well-used nodes still have an order


def waste_per_eviction(candidates: list[Candidate], options_cache: OptionsCache) -> dict[Candidate, float]:
    """Returns each node's waste in dollars an hour, divided by its disruption cost.

    Waste is what a node costs beyond its pods' requests, at the best prices that its pool offers for those. Where
    resources cannot be priced, as on a GPU node, it is the idle share of the node's cost, plus a tenth.
    """
    priced = priced_waste(candidates, options_cache)
    waste = {node: priced.get(node, node.cost * (1.1 - min(node.utilization, 1))) for node in candidates}
    return {node: waste[node] / node.disruption_cost for node in candidates}


def priced_waste(candidates: list[Candidate], options_cache: OptionsCache) -> dict[Candidate, float]:
    """Returns the waste in dollars an hour of those nodes whose resources can be priced."""
    comparable: dict[tuple[str, Term], list[Candidate]] = defaultdict(list)
    for node in candidates:
        if node.pool and not node.has_devices:
            values = {key: node.node.labels[key] for key in _COMPARED_WITHIN if key in node.node.labels}
            comparable[node.claim.pool, equal_to(values)].append(node)
    waste: dict[Candidate, float] = {}
    for (pool, requirements), nodes in comparable.items():
        waste |= _waste_among(nodes, options_cache.options(pool, {}), requirements)
    return waste


def _waste_among(nodes: list[Candidate], options: PoolOptions, requirements: Term) -> dict[Candidate, float]:
    """Returns the nodes' waste against the pool's ordinary offerings, or nothing if it has none like them."""
    offerings = options.offerings
    allocatable = options.free_resources(BASIC_RESOURCES)
    is_ordinary = ~offerings.is_accelerated_or_metal & ~offerings.is_committed
    is_comparable = options.labels.satisfying(requirements) & is_ordinary & allocatable.all(1)
    if not is_comparable.any():
        return {}

    requested = as_matrix((node.requested for node in nodes), BASIC_RESOURCES).astype(float)  # nodes x resources
    costs = offerings.price[is_comparable] + node_cost(options.node_template)
    unit_prices = ResourcePrices(allocatable[is_comparable], costs).highest_for(np.maximum(requested.sum(0), 1))
    return {
        node: max(node.cost - worth, _MIN_WASTE * node.cost)
        for node, worth in zip(nodes, requested @ unit_prices, strict=True)
    }
