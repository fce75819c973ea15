"""`joiner history`: lists what was launched, interrupted, removed and called off, from the history table."""

from collections import defaultdict
from typing import Any

from msgspec.structs import replace
from rich.console import Console

from joiner.model.clock import rfc3339
from joiner.model.records.history import HISTORY_DAYS, HistoryEntry, HistoryEvent
from joiner.model.records.state import State
from joiner.state import history_table
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.output import warn
from joiner_cli.tables import summarize_pods, table

WHOLE_HISTORY_SECONDS = HISTORY_DAYS * 86400


def history(joiner: Deployed, seconds: float, name: str | None, pool: str | None) -> dict[str, Any]:
    """Returns the JSON report on the last `seconds`. `name` keeps it to a node, pod or gang, `pool` to a pool."""
    if not joiner.settings.history_table:
        raise CommandError("this deployment is older than joiner history; deploy again")
    if seconds > WHOLE_HISTORY_SECONDS:
        warn(f"the history is kept for {HISTORY_DAYS} days, so it starts later than --since")
    since = joiner.clock.now() - min(seconds, WHOLE_HISTORY_SECONDS)
    entries = read_entries(joiner, joiner.table.read(), since)
    if pool is not None:
        if not any(entry.pool == pool for entry in entries):
            joiner.check_pool_exists(pool, warn)
        entries = [entry for entry in entries if entry.pool == pool]
    if name is not None:
        entries = [entry for entry in entries if _is_about(entry, name)]
    return {"cluster": joiner.settings.cluster, "since": rfc3339(since), "events": list(map(entry_json, entries))}


def read_entries(joiner: Deployed, state: State, since: float) -> list[HistoryEntry]:
    """Returns the entries since a given time, oldest first, each completed with what became known later."""
    if not joiner.settings.history_table:
        return []
    items = list(history_table.read(joiner.aws, joiner.settings.history_table, since, joiner.clock.now()))
    if unreadable := sum(item.entries is None for item in items):
        warn(f"{unreadable} item(s) of the history are left out, as this version cannot read them")
    entries = sorted((entry for item in items for entry in item.entries or ()), key=lambda entry: entry.at)
    return _completed(entries, state)


def names_node(name: str, node: str, instance_id: str) -> bool:
    """Whether `name` is the instance id, or the node's name with or without its domain. It may start with node/."""
    wanted = name.removeprefix("node/")
    return bool(wanted) and wanted in (instance_id, node, node.partition(".")[0])


def pod_named(entry: HistoryEntry, name: str) -> str | None:
    """Returns the entry's pod that is called NAME, NAMESPACE/NAME or pod/NAME, if it has one."""
    wanted = name.removeprefix("pod/")
    return next((pod for pod in entry.pods if wanted in (pod, pod.partition("/")[2])), None)


def _is_about(entry: HistoryEntry, name: str) -> bool:
    """Whether the entry is about this node or pod, or about a gang that is written as KIND/NAME."""
    if gang := entry.gang:
        kind = gang.kind.lower()
        if name in (f"{kind}/{gang.name}", f"{kind}/{gang.key}"):
            return True
    return names_node(name, entry.node, entry.instance_id) or pod_named(entry, name) is not None


def entry_json(entry: HistoryEntry) -> dict[str, Any]:
    offering = entry.offering
    cost = None
    if offering and entry.created_at and not entry.is_standby:
        cost = round(offering.price * max(entry.at - entry.created_at, 0) / 3600, 6)
    return {
        "at": rfc3339(entry.at),
        "event": entry.event.value,
        "instance": entry.instance_id,
        "node": entry.node or None,
        "pool": entry.pool,
        "reason": entry.reason,
        "detail": entry.detail,
        "pods": list(entry.pods),
        "instanceType": offering and offering.instance_type,
        "zone": offering and offering.zone,
        "capacityType": offering and offering.capacity_type,
        "hourlyPrice": offering and offering.price,
        "cost": cost,
        "beganAt": entry.began_at and rfc3339(entry.began_at),
        "standby": entry.is_standby,
        "gang": entry.gang and str(entry.gang),
    }


def print_report(report: dict[str, Any], console: Console) -> None:
    """Prints a report from `history` as a table, and then its totals."""
    events = report["events"]
    if not events:
        console.print(f"Nothing has been recorded for that since {report['since']}.")
        return
    columns = ("At", "Event", "Node", "Pool", "Type", "$/h", "Reason", "Pods")
    console.print(table(f"{report['cluster']}, since {report['since']}", columns, map(_row, events)), "")
    prices = defaultdict(list)
    for event in events:
        if not event["standby"]:  # such a node counts from when it is started
            prices[event["event"]].append(event["hourlyPrice"] or 0)
    launched, removed = prices[HistoryEvent.LAUNCHED] + prices[HistoryEvent.STARTED], prices[HistoryEvent.REMOVED]
    console.print(
        f"Launched {len(launched)} node(s) at ${sum(launched):.4f}/h, and removed {len(removed)} at "
        f"${sum(removed):.4f}/h. Interrupted: {len(prices[HistoryEvent.INTERRUPTED])}. "
        f"Called off: {len(prices[HistoryEvent.CALLED_OFF])}."
    )


def _completed(entries: list[HistoryEntry], state: State) -> list[HistoryEntry]:
    """Fills in node names, offerings, gangs and an interruption's pods, from other entries and from the table."""
    names = {claim.instance_id: claim.node for claim in state.claims if claim.node}
    offerings = {claim.instance_id: claim.offering for claim in state.claims}
    pods = {disruption.target.instance_id: disruption.pods for disruption in state.disruptions if disruption.pods}
    gangs = {entry.instance_id: entry.gang for entry in entries if entry.gang}
    completed = []
    for entry in reversed(entries):
        instance_id = entry.instance_id
        if entry.node:
            names[instance_id] = entry.node
        if entry.offering:
            offerings[instance_id] = entry.offering
        if entry.began_at and entry.pods:
            pods[instance_id] = entry.pods
        elif entry.event is HistoryEvent.INTERRUPTED:
            entry = replace(entry, pods=pods.get(instance_id, ()))
        completed.append(
            replace(
                entry, node=names.get(instance_id, ""), offering=offerings.get(instance_id), gang=gangs.get(instance_id)
            )
        )
    return completed[::-1]


def _row(event: dict[str, Any]) -> tuple[str, ...]:
    return (
        event["at"],
        event["event"],
        event["node"] or event["instance"],
        event["pool"],
        " ".join(filter(None, (event["instanceType"], event["capacityType"]))),
        "" if event["hourlyPrice"] is None or event["standby"] else f"{event['hourlyPrice']:.4f}",
        ": ".join(filter(None, (event["reason"], event["detail"]))),
        summarize_pods(event["pods"]),
    )
