"""The output of `joiner plan`: a JSON report, and tables drawn from that report."""

from collections import defaultdict
from typing import Any

import msgspec
from rich.console import Console

from joiner.model.k8s.pods import Pod
from joiner.model.plan import NewNode, Plan, Removal
from joiner.model.snapshot import Snapshot
from joiner.planning.gangs import request_status
from joiner.planning.policy_status import policy_statuses
from joiner_cli import cpu_speeds
from joiner_cli.tables import POLICY_COLUMNS, policy_rows, summarize_pods, table

Row = tuple[str, ...]


def as_json(snapshot: Snapshot, plan: Plan, solve_seconds: float) -> dict[str, Any]:
    """Returns the plan as `joiner plan -o json` prints it."""
    # Each disruption command has a plan of its own, for the pods that it displaces.
    parts = [plan, *(command.plan for command in plan.commands)]
    prices = {claim.id: claim.offering.price if claim.offering else 0 for claim in snapshot.state.claims}
    cost_before = sum(prices.values())
    launch_cost = sum(part.hourly_cost for part in parts)
    lower_bound = sum(part.lower_bound or 0 for part in parts)
    staying = _pods_that_stay(snapshot, parts)
    leaving = [removal for removal in plan.remove if removal.node not in staying]
    cost_after = cost_before + launch_cost - sum(prices[removal.claim] for removal in leaving)
    pods_by_node: dict[str, list[str]] = defaultdict(list)
    for part in parts:
        for placement in part.place:
            pods_by_node[placement.node] += [pod.key for pod in placement.pods]
    launch = [node for part in parts for node in part.launch]
    return {
        "launch": [_new_node_json(node) for node in launch],
        "place": [{"node": node, "pods": pods} for node, pods in pods_by_node.items()],
        "remove": [{"node": removal.node, "reason": removal.reason} for removal in plan.remove],
        "removeDetails": {removal.node: _detail(removal, staying.get(removal.node)) for removal in plan.remove},
        "evict": [
            {"node": eviction.node, "pods": [pod.key for pod in eviction.pods_to_evict]}
            for eviction in plan.partial_drains
        ],
        "keep": [{"node": blocked.node, "code": blocked.code, "reason": blocked.reason} for blocked in plan.blocked],
        "unschedulable": [
            {"pod": pending.pod.key, "code": pending.code, "reason": pending.reason, "pools": pending.reasons_by_pool}
            for part in parts
            for pending in part.unschedulable
            if not pending.pod.is_requested
        ],
        "provisioningRequests": [
            {"request": status.request.ref.key, "code": status.code, "reason": status.latest.message}
            for status in request_status.statuses(snapshot, plan)
        ],
        "hourlyCost": _dollars(launch_cost),
        "lowerBound": None if plan.lower_bound is None else _dollars(min(lower_bound, launch_cost)),
        "fleetHourlyCost": {"before": _dollars(cost_before), "after": _dollars(cost_after)},
        "fleetCpuSpeed": _fleet_cpu_speed(snapshot, launch, leaving),
        "cpuSlowdown": cpu_speeds.slowdown(snapshot, launch) if _dollars(cost_after) < _dollars(cost_before) else None,
        "policies": list(msgspec.to_builtins(policy_statuses(snapshot, plan))),
        "solveSeconds": round(solve_seconds, 3),
        "cutShort": plan.cut_short,
        "illustrativePrices": snapshot.catalog.has_formula_prices,
    }


def print_tables(report: dict[str, Any], console: Console) -> None:
    """Prints a report from `as_json` as tables, leaving out the empty ones, and then the totals."""
    note = " (illustrative)" if report["illustrativePrices"] else ""
    placements = [(entry["node"], summarize_pods(entry["pods"])) for entry in report["place"]]
    removals = [(entry["node"], entry["reason"], report["removeDetails"][entry["node"]]) for entry in report["remove"]]
    blocked = [(entry["node"], entry["code"], entry["reason"]) for entry in report["keep"]]
    requests = [(entry["request"], entry["code"], entry["reason"]) for entry in report["provisioningRequests"]]
    launch_columns = ("Nodes", "Pool", "Type", "Capacity", "Zone", f"$/h each{note}", "Pods")
    for title, columns, rows in (
        ("Launch", launch_columns, _launch_rows(report["launch"])),
        ("Place on existing nodes", ("Node", "Pods"), placements),
        ("Remove", ("Node", "Code", "Reason"), removals),
        ("Keep", ("Node", "Code", "Reason"), blocked),
        ("Unschedulable", ("Pods", "Code", "Reason"), _unschedulable_rows(report["unschedulable"])),
        ("ProvisioningRequests", ("Request", "Code", "Reason"), requests),
        ("Policies, before this plan", POLICY_COLUMNS, policy_rows(report["policies"], note)),
    ):
        if rows:
            console.print(table(title, columns, rows), "")
    if not (report["launch"] or report["remove"] or report["evict"]):
        console.print("Nothing to launch or remove.")
    if report["launch"]:
        console.print(
            f"New nodes: {len(report['launch'])}, at ${report['hourlyCost']:.4f}/h{note}. "
            f"Lower bound: ${report['lowerBound']:.4f}/h."
        )
    if any(f"{node['hourlyPrice']:.4f}" != f"{node['effectiveHourlyPrice']:.4f}" for node in report["launch"]):
        console.print('"as" gives the price that Joiner compares, after commitments, overlays and optimizeFor.')
    total = report["fleetHourlyCost"]
    console.print(f"Fleet: ${total['before']:.4f}/h before, ${total['after']:.4f}/h after{note}.")
    if speeds := [f"{speed:.2f} {when}" for when, speed in report["fleetCpuSpeed"].items() if speed]:
        console.print(f"Mean CPU speed, with c7i as 1: {', '.join(speeds)}.")
    if report["cpuSlowdown"]:
        console.print(cpu_speeds.describe_slowdown(report["cpuSlowdown"]))


def _fleet_cpu_speed(snapshot: Snapshot, launch: list[NewNode], leaving: list[Removal]) -> dict[str, float | None]:
    """Returns the mean CPU speed of Joiner's nodes, before and after the plan."""
    before = {claim.id: claim.offering.instance_type for claim in snapshot.state.claims if claim.offering}
    removed = {removal.claim for removal in leaving}
    after = [instance_type for claim_id, instance_type in before.items() if claim_id not in removed]
    after += [node.offerings[0].instance_type for node in launch]
    return {
        "before": cpu_speeds.mean_speed(snapshot.catalog, before.values()),
        "after": cpu_speeds.mean_speed(snapshot.catalog, after),
    }


def _pods_that_stay(snapshot: Snapshot, parts: list[Plan]) -> dict[str, Pod]:
    """Returns, by node name, a protected pod that has no new place yet. Its node is paid for until it has one."""
    moved = {pod.key for part in parts for node in part.launch for pod in node.pods}
    moved |= {pod.key for part in parts for placement in part.place for pod in placement.pods}
    protected = [
        pod for pod in snapshot.pods if pod.is_active_workload(snapshot.now) and pod.is_protected(snapshot.now)
    ]
    return {pod.node: pod for pod in protected if pod.key not in moved}


def _detail(removal: Removal, staying: Pod | None) -> str:
    if staying is None:
        return removal.detail
    return f"{removal.detail}; it stays for now, because {staying.key} is protected"


def _new_node_json(node: NewNode) -> dict[str, Any]:
    planned = node.offerings[0]
    return {
        "pool": node.pool,
        "instanceType": planned.instance_type,
        "zone": planned.zone,
        "capacityType": planned.capacity_type,
        "hourlyPrice": planned.price,
        "effectiveHourlyPrice": round(planned.cost, 6),
        "commitment": planned.commitment or None,
        "alternatives": list(dict.fromkeys(offering.instance_type for offering in node.offerings))[1:],
        "pods": [pod.key for pod in node.pods],
        "gang": node.gang and str(node.gang),
        "replaces": sorted({pod.node for pod in node.pods if pod.node}),
    }


def _launch_rows(new_nodes: list[dict[str, Any]]) -> list[Row]:
    """Returns one row for each group of new nodes with the same pool, offering and price."""
    groups: dict[Row, list[dict[str, Any]]] = defaultdict(list)
    for node in new_nodes:
        price = f"{node['hourlyPrice']:.4f}"
        effective_price = f"{node['effectiveHourlyPrice']:.4f}"
        if effective_price != price:
            price += f" (as {effective_price})"
        groups[node["pool"], node["instanceType"], node["capacityType"], node["zone"], price].append(node)
    return [
        (str(len(nodes)), *cells, summarize_pods([pod for node in nodes for pod in node["pods"]]))
        for cells, nodes in groups.items()
    ]


def _unschedulable_rows(unschedulable: list[dict[str, Any]]) -> list[Row]:
    """Returns one row for each group of pods with the same code and reasons."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in unschedulable:
        # A pool's reason is left out where the overall reason already quotes it.
        by_pool = [f"{pool}: {text}" for pool, text in entry["pools"].items() if not entry["reason"].endswith(text)]
        groups[entry["code"], "\n".join([entry["reason"], *by_pool])].append(entry["pod"])
    return [(summarize_pods(pods), code, reasons) for (code, reasons), pods in groups.items()]


def _dollars(amount: float) -> float:
    """Removes floating-point noise from an amount, which could otherwise print as -0.0."""
    return round(abs(amount), 8)
