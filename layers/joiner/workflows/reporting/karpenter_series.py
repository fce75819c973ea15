"""Joiner's state and history as Karpenter's Prometheus series. docs/monitoring.md has the mapping."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from joiner.aws.clients import AwsError
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.quantities import CPU, EPHEMERAL_STORAGE, HOURLY_COST, MEMORY, NODES, PODS
from joiner.model.plan import Plan
from joiner.model.records.history import HistoryEntry, HistoryEvent
from joiner.model.records.reasons import Reason
from joiner.model.series import Gauges, Labels, Series
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import total_requests
from joiner.planning.disruption.budgets import Budgets
from joiner.state import bucket
from joiner.workflows.reporting.metrics import BUDGET_REASONS, total_limit_usage
from joiner.workflows.runtime.runtime import Runtime

_NODE_LABELS = {
    "nodepool": labels.NODE_POOL,
    "instance_type": labels.INSTANCE_TYPE,
    "instance_category": labels.INSTANCE_PREFIX + "category",
    "instance_family": labels.INSTANCE_PREFIX + "family",
    "instance_size": labels.INSTANCE_PREFIX + "size",
    "capacity_type": labels.CAPACITY_TYPE,
    "zone": labels.ZONE,
    "region": labels.REGION,
    "arch": labels.ARCH,
    "os": labels.OS,
}
_EVERY_POOL_HAS = (CPU, MEMORY, PODS, EPHEMERAL_STORAGE, NODES)
# Karpenter's names for EC2's notices. It uses them as reasons for disruption too.
_MESSAGE_TYPES: dict[str, str] = {
    Reason.SPOT_INTERRUPTION: "spot_interrupted",
    Reason.SCHEDULED_EVENT: "scheduled_change",
    Reason.INSTANCE_STOPPED: "instance_stopped",
    Reason.RESERVATION_RECLAIMED: "capacity_reservation_interrupted",
    Reason.STATUS_CHECK_FAILED: "instance_status",
    Reason.REBALANCE: "rebalance_recommendation",
}
_LAUNCHES_FOR_DEMAND = ("Pending", "Headroom", "Static")


def save_gauges(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> None:
    """Saves the gauges in the bucket for the export function, if the Cluster names a receiver."""
    if snapshot.cluster.deployment.otlp is None:
        return
    try:
        bucket.write_gauges(runtime.aws, runtime.settings.bucket, Gauges(snapshot.now, tuple(gauges(snapshot, plan))))
    except AwsError as error:
        runtime.telemetry.warning("Gauges not saved", error=str(error))


def gauges(snapshot: Snapshot, plan: Plan) -> Iterator[Series]:
    """Yields the gauges. Shadow pools and their nodes are left out, as the Karpenter that runs them reports them."""
    shadow_pools = {pool for pool in snapshot.node_templates if snapshot.pool_statuses[pool].is_observed_only}
    yield from _pool_gauges(snapshot, [pool for pool in snapshot.node_templates if pool not in shadow_pools])
    claimed = {claim.instance_id for claim in snapshot.state.all_claims}
    allocatable, requested = Counter[str](), Counter[str]()
    for node in snapshot.nodes:
        pods = [pod for pod in snapshot.pods_on(node) if not pod.finished]
        daemon_pods = [pod for pod in pods if pod.owner_kind == "DaemonSet"]
        requests = _offered_by(node, total_requests(pods, snapshot.storage))
        allocatable.update(_offered_by(node, node.allocatable))
        requested.update(requests)
        is_managed = node.instance_id in claimed
        if is_managed or not shadow_pools:
            node_labels = _labels_of(node, is_managed)
            daemon_requests = _offered_by(node, total_requests(daemon_pods, snapshot.storage))
            yield _by_resource("karpenter_nodes_allocatable", node_labels, _offered_by(node, node.allocatable))
            yield _by_resource("karpenter_nodes_total_pod_requests", node_labels, requests)
            yield _by_resource("karpenter_nodes_total_daemon_requests", node_labels, daemon_requests)
    if not shadow_pools:
        percentages = {_resource_type(name): 100 * requested[name] / amount for name, amount in allocatable.items()}
        yield Series("karpenter_cluster_utilization_percent", (), percentages)
        yield _single("karpenter_cluster_state_node_count", len(snapshot.nodes))
        pod_count = len(plan.unschedulable_pods)
        yield _single("karpenter_scheduler_unschedulable_pods_count", pod_count, controller="provisioner")


def increments(entry: HistoryEntry) -> Iterator[Series]:
    """Yields what an entry of the history adds to the counters."""
    pool = entry.pool
    zone, capacity_type = (entry.offering.zone, entry.offering.capacity_type) if entry.offering else ("", "")
    reason = _MESSAGE_TYPES.get(entry.reason) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", entry.reason).lower()
    if entry.event is HistoryEvent.LAUNCHED:
        reason = "provisioned" if entry.reason in _LAUNCHES_FOR_DEMAND else reason
        yield _single("karpenter_nodeclaims_created_total", 1, nodepool=pool, reason=reason)
        yield _single("karpenter_nodes_created_total", 1, nodepool=pool, zone=zone)
    elif entry.event is HistoryEvent.REMOVED:
        yield _single("karpenter_nodeclaims_terminated_total", 1, nodepool=pool, capacity_type=capacity_type, zone=zone)
        yield _single(
            "karpenter_nodeclaims_disrupted_total", 1, nodepool=pool, capacity_type=capacity_type, reason=reason
        )
        if entry.node:
            yield _single("karpenter_nodes_terminated_total", 1, nodepool=pool, zone=zone)
    elif entry.event is HistoryEvent.INTERRUPTED and entry.reason in _MESSAGE_TYPES:
        yield _single("karpenter_interruption_received_messages_total", 1, message_type=reason)


def _pool_gauges(snapshot: Snapshot, pools: list[str]) -> Iterator[Series]:
    budgets = Budgets(snapshot)
    for pool in pools:
        pool_label = (("nodepool", pool),)
        claims = [claim for claim in snapshot.state.claims if claim.pool == pool and claim.offering]
        limits = snapshot.pool_statuses[pool].limits
        usage = dict.fromkeys((*_EVERY_POOL_HAS, *limits), 0) | total_limit_usage(claims)
        yield _by_resource("karpenter_nodepools_usage", pool_label, usage)
        yield _by_resource("karpenter_nodepools_limit", pool_label, limits)
        cost = sum(claim.offering.price for claim in claims if claim.offering)
        yield _single("karpenter_nodepools_cost_total", cost, nodepool=pool)
        for reason in BUDGET_REASONS:
            if (size := budgets.size(pool, reason)) < math.inf:
                yield _single("karpenter_nodepools_allowed_disruptions", size, nodepool=pool, reason=reason.value)


def _labels_of(node: Node, is_managed: bool) -> Labels:
    present = ((name, node.labels[key]) for name, key in _NODE_LABELS.items() if key in node.labels)
    return ("node_name", node.name), ("managed", str(is_managed).lower()), *present


def _offered_by(node: Node, amounts: Mapping[str, int]) -> dict[str, int]:
    """Returns the amount of each resource that the node has. That leaves out the planner's own, such as host ports."""
    return {resource: amounts.get(resource, 0) for resource, amount in node.allocatable.items() if amount}


def _by_resource(name: str, series_labels: Labels, amounts: Mapping[str, int]) -> Series:
    """Returns a series with a value for each Kubernetes resource, and CPU in cores."""
    values = {
        _resource_type(resource): amount / 1000 if resource == CPU else amount
        for resource, amount in amounts.items()
        if resource != HOURLY_COST
    }
    return Series(name, series_labels, values)


def _resource_type(resource: str) -> str:
    return resource.lower().replace("-", "_")


def _single(name: str, value: float, **series_labels: str) -> Series:
    return Series(name, tuple(series_labels.items()), {"": value})
