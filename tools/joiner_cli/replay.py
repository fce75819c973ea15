"""`joiner replay`: compares past decisions with what today's code, or a changed configuration, would decide.

EventBridge replays the archived Decision events. For each event, a deployed function plans the saved snapshot again,
without acting, and writes the result (a rerun) to the bucket.
"""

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
from joiner.model.decisions import ReplayReport
from joiner.model.snapshot import Snapshot
from joiner.planning import outcomes
from joiner.state import bucket
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.tables import table

_POLL_SECONDS = 2
_REPLAY_TIMEOUT_SECONDS = 1800
_QUIET_SECONDS = 10  # after this long with no new rerun, the remaining decisions are taken not to be in the archive


def replay(joiner: Deployed, seconds: float, config: Config | None, say: Callable[[str], None]) -> dict[str, Any]:
    """Returns the JSON report on the decisions of the last `seconds`. With `config`, also plans each under that."""
    aws = joiner.aws
    bucket_name = joiner.settings.bucket
    end = joiner.clock.now()
    start = end - seconds
    keys = bucket.decision_keys(aws, bucket_name, since=start)
    name = f"joiner-{uuid.uuid4().hex[:16]}"
    say(f"Replaying the archive from {rfc3339(start)} as {name}; nothing that is replayed acts.")
    _replay_archive(joiner, name, start, end)
    rerun_count = _wait_for_reruns(joiner, name, len(keys))

    rows = []
    for key in keys:
        rerun = bucket.read_rerun(aws, bucket_name, name, key) if rerun_count else None
        is_local = rerun is None
        decision = bucket.read_decision(aws, bucket_name, key) if config or is_local else None
        if is_local and decision:  # the archive lags by some minutes, so the newest decisions are planned again here
            rerun = outcomes.rerun(decision, decision.snapshot)
        if rerun is None:
            say(f"warning: {key} is left out, as this version cannot read it")
            continue
        row = _decision_json(rerun, key, is_local)
        if config and decision:
            with_config = outcomes.rerun(decision, _with_config(decision.snapshot, config))
            row["withConfig"] = msgspec.to_builtins(with_config.now)
        rows.append(row)

    compared = "withConfig" if config else "now"
    pairs = [(row["then"], row.get(compared, row["then"])) for row in rows]
    return {
        "replay": name,
        "decisions": rows,
        "changed": sum(new != old for old, new in pairs),
        "hourlyDifference": round(sum(new["hourlyChange"] - old["hourlyChange"] for old, new in pairs), 6),
    }


def print_report(report: dict[str, Any], console: Console) -> None:
    """Prints a report from `replay` as a table, with each decision's outcomes side by side."""
    decisions = report["decisions"]
    new_columns = {"now": "Today's code"}
    if any("withConfig" in decision for decision in decisions):
        new_columns["withConfig"] = "With these pools"
    rows = []
    for decision in decisions:
        old = decision["then"]
        new_cells = ["the same" if decision[key] == old else _summarize(decision[key]) for key in new_columns]
        rows.append((decision["at"], decision["function"], _summarize(old), *new_cells))
    if rows:
        console.print(table("Decisions", ("At", "Function", "Then", *new_columns.values()), rows), "")
    console.print(
        f"{len(decisions)} decision(s), {report['changed']} different. "
        f"Their effect on cost differs by {report['hourlyDifference']:+.4f} $/h in all."
    )


def _replay_archive(joiner: Deployed, name: str, start: float, end: float) -> None:
    """Has EventBridge replay the archive between two times, to the replay rule alone, and waits until it is done."""
    settings = joiner.settings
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
    while True:
        response = joiner.aws.call("events", "describe_replay", ReplayName=name)
        state = response["State"]
        if state == "COMPLETED":
            return
        if state in ("FAILED", "CANCELLED") or joiner.clock.now() > end + _REPLAY_TIMEOUT_SECONDS:
            raise CommandError(f"the replay {name} is {state}: {response.get('StateReason', 'no reason given')}")
        joiner.clock.sleep(_POLL_SECONDS)


def _wait_for_reruns(joiner: Deployed, name: str, expected: int) -> int:
    """Waits until the bucket has the expected number of reruns, or they stop arriving. Returns how many it has."""
    count = 0
    give_up_at = joiner.clock.now() + _QUIET_SECONDS
    while count < expected and joiner.clock.now() < give_up_at:
        joiner.clock.sleep(_POLL_SECONDS)
        new_count = bucket.count_reruns(joiner.aws, joiner.settings.bucket, name)
        if new_count > count:
            count = new_count
            give_up_at = joiner.clock.now() + _QUIET_SECONDS
    return count


def _with_config(snapshot: Snapshot, config: Config) -> Snapshot:
    """Returns a saved snapshot with its pools, node classes and Cluster settings replaced by those of `config`.

    A node class keeps what its selectors resolved to at the time. A new class is taken to have a subnet in each zone
    in which the other classes had one.
    """
    zones = sorted({subnet.zone for resolved in snapshot.resolved.values() for subnet in resolved.subnets})
    resolved = {
        name: snapshot.resolved.get(name) or resolve_offline(node_class, zones)
        for name, node_class in config.classes.items()
    }
    saved = snapshot.cluster
    cluster = replace(
        config.cluster,
        name=saved.name,
        region=saved.region,
        version=saved.version,
        ipv6=saved.ipv6,
        scoring=saved.scoring,
    )
    return replace(snapshot, cluster=cluster, pools=config.pools, classes=config.classes, resolved=resolved)


def _decision_json(rerun: ReplayReport, key: str, is_local: bool) -> dict[str, Any]:
    return {
        "at": rfc3339(rerun.at),
        "function": rerun.function,
        "snapshot": key,
        "local": is_local,
        "then": msgspec.to_builtins(rerun.then),
        "now": msgspec.to_builtins(rerun.now),
    }


def _summarize(outcome: dict[str, Any]) -> str:
    """Returns an Outcome as a table cell: its launches by type, its removals by reason, and the change in cost."""
    # An Outcome stores each launch as "pool type zone capacity-type", and each removal as "node reason".
    launches = Counter(" ".join(launch.split()[1::2]) for launch in outcome["launch"])
    removals = Counter(removal.split()[1] for removal in outcome["remove"])
    lines = [f"+{count} {type_and_capacity}" for type_and_capacity, count in launches.items()]
    lines += [f"-{count} {reason}" for reason, count in removals.items()]
    if outcome["unschedulable"]:
        lines.append(f"{outcome['unschedulable']} pod(s) left")
    return "\n".join([*(lines or ["nothing"]), f"{outcome['hourlyChange']:+.4f} $/h"])
