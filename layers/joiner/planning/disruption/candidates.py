"""A node that might leave, and what it would cost and save."""

from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from joiner.model.config.cluster import Thresholds
from joiner.model.config.node_pool import NodePool
from joiner.model.ec2.catalog import SPOT
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, MEMORY, Resources
from joiner.model.plan import Removal
from joiner.model.pool_status import PoolStatus
from joiner.model.records.node_claims import NodeClaim
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import total_requests
from joiner.planning.scheduling.offerings import node_cost


@dataclass(frozen=True, eq=False)
class Candidate:
    snapshot: Snapshot
    claim: NodeClaim
    node: Node

    @property
    def pool(self) -> NodePool | None:
        node_template = self.snapshot.node_templates.get(self.claim.pool)
        return node_template.pool if node_template else None

    @property
    def pool_status(self) -> PoolStatus:
        return self.snapshot.pool_statuses[self.claim.pool]

    @property
    def expires_at(self) -> float | None:
        """When the node reaches its pool's expireAfter. None without one, or for a Node from a file that has no age."""
        lifetime = self.pool.expire_after if self.pool else None
        if lifetime is None or not self.claim.created_at:
            return None
        return self.claim.created_at + lifetime

    def removal(self, reason: Reason, detail: str = "", forceful: bool = False) -> Removal:
        return Removal(self.node.name, self.claim.id, reason, detail, forceful)

    @property
    def thresholds(self) -> Thresholds:
        return self.snapshot.cluster.thresholds.get(self.claim.pool) or Thresholds()

    @property
    def is_static(self) -> bool:
        return self.pool_status.is_static

    @property
    def is_spot(self) -> bool:
        return self.claim.offering is not None and self.claim.offering.capacity_type == SPOT

    @cached_property
    def workload_pods(self) -> list[Pod]:
        """The pods that keep it from being empty."""
        return [pod for pod in self.snapshot.pods_on(self.node) if pod.holds_node(self.snapshot.now)]

    @property
    def real_pods(self) -> list[Pod]:
        """Its workload pods, without the placeholders that stand for headroom."""
        return [pod for pod in self.workload_pods if not pod.is_placeholder]

    @cached_property
    def reschedulable_pods(self) -> list[Pod]:
        """The pods that would need a place elsewhere."""
        return [pod for pod in self.workload_pods if pod.returns_after_eviction]

    @property
    def requested(self) -> Resources:
        return total_requests(self.workload_pods, self.snapshot.storage)

    @property
    def has_devices(self) -> bool:
        kind = self.snapshot.catalog.types.get(self.node.labels.get(labels.INSTANCE_TYPE, ""))
        return kind is None or kind.is_accelerated_or_metal

    @cached_property
    def cost(self) -> float:
        """Dollars an hour at today's price, with any overlay, its disks and any fee, and before any commitment."""
        offering, node_template = self.claim.offering, self.snapshot.node_templates.get(self.claim.pool)
        if offering is None or node_template is None:
            return 0
        today = self.snapshot.catalog.price(offering.instance_type, offering.zone, offering.capacity_type)
        kind, price = self.snapshot.catalog.types.get(offering.instance_type), today or offering.price
        if kind and self.snapshot.cluster.overlays:
            price = node_template.overlaid_price(kind, replace(offering, price=price))
        return price + node_cost(node_template)

    @cached_property
    def disruption_cost(self) -> float:
        """Karpenter's measure, which weighs each pod by its priority and its deletion cost."""
        costs = (1 + pod.deletion_cost / 2**27 + pod.priority / 2**25 for pod in self.workload_pods)
        return 1 + sum(min(max(cost, 0), 10) for cost in costs)

    @cached_property
    def utilization(self) -> float:
        """As Cluster Autoscaler has it: the share of its GPUs that is requested, or else of its CPU or memory."""
        load = total_requests(
            (pod for pod in self.snapshot.pods_on(self.node) if not pod.finished), self.snapshot.storage
        )
        room = {name: amount for name, amount in self.node.allocatable.items() if amount}
        names = [name for name in room if name.endswith("/gpu")] or room.keys() & {CPU, MEMORY}
        return max((load.get(name, 0) / room[name] for name in names), default=0)


def candidates_of(snapshot: Snapshot) -> list[Candidate]:
    """Returns a candidate for each NodeClaim whose Node has registered."""
    return [Candidate(snapshot, claim, node) for claim in snapshot.state.claims if (node := snapshot.node_of(claim))]
