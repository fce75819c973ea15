"""Splits a saving by its causes. The parts add up to the whole, and a part is negative where the cost rises.

Each pod is charged for the share of its node that it requests, before and after the move. What a pod saves goes to
the difference between its two nodes, and so does the change in price of the room that stays idle beside it. All the
rest, which is room that no longer stands idle, is packing.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from joiner.model.ec2.catalog import SPOT, Offering
from joiner.model.ec2.cpu_speed import cpu_speed
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, MEMORY, Resources
from joiner.model.plan import NewNode
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.candidates import Candidate
from joiner_cli.cpu_speeds import LEAST_SLOWDOWN

# By JSON field.
TITLES = {
    "packing": "Packing",
    "otherTypes": "Other instance types",
    "slowerCpus": "Slower CPUs",
    "spot": "Spot",
    "arm": "Arm",
    "nodeGroups": "Node groups that Joiner would not remove",
}


class _Share(NamedTuple):
    """The part of a node that one pod is charged for."""

    offering: Offering
    fraction: float

    @property
    def cost(self) -> float:
        return self.offering.price * self.fraction


def split(snapshot: Snapshot, leaving: Sequence[Candidate], launch: Sequence[NewNode]) -> dict[str, float]:
    """Returns the hourly saving of replacing the `leaving` nodes with those in `launch`, for each of TITLES."""
    saving: dict[str, float] = dict.fromkeys(TITLES, 0.0)
    total = 0.0
    before: dict[str, _Share] = {}
    in_node_groups: set[str] = set()
    for candidate in leaving:
        offering = candidate.claim.offering
        assert offering is not None
        total += offering.price
        before |= _shares(candidate.reschedulable_pods, offering, candidate.node.allocatable)
        if candidate.claim.pool in snapshot.unmanaged_pools:
            saving["nodeGroups"] += offering.price
            in_node_groups.update(pod.key for pod in candidate.reschedulable_pods)

    for node in launch:
        offering = node.offerings[0]
        total -= offering.price
        allocatable = snapshot.node_templates[node.pool].allocatable(snapshot.catalog.types[offering.instance_type])
        shares = _shares(node.pods, offering, allocatable)
        used = sum(share.fraction for share in shares.values())
        for pod, after in shares.items():
            if pod in in_node_groups:  # which also pay for the idle part of the nodes that they need
                saving["nodeGroups"] -= after.cost / used if used else offering.price / len(shares)
            elif pod in before and used:
                for cause, amount in _causes_of_move(snapshot, before[pod], after).items():
                    saving[cause] += amount / used
    saving["packing"] = total - sum(saving.values())
    return saving


def _shares(pods: Sequence[Pod], offering: Offering, allocatable: Resources) -> dict[str, _Share]:
    """Returns each pod's share of a node. Together they make up what is requested of its most requested resource."""
    resources = [name for name, amount in allocatable.items() if amount and (name in (CPU, MEMORY) or "/gpu" in name)]
    used = Counter[str]()
    weights = {}
    for pod in pods:
        requests = {name: pod.shape.requests.get(name, 0) for name in resources}
        used.update(requests)
        weights[pod.key] = max((amount / allocatable[name] for name, amount in requests.items()), default=0)
    used_fraction = min(max((used[name] / allocatable[name] for name in resources), default=0), 1)
    scale = used_fraction / (sum(weights.values()) or 1)
    return {pod: _Share(offering, weight * scale) for pod, weight in weights.items()}


def _causes_of_move(snapshot: Snapshot, before: _Share, after: _Share) -> dict[str, float]:
    """Returns what one pod saves by its new node's capacity type, and then by that node's instance type."""
    old, new = before.offering, after.offering
    causes = {}
    cost = after.cost  # on the new instance type, but bought as the old node was
    if (old.capacity_type == SPOT) != (new.capacity_type == SPOT):
        price = snapshot.catalog.price(new.instance_type, new.zone, old.capacity_type) or new.price
        cost = price * after.fraction
        causes["spot"] = cost - after.cost

    by_type = before.cost - cost
    old_type, new_type = snapshot.catalog.types[old.instance_type], snapshot.catalog.types[new.instance_type]
    if old_type.arch != new_type.arch:
        causes["arm"] = by_type
    elif old_type.name.partition(".")[0] != new_type.name.partition(".")[0]:
        speed_ratio = cpu_speed(new_type.name) / cpu_speed(old_type.name)
        if by_type > 0 and speed_ratio <= 1 - LEAST_SLOWDOWN:
            # No more than it would cost to buy the lost speed back, as further vCPUs of the new type.
            causes["slowerCpus"] = min(by_type, cost / speed_ratio - cost)
        causes["otherTypes"] = by_type - causes.get("slowerCpus", 0)
    return causes
