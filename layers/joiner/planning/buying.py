"""Choosing the nodes to buy from one pool."""

from dataclasses import dataclass

import numpy as np

from joiner.model.plan import NewNode
from joiner.model.pods import Pod
from joiner.model.quantities import NODES
from joiner.planning.demand import Demand
from joiner.planning.limits import Allowance
from joiner.planning.menu import Menu
from joiner.planning.packing import packer
from joiner.planning.packing.problem import Ints, Mask, Problem

SIMILAR_PRICE = 1.2  # alternatives may cost this much more than the planned offering
MIN_SPOT_OFFERINGS = 15  # with fewer, EC2 has too little choice to avoid pools that it is about to reclaim
MAX_TYPES = 60


@dataclass(frozen=True)
class Purchase:
    menu: Menu
    row: int
    pattern: Ints
    pods: tuple[Pod, ...]


def buy(menu: Menu, demand: Demand, allowance: Allowance) -> list[Purchase]:
    """Packs what the menu can hold, trims to the limits, and packs the rest again into what the limits leave."""
    pool = menu.blueprint.pool.name
    names = allowance.names(pool)
    charges = menu.charges(names)
    bought: list[Purchase] = []
    while True:
        left = allowance.left(pool)
        allowed = _without_needless_exotics(menu, menu.suitable & menu.available & (charges <= left).all(1), demand)
        count = demand.count * allowed.any(1)
        if not count.any():
            return bought
        problem = Problem(demand.size, menu.room, menu.price + menu.node_cost, allowed)
        patterns = _pack_within(problem, count, int(left[names.index(NODES)]) if NODES in names else None)
        rows = problem.cheapest(patterns)
        urgency = np.where(patterns > 0, demand.priorities(), np.iinfo(np.int64).min + 1).max(1)
        for node in np.lexsort((-menu.price[rows], -urgency)):
            if (charges[rows[node]] <= allowance.left(pool)).all():
                allowance.spend(pool, charges[rows[node]])
                pattern = patterns[node]
                pods = (pod for shape in np.flatnonzero(pattern) for pod in demand.take(int(shape), pattern[shape]))
                bought.append(Purchase(menu, int(rows[node]), pattern, tuple(pods)))


def lower_bound(menu: Menu, demand: Demand, bought: list[Purchase]) -> float:
    problem = Problem(demand.size, menu.room, menu.price, menu.suitable & menu.available)
    return packer.lower_bound(problem, np.sum([purchase.pattern for purchase in bought], axis=0))


def with_alternatives(menu: Menu, demand: Demand, bought: list[Purchase], allowance: Allowance) -> list[NewNode]:
    """Adds the other offerings that EC2 may pick. It may pick any, so the limits are charged for the largest."""
    pool = menu.blueprint.pool.name
    charges = menu.charges(allowance.names(pool))
    problem = Problem(demand.size, menu.room, menu.price, menu.suitable & menu.available)
    offerings = [menu.offering(row) for row in range(len(menu))]
    holding: dict[bytes, Mask] = {}
    nodes = []
    for purchase in bought:
        if (key := purchase.pattern.tobytes()) not in holding:
            holding[key] = problem.holding(purchase.pattern[None])[0]
        planned = charges[purchase.row]
        rows = _similar(menu, purchase.row, holding[key] & (charges <= planned + allowance.left(pool)).all(1))
        allowance.spend(pool, charges[rows].max(0) - planned)
        nodes.append(NewNode(pool, menu.chosen, tuple(offerings[row] for row in rows), purchase.pods))
    return nodes


def _without_needless_exotics(menu: Menu, allowed: Mask, demand: Demand) -> Mask:
    needy = (demand.count > 0) & ~(allowed & ~menu.is_exotic).any(1)
    kept: Mask = allowed & (~menu.is_exotic | allowed[needy].any(0))
    return kept


def _pack_within(problem: Problem, count: Ints, most_nodes: int | None) -> Ints:
    """Under a limit on nodes, makes each node dearer until the pods gather on few enough."""
    patterns = packer.pack(problem, count)
    surcharge = float(problem.cost_of(patterns).mean()) / 8
    for _ in range(5):
        if most_nodes is None or len(patterns) <= most_nodes:
            break
        patterns = packer.pack(Problem(problem.size, problem.room, problem.cost + surcharge, problem.allowed), count)
        surcharge *= 8
    return patterns


def _similar(menu: Menu, planned: int, holds: Mask) -> list[int]:
    ceiling = menu.price[planned] * SIMILAR_PRICE
    holds = holds & (menu.is_exotic <= menu.is_exotic[planned])
    rows = np.flatnonzero(holds & (menu.is_spot == menu.is_spot[planned]))
    if menu.is_spot[planned]:
        ceiling = max(ceiling, menu.price[rows[:MIN_SPOT_OFFERINGS][-1]])
        on_demand = menu.price[holds & ~menu.is_spot].min(initial=np.inf)
        ceiling = min(ceiling, max(on_demand, menu.price[planned]))
    ordered = [planned, *(row for row in rows[menu.price[rows] <= ceiling].tolist() if row != planned)]
    types = set(list(dict.fromkeys(menu.type_of[ordered].tolist()))[:MAX_TYPES])
    return [row for row in ordered if menu.type_of[row] in types]
