"""A snapshot made from files alone."""

from collections.abc import Sequence

from msgspec.structs import replace

from joiner.manifests.objects import Objects
from joiner.manifests.reader import Manifests
from joiner.model.config.cluster import Config
from joiner.model.config.offline_node_class import resolve_offline
from joiner.model.ec2.catalog import Catalog, InstanceType
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.quantities import MEMORY
from joiner.model.node_template import NodeTemplate, memory_key
from joiner.model.records.node_claims import SeenMemory
from joiner.model.records.state import State
from joiner.model.snapshot import Snapshot
from joiner.planning.shadow import pool_of, what_if_claim


def snapshot(manifests: Manifests, catalog: Catalog, zones: Sequence[str], now: float) -> Snapshot:
    return snapshot_of(manifests.config, manifests.objects, catalog, zones, now)


def snapshot_of(config: Config, found: Objects, catalog: Catalog, zones: Sequence[str], now: float) -> Snapshot:
    resolved = {name: resolve_offline(node_class, zones) for name, node_class in config.classes.items()}
    cluster = replace(config.cluster, region=zones[0][:-1])
    empty = Snapshot(now, cluster, config.pools, config.classes, resolved, catalog)
    nodes = tuple(_sized(empty, node) for node in found.nodes)
    running = replace(empty, pods=found.pods)
    claims = tuple(what_if_claim(running, node, pool_of(node)) for node in nodes if pool_of(node))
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
        pod_templates=found.templates,
    )


def _seen_memory(empty: Snapshot, nodes: Sequence[Node]) -> tuple[SeenMemory, ...]:
    least: dict[str, int] = {}
    for node in nodes:
        kind, node_template = _built_from(empty, node)
        if kind and node_template and (image := node_template.image(kind)) and (memory := node.capacity.get(MEMORY)):
            key = memory_key(kind.name, image.id)
            least[key] = min(memory, least.get(key, memory))
    return tuple(SeenMemory(id=key, capacity=memory) for key, memory in least.items())


def _built_from(empty: Snapshot, node: Node) -> tuple[InstanceType | None, NodeTemplate | None]:
    return empty.catalog.types.get(node.labels.get(labels.INSTANCE_TYPE, "")), empty.node_templates.get(pool_of(node))


def _sized(empty: Snapshot, node: Node) -> Node:
    """A Node written by hand may leave out its size."""
    kind, node_template = _built_from(empty, node)
    if kind and node_template:
        node = replace(
            node,
            capacity=node_template.capacity(kind) | node.capacity,
            allocatable=node.allocatable or node.capacity or node_template.allocatable(kind),
        )
    return replace(node, capacity=node.capacity or node.allocatable, allocatable=node.allocatable or node.capacity)
