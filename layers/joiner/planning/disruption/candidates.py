"""A candidate for disruption: one of Joiner's nodes, with its pods, its price and the cost of disrupting it."""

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
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import total_requests
from joiner.planning.scheduling.offerings import node_cost


@dataclass(frozen=True, eq=False)
class Candidate:
    """A NodeClaim and its Node, as one snapshot shows them."""

    snapshot: Snapshot
    claim: NodeClaim
    node: Node

    @property
    def pool(self) -> NodePool | None:
        """The node's NodePool, or None if that has been removed."""
        node_template = self.snapshot.node_templates.get(self.claim.pool)
        return node_template.pool if node_template else None

    @property
    def pool_status(self) -> PoolStatus:
        return self.snapshot.pool_statuses[self.claim.pool]

    @property
    def thresholds(self) -> Thresholds:
        return self.snapshot.cluster.thresholds.get(self.claim.pool) or Thresholds()

    @property
    def is_spot(self) -> bool:
        return self.claim.offering is not None and self.claim.offering.capacity_type == SPOT

    @property
    def has_devices(self) -> bool:
        """Whether the instance type has accelerators or is metal. An unknown type is taken to have them."""
        instance_type = self.snapshot.catalog.types.get(self.node.labels.get(labels.INSTANCE_TYPE, ""))
        return instance_type is None or instance_type.is_accelerated_or_metal

    @property
    def expires_at(self) -> float | None:
        """When the node reaches its pool's expireAfter. None without one, or for a Node from a file that has no age."""
        lifetime = self.pool.expire_after if self.pool else None
        if lifetime is None or not self.claim.created_at:
            return None
        return (self.claim.built_at or self.claim.created_at) + lifetime

    @property
    def pods(self) -> list[Pod]:
        """Every pod that is bound to the node, DaemonSet pods and finished pods included."""
        return self.snapshot.pods_on(self.node)

    @cached_property
    def workload_pods(self) -> list[Pod]:
        """The pods that keep the node from being empty."""
        return [pod for pod in self.pods if pod.is_active_workload(self.snapshot.now)]

    @property
    def real_pods(self) -> list[Pod]:
        """The workload pods, without the placeholders that stand for headroom."""
        return [pod for pod in self.workload_pods if not pod.is_placeholder]

    @cached_property
    def reschedulable_pods(self) -> list[Pod]:
        """The workload pods whose successors would need a place on another node."""
        return [pod for pod in self.workload_pods if pod.returns_after_eviction]

    @property
    def requested(self) -> Resources:
        """The summed requests of the workload pods."""
        return total_requests(self.workload_pods, self.snapshot.storage)

    @cached_property
    def cost(self) -> float:
        """The node's effective dollars an hour at today's price, with its disks and fee, but before any commitment."""
        catalog = self.snapshot.catalog
        offering = self.claim.offering
        node_template = self.snapshot.node_templates.get(self.claim.pool)
        if offering is None or node_template is None:
            return 0
        price = catalog.price(offering.instance_type, offering.zone, offering.capacity_type) or offering.price
        instance_type = catalog.types.get(offering.instance_type)
        if instance_type and self.snapshot.cluster.overlays:
            price = node_template.overlaid_price(instance_type, replace(offering, price=price))
        return price / self.price_divisor + node_cost(node_template)

    @property
    def price_divisor(self) -> float:
        """What the node's pool divides its price by, to compare prices for equal CPU work."""
        offering = self.claim.offering
        instance_type = self.snapshot.catalog.types.get(offering.instance_type) if offering else None
        node_template = self.snapshot.node_templates.get(self.claim.pool)
        return node_template.price_divisor(instance_type) if node_template and instance_type else 1

    @cached_property
    def disruption_cost(self) -> float:
        """Karpenter's measure of a disruption: about 1 for each pod, more for a high priority or annotated cost."""
        total = 1.0
        for pod in self.workload_pods:
            annotated = pod.deletion_cost if pod.disruption_cost is None else pod.disruption_cost
            total += min(max(1 + annotated / 2**27 + pod.priority / 2**25, 0), 10)
        return total

    @cached_property
    def utilization(self) -> float:
        """Cluster Autoscaler's measure of use: the requested share of the GPUs, or else of the CPU or the memory."""
        requested = total_requests((pod for pod in self.pods if not pod.finished), self.snapshot.storage)
        allocatable = {resource: amount for resource, amount in self.node.allocatable.items() if amount}
        gpus = [resource for resource in allocatable if resource.endswith("/gpu")]
        measured = gpus or allocatable.keys() & {CPU, MEMORY}
        return max((requested.get(resource, 0) / allocatable[resource] for resource in measured), default=0)

    def removal(self, reason: Reason, detail: str = "", forceful: bool = False) -> Removal:
        """Returns the plan's entry for removing this node. `detail` tells the user why."""
        return Removal(self.node.name, self.claim.id, reason, detail, forceful)


def candidates_of(snapshot: Snapshot) -> list[Candidate]:
    """Returns a candidate for each NodeClaim whose Node has registered."""
    return [Candidate(snapshot, claim, node) for claim in snapshot.state.claims if (node := snapshot.node_of(claim))]


def is_pool_changing(snapshot: Snapshot, pool: str) -> bool:
    """Whether one of the pool's nodes is launching, joining or leaving."""
    return any(
        claim.phase is not NodeClaimPhase.READY or claim.instance_id in snapshot.leaving
        for claim in snapshot.state.claims
        if claim.pool == pool
    )
