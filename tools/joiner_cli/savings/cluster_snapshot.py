"""Builds a snapshot of any cluster, in which every node of a known instance type is taken to be Joiner's."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from joiner.manifests.objects import Objects
from joiner.model.config.cluster import Config, Mode
from joiner.model.config.node_class import AL2023, BlockDevice, NodeClass, ResolvedClass
from joiner.model.config.node_pool import NodePool
from joiner.model.config.offline_node_class import resolve_offline
from joiner.model.ec2.catalog import RESERVED, Catalog
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.quantities import EPHEMERAL_STORAGE, GIB
from joiner.model.k8s.requirements import Requirement
from joiner.model.k8s.taints import Taint
from joiner.model.records.state import State
from joiner.model.snapshot import Snapshot
from joiner.planning.shadow import capacity_type_of, pool_of, what_if_claim
from joiner_cli import offline

STAND_IN_CLASS_PREFIX = "like "  # starts the name of a stand-in pool's node class; no real name has a space

_NODE_GROUP_LABELS = (labels.NODE_POOL, "eks.amazonaws.com/nodegroup", "alpha.eksctl.io/nodegroup-name")
# Taints that Kubernetes, Karpenter or Cluster Autoscaler puts on a node for a while. A new node would not have them.
_TEMPORARY_TAINT_PREFIXES = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "karpenter.sh/",
    "ToBeDeleted",
    "DeletionCand",
)
# Labels that Joiner gives each node by itself, so a pool need not list them.
_AUTOMATIC_LABELS = labels.WELL_KNOWN | {labels.HOSTNAME, labels.NODE_POOL, labels.REGISTERED, labels.INITIALIZED}
_WINDOWS = "Windows2022"
_DEFAULT_DISK_GIB = 20


class _NodeTraits(NamedTuple):
    """What pods can tell nodes apart by, beyond type and zone. Nodes with equal traits share a stand-in pool."""

    node_group: str
    taints: tuple[Taint, ...]
    labels: tuple[tuple[str, str], ...]
    arch: str
    os: str
    capacity_type: str


def snapshot(config: Config, objects: Objects, catalog: Catalog, zones: Sequence[str], now: float) -> Snapshot:
    """Returns a snapshot of the cluster's nodes and bound pods, with every pool active.

    Nodes that belong to no pool of `config` are given stand-in pools that resemble them. New nodes are launched from
    the stand-in pools only if `config` has no pool at all.
    """
    base = offline.snapshot_of(config, objects, catalog, zones, now)
    priced_nodes = [node for node in base.nodes if node.labels.get(labels.INSTANCE_TYPE) in catalog.types]
    configured = {pool.name for pool in config.pools}
    pool_by_node = {node.name: pool_of(node) for node in priced_nodes if pool_of(node) in configured}

    pools = list(config.pools)
    classes = dict(config.classes)
    nodes_without_pool = [node for node in priced_nodes if node.name not in pool_by_node]
    for traits, nodes in _group_by_traits(nodes_without_pool, _label_keys_used_by_pods(base)):
        name = _unused_name(traits.node_group, {pool.name for pool in pools})
        stand_in = _stand_in_pool(name, traits, nodes, catalog)
        pools.append(stand_in)
        classes[stand_in.node_class] = _stand_in_class(stand_in.node_class, traits, nodes)
        pool_by_node |= {node.name: name for node in nodes}

    stand_ins = tuple(pool.name for pool in pools if configured and pool.name not in configured)
    return replace(_settled(base, pools, classes, pool_by_node, zones), unmanaged_pools=stand_ins)


def of_pools(
    config: Config, pools: Collection[str], objects: Objects, catalog: Catalog, zones: Sequence[str], now: float
) -> Snapshot:
    """Returns the same with no stand-ins. Only the nodes of `pools` are Joiner's, whether or not `config` has those."""
    base = offline.snapshot_of(config, objects, catalog, zones, now)
    priced_nodes = [node for node in base.nodes if node.labels.get(labels.INSTANCE_TYPE) in catalog.types]
    pool_by_node = {node.name: pool_of(node) for node in priced_nodes if pool_of(node) in pools}
    return _settled(base, config.pools, config.classes, pool_by_node, zones)


def _settled(
    base: Snapshot,
    pools: Sequence[NodePool],
    classes: dict[str, NodeClass],
    pool_by_node: dict[str, str],
    zones: Sequence[str],
) -> Snapshot:
    """Returns the snapshot with these pools, all active, and with a NodeClaim for each of these nodes."""
    priced_nodes = [node for node in base.nodes if node.name in pool_by_node]
    # The report is about where the cluster ends up, so every timer is taken to have run out.
    claims = tuple(replace(what_if_claim(base, node, pool_by_node[node.name]), empty_since=0) for node in priced_nodes)
    return replace(
        base,
        cluster=replace(base.cluster, shadow=False, mode=Mode.ACTIVE, pool_modes={}, sleeps=(), buffers=()),
        pools=tuple(map(_without_consolidation_delay, pools)),
        classes=classes,
        resolved={
            name: _with_zone_ids(resolve_offline(node_class, zones), priced_nodes)
            for name, node_class in classes.items()
        },
        state=State(claims, disruptions=base.state.disruptions, seen_memory=base.state.seen_memory),
        pods=tuple(pod for pod in base.pods if pod.node),
    )


def _label_keys_used_by_pods(base: Snapshot) -> set[str]:
    """Returns the node label keys in the pods' node affinity, pod affinity, anti-affinity and topology spread."""
    keys: set[str] = set()
    for shape in base.shapes:
        keys.update(
            requirement.key for term in (*shape.node_affinity, *shape.preferred_node_affinity) for requirement in term
        )
        keys.update(term.key for term in (*shape.affinity, *shape.anti_affinity))
        keys.update(spread.key for spread in shape.spreads)
    return keys


def _group_by_traits(nodes: list[Node], used_keys: set[str]) -> list[tuple[_NodeTraits, list[Node]]]:
    """Returns the groups of nodes with equal traits, largest first. A label is a trait only if some pod uses it."""
    custom_keys = used_keys - _AUTOMATIC_LABELS
    groups = defaultdict(list)
    for node in nodes:
        groups[_traits_of(node, custom_keys)].append(node)
    order = sorted(groups, key=lambda traits: (-len(groups[traits]), groups[traits][0].name))
    return [(traits, groups[traits]) for traits in order]


def _traits_of(node: Node, label_keys: set[str]) -> _NodeTraits:
    lasting_taints = (taint for taint in node.taints if not taint.key.startswith(_TEMPORARY_TAINT_PREFIXES))
    return _NodeTraits(
        node_group=next(filter(None, map(node.labels.get, _NODE_GROUP_LABELS)), "nodes"),
        taints=tuple(sorted(lasting_taints, key=str)),
        labels=tuple(sorted((key, value) for key, value in node.labels.items() if key in label_keys)),
        arch=node.labels.get(labels.ARCH, ""),
        os=node.labels.get(labels.OS, "linux"),
        capacity_type=capacity_type_of(node).replace(RESERVED, "on-demand"),
    )


def _unused_name(preferred: str, taken: set[str]) -> str:
    """Returns the first of `preferred`, `preferred`-2, `preferred`-3 and so on that is not taken."""
    name = preferred
    serial = 1
    while name in taken:
        serial += 1
        name = f"{preferred}-{serial}"
    return name


def _stand_in_pool(name: str, traits: _NodeTraits, nodes: list[Node], catalog: Catalog) -> NodePool:
    """Returns a pool that allows the nodes' instance families, and the modern c, m and r families.

    The pool keeps to the nodes' architecture, capacity type, zones and largest size, since nothing says that the pods
    could run on anything else.
    """
    instance_types = [catalog.types[node.labels[labels.INSTANCE_TYPE]] for node in nodes]
    families = {instance_type.name.partition(".")[0] for instance_type in instance_types}
    allowed_values = {
        labels.INSTANCE_PREFIX + "family": families | _modern_families(catalog),
        labels.ARCH: {instance_type.arch for instance_type in instance_types},
        labels.CAPACITY_TYPE: {traits.capacity_type},
        labels.ZONE: {node.labels[labels.ZONE] for node in nodes if labels.ZONE in node.labels},
    }
    requirements = [Requirement(key, "In", tuple(sorted(values))) for key, values in allowed_values.items() if values]
    most_vcpus = max(instance_type.vcpu for instance_type in instance_types)
    requirements.append(Requirement(labels.INSTANCE_PREFIX + "cpu", "Lte", (str(most_vcpus),)))
    node_class = STAND_IN_CLASS_PREFIX + name
    return NodePool(name, node_class, tuple(requirements), labels=dict(traits.labels), taints=traits.taints)


def _modern_families(catalog: Catalog) -> set[str]:
    """Returns the catalogue's c, m and r instance families of generation 5 and later."""
    families = set()
    for instance_type in catalog.types.values():
        type_labels = instance_type.labels()
        category = type_labels.get(labels.INSTANCE_PREFIX + "category")
        if category in ("c", "m", "r") and int(type_labels[labels.INSTANCE_PREFIX + "generation"]) >= 5:
            families.add(type_labels[labels.INSTANCE_PREFIX + "family"])
    return families


def _stand_in_class(name: str, traits: _NodeTraits, nodes: list[Node]) -> NodeClass:
    """Returns a node class for the nodes' operating system, with a root volume as large as the largest of theirs."""
    family, device = (_WINDOWS, "/dev/sda1") if traits.os == "windows" else (AL2023, "/dev/xvda")
    largest_bytes = max(node.capacity.get(EPHEMERAL_STORAGE, 0) for node in nodes)
    size_gib = -(-largest_bytes // GIB)  # rounded up
    disks = (BlockDevice(device, {"VolumeSize": size_gib}, root=True),) if size_gib > _DEFAULT_DISK_GIB else ()
    return NodeClass(name, family, (family, "latest"), block_devices=disks)


def _without_consolidation_delay(pool: NodePool) -> NodePool:
    """Returns the pool with a consolidateAfter of zero. None, which means Never, is kept."""
    return replace(pool, consolidate_after=pool.consolidate_after and 0, is_adaptive=False)


def _with_zone_ids(resolved: ResolvedClass, nodes: list[Node]) -> ResolvedClass:
    """Returns the resolved class with each subnet's zone id taken from the labels of a node in that zone, if any."""
    ids = {node.labels.get(labels.ZONE): node.labels[labels.ZONE_ID] for node in nodes if labels.ZONE_ID in node.labels}
    subnets = tuple(replace(subnet, zone_id=ids.get(subnet.zone, subnet.zone_id)) for subnet in resolved.subnets)
    return replace(resolved, subnets=subnets)
