"""Reading everything that a plan depends on."""

import math
from functools import partial

from msgspec.structs import replace

from joiner.aws import selectors
from joiner.kube.api import KubeApi
from joiner.model.cluster import Config
from joiner.model.snapshot import Snapshot
from joiner.state import objects
from joiner.state.lease import Lease
from joiner.workflows import catalog
from joiner.workflows.runtime import Runtime
from joiner.workflows.telemetry import Metric

_RESOLVED_SECONDS = 60


def configuration(runtime: Runtime) -> Config:
    """Its key is its content hash, so it never goes stale."""
    where = (runtime.settings.config_bucket, runtime.settings.config_key)
    return runtime.memo.get(where, math.inf, lambda: objects.read_config(runtime.aws, *where))


def observe(runtime: Runtime, lease: Lease) -> Snapshot:
    config, offers, plane = configuration(runtime), catalog.current(runtime), runtime.control_plane
    resolved = {}
    for name in sorted({pool.node_class for pool in config.pools}):
        lease.renew_if_due()
        resolve = partial(selectors.resolve, runtime.aws, config.classes[name], plane, runtime.clock.now())
        resolved[name] = runtime.memo.get((runtime.settings.config_key, name), _RESOLVED_SECONDS, resolve)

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
        pools=config.pools,
        classes=config.classes,
        resolved=resolved,
        catalog=offers,
        state=state,
        nodes=tuple(nodes),
        pods=tuple(pods),
        daemon_sets=tuple(daemon_sets),
    )
    if not snapshot.demand:
        return snapshot
    has_volumes = any(pod.volume_claims for pod in snapshot.demand)
    return replace(snapshot, namespaces=kube.namespaces(), storage=kube.storage() if has_volumes else snapshot.storage)


def with_fresh_state(runtime: Runtime, snapshot: Snapshot) -> Snapshot:
    return replace(snapshot, state=runtime.table.read())
