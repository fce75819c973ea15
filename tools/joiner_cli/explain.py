"""`joiner explain`: says why a pod is pending or was evicted, or why a node stays, goes or has gone.

The last pass saved its explanations in the bucket. The table is newer, so what it says about a node takes precedence.
The history answers for what is no longer there.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from joiner.model.clock import rfc3339
from joiner.model.explanations import Explanations, NodeExplanation, PodExplanation
from joiner.model.plan import BlockCode
from joiner.model.records.disruptions import Disruption, DisruptionPhase
from joiner.model.records.history import HISTORY_DAYS, HistoryEntry, HistoryEvent
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.records.state import State
from joiner.state import bucket
from joiner_cli import history
from joiner_cli.deployed import CommandError, Deployed
from joiner_cli.tables import summarize_pods


class _NodeOutcome(NamedTuple):
    """Whether a node is being removed, and why or why not."""

    goes: bool
    code: str
    reason: str


_EVICTED = "Evicted"
_REQUEST_PREFIX = "provisioningrequest/"
_VERSIONS = {"image": "image", "kubeletVersion": "kubelet"}  # by JSON field
_NOT_JUDGED = _NodeOutcome(
    False, BlockCode.NOT_TRIED.value, "no pass has judged it as it is now; ask again in a minute"
)


def explain(joiner: Deployed, name: str, namespace: str | None) -> dict[str, Any]:
    """Returns the JSON report on a node, a pod or a ProvisioningRequest.

    `name` is a node's name, an instance id or a pod's name. It may start with node/, pod/ or a namespace. A request's
    name starts with provisioningrequest/.
    """
    if name.startswith(_REQUEST_PREFIX):
        return _request_report(joiner, name.removeprefix(_REQUEST_PREFIX), namespace)
    if name.startswith("podgroup/"):
        raise CommandError("name one of the PodGroup's pending pods or nodes, whose reason is the whole gang's")
    state = joiner.table.read()
    explanations = bucket.read_explanations(joiner.aws, joiner.settings.bucket)
    for report in node_reports(joiner, state, explanations):
        if history.names_node(name, report["node"], report["instance"]):
            policies = explanations.policies if explanations else ()
            applicable = [policy for policy in policies if policy.pool in (None, report["pool"])]
            return report | {"policies": msgspec.to_builtins(applicable)}
    for claim in state.standby_claims:
        if history.names_node(name, claim.instance_id, claim.instance_id):
            state_text = "is stopped" if claim.phase is NodeClaimPhase.STOPPED else "stops once it has its images"
            why = f"it is a standby node, and {state_text}"
            offering = claim.offering and replace(claim.offering, price=claim.standby_cost)
            found_node = NodeExplanation(name, claim.instance_id, claim.pool, offering, False, "Standby", why)
            return _node_report(replace(found_node, image=claim.image), joiner.clock.now()) | {"policies": []}
    pod_name = name.removeprefix("pod/")
    if namespace and "/" not in pod_name:
        pod_name = f"{namespace}/{pod_name}"
    if found := _pending_pod_report(joiner, pod_name) or _report_from_history(joiner, state, name, pod_name):
        return found
    no_node = "" if name.startswith("pod/") else f"has no node {name} in {joiner.settings.cluster}, and "
    is_paused = state.pauses.stops_every_write(joiner.clock.now())
    paused = "; every write is paused, so run joiner resume" if is_paused else ""
    raise CommandError(
        f"Joiner {no_node}saw no pod {pod_name} pending in its last pass, and has removed nothing of that name in "
        f"{HISTORY_DAYS} days{paused}"
    )


def node_reports(joiner: Deployed, state: State, explanations: Explanations | None) -> Iterator[dict[str, Any]]:
    """Yields a report on each of Joiner's nodes, and then on the other autoscaler's nodes in shadow pools."""
    unreported = {node.instance_id: node for node in explanations.nodes} if explanations else {}
    explained_at = explanations.at if explanations else 0
    for claim in state.claims:
        if not claim.instance_id:
            continue
        now = joiner.clock.now()
        saved = unreported.pop(claim.instance_id, None)
        outcome = _outcome_from_table(state, claim, now)
        if outcome is None and saved and _is_still_true(saved):
            yield _node_report(saved, explained_at)
            continue
        name = claim.node or (saved.node if saved else claim.instance_id)
        goes, code, reason = outcome or _NOT_JUDGED
        current = NodeExplanation(name, claim.instance_id, claim.pool, claim.offering, goes, code, reason)
        if saved:
            current = replace(current, kubelet_version=saved.kubelet_version, drift=saved.drift)
        yield _node_report(replace(current, image=claim.image), now)
    for explanation in unreported.values():
        if explanation.is_shadow:
            yield _node_report(explanation, explained_at)


def describe_outcome(report: dict[str, Any]) -> str:
    """Returns a node report's outcome and code in brief, as in "goes (Empty)" or "would stay (Budget)"."""
    if report["verdict"] == "removed":
        outcome = "has gone"
    elif report["verdict"] == "remove":
        outcome = "would go" if report["shadow"] else "goes"
    else:
        outcome = "would stay" if report["shadow"] else "stays"
    return f"{outcome} ({report['code']})"


def as_text(report: dict[str, Any]) -> str:
    """Returns a report from `explain` as lines for the terminal."""
    if "request" in report:
        return f"ProvisioningRequest {report['request']} ({report['code']}): {report['reason']}\n  as of {report['at']}"
    if "pod" in report:
        state = "was moved" if report["code"] == _EVICTED else "waits"
        lines = [f"{report['pod']} {state} ({report['code']}): {report['reason']}"]
        for pool, reason in report["pools"].items():
            if not report["reason"].endswith(reason):  # or the first line has said it
                lines.append(f"  pool {pool}: {reason}")
        return "\n".join([*lines, f"  as of {report['at']}"])

    offering = f"{report['capacityType']} {report['instanceType']} in {report['zone']}, " if report["zone"] else ""
    lines = [
        f"{report['node']} {describe_outcome(report)}: {report['reason']}",
        f"  {report['instance']}, {offering}pool {report['pool']}, ${report['hourlyPrice'] or 0:.4f}/h; "
        f"as of {report['at']}",
    ]
    if versions := [f"{noun} {report[key]}" for key, noun in _VERSIONS.items() if report[key]]:
        lines.append(f"  {', '.join(versions)}")
    if report["drift"] and report["drift"] not in report["reason"]:
        lines.append(f"  it has drifted: {report['drift']}")
    if report.get("pods"):
        lines.append(f"  it ran {summarize_pods(report['pods'])}")
    lines += [f"  {policy['setting']}: {policy['state']}" for policy in report["policies"]]
    return "\n".join(lines)


def _pending_pod_report(joiner: Deployed, pod_name: str) -> dict[str, Any] | None:
    """Returns the last pass's explanation of the named pod, if it was pending. Raises if several pods match."""
    explanations = bucket.read_pod_explanations(joiner.aws, joiner.settings.bucket)
    if not (explanations and (found := _named(explanations.pods, pod_name, "pending pods"))):
        return None
    return {**msgspec.to_builtins(found), "at": rfc3339(explanations.at)}


def _request_report(joiner: Deployed, name: str, namespace: str | None) -> dict[str, Any]:
    """Returns the last pass's explanation of the named ProvisioningRequest."""
    if namespace and "/" not in name:
        name = f"{namespace}/{name}"
    explanations = bucket.read_pod_explanations(joiner.aws, joiner.settings.bucket)
    if not (explanations and (found := _named(explanations.requests, name, "ProvisioningRequests"))):
        raise CommandError(
            f"Joiner's last pass saw no ProvisioningRequest {name} of a class that it serves; a new one can take a "
            "minute, and joiner doctor checks the rights"
        )
    return {"request": found.pod, "code": found.code, "reason": found.reason, "at": rfc3339(explanations.at)}


def _named(entries: Iterable[PodExplanation], name: str, plural: str) -> PodExplanation | None:
    """Returns the entry that is called NAME or NAMESPACE/NAME. Raises if several are."""
    matches = [entry for entry in entries if name in (entry.pod, entry.pod.partition("/")[2])]
    if len(matches) > 1:
        choices = ", ".join(match.pod for match in matches)
        raise CommandError(f"several {plural} have that name; write one of {choices}")
    return matches[0] if matches else None


def _report_from_history(joiner: Deployed, state: State, name: str, pod_name: str) -> dict[str, Any] | None:
    """Returns the report on the last removal of the named node, or of a node that ran the named pod."""
    entries = history.read_entries(joiner, state, since=0)
    removals = [entry for entry in reversed(entries) if entry.event in (HistoryEvent.REMOVED, HistoryEvent.EVICTED)]
    for entry in removals:
        if entry.event is HistoryEvent.REMOVED and history.names_node(name, entry.node, entry.instance_id):
            return _removed_node_report(entry)
    by_pod = {pod: entry for entry in reversed(removals) if (pod := history.pod_named(entry, pod_name))}
    if len(by_pod) > 1:
        raise CommandError(f"several pods had that name; write one of {', '.join(sorted(by_pod))}")
    for pod, entry in by_pod.items():
        cause = ": ".join(filter(None, (entry.reason, entry.detail)))
        reason = f"it had to leave {entry.node} ({cause})"
        return {"pod": pod, "code": _EVICTED, "reason": reason, "pools": {}, "at": rfc3339(entry.at)}
    return None


def _removed_node_report(entry: HistoryEntry) -> dict[str, Any]:
    reason = "; ".join(filter(None, (entry.detail, f"it was removed at {rfc3339(entry.at)}")))
    name = entry.node or entry.instance_id
    explanation = NodeExplanation(name, entry.instance_id, entry.pool, entry.offering, True, entry.reason, reason)
    return _node_report(explanation, entry.at) | {"verdict": "removed", "pods": list(entry.pods), "policies": []}


def _node_report(explanation: NodeExplanation, at: float) -> dict[str, Any]:
    offering = explanation.offering
    return {
        "node": explanation.node,
        "instance": explanation.instance_id,
        "pool": explanation.pool,
        "instanceType": offering and offering.instance_type,
        "zone": offering and offering.zone,
        "capacityType": offering and offering.capacity_type,
        "hourlyPrice": offering and offering.price,
        "image": explanation.image or None,
        "kubeletVersion": explanation.kubelet_version or None,
        "drift": explanation.drift or None,
        "verdict": "remove" if explanation.is_leaving else "keep",
        "code": explanation.code,
        "reason": explanation.reason,
        "shadow": explanation.is_shadow,
        "at": rfc3339(at),
    }


def _is_still_true(saved: NodeExplanation) -> bool:
    """Whether a saved explanation can stand, given that the table shows the node ready, unpaused and not leaving."""
    says_leaving = saved.is_leaving and not saved.is_shadow
    return not says_leaving and saved.code not in (BlockCode.PAUSED, BlockCode.JOINING, BlockCode.BOOKED)


def _outcome_from_table(state: State, claim: NodeClaim, now: float) -> _NodeOutcome | None:
    """Returns the outcome for a node that the table shows to be disrupted, joining, booked or paused, or None."""
    disruptions = [
        disruption
        for disruption in state.disruptions
        if disruption.phase is not DisruptionPhase.CANCELLED
        and any(target.instance_id == claim.instance_id for target in disruption.targets)
    ]
    if disruptions:
        # A removal comes before a disruption that only evicts some pods, and then the newest comes first.
        chosen = max(disruptions, key=lambda disruption: (not disruption.pod_uids_to_evict, disruption.started_at))
        parts = [chosen.detail, _describe_progress(chosen)]
        if state.pauses.stops_every_write(now):
            parts.append("every write is paused")
        return _NodeOutcome(not chosen.pod_uids_to_evict, chosen.reason.value, "; ".join(filter(None, parts)))
    if claim.phase is not NodeClaimPhase.READY:
        return _NodeOutcome(False, BlockCode.JOINING.value, "it is not ready yet")
    if claim.gang:
        return _NodeOutcome(False, BlockCode.BOOKED.value, f"it is held for the pods of {claim.gang}")
    if pause := state.pauses.reason_for_pool(claim.pool, now):
        return _NodeOutcome(False, BlockCode.PAUSED.value, pause)
    return None


def _describe_progress(disruption: Disruption) -> str:
    if disruption.phase is DisruptionPhase.TERMINATING:
        return "its instance is being ended"
    if disruption.awaits_room:
        return "its pods stay until their replacement is ready"
    text = f"it has been draining since {rfc3339(disruption.draining_at or disruption.started_at)}"
    if disruption.has_forced_deadline:
        text += f", and ends by {rfc3339(disruption.deadline)}"
    if disruption.waits_for:
        text += f"; {disruption.waits_for}"
    return text
