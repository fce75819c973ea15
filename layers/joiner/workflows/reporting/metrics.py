"""The fleet as metrics. Each dimension is billed, so pools and capacity types are not crossed."""

import math
from collections import Counter

from joiner.model.ec2.catalog import ON_DEMAND, SPOT
from joiner.model.k8s.quantities import Resources
from joiner.model.records.node_claims import NodeClaim
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.budgets import Budgets
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric


def report(runtime: Runtime, snapshot: Snapshot) -> None:
    gauge, budgets = runtime.telemetry.gauge, Budgets(snapshot)
    claims = [claim for claim in snapshot.state.claims if claim.offering]

    def size(own: list[NodeClaim], limits: Resources, **dimension: str) -> None:
        gauge(Metric.NODES, len(own), **dimension)
        gauge(Metric.HOURLY_COST, sum(claim.offering.price for claim in own if claim.offering), **dimension)
        if limits:
            used = sum((Counter(claim.limit_usage) for claim in own), Counter[str]())
            gauge(Metric.LIMIT_USE, max(100 * used[name] / max(most, 1) for name, most in limits.items()), **dimension)

    size(claims, snapshot.cluster.limits)
    for pool in snapshot.node_templates:
        size([claim for claim in claims if claim.pool == pool], snapshot.pool_statuses[pool].limits, Pool=pool)
        left = min(budgets.left(pool, reason) for reason in (Reason.EMPTY, Reason.UNDERUTILIZED, Reason.DRIFTED))
        if left < math.inf:
            gauge(Metric.BUDGET_LEFT, left, Pool=pool)
    for market in {SPOT, ON_DEMAND, *(claim.offering.capacity_type for claim in claims if claim.offering)}:
        size([c for c in claims if c.offering and c.offering.capacity_type == market], {}, CapacityType=market)
