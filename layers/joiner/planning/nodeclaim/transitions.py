"""Claims at each step from a planned node to a known instance."""

from collections import Counter

from msgspec.structs import replace

from joiner.model.ec2.catalog import ON_DEMAND, Offering
from joiner.model.ec2.instances import Instance, Ownership
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.quantities import EFA, Resources
from joiner.model.node_template import Blueprint
from joiner.model.plan import NewNode
from joiner.model.records.node_claims import Claim, ClaimPhase, charge_of
from joiner.model.snapshot import Snapshot
from joiner.planning.backoff import linger_seconds


def needs_efa(node: NewNode) -> bool:
    return any(EFA in shape.needs for shape in {pod.shape for pod in node.pods})


def planned(snapshot: Snapshot, node: NewNode, claim_id: str, launch: str, now: float) -> Claim:
    """Until EC2 chooses, it counts against limits as its largest alternative, and has the room of its smallest."""
    blueprint = snapshot.blueprints[node.pool]
    kinds = [snapshot.catalog.types[name] for name in {offering.instance_type for offering in node.offerings}]
    capacities, rooms = [blueprint.capacity(kind) for kind in kinds], [blueprint.allocatable(kind) for kind in kinds]
    largest = {name: max(each.get(name, 0) for each in capacities) for name in set().union(*capacities)}
    smallest = {name: min(each.get(name, 0) for each in rooms) for name in rooms[0]}
    return replace(
        _of_pool(blueprint, claim_id, launch, now),
        charge=charge_of(largest, max(offering.price for offering in node.offerings)),
        shapes=tuple(Counter(pod.shape for pod in node.pods).items()),
        labels=blueprint.shared_labels() | node.chosen_labels | _settled_labels(blueprint, node),
        annotations=blueprint.pool.annotations | {labels.FINGERPRINT: blueprint.fingerprint},
        fingerprint=blueprint.fingerprint,
        linger_seconds=linger_seconds(snapshot, node),
        allocatable=_with_efa(smallest, needs_efa(node) or bool(blueprint.node_class.interfaces)),
    )


def started(snapshot: Snapshot, claim: Claim, instance_id: str, image: str, offering: Offering, now: float) -> Claim:
    """`offering` is what EC2 chose. A deploy may have removed the pool by now."""
    instance_type, zone = offering.instance_type, offering.zone
    own = {labels.INSTANCE_TYPE: instance_type, labels.ZONE: zone, labels.CAPACITY_TYPE: offering.capacity_type}
    claim = replace(
        claim, phase=ClaimPhase.JOINING, instance_id=instance_id, offering=offering, image=image, launched_at=now
    )
    kind, blueprint = snapshot.catalog.types.get(instance_type), snapshot.blueprints.get(claim.pool)
    if kind:
        own |= kind.labels()
    if kind and blueprint:
        own |= blueprint.zone_labels(zone) | blueprint.market_labels(offering)
        room = _with_efa(blueprint.allocatable(kind), EFA in claim.allocatable)
        claim = replace(claim, charge=charge_of(blueprint.capacity(kind), offering.price), allocatable=room)
    return replace(claim, labels=claim.labels | labels.with_synonyms(own))


def rebuilt(snapshot: Snapshot, instance: Instance, ownership: Ownership) -> Claim:
    """For an instance that bears this cluster's tags and has no claim."""
    now = snapshot.now
    if blueprint := snapshot.blueprints.get(ownership.pool):
        claim = _of_pool(blueprint, instance.id, ownership.launch, now)
    else:
        claim = Claim(
            id=instance.id,
            pool=ownership.pool,
            node_class=ownership.node_class,
            phase=ClaimPhase.LAUNCHING,
            created_at=now,
            charge=charge_of({}, 0),
        )
    # The node keeps the pool labels that it booted with, which may be an older pool's.
    claim = replace(
        claim, labels={labels.NODE_POOL: claim.pool}, created_at=ownership.created_at or instance.launched_at
    )
    where = (instance.instance_type, instance.zone, instance.capacity_type)
    offering = Offering(*where, snapshot.catalog.price(*where) or 0, instance.reservation)
    return started(snapshot, claim, instance.id, instance.image, offering, now)


def orphaned(node: Node, now: float) -> Claim:
    """Marks a Node whose instance has gone. The next sweep looks for the instance again."""
    return Claim(
        id=node.instance_id,
        pool=node.labels.get(labels.NODE_POOL, ""),
        node_class=node.labels.get(labels.NODE_CLASS, ""),
        phase=ClaimPhase.READY,
        created_at=0,
        charge={},
        instance_id=node.instance_id,
        node=node.name,
        missing_since=now,
    )


def demoted(snapshot: Snapshot, claim: Claim) -> Claim:
    """As it is once its reservation has ended."""
    assert claim.offering is not None
    where = (claim.offering.instance_type, claim.offering.zone, ON_DEMAND)
    price = snapshot.catalog.price(*where) or 0
    return replace(claim, offering=Offering(*where, price), charge=charge_of(claim.charge, price))


def _settled_labels(blueprint: Blueprint, node: NewNode) -> dict[str, str]:
    """What holds whichever offering EC2 picks, so that a spread can count the node meanwhile."""
    zones = {offering.zone for offering in node.offerings}
    own = blueprint.market_labels(node.offerings[0])
    return own | blueprint.zone_labels(*zones) if len(zones) == 1 else own


def _of_pool(blueprint: Blueprint, claim_id: str, launch: str, now: float) -> Claim:
    pool = blueprint.pool
    return Claim(
        id=claim_id,
        pool=pool.name,
        node_class=pool.node_class,
        phase=ClaimPhase.LAUNCHING,
        created_at=now,
        charge=charge_of({}, 0),
        launch=launch,
        annotations=pool.annotations,
        taints=pool.taints,
        startup_taints=pool.startup_taints,
    )


def _with_efa(room: Resources, attached: bool) -> Resources:
    return room if attached else {name: amount for name, amount in room.items() if name != EFA}
