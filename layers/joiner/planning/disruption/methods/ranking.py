"""Which nodes are worth trying first: those that waste most money for each pod that would be evicted."""

from collections import defaultdict

import numpy as np

from joiner.model.k8s import labels
from joiner.model.k8s.requirements import equal_to
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.packing.lp import ResourcePrices
from joiner.planning.scheduling.offerings import node_cost
from joiner.planning.scheduling.pod_matrix import BASIC_RESOURCES, as_matrix
from joiner.planning.scheduling.pool_options import OptionsCache

_LIKE = (labels.ARCH, labels.CAPACITY_TYPE)  # which pods often insist on, so a node is compared within them
_LEAST_WASTE = 0.01


def promises(candidates: list[Candidate], options_cache: OptionsCache) -> dict[Candidate, float]:
    """Waste is what a node costs beyond its pods' requests, at the best prices that its pool offers for them."""
    waste = {each: each.cost * (1.1 - min(each.utilization, 1)) for each in candidates}  # where no price applies
    alike = defaultdict(list)
    for each in (each for each in candidates if each.pool and not each.has_devices):
        alike[each.claim.pool, equal_to({k: each.node.labels[k] for k in _LIKE if k in each.node.labels})].append(each)
    for (pool, term), nodes in alike.items():
        options = options_cache.options(pool, {})
        room = options.room(BASIC_RESOURCES)
        rows = (
            options.labels.satisfying(term)
            & ~options.offerings.is_accelerated_or_metal
            & ~options.offerings.is_committed
            & room.all(1)
        )
        if rows.any():
            loads = as_matrix((each.requested for each in nodes), BASIC_RESOURCES).astype(float)
            pricing = ResourcePrices(room[rows], options.offerings.price[rows] + node_cost(options.node_template))
            for each, worth in zip(nodes, loads @ pricing.dearest_for(np.maximum(loads.sum(0), 1)), strict=True):
                waste[each] = max(each.cost - worth, _LEAST_WASTE * each.cost)
    return {each: waste[each] / each.disruption_cost for each in candidates}
