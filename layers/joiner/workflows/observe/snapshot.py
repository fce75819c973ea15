"""Reading everything that a plan depends on."""

from collections.abc import Iterator
from functools import partial
from http import HTTPStatus

import msgspec
from msgspec.structs import replace

from joiner.aws import selectors, zonal_shift
from joiner.aws.clients import AwsError
from joiner.kube.api import KubeApi
from joiner.kube.transport import KubeError
from joiner.model.config.cluster import Cluster, Mode
from joiner.model.config.headroom import PodTemplate
from joiner.model.config.node_class import NodeClass, ResolvedClass
from joiner.model.records.pauses import DRAIN_ALL
from joiner.model.snapshot import Snapshot
from joiner.state.lease import Lease
from joiner.workflows.observe import catalog, live_pools
from joiner.workflows.runtime.runtime import CONTROL_PLANE, Runtime
from joiner.workflows.runtime.telemetry import Metric

_RESOLVED_SECONDS = 60
_SHIFT_SECONDS = 30


def observe(runtime: Runtime, lease: Lease, for_removals: bool = False) -> Snapshot:
    offers = catalog.current(runtime)
    config = (live := live_pools.follow(runtime, offers.types)).over(runtime.config)
    used = {pool.node_class: config.classes[pool.node_class] for pool in config.pools}
    resolved = runtime.cache.get_or_last(_key(used), _RESOLVED_SECONDS, partial(_resolve, runtime, lease, used))
    plane = runtime.control_plane

    # Pods come last, and in one list. A pod that binds meanwhile is then seen once, on a node that is known.
    kube = KubeApi(runtime.transport, on_page=lease.renew_if_due)
    state, daemon_sets, nodes = runtime.table.read(), kube.daemon_sets(), kube.nodes()
    now, pods = runtime.clock.now(), kube.pods()
    if state.unreadable:
        runtime.telemetry.warning("Unreadable items block every termination", items=state.unreadable[:10])
        runtime.telemetry.gauge(Metric.UNREADABLE_ITEMS, len(state.unreadable))
    known, held = {pool.name for pool in config.pools}, {claim.pool for claim in state.claims}
    unmanaged_pools = {pool for pool in known | held if config.cluster.mode_of(pool) is Mode.SHADOW}
    unmanaged_pools |= {pool for pool in held - known if live.may_have(pool)}
    is_draining_all = DRAIN_ALL in state.pauses.scopes
    snapshot = Snapshot(
        now=now,
        cluster=replace(config.cluster, region=runtime.aws.region, version=plane.version, ipv6=plane.ipv6),
        pools=() if is_draining_all else config.pools,
        classes=config.classes,
        resolved=resolved,
        catalog=offers,
        state=state,
        nodes=tuple(nodes),
        pods=tuple(pods),
        daemon_sets=tuple(daemon_sets),
        unmanaged_pools=() if is_draining_all else tuple(sorted(unmanaged_pools)),
        pod_templates=dict(_templates(runtime, config.cluster)),
        shifted_zones=_shifted_zones(runtime) if config.cluster.follows_zonal_shift else (),
    )
    if not (
        to_place := snapshot.pods if for_removals and (state.claims or unmanaged_pools) else snapshot.pods_to_schedule
    ):
        return snapshot
    return replace(
        snapshot,
        namespaces=kube.namespaces(),
        storage=kube.storage() if any(pod.volume_claims for pod in to_place) else snapshot.storage,
        pod_budgets=tuple(kube.pod_budgets()) if for_removals else (),
    )


def with_fresh_state(runtime: Runtime, snapshot: Snapshot) -> Snapshot:
    return replace(snapshot, state=runtime.table.read())


def forget_resolved(runtime: Runtime, snapshot: Snapshot) -> None:
    runtime.cache.forget(_key({name: snapshot.classes[name] for name in snapshot.resolved}))


def _templates(runtime: Runtime, cluster: Cluster) -> Iterator[tuple[str, PodTemplate]]:
    for key, each in {each.source_key: each for each in cluster.buffers if each.template is None}.items():
        try:
            yield key, runtime.kube.template(each.namespace, *each.source)
        except KubeError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                raise
            say = partial(runtime.telemetry.warning, "Buffer has no template", buffer=each.name, error=str(error))
            runtime.cache.get(key, 3600, say)


def _shifted_zones(runtime: Runtime) -> tuple[str, ...]:
    """It may well be out of reach while a zone is impaired, and that must not stop launches."""

    def read() -> tuple[str, ...]:
        try:
            arn = runtime.control_plane.arn
            return runtime.cache.get_or_last("last shifts", 0, partial(zonal_shift.shifted_zones, runtime.aws, arn))
        except AwsError as error:
            runtime.telemetry.warning("Zonal shifts not read", error=str(error))
            return ()

    return runtime.cache.get("shifts", _SHIFT_SECONDS, read)


def _key(classes: dict[str, NodeClass]) -> tuple[str, bytes]:
    """A live class can change at any time."""
    return "resolved classes", msgspec.json.encode(classes, order="sorted")


def _resolve(runtime: Runtime, lease: Lease, classes: dict[str, NodeClass]) -> dict[str, ResolvedClass]:
    """The cluster's version is read afresh too, or an older image could pass for the newest reading."""
    now, age, resolved = runtime.clock.now(), runtime.config.cluster.rollout.min_image_age, {}
    runtime.cache.forget(CONTROL_PLANE)
    for name in sorted(classes):
        lease.renew_if_due()
        resolved[name] = selectors.resolve(runtime.aws, classes[name], runtime.control_plane, now, age)
    return resolved
