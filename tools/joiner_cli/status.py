"""`joiner status`: reports pools, nodes and cost, from the table and from what the last passes saved in the bucket."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from joiner.aws.clients import Aws, AwsError
from joiner.model.clock import rfc3339
from joiner.model.config.cluster import Config, Mode
from joiner.model.config.live_pools import Refusal
from joiner.model.k8s.quantities import Resources, describe
from joiner.model.plan import BlockCode
from joiner.model.records import pauses
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.records.state import State
from joiner.state import bucket
from joiner_cli import deployed
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.explain import describe_outcome, node_reports
from joiner_cli.output import printable
from joiner_cli.pause import pauses_json
from joiner_cli.tables import POLICY_COLUMNS, policy_rows, table

_STALE_SECONDS = 300  # with no pass for this long, Joiner is reported as silent


def status(joiner: Deployed) -> dict[str, Any]:
    """Returns the report that `joiner status -o json` prints."""
    state = joiner.table.read()
    now = joiner.clock.now()
    explanations = bucket.read_explanations(joiner.aws, joiner.settings.bucket)
    pending = bucket.read_pod_explanations(joiner.aws, joiner.settings.bucket)
    config = None
    # Without the configuration, the report lacks only the modes, the limits and the pools that have no node.
    with contextlib.suppress(bucket.ConfigError):
        config = joiner.config
    configured_pools = config.pools if config else ()
    nodes = sorted(node_reports(joiner, state, explanations), key=lambda node: (node["pool"], node["node"]))
    shadow_nodes = [node for node in nodes if node["shadow"]]
    with_nodes = {claim.pool for claim in state.all_claims} | {node["pool"] for node in shadow_nodes}
    names = sorted(with_nodes | {pool.name for pool in configured_pools})
    live = bucket.read_live_pools(joiner.aws, joiner.settings.bucket) if config and config.cluster.live_pools else None
    return {
        "cluster": joiner.settings.cluster,
        "mode": _overall_mode(joiner, config, names),
        "lastPass": explanations and rfc3339(explanations.at),
        "silent": explanations is None or now > explanations.at + _STALE_SECONDS,
        "pauses": pauses_json(state.pauses, now),
        "hourlyCost": _hourly_cost(state.claims, shadow_nodes),
        "pendingPods": dict(Counter(pod.code for pod in pending.pods)) if pending else {},
        "pools": [_pool_json(name, state, nodes, config) for name in names],
        "refused": msgspec.to_builtins(live.refusals() if live else []),
        "policies": list(msgspec.to_builtins(explanations.policies if explanations else ())),
        "nodes": nodes,
    }


def region_status(aws: Aws) -> dict[str, Any]:
    """Returns the status of every cluster of the region. A cluster that cannot be read does not hide the others."""
    reports, errors = [], []
    for cluster, stored in sorted(deployed.stored_settings(aws).items()):
        try:
            reports.append(status(deployed.from_settings(aws, cluster, stored)))
        except (AwsError, CommandError) as error:
            errors.append({"cluster": cluster, "error": str(error)})
    hourly_cost = round(sum(report["hourlyCost"] for report in reports), 6)
    return {"region": aws.region, "hourlyCost": hourly_cost, "clusters": reports, "errors": errors}


def without_read_times(report: dict[str, Any]) -> dict[str, Any]:
    """Returns either kind of report without its nodes' timestamps, which can differ on every read."""
    clusters = list(map(without_read_times, report.get("clusters", ())))
    return report | {"nodes": [node | {"at": ""} for node in report.get("nodes", ())], "clusters": clusters}


def render_region(report: dict[str, Any]) -> RenderableType:
    """Returns a report from `region_status` as a table with a row for each cluster."""
    rows = list(map(_cluster_row, report["clusters"]))
    rows += [(entry["cluster"], "", "", "", "", "", f"cannot be read: {entry['error']}") for entry in report["errors"]]
    columns = ("Cluster", "Mode", "Nodes", "$/h", "Pending pods", "Kubelets", "State")
    return table(f"{report['region']}: {len(rows)} cluster(s), ${report['hourlyCost']:.4f}/h", columns, rows)


def render(report: dict[str, Any]) -> RenderableType:
    """Returns a report from `status` as a summary, followed by tables of pools, policies and nodes."""
    parts: list[RenderableType] = [Text(printable(line)) for line in _summary_lines(report)]
    parts += ["", table("Pools", ("Pool", "Mode", "Nodes", "$/h", "Limits"), map(_pool_row, report["pools"]))]
    if report["policies"]:
        parts += ["", table("Policies", POLICY_COLUMNS, policy_rows(report["policies"]))]
    if report["nodes"]:
        columns = ("Node", "Pool", "Type", "Capacity", "Zone", "$/h", "Image", "Kubelet", "Verdict")
        parts += ["", table("Nodes", columns, map(_node_row, report["nodes"]))]
    return Group(*parts)


def _overall_mode(joiner: Deployed, config: Config | None, pool_names: list[str]) -> str:
    """Returns shadow if the deployment is in shadow mode, handBack if every pool is, and otherwise active."""
    if joiner.settings.shadow:
        return "shadow"
    if config and {config.cluster.mode_of(name) for name in pool_names} == {Mode.HAND_BACK}:
        return Mode.HAND_BACK
    return "active"


def _pool_json(name: str, state: State, all_nodes: list[dict[str, Any]], config: Config | None) -> dict[str, Any]:
    claims = [claim for claim in state.claims if claim.pool == name]
    nodes = [node for node in all_nodes if node["pool"] == name]
    shadow_nodes = [node for node in nodes if node["shadow"]]
    limits = _effective_limits(name, config) if config else {}
    used = sum((Counter(claim.limit_usage) for claim in claims), Counter[str]())
    usage = {
        resource: f"{used[resource] / max(limit, 1):.0%} of {describe(resource, limit)}"
        for resource, limit in limits.items()
    }
    claimed = {claim.instance_id for claim in claims}
    unclaimed = [node for node in shadow_nodes if node["instance"] not in claimed]
    return {
        "pool": name,
        "mode": config and config.cluster.mode_of(name),
        "nodes": len(claims) + len(unclaimed),
        "hourlyCost": _hourly_cost(claims, shadow_nodes),
        "limits": usage,
        "rollout": _rollout(nodes),
        "standby": _standby(name, state, config),
    }


def _standby(pool: str, state: State, config: Config | None) -> dict[str, Any] | None:
    """Returns the count and the cost of a pool's standby nodes, or None if it neither has nor wants any."""
    claims = [claim for claim in state.standby_claims if claim.pool == pool]
    settings = config.cluster.standby.get(pool) if config else None
    if not (claims or settings):
        return None
    stopped_count = sum(claim.phase is NodeClaimPhase.STOPPED for claim in claims)
    return {
        "wanted": settings.nodes if settings else 0,
        "stopped": stopped_count,
        "warming": len(claims) - stopped_count,
        "hourlyCost": round(sum(claim.standby_cost for claim in claims), 6),
        "instances": [claim.instance_id for claim in claims if claim.instance_id],
    }


def _describe_standby(pool: dict[str, Any]) -> str:
    standby = pool["standby"]
    return (
        f"Standby in pool {pool['pool']}: {standby['stopped']} of {standby['wanted']} node(s) stopped, "
        f"{standby['warming']} warming, for a further ${standby['hourlyCost']:.4f}/h. " + " ".join(standby["instances"])
    ).rstrip()


def _rollout(nodes: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Returns how far the replacement of a pool's drifted nodes has come, or None if no node has drifted."""
    drifted = [node for node in nodes if node["drift"]]
    if not drifted:
        return None
    staying = [node for node in drifted if node["verdict"] == "keep"]
    return {
        "upToDate": sum(not node["drift"] and node["code"] != BlockCode.JOINING for node in nodes),
        "drifted": len(drifted),
        "leaving": len(drifted) - len(staying),
        "waiting": dict(Counter(node["code"] for node in staying)),
    }


def _describe_rollout(pool: dict[str, Any]) -> str:
    rollout = pool["rollout"]
    parts = [f"{rollout['leaving']} leaving"] if rollout["leaving"] else []
    parts += [f"{count} waiting ({code})" for code, count in rollout["waiting"].items()]
    progress = f"{rollout['upToDate']} node(s) up to date, {rollout['drifted']} drifted"
    return f"Roll-out in pool {pool['pool']}: {progress}: {', '.join(parts)}."


def _effective_limits(name: str, config: Config) -> Resources:
    """Returns, for each resource, the lower of the pool's limit and the limit that the Cluster sets for the pool."""
    sources = [pool.limits for pool in config.pools if pool.name == name]
    sources.append(config.cluster.pool_limits.get(name, {}))
    lowest: Resources = {}
    for limits in sources:
        lowest |= {resource: min(limit, lowest.get(resource, limit)) for resource, limit in limits.items()}
    return lowest


def _hourly_cost(claims: Sequence[NodeClaim], shadow_nodes: list[dict[str, Any]]) -> float:
    """Returns the price of Joiner's nodes, and of the other autoscaler's nodes in shadow pools."""
    prices = {node["instance"]: node["hourlyPrice"] or 0 for node in shadow_nodes}
    prices |= {claim.instance_id: claim.offering.price for claim in claims if claim.offering}
    return round(float(sum(prices.values())), 6)


def _summary_lines(report: dict[str, Any]) -> list[str]:
    shadow_count = sum(node["shadow"] for node in report["nodes"])
    in_shadow = f", {shadow_count} of them in shadow mode" if shadow_count else ""
    headline = (
        f"{report['cluster']} ({report['mode']}): {_node_count(report)} node(s){in_shadow}, "
        f"${report['hourlyCost']:.4f}/h. "
        f"Pending pods: {_describe_pending(report)}. Last pass: {report['lastPass'] or 'none yet'}."
    )
    return [headline, *_remarks(report)]


def _remarks(report: dict[str, Any]) -> list[str]:
    """Returns a sentence for each pause, roll-out and refused object, and for whatever else needs attention."""
    lines = []
    for pause in report["pauses"]:
        why = f" ({pause['reason']})" if pause["reason"] else ""
        lines.append(f"Paused until {pause['until'] or 'joiner resume'}: {pauses.describe_scope(pause['scope'])}{why}.")
    lines += [_describe_rollout(pool) for pool in report["pools"] if pool["rollout"]]
    lines += [_describe_standby(pool) for pool in report["pools"] if pool["standby"]]
    lines += [str(msgspec.convert(refusal, Refusal)) for refusal in report["refused"]]
    own_nodes = [node for node in report["nodes"] if not node["shadow"]]
    unfinished = [node for node in own_nodes if node["verdict"] == "remove" or node["code"] == BlockCode.JOINING]
    if report["mode"] == Mode.SHADOW and unfinished:
        lines.append(
            f"{len(unfinished)} node(s) were joining or leaving when shadow mode began, and are stuck. "
            "Deploy with mode: active until they have finished."
        )
    if report["silent"] and not report["pauses"]:
        lines.append("Joiner has been silent for a while; run joiner doctor.")
    return lines


def _node_count(report: dict[str, Any]) -> int:
    return sum(pool["nodes"] for pool in report["pools"])


def _describe_pending(report: dict[str, Any]) -> str:
    return ", ".join(f"{count} {code}" for code, count in report["pendingPods"].items()) or "none"


def _cluster_row(report: dict[str, Any]) -> tuple[str, ...]:
    kubelets = sorted({node["kubeletVersion"].partition("-")[0] for node in report["nodes"] if node["kubeletVersion"]})
    return (
        report["cluster"],
        report["mode"],
        str(_node_count(report)),
        f"{report['hourlyCost']:.4f}",
        _describe_pending(report),
        ", ".join(kubelets),
        "\n".join(_remarks(report)),
    )


def _pool_row(pool: dict[str, Any]) -> tuple[str, ...]:
    limits = "; ".join(pool["limits"].values()) or "none"
    return pool["pool"], pool["mode"] or "", str(pool["nodes"]), f"{pool['hourlyCost']:.4f}", limits


def _node_row(node: dict[str, Any]) -> tuple[str, ...]:
    cells = (str(node[key]) for key in ("node", "pool", "instanceType", "capacityType", "zone"))
    price = f"{node['hourlyPrice'] or 0:.4f}"
    return *cells, price, node["image"] or "", node["kubeletVersion"] or "", describe_outcome(node)
