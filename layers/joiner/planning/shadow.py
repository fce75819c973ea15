"""The cluster as it would be if pools that another autoscaler runs were Joiner's."""

from collections.abc import Collection

from msgspec.structs import replace

from joiner.model.config.cluster import Mode
from joiner.model.ec2.catalog import ON_DEMAND, RESERVED, SPOT, Offering
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.taints import UNREGISTERED
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase, limit_usage_of
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.consolidate_after import digest_of


def as_if_active(snapshot: Snapshot, pools: Collection[str]) -> Snapshot:
    """The other pools are left alone in their turn, so that no plan mixes the two."""
    known = {claim.instance_id for claim in snapshot.state.claims}
    theirs = [
        what_if_claim(snapshot, node, pool_of(node))
        for node in snapshot.nodes
        if pool_of(node) in pools and node.instance_id not in known and not node.has_taint(UNREGISTERED)
    ]
    claims = (*snapshot.state.claims, *(claim for claim in theirs if claim.instance_id))
    return replace(
        snapshot,
        cluster=replace(snapshot.cluster, shadow=False, mode=Mode.ACTIVE, pool_modes={}),
        state=replace(snapshot.state, claims=claims),
        unmanaged_pools=tuple(sorted({*snapshot.node_templates, *(claim.pool for claim in claims)}.difference(pools))),
    )


def pool_of(node: Node) -> str:
    return node.labels.get(labels.NODE_POOL) or node.labels.get(labels.PROVISIONER_NAME, "")


def what_if_claim(snapshot: Snapshot, node: Node, pool: str) -> NodeClaim:
    """The Node's creation stands in for the times that the table would hold."""
    catalog, instance_type = snapshot.catalog, node.labels.get(labels.INSTANCE_TYPE, "")
    capacity_type, sold_in = capacity_type_of(node), kind.zones if (kind := catalog.types.get(instance_type)) else ()
    zone = node.labels.get(labels.ZONE) or next(iter(sold_in), "")
    prices = (catalog.price(instance_type, z, c) for c in (capacity_type, ON_DEMAND) for z in (zone, *sold_in))
    price = next(filter(None, prices), 0)
    return NodeClaim(
        id=node.name,
        pool=pool,
        node_class=node.labels.get(labels.NODE_CLASS, ""),
        phase=NodeClaimPhase.READY,
        created_at=node.created_at,
        limit_usage=limit_usage_of(node.capacity, price),
        instance_id=node.instance_id,
        offering=Offering(instance_type, zone, capacity_type, price),
        node=node.name,
        ready_at=node.created_at,
        fingerprint=node.fingerprint,
        empty_since=node.created_at,
        pods_digest=digest_of(snapshot.pods_on(node)),
        quiet_since=node.created_at,
    )


def capacity_type_of(node: Node) -> str:
    written = next(filter(None, map(node.labels.get, labels.OF_CAPACITY_TYPE)), "").lower()
    return written if written in (SPOT, RESERVED) else ON_DEMAND
