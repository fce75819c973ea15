"""`joiner status`: reports pools, nodes and cost, from the table and from what the last passes saved in the bucket."""

import contextlib
from collections import Counter
from typing import Any

import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from joiner.model.clock import rfc3339
from joiner.model.config.cluster import Config, Mode
from joiner.model.config.live_pools import Refusal
from joiner.model.k8s.quantities import Resources, describe
from joiner.model.records import pauses
from joiner.model.records.node_claims import NodeClaim
from joiner.state import bucket
from joiner_cli.deployed import Deployed
from joiner_cli.explain import describe_outcome, node_reports
from joiner_cli.output import printable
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
    names = sorted({claim.pool for claim in state.claims} | {pool.name for pool in configured_pools})
    live = bucket.read_live_pools(joiner.aws, joiner.settings.bucket) if config and config.cluster.live_pools else None
    return {
        "cluster": joiner.settings.cluster,
        "mode": _overall_mode(joiner, config, names),
        "lastPass": explanations and rfc3339(explanations.at),
        "silent": explanations is None or now > explanations.at + _STALE_SECONDS,
        "pauses": [{"scope": scope, "until": end and rfc3339(end)} for scope, end in state.pauses.active(now).items()],
        "hourlyCost": _hourly_cost(list(state.claims)),
        "pendingPods": dict(Counter(pod.code for pod in pending.pods)) if pending else {},
        "pools": [_pool_json(name, [claim for claim in state.claims if claim.pool == name], config) for name in names],
        "refused": msgspec.to_builtins(live.refusals() if live else []),
        "policies": list(msgspec.to_builtins(explanations.policies if explanations else ())),
        "nodes": sorted(node_reports(joiner, state, explanations), key=lambda node: (node["pool"], node["node"])),
    }


def render(report: dict[str, Any]) -> RenderableType:
    """Returns a report from `status` as a summary, followed by tables of pools, policies and nodes."""
    parts: list[RenderableType] = [Text(printable(line)) for line in _summary_lines(report)]
    parts += ["", table("Pools", ("Pool", "Mode", "Nodes", "$/h", "Limits"), map(_pool_row, report["pools"]))]
    if report["policies"]:
        parts += ["", table("Policies", POLICY_COLUMNS, policy_rows(report["policies"]))]
    if report["nodes"]:
        columns = ("Node", "Pool", "Type", "Capacity", "Zone", "$/h", "Verdict")
        parts += ["", table("Nodes", columns, map(_node_row, report["nodes"]))]
    return Group(*parts)


def _overall_mode(joiner: Deployed, config: Config | None, pool_names: list[str]) -> str:
    """Returns shadow if the deployment is in shadow mode, handBack if every pool is, and otherwise active."""
    if joiner.settings.shadow:
        return "shadow"
    if config and {config.cluster.mode_of(name) for name in pool_names} == {Mode.HAND_BACK}:
        return Mode.HAND_BACK
    return "active"


def _pool_json(name: str, claims: list[NodeClaim], config: Config | None) -> dict[str, Any]:
    limits = _effective_limits(name, config) if config else {}
    used = sum((Counter(claim.limit_usage) for claim in claims), Counter[str]())
    usage = {
        resource: f"{used[resource] / max(limit, 1):.0%} of {describe(resource, limit)}"
        for resource, limit in limits.items()
    }
    mode = config and config.cluster.mode_of(name)
    return {"pool": name, "mode": mode, "nodes": len(claims), "hourlyCost": _hourly_cost(claims), "limits": usage}


def _effective_limits(name: str, config: Config) -> Resources:
    """Returns, for each resource, the lower of the pool's limit and the limit that the Cluster sets for the pool."""
    sources = [pool.limits for pool in config.pools if pool.name == name]
    sources.append(config.cluster.pool_limits.get(name, {}))
    lowest: Resources = {}
    for limits in sources:
        lowest |= {resource: min(limit, lowest.get(resource, limit)) for resource, limit in limits.items()}
    return lowest


def _hourly_cost(claims: list[NodeClaim]) -> float:
    return round(sum(claim.offering.price for claim in claims if claim.offering), 6)


def _summary_lines(report: dict[str, Any]) -> list[str]:
    node_count = sum(pool["nodes"] for pool in report["pools"])
    pending = ", ".join(f"{count} {code}" for code, count in report["pendingPods"].items()) or "none"
    lines = [
        f"{report['cluster']} ({report['mode']}): {node_count} node(s), ${report['hourlyCost']:.4f}/h. "
        f"Pending pods: {pending}. Last pass: {report['lastPass'] or 'none yet'}."
    ]
    for pause in report["pauses"]:
        lines.append(f"Paused until {pause['until'] or 'joiner resume'}: {pauses.describe_scope(pause['scope'])}.")
    lines += [str(msgspec.convert(refusal, Refusal)) for refusal in report["refused"]]
    if report["silent"] and not report["pauses"]:
        lines.append("Joiner has been silent for a while; run joiner doctor.")
    return lines


def _pool_row(pool: dict[str, Any]) -> tuple[str, ...]:
    limits = "; ".join(pool["limits"].values()) or "none"
    return pool["pool"], pool["mode"] or "", str(pool["nodes"]), f"{pool['hourlyCost']:.4f}", limits


def _node_row(node: dict[str, Any]) -> tuple[str, ...]:
    cells = (str(node[key]) for key in ("node", "pool", "instanceType", "capacityType", "zone"))
    return *cells, f"{node['hourlyPrice'] or 0:.4f}", describe_outcome(node)
