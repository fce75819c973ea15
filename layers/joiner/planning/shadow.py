"""Shadow mode's view of the cluster: as it would be if the pools that another autoscaler runs were Joiner's."""

from collections.abc import Collection

from msgspec.structs import replace

from joiner.model.config.cluster import Mode
from joiner.model.ec2.catalog import ON_DEMAND, RESERVED, SPOT, Catalog, Offering
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.taints import UNREGISTERED
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase, limit_usage_of
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.consolidate_after import digest_of
from joiner.planning.nodeclaim.initialization import is_ready


def as_if_active(snapshot: Snapshot, pools: Collection[str]) -> Snapshot:
    """Returns the snapshot with these pools active, and with a made-up NodeClaim for each of their nodes.

    Every other pool is left alone in that view, so that no plan mixes real and made-up decisions.
    """
    claims = list(snapshot.state.claims)
    claimed = {claim.instance_id for claim in claims}
    for node in snapshot.nodes:
        is_unclaimed = node.instance_id and node.instance_id not in claimed
        if is_unclaimed and pool_of(node) in pools and not node.has_taint(UNREGISTERED):
            claims.append(what_if_claim(snapshot, node, pool_of(node)))

    every_pool = {*snapshot.node_templates, *(claim.pool for claim in claims)}
    return replace(
        snapshot,
        cluster=replace(snapshot.cluster, shadow=False, mode=Mode.ACTIVE, pool_modes={}),
        state=replace(snapshot.state, claims=tuple(claims)),
        unmanaged_pools=tuple(sorted(every_pool.difference(pools))),
    )


def pool_of(node: Node) -> str:
    """Returns the name of the NodePool or Provisioner that the Node's labels give, or ""."""
    return node.labels.get(labels.NODE_POOL) or node.labels.get(labels.PROVISIONER_NAME, "")


def capacity_type_of(node: Node) -> str:
    """Returns the capacity type from Karpenter's label or a node group's. A Node without one is on-demand."""
    values = [node.labels[key].lower() for key in labels.CAPACITY_TYPE_LABELS if node.labels.get(key)]
    return values[0] if values and values[0] in (SPOT, RESERVED) else ON_DEMAND


def what_if_claim(snapshot: Snapshot, node: Node, pool: str) -> NodeClaim:
    """Returns a NodeClaim for a Node that Joiner did not launch. The Node's creation stands in for every timer."""
    offering = _offering_of(snapshot.catalog, node)
    claim = NodeClaim(
        id=node.name,
        pool=pool,
        node_class=node.labels.get(labels.NODE_CLASS, ""),
        phase=NodeClaimPhase.READY,
        created_at=node.created_at,
        limit_usage=limit_usage_of(node.capacity, offering.price),
        instance_id=node.instance_id,
        offering=offering,
        node=node.name,
        ready_at=node.created_at,
        fingerprint=node.fingerprint,
        empty_since=node.created_at,
        pods_digest=digest_of(snapshot.pods_on(node)),
        quiet_since=node.created_at,
    )
    return _as_joining(snapshot, claim, node) or claim


def _as_joining(snapshot: Snapshot, claim: NodeClaim, node: Node) -> NodeClaim | None:
    """Returns the NodeClaim as it would be before its Node is initialized, or None if the Node is past that."""
    node_template = snapshot.node_templates.get(claim.pool)
    if node_template is None or labels.INITIALIZED in node.labels or snapshot.now >= claim.join_deadline:
        return None
    instance_type = snapshot.catalog.types.get(node.labels.get(labels.INSTANCE_TYPE, ""))
    joining = replace(
        claim,
        phase=NodeClaimPhase.JOINING,
        ready_at=None,
        labels=node_template.shared_labels(),
        taints=node_template.pool.taints,
        startup_taints=node_template.pool.startup_taints,
        allocatable=node_template.allocatable(instance_type) if instance_type else {},
    )
    # A Node that was written by hand has neither of the two labels, and is judged by its taints and conditions.
    return joining if labels.REGISTERED in node.labels or not is_ready(snapshot, joining, node) else None


def _offering_of(catalog: Catalog, node: Node) -> Offering:
    """Returns the Node's offering. Without a price of its own, it takes another zone's, or else the on-demand price."""
    type_name = node.labels.get(labels.INSTANCE_TYPE, "")
    capacity_type = capacity_type_of(node)
    offered_in = catalog.types[type_name].zones if type_name in catalog.types else ()
    zone = node.labels.get(labels.ZONE) or next(iter(offered_in), "")
    for priced_as in (capacity_type, ON_DEMAND):
        for priced_in in (zone, *offered_in):
            if price := catalog.price(type_name, priced_in, priced_as):
                return Offering(type_name, zone, capacity_type, price)
    return Offering(type_name, zone, capacity_type, 0)
