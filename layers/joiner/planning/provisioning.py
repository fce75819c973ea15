"""The provisioning pipeline: subtract claims, fill existing nodes, then pack each pool by weight within limits."""

from joiner.model.plan import Plan
from joiner.model.snapshot import Snapshot
from joiner.planning import buying, obstacles
from joiner.planning.demand import Demand, pods_needing_a_place
from joiner.planning.hosts import fill_hosts
from joiner.planning.limits import Allowance
from joiner.planning.menu import Menu
from joiner.planning.open_labels import label_choices


def provision(snapshot: Snapshot) -> Plan:
    pods = pods_needing_a_place(snapshot)
    if not pods:
        return Plan(lower_bound=0)
    demand = Demand(pod for pod in pods if not pod.shape.unsupported)
    placements = fill_hosts(snapshot, demand)

    allowance = Allowance(snapshot)
    menus, orders = [], []
    for blueprint in snapshot.blueprints.values():
        waiting = [shape for shape, count in zip(demand.shapes, demand.count, strict=True) if count]
        for chosen in label_choices(blueprint, waiting):
            if demand.count.any():
                menus.append(menu := Menu(snapshot, blueprint, chosen, demand))
                if bought := buying.buy(menu, demand, allowance):
                    orders.append((menu, bought))

    stuck = obstacles.explain(snapshot, demand, menus, allowance)
    stuck += [obstacles.unsupported(snapshot, pod) for pod in pods if pod.shape.unsupported]
    # Alternatives come last, so that they use only the part of a limit that no pod needs.
    nodes = [node for menu, bought in orders for node in buying.with_alternatives(menu, demand, bought, allowance)]
    return Plan(
        launch=tuple(nodes),
        place=placements,
        unschedulable=tuple(stuck),
        lower_bound=sum(buying.lower_bound(menu, demand, bought) for menu, bought in orders),
    )
