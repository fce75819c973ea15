"""The report of a simulation, as `joiner simulate -o json` prints it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from joiner_cli.simulation.account import Instance
from joiner_cli.simulation.engine import Result

Json = dict[str, Any]


def as_json(result: Result, has_formula_prices: bool, notes: Sequence[str] = ()) -> Json:
    trace = result.trace
    nodes = [_node(result, instance) for instance in result.instances]
    ends = [second for second, _ in result.hourly_bounds[1:]] + [trace.end]
    bound = sum(hourly * (end - start) for (start, hourly), end in zip(result.hourly_bounds, ends, strict=True))
    return {
        "from": trace.start,
        "until": trace.end,
        "cost": round(sum(node["hourlyPrice"] * (node["until"] - node["from"]) for node in nodes) / 3600, 6),
        "lowerBound": round(bound / 3600, 6),
        "meanCpuSpeed": result.mean_cpu_speed,
        "evictions": result.evictions.total(),
        "evictionsByGroup": dict(result.evictions.most_common()),
        "podDays": round(trace.pod_days, 6),
        "pendingPodSeconds": round(result.totals[-1].pending_pod_seconds),
        "cancelledDisruptions": result.cancelled.total(),
        "keptNodeHours": {code: round(seconds / 3600, 3) for code, seconds in result.kept_seconds.most_common()},
        "unschedulable": _unschedulable(result),
        "nodes": nodes,
        "illustrativePrices": has_formula_prices,
        "notes": list(notes),
    }


def _node(result: Result, instance: Instance) -> Json:
    ended_at = instance.terminated_at
    return {
        "pool": instance.pool,
        "instanceType": instance.offering.instance_type,
        "zone": instance.offering.zone,
        "capacityType": instance.offering.capacity_type,
        "hourlyPrice": instance.offering.price,
        "from": round(instance.launched_at - result.origin),
        "until": result.trace.end if ended_at is None else round(ended_at - result.origin),
        "reason": instance.reason,
    }


def _unschedulable(result: Result) -> list[Json]:
    """Returns one row for each group and code, with the reason of its first pod."""
    entries = defaultdict(list)
    for group, entry in result.unschedulable:
        entries[group, entry.code.value].append(entry)
    return [
        {"group": group, "code": code, "reason": alike[0].reason, "pods": len(alike)}
        for (group, code), alike in sorted(entries.items())
    ]
