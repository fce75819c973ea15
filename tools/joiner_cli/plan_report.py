"""A plan as JSON and as tables."""

from collections import Counter, defaultdict
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from joiner.model.plan import NewNode, Plan
from joiner.model.snapshot import Snapshot
from joiner.planning.policy_status import policy_statuses

POLICY_COLUMNS = ("Setting", "Pool", "State")


def as_json(snapshot: Snapshot, plan: Plan, seconds: float) -> dict[str, Any]:
    prices = {claim.id: claim.offering.price if claim.offering else 0 for claim in snapshot.state.claims}
    before = sum(prices.values())
    parts = [plan, *(command.plan for command in plan.commands)]
    cost, bound = sum(part.hourly_cost for part in parts), sum(part.lower_bound or 0 for part in parts)
    after = before + cost - sum(prices[removal.claim] for removal in plan.remove)
    placed: dict[str, list[str]] = defaultdict(list)
    for each in (each for part in parts for each in part.place):
        placed[each.node] += [pod.key for pod in each.pods]
    return {
        "launch": [_launch(node) for part in parts for node in part.launch],
        "place": [{"node": node, "pods": pods} for node, pods in placed.items()],
        "remove": [{"node": each.node, "reason": each.reason} for each in plan.remove],
        "removeDetails": {each.node: each.detail for each in plan.remove},
        "evict": [{"node": each.node, "pods": [pod.key for pod in each.evicts]} for each in plan.evict],
        "keep": [{"node": each.node, "code": each.code, "reason": each.reason} for each in plan.blocked],
        "unschedulable": [
            {"pod": each.pod.key, "code": each.code, "reason": each.reason, "pools": each.pools}
            for part in parts
            for each in part.unschedulable
        ],
        "hourlyCost": _dollars(cost),
        "lowerBound": None if plan.lower_bound is None else _dollars(min(bound, cost)),
        "fleetHourlyCost": {"before": _dollars(before), "after": _dollars(after)},
        "policies": list(msgspec.to_builtins(policy_statuses(snapshot, plan))),
        "solveSeconds": round(seconds, 3),
        "cutShort": plan.cut_short,
        "illustrativePrices": snapshot.catalog.illustrative,
    }


def print_tables(report: dict[str, Any], console: Console) -> None:
    note = " (illustrative)" if report["illustrativePrices"] else ""
    alike: dict[tuple[str, ...], list[dict[str, Any]]] = defaultdict(list)
    for node in report["launch"]:
        price, effective = (f"{node[field]:.4f}" for field in ("hourlyPrice", "effectiveHourlyPrice"))
        price += f" (as {effective})" * (effective != price)
        alike[node["pool"], node["instanceType"], node["capacityType"], node["zone"], price].append(node)
    stuck: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in report["unschedulable"]:
        details = [f"{pool}: {text}" for pool, text in each["pools"].items() if not each["reason"].endswith(text)]
        stuck[each["code"], "\n".join([each["reason"], *details])].append(each["pod"])
    launches = [
        (str(len(nodes)), *key, _some([pod for node in nodes for pod in node["pods"]])) for key, nodes in alike.items()
    ]
    sections: list[tuple[str, tuple[str, ...], list[Any]]] = [
        ("Launch", ("Nodes", "Pool", "Type", "Capacity", "Zone", f"$/h each{note}", "Pods"), launches),
        (
            "Place on existing nodes",
            ("Node", "Pods"),
            [(each["node"], _some(each["pods"])) for each in report["place"]],
        ),
        (
            "Remove",
            ("Node", "Code", "Reason"),
            [(each["node"], each["reason"], report["removeDetails"][each["node"]]) for each in report["remove"]],
        ),
        ("Keep", ("Node", "Code", "Reason"), [(each["node"], each["code"], each["reason"]) for each in report["keep"]]),
        ("Unschedulable", ("Pods", "Code", "Reason"), [(_some(pods), *key) for key, pods in stuck.items()]),
        ("Policies, before this plan", POLICY_COLUMNS, policy_rows(report["policies"], note)),
    ]
    for title, columns, rows in sections:
        if rows:
            console.print(table(title, columns, rows), "")
    if not (report["launch"] or report["remove"] or report["evict"]):
        console.print("Nothing to launch or remove.")
    if report["launch"]:
        console.print(
            f"New nodes: {len(report['launch'])}, at ${report['hourlyCost']:.4f}/h{note}. "
            f"Lower bound: ${report['lowerBound']:.4f}/h."
        )
    fleet = report["fleetHourlyCost"]
    console.print(f"Fleet: ${fleet['before']:.4f}/h before, ${fleet['after']:.4f}/h after{note}.")


def policy_rows(policies: list[dict[str, Any]], price_note: str = "") -> list[tuple[str, ...]]:
    return [(p["setting"], p["pool"] or "all", p["state"] + price_note * ("$" in p["state"])) for p in policies]


def table(title: str, columns: tuple[str, ...], rows: list[Any]) -> Table:
    result = Table(title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    for column in columns:
        result.add_column(
            column, overflow="fold", no_wrap=column not in ("Pods", "Reason", "State") and "$" not in column
        )
    for row in rows:
        result.add_row(*map(Text, row))  # as Text, so that brackets in a name are not read as markup
    return result


def _launch(node: NewNode) -> dict[str, Any]:
    planned = node.offerings[0]
    return {
        "pool": node.pool,
        "instanceType": planned.instance_type,
        "zone": planned.zone,
        "capacityType": planned.capacity_type,
        "hourlyPrice": planned.price,
        "effectiveHourlyPrice": round(planned.cost, 6),
        "commitment": planned.commitment or None,
        "alternatives": list(dict.fromkeys(each.instance_type for each in node.offerings))[1:],
        "pods": [pod.key for pod in node.pods],
        "replaces": sorted({pod.node for pod in node.pods if pod.node}),
    }


def _some(pods: list[str]) -> str:
    """Pods by name while they are few, and otherwise counted by the stem of their names."""
    if len(pods) <= 2:
        return ", ".join(pods)
    stems = Counter(pod.rpartition("-")[0] + "-*" if "-" in pod.partition("/")[2] else pod for pod in pods)
    shown = [f"{stem} ({count})" for stem, count in stems.most_common(3)]
    rest = len(pods) - sum(count for _, count in stems.most_common(3))
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


def _dollars(amount: float) -> float:
    return round(abs(amount), 8)
