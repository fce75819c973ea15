"""A snapshot made from files alone."""

from collections.abc import Sequence

from msgspec.structs import replace

from joiner.manifests.reader import Manifests
from joiner.model import labels
from joiner.model.assumed import assumed_class
from joiner.model.blueprint import Blueprint, memory_key
from joiner.model.catalog import ON_DEMAND, RESERVED, SPOT, Catalog, InstanceType, Offering
from joiner.model.claims import Claim, ClaimPhase, SeenMemory, charge_of
from joiner.model.nodes import Node
from joiner.model.quantities import MEMORY
from joiner.model.snapshot import Snapshot, State
from joiner.planning.leaving.timers import digest_of


def snapshot(manifests: Manifests, catalog: Catalog, zones: Sequence[str], now: float) -> Snapshot:
    config, found = manifests.config, manifests.objects
    resolved = {name: assumed_class(node_class, zones) for name, node_class in config.classes.items()}
    cluster = replace(config.cluster, region=zones[0][:-1])
    empty = Snapshot(now, cluster, config.pools, config.classes, resolved, catalog)
    nodes = tuple(_sized(empty, node) for node in found.nodes)
    running = replace(empty, pods=found.pods)
    claims = tuple(_claim(running, node, zones[0]) for node in nodes if _pool_of(node))
    state = State(claims, seen_memory=_seen_memory(empty, found.nodes))
    return replace(
        empty,
        state=state,
        nodes=nodes,
        pods=found.pods,
        daemon_sets=found.daemon_sets,
        storage=found.storage,
        namespaces=found.namespaces,
        pod_budgets=found.pod_budgets,
    )


def _seen_memory(empty: Snapshot, nodes: Sequence[Node]) -> tuple[SeenMemory, ...]:
    least: dict[str, int] = {}
    for node in nodes:
        kind, blueprint = _built_from(empty, node)
        if kind and blueprint and (image := blueprint.image(kind)) and (memory := node.capacity.get(MEMORY)):
            key = memory_key(kind.name, image.id)
            least[key] = min(memory, least.get(key, memory))
    return tuple(SeenMemory(id=key, capacity=memory) for key, memory in least.items())


def _built_from(empty: Snapshot, node: Node) -> tuple[InstanceType | None, Blueprint | None]:
    return empty.catalog.types.get(node.labels.get(labels.INSTANCE_TYPE, "")), empty.blueprints.get(_pool_of(node))


def _pool_of(node: Node) -> str:
    return node.labels.get(labels.NODE_POOL) or node.labels.get(labels.PROVISIONER_NAME, "")


def _sized(empty: Snapshot, node: Node) -> Node:
    """A Node written by hand may leave out its size."""
    kind, blueprint = _built_from(empty, node)
    if kind and blueprint:
        node = replace(
            node,
            capacity=blueprint.capacity(kind) | node.capacity,
            allocatable=node.allocatable or node.capacity or blueprint.allocatable(kind),
        )
    return replace(node, capacity=node.capacity or node.allocatable, allocatable=node.allocatable or node.capacity)


def _claim(running: Snapshot, node: Node, any_zone: str) -> Claim:
    """The Node's creation stands in for the times that the table would hold."""
    instance_type = node.labels.get(labels.INSTANCE_TYPE, "")
    capacity_type = own if (own := node.labels.get(labels.CAPACITY_TYPE, "")) in (SPOT, RESERVED) else ON_DEMAND
    price = (
        running.catalog.price(instance_type, any_zone, capacity_type)
        or running.catalog.price(instance_type, any_zone, ON_DEMAND)
        or 0
    )
    return Claim(
        id=node.name,
        pool=_pool_of(node),
        node_class=node.labels.get(labels.NODE_CLASS, ""),
        phase=ClaimPhase.READY,
        created_at=node.created_at,
        charge=charge_of(node.capacity, price),
        instance_id=node.instance_id,
        offering=Offering(instance_type, node.labels.get(labels.ZONE, any_zone), capacity_type, price),
        node=node.name,
        ready_at=node.created_at,
        fingerprint=node.fingerprint,
        empty_since=node.created_at,
        residents=digest_of(running.pods_on(node)),
        quiet_since=node.created_at,
    )
