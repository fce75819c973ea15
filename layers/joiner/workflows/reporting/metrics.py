"""The metrics that consolidate publishes about the cluster's nodes and disruptions."""

import math
from collections import Counter
from collections.abc import Iterable

from joiner.model.ec2.catalog import ON_DEMAND, SPOT
from joiner.model.k8s.quantities import Resources
from joiner.model.records.disruptions import VOLUNTARY_DRAIN_SECONDS, Disruption
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.budgets import Budgets
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_SHUTDOWN_SECONDS = 600  # the time that EC2 gets to shut an instance down after a forced deadline
# One reason for each name that a NodePool's budgets can list. Reasons that share a name have the same budget.
BUDGET_REASONS = (Reason.EMPTY, Reason.UNDERUTILIZED, Reason.DRIFTED)


def report_nodes(runtime: Runtime, snapshot: Snapshot) -> None:
    """Sets the gauges for the nodes of the whole cluster, of each pool, and of each capacity type.

    CloudWatch bills each combination of dimensions, so pools and capacity types are not crossed.
    """
    budgets = Budgets(snapshot)
    claims = [claim for claim in snapshot.state.claims if claim.offering]
    _report_group(runtime, claims, snapshot.cluster.limits)

    for pool in snapshot.node_templates:
        pool_claims = [claim for claim in claims if claim.pool == pool]
        _report_group(runtime, pool_claims, snapshot.pool_statuses[pool].limits, Pool=pool)
        budget_left = min(budgets.left(pool, reason) for reason in BUDGET_REASONS)
        if budget_left < math.inf:
            runtime.telemetry.gauge(Metric.BUDGET_LEFT, budget_left, Pool=pool)

    by_capacity_type: dict[str, list[NodeClaim]] = {SPOT: [], ON_DEMAND: []}  # these two are reported even when empty
    for claim in claims:
        assert claim.offering is not None
        by_capacity_type.setdefault(claim.offering.capacity_type, []).append(claim)
    for capacity_type, group in by_capacity_type.items():
        _report_group(runtime, group, limits={}, CapacityType=capacity_type)

    standby_claims = snapshot.state.standby_claims
    if standby_claims or snapshot.cluster.standby:
        stopped_count = sum(claim.phase is NodeClaimPhase.STOPPED for claim in standby_claims)
        runtime.telemetry.gauge(Metric.STANDBY_NODES, stopped_count)
        runtime.telemetry.gauge(Metric.STANDBY_HOURLY_COST, sum(claim.standby_cost for claim in standby_claims))


def report_overdue(runtime: Runtime, disruptions: Iterable[Disruption]) -> None:
    """Logs and counts the disruptions that have outlasted the deadline of their phase."""
    for disruption in disruptions:
        overdue_at = disruption.deadline
        if disruption.has_forced_deadline:
            overdue_at += _SHUTDOWN_SECONDS
        if disruption.due_at and disruption.draining_at:  # the deadline of a scheduled event can be weeks away
            overdue_at = min(overdue_at, disruption.draining_at + VOLUNTARY_DRAIN_SECONDS)
        if runtime.clock.now() > overdue_at:
            runtime.telemetry.warning("Disruption overdue", disruption=disruption.id, phase=disruption.phase)
            runtime.telemetry.count(Metric.OVERDUE)


def total_limit_usage(claims: Iterable[NodeClaim]) -> Counter[str]:
    """Returns how much of each resource the NodeClaims count against limits."""
    return sum((Counter(claim.limit_usage) for claim in claims), Counter[str]())


def _report_group(runtime: Runtime, claims: list[NodeClaim], limits: Resources, **dimensions: str) -> None:
    """Sets a group's node count, its hourly cost, and the percentage used of its tightest limit."""
    gauge = runtime.telemetry.gauge
    gauge(Metric.NODES, len(claims), **dimensions)
    gauge(Metric.HOURLY_COST, sum(claim.offering.price for claim in claims if claim.offering), **dimensions)
    if limits:
        usage = total_limit_usage(claims)
        percentages = [100 * usage[resource] / max(limit, 1) for resource, limit in limits.items()]
        gauge(Metric.LIMIT_USE, max(percentages), **dimensions)
