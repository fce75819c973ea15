"""A snapshot of any cluster, in which every EC2 node is taken to be Joiner's."""

from collections import defaultdict
from collections.abc import Sequence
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

_GROUP_LABELS = (labels.NODE_POOL, "eks.amazonaws.com/nodegroup", "alpha.eksctl.io/nodegroup-name")
_PASSING_TAINTS = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "karpenter.sh/",
    "ToBeDeleted",
    "DeletionCand",
)
_WINDOWS = "Windows2022"


class _Likeness(NamedTuple):
    """What pods can tell nodes apart by, beyond their type and zone."""

    group: str
    taints: tuple[Taint, ...]
    labels: tuple[tuple[str, str], ...]
    arch: str
    system: str
    capacity_type: str


def snapshot(config: Config, found: Objects, catalog: Catalog, zones: Sequence[str], now: float) -> Snapshot:
    """Nodes of no known pool get pools like themselves. Those are bought from only where there are no others."""
    running = offline.snapshot_of(config, found, catalog, zones, now)
    priced = [node for node in running.nodes if node.labels.get(labels.INSTANCE_TYPE) in catalog.types]
    known = {pool.name for pool in config.pools}
    homes = {node.name: pool_of(node) for node in priced if pool_of(node) in known}
    selected = {
        each.key for shape in running.shapes for term in (*shape.terms, *shape.preferred_terms) for each in term
    }
    selected |= {term.key for shape in running.shapes for term in (*shape.affinity, *shape.anti_affinity)}
    selected |= {spread.key for shape in running.shapes for spread in shape.spreads}
    groups = defaultdict(list)
    for node in (node for node in priced if node.name not in homes):
        groups[_likeness(node, selected)].append(node)
    pools, classes = list(config.pools), dict(config.classes)
    for likeness, nodes in sorted(groups.items(), key=lambda group: (-len(group[1]), group[1][0].name)):
        name = _unused(likeness.group, {pool.name for pool in pools})
        pools.append(_pool(name, likeness, nodes, catalog))
        classes[pools[-1].node_class] = _class(pools[-1].node_class, likeness, nodes)
        homes |= {node.name: name for node in nodes}
    claims = tuple(replace(what_if_claim(running, node, homes[node.name]), empty_since=0) for node in priced)
    return replace(
        running,
        cluster=replace(running.cluster, shadow=False, mode=Mode.ACTIVE, pool_modes={}, sleeps=(), buffers=()),
        # What matters is where the fleet ends up, so every timer is taken to have run out.
        pools=tuple(replace(each, consolidate_after=each.consolidate_after and 0, is_adaptive=False) for each in pools),
        classes=classes,
        resolved={name: _with_zone_ids(resolve_offline(each, zones), priced) for name, each in classes.items()},
        state=State(claims, seen_memory=running.state.seen_memory),
        pods=tuple(pod for pod in running.pods if pod.node),
        unmanaged_pools=tuple(pool.name for pool in pools if known and pool.name not in known),
    )


def _likeness(node: Node, selected: set[str]) -> _Likeness:
    own = selected - labels.WELL_KNOWN - {labels.HOSTNAME, labels.NODE_POOL, labels.REGISTERED, labels.INITIALIZED}
    return _Likeness(
        next(filter(None, map(node.labels.get, _GROUP_LABELS)), "nodes"),
        tuple(sorted((each for each in node.taints if not each.key.startswith(_PASSING_TAINTS)), key=str)),
        tuple(sorted((key, value) for key, value in node.labels.items() if key in own)),
        node.labels.get(labels.ARCH, ""),
        node.labels.get(labels.OS, "linux"),
        capacity_type_of(node).replace(RESERVED, "on-demand"),
    )


def _unused(wish: str, taken: set[str]) -> str:
    names = (f"{wish}-{serial}" if serial > 1 else wish for serial in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def _pool(name: str, likeness: _Likeness, nodes: list[Node], catalog: Catalog) -> NodePool:
    """With the nodes' own architecture, capacity type, zones and largest size, as nothing says that more would do."""
    kinds = [catalog.types[node.labels[labels.INSTANCE_TYPE]] for node in nodes]
    modern = (kind.labels() for kind in catalog.types.values())
    families = {each.name.partition(".")[0] for each in kinds} | {
        each[labels.INSTANCE + "family"]
        for each in modern
        if each.get(labels.INSTANCE + "category") in ("c", "m", "r") and int(each[labels.INSTANCE + "generation"]) >= 5
    }
    wanted = {
        labels.INSTANCE + "family": families,
        labels.ARCH: {kind.arch for kind in kinds},
        labels.CAPACITY_TYPE: {likeness.capacity_type},
        labels.ZONE: {node.labels[labels.ZONE] for node in nodes if labels.ZONE in node.labels},
    }
    requirements = tuple(Requirement(key, "In", tuple(sorted(values))) for key, values in wanted.items() if values)
    no_larger = Requirement(labels.INSTANCE + "cpu", "Lte", (str(max(kind.vcpu for kind in kinds)),))
    return NodePool(
        name, f"like {name}", (*requirements, no_larger), labels=dict(likeness.labels), taints=likeness.taints
    )


def _class(name: str, likeness: _Likeness, nodes: list[Node]) -> NodeClass:
    family, device = (_WINDOWS, "/dev/sda1") if likeness.system == "windows" else (AL2023, "/dev/xvda")
    size = -(-max(node.capacity.get(EPHEMERAL_STORAGE, 0) for node in nodes) // GIB)
    disks = (BlockDevice(device, {"VolumeSize": size}, root=True),) if size > 20 else ()
    return NodeClass(name, family, (family, "latest"), block_devices=disks)


def _with_zone_ids(resolved: ResolvedClass, nodes: list[Node]) -> ResolvedClass:
    ids = {node.labels.get(labels.ZONE): node.labels[labels.ZONE_ID] for node in nodes if labels.ZONE_ID in node.labels}
    return replace(resolved, subnets=tuple(replace(s, zone_id=ids.get(s.zone, s.zone_id)) for s in resolved.subnets))
