"""The lower bound of a simulation: a cost below which no nodes of the pools could hold the trace's pods.

It depends on the trace and the pools alone, so two runs with different settings have the same bound.
"""

import math
from collections import defaultdict

import numpy as np

from joiner.model.k8s.pods import PodShape
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.lp import ResourcePrices
from joiner.planning.packing.problem import Floats, Ints
from joiner.planning.scheduling.pod_groups import PodGroup
from joiner.planning.scheduling.pool_options import OptionsCache
from joiner_cli.simulation.trace import Trace
from joiner_cli.simulation.workloads import PodTemplates


def hourly_bounds(empty: Snapshot, trace: Trace, templates: PodTemplates) -> list[tuple[int, float]]:
    """Returns each second at which the bound changes, with the bound from then on in dollars an hour.

    The bound is the cost of the cheapest fractions of nodes that add up to the pods' requests. A pod that no pool
    could hold is left out.
    """
    shape_of_row = [templates.of(row).shape for row in trace.pods]
    shapes = list(dict.fromkeys(shape_of_row))
    resources = sorted({resource for shape in shapes for resource in shape.requests})
    held, room, prices = _offerings(empty, shapes, resources)
    if not held:
        return [(trace.start, 0.0)]

    sizes = {shape: np.array([shape.requests.get(name, 0) for name in resources], dtype=float) for shape in held}
    changes: dict[int, Floats] = defaultdict(lambda: np.zeros(len(resources)))
    for row, shape in zip(trace.pods, shape_of_row, strict=True):
        if shape in held:
            changes[row.arrives_at] += sizes[shape]
            if row.leaves_at < math.inf:
                changes[int(row.leaves_at)] -= sizes[shape]

    resource_prices = ResourcePrices(room, prices)
    requested = np.zeros(len(resources))
    bounds = []
    for second in sorted({trace.start, *changes}):
        requested = requested + changes[second]
        bounds.append((second, float(requested @ resource_prices.highest_for(requested)) if requested.any() else 0.0))
    return bounds


def _offerings(empty: Snapshot, shapes: list[PodShape], resources: list[str]) -> tuple[set[PodShape], Ints, Floats]:
    """Returns the shapes that some pool could hold, and the room and price of each offering that holds any."""
    held = set()
    cheapest: dict[tuple[int, ...], float] = {}  # by room
    for options in OptionsCache(empty).ranked_options(shapes, set()).all:
        is_useful = np.zeros(len(options.offerings), dtype=bool)
        for shape in shapes:
            fitting = options.fitting(PodGroup(shape))
            if fitting.any():
                held.add(shape)
                is_useful |= fitting
        rooms = options.free_resources(resources)[is_useful].tolist()
        for room, price in zip(map(tuple, rooms), options.offerings.list_price[is_useful].tolist(), strict=True):
            cheapest[room] = min(price, cheapest.get(room, price))
    return held, np.array(list(cheapest), dtype=np.int64), np.array(list(cheapest.values()))
