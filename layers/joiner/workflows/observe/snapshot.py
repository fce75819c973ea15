"""Reading everything that a plan depends on, from the configuration, the table, AWS and Kubernetes."""

from collections.abc import Mapping
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from joiner.aws import selectors, zonal_shift
from joiner.aws.clients import AwsError
from joiner.kube.api import KubeApi
from joiner.kube.pod_cache import PodCache
from joiner.kube.transport import KubeError
from joiner.model.config.cluster import Cluster, Config, Mode
from joiner.model.config.headroom import PodTemplate
from joiner.model.config.live_pools import DEFINED_IN_FILES, LivePools
from joiner.model.config.node_class import NodeClass, ResolvedClass
from joiner.model.daemon_sets import as_observed
from joiner.model.k8s.pods import Pod
from joiner.model.records.pauses import DRAIN_ALL
from joiner.model.records.state import State
from joiner.model.snapshot import Snapshot
from joiner.state.lease import Lease
from joiner.workflows.observe import batch, catalog, live_pools
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_RESOLVED_CLASSES_SECONDS = 60
_ZONAL_SHIFT_SECONDS = 30
_POD_CACHE_SECONDS = 3600  # after which every pod is listed again
_REPEAT_WARNING_SECONDS = 3600
_POOL_KINDS = ("NodePool", "EC2NodeClass")

UserData = Mapping[str, str]  # the `userData` of each node class that has any, by the node class's name


class Observation(NamedTuple):
    """What a pass reads. User data can hold secrets and snapshots are saved, so a snapshot has only its hash."""

    snapshot: Snapshot
    user_data: UserData
    is_from_cache: bool  # whether the pods are from the PodCache, and so may lack the last moment's changes


def observe(runtime: Runtime, lease: Lease, for_removals: bool = False, may_use_cache: bool = False) -> Observation:
    """Takes a snapshot. `for_removals` adds what planning a disruption needs, such as PodDisruptionBudgets.

    While a disruption is under way, the pods are listed in full whatever `may_use_cache` says.
    """
    instance_catalog = catalog.current(runtime)
    live = live_pools.follow(runtime, instance_catalog.types)
    config = live.merged_with(runtime.config)
    resolved_classes = _resolved_classes(runtime, lease, config)
    control_plane = runtime.control_plane

    # Pods are read last, and in one list. A pod that binds meanwhile is then seen once, on a node that is known.
    kube = KubeApi(runtime.transport, on_page=lease.renew_if_due)
    state = runtime.table.read()
    daemon_sets = kube.daemon_sets()
    nodes = kube.nodes()
    now = runtime.clock.now()
    pod_cache = runtime.cache.get("pods", _POD_CACHE_SECONDS, PodCache)
    cached_pods = _cached_pods(runtime, lease, pod_cache) if may_use_cache and not state.disruptions else None
    pods = pod_cache.list_all(kube) if cached_pods is None else cached_pods
    if state.unreadable:
        runtime.telemetry.warning("Unreadable items block every termination", items=state.unreadable[:10])
        runtime.telemetry.gauge(Metric.UNREADABLE_ITEMS, len(state.unreadable))

    unmanaged_pools = _unmanaged_pools(config, live, state)
    is_draining_all = DRAIN_ALL in state.pauses.scopes  # for an uninstall, in which every pool counts as removed
    snapshot = Snapshot(
        now=now,
        cluster=replace(
            config.cluster,
            region=runtime.aws.region,
            version=control_plane.version,
            ipv6=control_plane.ipv6,
            scoring=control_plane.scoring,
            certificates=control_plane.certificates,
        ),
        pools=() if is_draining_all else config.pools,
        classes=config.classes,
        resolved=resolved_classes,
        catalog=instance_catalog,
        state=state,
        nodes=tuple(nodes),
        pods=tuple(pods),
        daemon_sets=as_observed(daemon_sets, pods, nodes, config.pools, instance_catalog, now, state),
        unmanaged_pools=() if is_draining_all else unmanaged_pools,
        refusals=tuple(
            each for each in live.refusals() if each.reason != DEFINED_IN_FILES and each.kind in _POOL_KINDS
        ),
        pod_templates=_buffer_templates(runtime, config.cluster),
        shifted_zones=_shifted_zones(runtime) if config.cluster.follows_zonal_shift else (),
    )
    snapshot = batch.with_gangs_and_devices(runtime, lease, snapshot)

    # The rest is read only if some pod may have to be placed, which keeps an idle pass cheap.
    may_move_any_pod = for_removals and (state.claims or unmanaged_pools)
    pods_to_place = (*snapshot.pods, *snapshot.requested_pods) if may_move_any_pod else snapshot.pods_to_schedule
    if pods_to_place:
        namespaces = kube.namespaces()
        snapshot = replace(
            snapshot,
            namespaces=namespaces.labels,
            unreadable_namespaces=namespaces.unreadable,
            storage=kube.storage() if any(pod.volume_claims for pod in pods_to_place) else snapshot.storage,
            pod_budgets=tuple(kube.pod_budgets()) if for_removals else (),
        )
    return Observation(snapshot, config.user_data, is_from_cache=cached_pods is not None)


def with_fresh_state(runtime: Runtime, snapshot: Snapshot) -> Snapshot:
    """Returns the snapshot with the table read again."""
    return replace(snapshot, state=runtime.table.read())


def with_own_writes(runtime: Runtime, snapshot: Snapshot) -> Snapshot:
    """Returns the snapshot with what this invocation has written since. If that is nothing, it costs no scan."""
    return replace(snapshot, state=runtime.dynamodb_table.read_if_written())


def with_fresh_nodes(runtime: Runtime, snapshot: Snapshot) -> Snapshot:
    """Returns the snapshot with both the table and the Nodes read again."""
    return replace(with_fresh_state(runtime, snapshot), nodes=tuple(runtime.kube.nodes()))


def forget_resolved_classes(runtime: Runtime, snapshot: Snapshot) -> None:
    """Makes the next snapshot resolve the node classes' selectors again."""
    runtime.cache.forget(_cache_key({name: snapshot.classes[name] for name in snapshot.resolved}))


def _cached_pods(runtime: Runtime, lease: Lease, pod_cache: PodCache) -> list[Pod] | None:
    """Returns the pods from the cache, or None if they have to be listed, as when the last change seen is too old."""
    try:
        return pod_cache.catch_up(runtime.transport, lease.renew_if_due)
    except KubeError as error:
        runtime.telemetry.info("Listing every pod", why=str(error))
        return None


def _unmanaged_pools(config: Config, live: LivePools, state: State) -> tuple[str, ...]:
    """Returns the pools whose nodes Joiner leaves alone: shadow pools, and live pools that have no good version."""
    configured = {pool.name for pool in config.pools}
    with_claims = {claim.pool for claim in state.claims}
    in_shadow_mode = {pool for pool in configured | with_claims if config.cluster.mode_of(pool) is Mode.SHADOW}
    without_good_version = {pool for pool in with_claims - configured if live.may_have_pool(pool)}
    return tuple(sorted(in_shadow_mode | without_good_version))


def _buffer_templates(runtime: Runtime, cluster: Cluster) -> dict[str, PodTemplate]:
    """Reads the pod templates that capacity buffers refer to. A missing or forbidden template is only logged."""
    buffers = {buffer.source_key: buffer for buffer in cluster.buffers if buffer.template is None}
    pod_templates = {}
    for source_key, buffer in buffers.items():
        try:
            pod_templates[source_key] = runtime.kube.template(buffer.namespace, *buffer.source)
        except KubeError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                raise
            warn = partial(runtime.telemetry.warning, "Buffer has no template", buffer=buffer.name, error=str(error))
            runtime.cooldowns.once(source_key, _REPEAT_WARNING_SECONDS, warn)
    return pod_templates


def _shifted_zones(runtime: Runtime) -> tuple[str, ...]:
    """Returns the ids of the zones that a zonal shift has moved traffic away from.

    The API may well be out of reach while a zone is impaired, and that must not stop launches. The last answer then
    serves, or no zone counts as shifted.
    """

    def read() -> tuple[str, ...]:
        try:
            arn = runtime.control_plane.arn
            return runtime.cache.get_or_last("last shifts", 0, partial(zonal_shift.shifted_zones, runtime.aws, arn))
        except AwsError as error:
            runtime.telemetry.warning("Zonal shifts not read", error=str(error))
            return ()

    return runtime.cache.get("shifts", _ZONAL_SHIFT_SECONDS, read)


def _resolved_classes(runtime: Runtime, lease: Lease, config: Config) -> dict[str, ResolvedClass]:
    """Returns what the selectors match, such as subnets and AMIs, for each node class that a pool uses."""
    classes = {pool.node_class: config.classes[pool.node_class] for pool in config.pools}
    resolve = partial(_resolve_selectors, runtime, lease, classes)
    return runtime.cache.get_or_last(_cache_key(classes), _RESOLVED_CLASSES_SECONDS, resolve)


def _cache_key(classes: dict[str, NodeClass]) -> tuple[str, bytes]:
    """Returns a key made from the node classes' whole content, as a live node class can change at any time."""
    return "resolved classes", msgspec.json.encode(classes, order="sorted")


def _resolve_selectors(runtime: Runtime, lease: Lease, classes: dict[str, NodeClass]) -> dict[str, ResolvedClass]:
    now = runtime.clock.now()
    min_image_age = runtime.config.cluster.rollout.min_image_age
    # The cluster's version is read afresh too, or an AMI for the previous version could pass for the newest reading.
    runtime.forget_control_plane()
    resolved = {}
    for name in sorted(classes):
        lease.renew_if_due()
        resolved[name] = selectors.resolve(runtime.aws, classes[name], runtime.control_plane, now, min_image_age)
    return resolved
