"""Which placeholder pods the Cluster's headroom asks for at one moment."""

from collections.abc import Iterable, Mapping

from joiner.model.config import headroom
from joiner.model.config.cluster import Cluster
from joiner.model.config.headroom import PodTemplate
from joiner.model.config.node_pool import NodePool
from joiner.model.k8s.pods import Pod
from joiner.model.pool_status import PoolStatuses


def unbound_placeholders(
    cluster: Cluster,
    pools: Iterable[NodePool],
    pool_statuses: PoolStatuses,
    pod_templates: Mapping[str, PodTemplate],
    pods: Iterable[Pod],
    now: float,
) -> list[Pod]:
    """Returns the placeholders of every buffer, except those in `pods`, which a plan has already bound to a node.

    A buffer has none while its pool sleeps, or while its template cannot be read.
    """
    taints_by_pool = {pool.name: pool.taints for pool in pools}
    wanted: list[Pod] = []
    left_for_live_buffers = headroom.MAX_PLACEHOLDERS
    for buffer in cluster.buffers:
        template = buffer.resolve_template(pod_templates)
        if template is None or not pool_statuses[buffer.pool].accepts_pods:
            continue
        if buffer.pool:
            # The shape is built anew, because the taints of a live pool can change after a deploy.
            taints = taints_by_pool.get(buffer.pool, ())
            template = PodTemplate(headroom.shape_for_pool(buffer.pool, template.shape.requests, taints))
        count = buffer.count(template, now)
        if buffer.is_live:
            count = min(count, left_for_live_buffers)
            left_for_live_buffers -= count
        wanted += headroom.placeholders(buffer.namespace, buffer.name, template, count)
    if not wanted:
        return []
    bound_keys = {pod.key for pod in pods if pod.is_placeholder}
    return [pod for pod in wanted if pod.key not in bound_keys]
