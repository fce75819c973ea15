"""Claims at each step from a planned node to a known instance."""

from collections import Counter

from msgspec.structs import replace

from joiner.model.ec2.catalog import ON_DEMAND, Offering
from joiner.model.ec2.instances import Instance, Ownership
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.quantities import EFA, Resources
from joiner.model.node_template import NodeTemplate
from joiner.model.plan import NewNode
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase, limit_usage_of
from joiner.model.snapshot import Snapshot
from joiner.planning.backoff import adaptive_consolidate_after


def needs_efa(node: NewNode) -> bool:
    return any(EFA in shape.requests for shape in {pod.shape for pod in node.pods})


def planned(snapshot: Snapshot, node: NewNode, claim_id: str, launch: str, now: float) -> NodeClaim:
    """Until EC2 chooses, it counts against limits as its largest alternative, and has the room of its smallest."""
    node_template = snapshot.node_templates[node.pool]
    kinds = [snapshot.catalog.types[name] for name in {offering.instance_type for offering in node.offerings}]
    capacities, rooms = (
        [node_template.capacity(kind) for kind in kinds],
        [node_template.allocatable(kind) for kind in kinds],
    )
    largest = {name: max(each.get(name, 0) for each in capacities) for name in set().union(*capacities)}
    smallest = {name: min(each.get(name, 0) for each in rooms) for name in rooms[0]}
    return replace(
        _of_pool(node_template, claim_id, launch, now),
        limit_usage=limit_usage_of(largest, max(offering.price for offering in node.offerings)),
        shapes=tuple(Counter(pod.shape for pod in node.pods).items()),
        labels=node_template.shared_labels() | node.chosen_labels | _settled_labels(node_template, node),
        annotations=node_template.pool.annotations | {labels.FINGERPRINT: node_template.fingerprint},
        fingerprint=node_template.fingerprint,
        adaptive_consolidate_after=adaptive_consolidate_after(snapshot, node),
        allocatable=_with_efa(smallest, needs_efa(node) or bool(node_template.node_class.interfaces)),
    )


def started(
    snapshot: Snapshot, claim: NodeClaim, instance_id: str, image: str, offering: Offering, now: float
) -> NodeClaim:
    """`offering` is what EC2 chose. A deploy may have removed the pool by now."""
    instance_type, zone = offering.instance_type, offering.zone
    own = {labels.INSTANCE_TYPE: instance_type, labels.ZONE: zone, labels.CAPACITY_TYPE: offering.capacity_type}
    claim = replace(
        claim, phase=NodeClaimPhase.JOINING, instance_id=instance_id, offering=offering, image=image, launched_at=now
    )
    kind, node_template = snapshot.catalog.types.get(instance_type), snapshot.node_templates.get(claim.pool)
    if kind:
        own |= kind.labels()
    if kind and node_template:
        own |= node_template.zone_labels(zone) | node_template.market_labels(offering)
        room = _with_efa(node_template.allocatable(kind), EFA in claim.allocatable)
        claim = replace(
            claim, limit_usage=limit_usage_of(node_template.capacity(kind), offering.price), allocatable=room
        )
    return replace(claim, labels=claim.labels | labels.with_synonyms(own))


def rebuilt(snapshot: Snapshot, instance: Instance, ownership: Ownership) -> NodeClaim:
    """For an instance that bears this cluster's tags and has no claim."""
    now = snapshot.now
    if node_template := snapshot.node_templates.get(ownership.pool):
        claim = _of_pool(node_template, instance.id, ownership.launch, now)
    else:
        claim = NodeClaim(
            id=instance.id,
            pool=ownership.pool,
            node_class=ownership.node_class,
            phase=NodeClaimPhase.LAUNCHING,
            created_at=now,
            limit_usage=limit_usage_of({}, 0),
        )
    # The node keeps the pool labels that it booted with, which may be an older pool's.
    claim = replace(
        claim, labels={labels.NODE_POOL: claim.pool}, created_at=ownership.created_at or instance.launched_at
    )
    where = (instance.instance_type, instance.zone, instance.capacity_type)
    offering = Offering(*where, snapshot.catalog.price(*where) or 0, instance.reservation)
    return started(snapshot, claim, instance.id, instance.image, offering, now)


def orphaned(node: Node, now: float) -> NodeClaim:
    """Marks a Node whose instance has gone. The next sweep looks for the instance again."""
    return NodeClaim(
        id=node.instance_id,
        pool=node.labels.get(labels.NODE_POOL, ""),
        node_class=node.labels.get(labels.NODE_CLASS, ""),
        phase=NodeClaimPhase.READY,
        created_at=0,
        limit_usage={},
        instance_id=node.instance_id,
        node=node.name,
        missing_since=now,
    )


def demoted(snapshot: Snapshot, claim: NodeClaim) -> NodeClaim:
    """As it is once its reservation has ended."""
    assert claim.offering is not None
    where = (claim.offering.instance_type, claim.offering.zone, ON_DEMAND)
    price = snapshot.catalog.price(*where) or 0
    return replace(claim, offering=Offering(*where, price), limit_usage=limit_usage_of(claim.limit_usage, price))


def _settled_labels(node_template: NodeTemplate, node: NewNode) -> dict[str, str]:
    """What holds whichever offering EC2 picks, so that a spread can count the node meanwhile."""
    zones = {offering.zone for offering in node.offerings}
    own = node_template.market_labels(node.offerings[0])
    return own | node_template.zone_labels(*zones) if len(zones) == 1 else own


def _of_pool(node_template: NodeTemplate, claim_id: str, launch: str, now: float) -> NodeClaim:
    pool = node_template.pool
    return NodeClaim(
        id=claim_id,
        pool=pool.name,
        node_class=pool.node_class,
        phase=NodeClaimPhase.LAUNCHING,
        created_at=now,
        limit_usage=limit_usage_of({}, 0),
        launch=launch,
        annotations=pool.annotations,
        taints=pool.taints,
        startup_taints=pool.startup_taints,
    )


def _with_efa(room: Resources, attached: bool) -> Resources:
    return room if attached else {name: amount for name, amount in room.items() if name != EFA}
