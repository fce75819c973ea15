"""Reading everything that a plan depends on."""

from functools import partial

from msgspec.structs import replace

from joiner.aws import selectors
from joiner.kube.api import KubeApi
from joiner.model.brake import DRAIN_ALL
from joiner.model.classes import ResolvedClass
from joiner.model.cluster import Config
from joiner.model.snapshot import Snapshot
from joiner.state.lease import Lease
from joiner.workflows import catalog
from joiner.workflows.runtime import CONTROL_PLANE, Runtime
from joiner.workflows.telemetry import Metric

_RESOLVED = "resolved classes"
_RESOLVED_SECONDS = 60


def observe(runtime: Runtime, lease: Lease, for_removals: bool = False) -> Snapshot:
    config, offers = runtime.config, catalog.current(runtime)
    resolved = runtime.memo.get_or_last(_RESOLVED, _RESOLVED_SECONDS, partial(_resolve, runtime, lease, config))
    plane = runtime.control_plane

    # Pods come last, and in one list. A pod that binds meanwhile is then seen once, on a node that is known.
    kube = KubeApi(runtime.transport, on_page=lease.renew_if_due)
    state, daemon_sets, nodes = runtime.table.read(), kube.daemon_sets(), kube.nodes()
    now, pods = runtime.clock.now(), kube.pods()
    if state.unreadable:
        runtime.telemetry.warning("Unreadable items block every termination", items=state.unreadable[:10])
        runtime.telemetry.gauge(Metric.UNREADABLE_ITEMS, len(state.unreadable))
    snapshot = Snapshot(
        now=now,
        cluster=replace(config.cluster, region=runtime.aws.region, version=plane.version, ipv6=plane.ipv6),
        pools=() if DRAIN_ALL in state.brake.pauses else config.pools,
        classes=config.classes,
        resolved=resolved,
        catalog=offers,
        state=state,
        nodes=tuple(nodes),
        pods=tuple(pods),
        daemon_sets=tuple(daemon_sets),
    )
    if not (to_place := snapshot.pods if for_removals and state.claims else snapshot.demand):
        return snapshot
    return replace(
        snapshot,
        namespaces=kube.namespaces(),
        storage=kube.storage() if any(pod.volume_claims for pod in to_place) else snapshot.storage,
        pod_budgets=tuple(kube.pod_budgets()) if for_removals else (),
    )


def with_fresh_state(runtime: Runtime, snapshot: Snapshot) -> Snapshot:
    return replace(snapshot, state=runtime.table.read())


def forget_resolved(runtime: Runtime) -> None:
    runtime.memo.forget(_RESOLVED)


def _resolve(runtime: Runtime, lease: Lease, config: Config) -> dict[str, ResolvedClass]:
    """The cluster's version is read afresh too, or an older image could pass for the newest reading."""
    now, resolved = runtime.clock.now(), {}
    runtime.memo.forget(CONTROL_PLANE)
    for name in sorted({pool.node_class for pool in config.pools}):
        lease.renew_if_due()
        resolved[name] = selectors.resolve(runtime.aws, config.classes[name], runtime.control_plane, now)
    return resolved
