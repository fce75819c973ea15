"""`joiner explain`: says why a pod is pending, or why a node stays or goes.

The last pass saved its explanations in the bucket. The table is newer, so what it says about a node takes precedence.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from joiner.model.clock import rfc3339
from joiner.model.explanations import Explanations, NodeExplanation
from joiner.model.plan import BlockCode
from joiner.model.records.disruptions import Disruption, DisruptionPhase
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.records.state import State
from joiner.state import bucket
from joiner_cli.deployed import CommandError, Deployed


class _NodeOutcome(NamedTuple):
    """Whether a node is being removed, and why or why not."""

    goes: bool
    code: str
    reason: str


_NOT_JUDGED = _NodeOutcome(
    False, BlockCode.NOT_TRIED.value, "no pass has judged it as it is now; ask again in a minute"
)


def explain(joiner: Deployed, name: str, namespace: str | None) -> dict[str, Any]:
    """Returns the JSON report on a node or a pending pod.

    `name` is a node's name, an instance id or a pod's name. It may start with node/, pod/ or a namespace.
    """
    state = joiner.table.read()
    explanations = bucket.read_explanations(joiner.aws, joiner.settings.bucket)
    for report in node_reports(joiner, state, explanations):
        if name.removeprefix("node/") in (report["node"], report["instance"]):
            policies = explanations.policies if explanations else ()
            applicable = [policy for policy in policies if policy.pool in (None, report["pool"])]
            return report | {"policies": msgspec.to_builtins(applicable)}
    return _pod_report(joiner, state, name, namespace)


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
        yield _node_report(
            NodeExplanation(name, claim.instance_id, claim.pool, claim.offering, goes, code, reason), now
        )
    for explanation in unreported.values():
        if explanation.is_shadow:
            yield _node_report(explanation, explained_at)


def describe_outcome(report: dict[str, Any]) -> str:
    """Returns a node report's outcome and code in brief, as in "goes (Empty)" or "would stay (Budget)"."""
    if report["verdict"] == "remove":
        outcome = "would go" if report["shadow"] else "goes"
    else:
        outcome = "would stay" if report["shadow"] else "stays"
    return f"{outcome} ({report['code']})"


def as_text(report: dict[str, Any]) -> str:
    """Returns a report from `explain` as lines for the terminal."""
    if "pod" in report:
        lines = [f"{report['pod']} waits ({report['code']}): {report['reason']}"]
        for pool, reason in report["pools"].items():
            if not report["reason"].endswith(reason):  # or the first line has said it
                lines.append(f"  pool {pool}: {reason}")
        lines.append(f"  as of {report['at']}")
    else:
        lines = [
            f"{report['node']} {describe_outcome(report)}: {report['reason']}",
            f"  {report['instance']}, {report['capacityType']} {report['instanceType']} in {report['zone']}, "
            f"pool {report['pool']}, ${report['hourlyPrice'] or 0:.4f}/h; as of {report['at']}",
        ]
        lines += [f"  {policy['setting']}: {policy['state']}" for policy in report["policies"]]
    return "\n".join(lines)


def _pod_report(joiner: Deployed, state: State, name: str, namespace: str | None) -> dict[str, Any]:
    """Returns the last pass's explanation of the named pod. Raises CommandError unless exactly one pod matches."""
    explanations = bucket.read_pod_explanations(joiner.aws, joiner.settings.bucket)
    pod_name = name.removeprefix("pod/")
    if namespace and "/" not in pod_name:
        pod_name = f"{namespace}/{pod_name}"
    pending = explanations.pods if explanations else ()
    matches = [entry for entry in pending if pod_name in (entry.pod, entry.pod.partition("/")[2])]
    if len(matches) > 1:
        choices = ", ".join(match.pod for match in matches)
        raise CommandError(f"several pending pods have that name; write one of {choices}")
    if not (explanations and matches):
        no_node = "" if name.startswith("pod/") else f"has no node {name} in {joiner.settings.cluster}, and "
        paused = (
            "; every write is paused, so run joiner resume"
            if state.pauses.stops_every_write(joiner.clock.now())
            else ""
        )
        raise CommandError(f"Joiner {no_node}saw no pod {pod_name} pending in its last pass{paused}")
    return {**msgspec.to_builtins(matches[0]), "at": rfc3339(explanations.at)}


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
        "verdict": "remove" if explanation.is_leaving else "keep",
        "code": explanation.code,
        "reason": explanation.reason,
        "shadow": explanation.is_shadow,
        "at": rfc3339(at),
    }


def _is_still_true(saved: NodeExplanation) -> bool:
    """Whether a saved explanation can stand, given that the table shows the node ready, unpaused and not leaving."""
    says_leaving = saved.is_leaving and not saved.is_shadow
    return not says_leaving and saved.code not in (BlockCode.PAUSED, BlockCode.JOINING)


def _outcome_from_table(state: State, claim: NodeClaim, now: float) -> _NodeOutcome | None:
    """Returns the outcome for a node that the table shows to be disrupted, joining or paused; otherwise None."""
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
