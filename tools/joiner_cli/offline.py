"""Builds a snapshot from manifests and Kubernetes objects, with no call to a cluster or to AWS."""

from collections.abc import Sequence

from msgspec.structs import replace

from joiner.manifests.objects import Objects
from joiner.manifests.reader import Manifests
from joiner.model.config.cluster import Config
from joiner.model.config.offline_node_class import resolve_offline
from joiner.model.daemon_sets import as_observed
from joiner.model.ec2.catalog import Catalog, InstanceType
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.quantities import MEMORY
from joiner.model.node_template import NodeTemplate, memory_key
from joiner.model.provisioning_requests import ProvisioningRequest
from joiner.model.records import disruptions
from joiner.model.records.node_claims import NodeClaim, ObservedMemory
from joiner.model.records.state import State
from joiner.model.snapshot import Snapshot
from joiner.planning.dra import claims as resource_claims
from joiner.planning.gangs import members
from joiner.planning.shadow import pool_of, what_if_claim


def snapshot(manifests: Manifests, catalog: Catalog, zones: Sequence[str], now: float) -> Snapshot:
    """Returns a snapshot of the configuration and the objects in the manifests."""
    objects = manifests.objects
    return snapshot_of(manifests.config, objects, catalog, zones, now, objects.batch.requests_at(now))


def snapshot_of(
    config: Config,
    objects: Objects,
    catalog: Catalog,
    zones: Sequence[str],
    now: float,
    requests: Sequence[ProvisioningRequest] | None = None,
) -> Snapshot:
    """Returns a snapshot in which each node that names a pool has a NodeClaim, as if Joiner had launched it.

    Every node class is taken to have a subnet in each of `zones`. Without `requests`, no room is planned for any.
    """
    resolved = {name: resolve_offline(node_class, zones) for name, node_class in config.classes.items()}
    cluster = replace(config.cluster, region=labels.region_of(zones[0]))
    empty = Snapshot(now, cluster, config.pools, config.classes, resolved, catalog)
    nodes = tuple(_with_size(empty, node) for node in objects.nodes)
    with_pods = replace(empty, pods=objects.pods)
    claims = tuple(what_if_claim(with_pods, node, pool_of(node)) for node in nodes if pool_of(node))
    deleted = {node.name for node in nodes if node.deleting}
    removals = tuple(_removal_of_deleted(empty, claim) for claim in claims if claim.node in deleted)
    snapshot = replace(
        empty,
        state=State(claims, disruptions=removals, seen_memory=_seen_memory(empty, objects.nodes)),
        nodes=nodes,
        pods=objects.pods,
        daemon_sets=as_observed(objects.daemon_sets, objects.pods, nodes, config.pools, catalog, now, State()),
        storage=objects.storage,
        namespaces=objects.namespaces,
        pod_budgets=objects.pod_budgets,
        pod_templates=objects.templates,
    )
    snapshot = members.with_gangs(snapshot, objects.batch.pod_groups, requests)
    return (
        resource_claims.resolve(snapshot, objects.batch.devices) if resource_claims.are_in_use(snapshot) else snapshot
    )


def _removal_of_deleted(empty: Snapshot, claim: NodeClaim) -> disruptions.Disruption:
    grace_seconds = empty.pool_statuses[claim.pool].termination_grace_period
    return disruptions.begin_for_deleted_node(disruptions.target_of(claim, claim.node), grace_seconds, empty.now)


def _seen_memory(empty: Snapshot, nodes: Sequence[Node]) -> tuple[ObservedMemory, ...]:
    """Returns the smallest memory capacity that the nodes report for each pair of instance type and image."""
    smallest: dict[str, int] = {}
    for node in nodes:
        instance_type, node_template = _type_and_template(empty, node)
        if not (instance_type and node_template):
            continue
        image = node_template.image(instance_type)
        memory = node.capacity.get(MEMORY)
        if image and memory:
            key = memory_key(instance_type.name, image.id)
            smallest[key] = min(memory, smallest.get(key, memory))
    return tuple(ObservedMemory(id=key, capacity=memory) for key, memory in smallest.items())


def _type_and_template(empty: Snapshot, node: Node) -> tuple[InstanceType | None, NodeTemplate | None]:
    """Returns the instance type and the pool's node template that the node's labels name. Either may be unknown."""
    instance_type = empty.catalog.types.get(node.labels.get(labels.INSTANCE_TYPE, ""))
    return instance_type, empty.node_templates.get(pool_of(node))


def _with_size(empty: Snapshot, node: Node) -> Node:
    """Returns the node with its capacity and allocatable filled in. A Node written by hand may leave them out."""
    instance_type, node_template = _type_and_template(empty, node)
    if instance_type and node_template:
        predicted = node_template.capacity(instance_type)
        if stated := node.capacity or node.allocatable:  # then it has only the devices that it lists
            predicted = {name: amount for name, amount in predicted.items() if "/" not in name}
            predicted |= {name: amount for name, amount in stated.items() if name not in predicted}
        node = replace(
            node,
            capacity=predicted | node.capacity,
            allocatable=node.allocatable or node.capacity or node_template.allocatable(instance_type),
        )
    return replace(node, capacity=node.capacity or node.allocatable, allocatable=node.allocatable or node.capacity)
