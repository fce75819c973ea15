"""`joiner status`: pools, nodes and cost, from the table and the last passes."""

import contextlib
from collections import Counter
from typing import Any

import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from joiner.model.clock import rfc3339
from joiner.model.config.cluster import Config, Mode
from joiner.model.k8s.quantities import Resources, describe
from joiner.model.records import pauses
from joiner.model.records.node_claims import NodeClaim
from joiner.state import bucket
from joiner_cli.deployed import Deployed
from joiner_cli.explain import fate, node_reports
from joiner_cli.plan_report import POLICY_COLUMNS, policy_rows, table

_STALE_SECONDS = 300


def status(joiner: Deployed) -> dict[str, Any]:
    aws, bucket_name, state, now = joiner.aws, joiner.settings.bucket, joiner.table.read(), joiner.clock.now()
    verdicts, pods, config = (
        bucket.read_explanations(aws, bucket_name),
        bucket.read_pod_explanations(aws, bucket_name),
        None,
    )
    with contextlib.suppress(bucket.ConfigError):  # which costs only the limits, and the pools with no node
        config = joiner.config
    names = sorted({claim.pool for claim in state.claims} | {pool.name for pool in (config.pools if config else ())})
    modes = {config.cluster.mode_of(name) for name in names} if config else set()
    return {
        "cluster": joiner.settings.cluster,
        "mode": "shadow" if joiner.settings.shadow else Mode.HAND_BACK if modes == {Mode.HAND_BACK} else "active",
        "lastPass": verdicts and rfc3339(verdicts.at),
        "silent": verdicts is None or now > verdicts.at + _STALE_SECONDS,
        "pauses": [{"scope": scope, "until": end and rfc3339(end)} for scope, end in state.pauses.active(now).items()],
        "hourlyCost": _cost(list(state.claims)),
        "pendingPods": dict(Counter(each.code for each in pods.pods)) if pods else {},
        "pools": [_pool(name, [claim for claim in state.claims if claim.pool == name], config) for name in names],
        "policies": list(msgspec.to_builtins(verdicts.policies if verdicts else ())),
        "nodes": sorted(node_reports(joiner, state, verdicts), key=lambda each: (each["pool"], each["node"])),
    }


def rendered(report: dict[str, Any]) -> RenderableType:
    pending = ", ".join(f"{count} {code}" for code, count in report["pendingPods"].items()) or "none"
    lines = [
        f"{report['cluster']} ({report['mode']}): {sum(each['nodes'] for each in report['pools'])} node(s), "
        f"${report['hourlyCost']:.4f}/h. "
        f"Pending pods: {pending}. Last pass: {report['lastPass'] or 'none yet'}."
    ]
    lines += [
        f"Paused until {each['until'] or 'joiner resume'}: {pauses.subject(each['scope'])}."
        for each in report["pauses"]
    ]
    lines += ["Joiner has been silent for a while; run joiner doctor."] * (report["silent"] and not report["pauses"])
    pools = [
        (
            p["pool"],
            p["mode"] or "",
            str(p["nodes"]),
            f"{p['hourlyCost']:.4f}",
            "; ".join(p["limits"].values()) or "none",
        )
        for p in report["pools"]
    ]
    nodes = [
        (
            *(str(each[field]) for field in ("node", "pool", "instanceType", "capacityType", "zone")),
            f"{each['hourlyPrice'] or 0:.4f}",
            fate(each),
        )
        for each in report["nodes"]
    ]
    parts: list[RenderableType] = [
        *map(Text, lines),
        "",
        table("Pools", ("Pool", "Mode", "Nodes", "$/h", "Limits"), pools),
    ]
    parts += ["", table("Policies", POLICY_COLUMNS, policy_rows(report["policies"]))] if report["policies"] else []
    columns = ("Node", "Pool", "Type", "Capacity", "Zone", "$/h", "Verdict")
    parts += ["", table("Nodes", columns, nodes)] if nodes else []
    return Group(*parts)


def _pool(name: str, claims: list[NodeClaim], config: Config | None) -> dict[str, Any]:
    limits: Resources = {}
    for own in (
        [*(p.limits for p in config.pools if p.name == name), config.cluster.pool_limits.get(name, {})]
        if config
        else []
    ):
        limits |= {resource: min(most, limits.get(resource, most)) for resource, most in own.items()}
    used = sum((Counter(claim.limit_usage) for claim in claims), Counter[str]())
    shares = {each: f"{used[each] / max(most, 1):.0%} of {describe(each, most)}" for each, most in limits.items()}
    mode = config and config.cluster.mode_of(name)
    return {"pool": name, "mode": mode, "nodes": len(claims), "hourlyCost": _cost(claims), "limits": shares}


def _cost(claims: list[NodeClaim]) -> float:
    return round(sum(claim.offering.price for claim in claims if claim.offering), 6)
