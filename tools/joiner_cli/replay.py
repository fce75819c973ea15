"""`joiner replay`: past decisions beside what is decided now."""

import uuid
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace
from rich.console import Console

from joiner.model.clock import rfc3339
from joiner.model.config.cluster import Config
from joiner.model.config.offline_node_class import resolve_offline
from joiner.model.decisions import Rerun
from joiner.model.snapshot import Snapshot
from joiner.planning import outcomes
from joiner.state import bucket
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.plan_report import table

_POLL_SECONDS = 2
_REPLAY_SECONDS = 1800
_QUIET_SECONDS = 10  # with no new report, after which the rest are taken not to be in the archive


def replay(joiner: Deployed, seconds: float, config: Config | None, say: Callable[[str], None]) -> dict[str, Any]:
    aws, bucket_name, end = joiner.aws, joiner.settings.bucket, joiner.clock.now()
    keys = bucket.decision_keys(aws, bucket_name, since=end - seconds)
    name = f"joiner-{uuid.uuid4().hex[:16]}"
    say(f"Replaying the archive from {rfc3339(end - seconds)} as {name}; nothing that is replayed acts.")
    _run_archive(joiner, name, end - seconds, end)
    reported, rows = _await_reports(joiner, name, len(keys)), []
    for key in keys:
        rerun = bucket.read_rerun(aws, bucket_name, name, key) if reported else None
        decision = bucket.read_decision(aws, bucket_name, key) if config or rerun is None else None
        is_local = rerun is None
        if is_local and decision:  # the archive lags by some minutes, so the newest are planned again here
            rerun = outcomes.rerun(decision, decision.snapshot)
        if rerun is None:
            say(f"warning: {key} is left out, as this version cannot read it")
            continue
        row = _row(rerun, key, is_local)
        if config and decision:
            row["withConfig"] = msgspec.to_builtins(
                outcomes.rerun(decision, _with_config(decision.snapshot, config)).now
            )
        rows.append(row)
    other = "withConfig" if config else "now"
    return {
        "replay": name,
        "decisions": rows,
        "changed": sum(row.get(other, row["then"]) != row["then"] for row in rows),
        "hourlyDifference": round(
            sum(r.get(other, r["then"])["hourlyChange"] - r["then"]["hourlyChange"] for r in rows), 6
        ),
    }


def print_report(report: dict[str, Any], console: Console) -> None:
    rows = report["decisions"]
    sides = {"then": "Then", "now": "Today's code"}
    sides |= {"withConfig": "With these pools"} if any("withConfig" in row for row in rows) else {}
    lines = [
        (row["at"], row["function"], *(_brief(row[side], row["then"] if side != "then" else None) for side in sides))
        for row in rows
    ]
    if lines:
        console.print(table("Decisions", ("At", "Function", *sides.values()), lines), "")
    console.print(
        f"{len(rows)} decision(s), {report['changed']} different. "
        f"Their effect on cost differs by {report['hourlyDifference']:+.4f} $/h in all."
    )


def _run_archive(joiner: Deployed, name: str, start: float, end: float) -> None:
    settings, clock = joiner.settings, joiner.clock
    if not settings.archive_arn:
        raise CommandError("this deployment is older than replay; deploy again")
    joiner.aws.call(
        "events",
        "start_replay",
        ReplayName=name,
        EventSourceArn=settings.archive_arn,
        EventStartTime=datetime.fromtimestamp(start, UTC),
        EventEndTime=datetime.fromtimestamp(end, UTC),
        Destination={"Arn": settings.bus_arn, "FilterArns": [settings.replay_rule_arn]},
    )
    while (answer := joiner.aws.call("events", "describe_replay", ReplayName=name))["State"] != "COMPLETED":
        if answer["State"] in ("FAILED", "CANCELLED") or clock.now() > end + _REPLAY_SECONDS:
            raise CommandError(
                f"the replay {name} is {answer['State']}: {answer.get('StateReason', 'no reason given')}"
            )
        clock.sleep(_POLL_SECONDS)


def _await_reports(joiner: Deployed, name: str, expected: int) -> int:
    count, quiet_at = 0, joiner.clock.now() + _QUIET_SECONDS
    while count < expected and joiner.clock.now() < quiet_at:
        joiner.clock.sleep(_POLL_SECONDS)
        if (found := bucket.count_reruns(joiner.aws, joiner.settings.bucket, name)) > count:
            count, quiet_at = found, joiner.clock.now() + _QUIET_SECONDS
    return count


def _with_config(snapshot: Snapshot, config: Config) -> Snapshot:
    """A class keeps what its selectors resolved to then. A new one is taken to match in the zones that others had."""
    zones = sorted({subnet.zone for each in snapshot.resolved.values() for subnet in each.subnets})
    resolved = {
        name: snapshot.resolved.get(name) or resolve_offline(each, zones) for name, each in config.classes.items()
    }
    then = snapshot.cluster
    cluster = replace(config.cluster, name=then.name, region=then.region, version=then.version, ipv6=then.ipv6)
    return replace(snapshot, cluster=cluster, pools=config.pools, classes=config.classes, resolved=resolved)


def _row(rerun: Rerun, key: str, is_local: bool) -> dict[str, Any]:
    sides = {"then": msgspec.to_builtins(rerun.then), "now": msgspec.to_builtins(rerun.now)}
    return {"at": rfc3339(rerun.at), "function": rerun.function, "snapshot": key, "local": is_local, **sides}


def _brief(outcome: dict[str, Any], original: dict[str, Any] | None) -> str:
    if outcome == original:
        return "the same"
    bought = Counter(" ".join(each.split()[1::2]) for each in outcome["launch"])
    gone = Counter(each.split()[1] for each in outcome["remove"])
    parts = [f"+{count} {kind}" for kind, count in bought.items()] + [f"-{count} {why}" for why, count in gone.items()]
    parts += [f"{outcome['unschedulable']} pod(s) left"] * bool(outcome["unschedulable"])
    return "\n".join([*(parts or ["nothing"]), f"{outcome['hourlyChange']:+.4f} $/h"])
