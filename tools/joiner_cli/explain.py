"""`joiner explain`: the last pass's verdict, brought up to date from the table."""

from collections.abc import Iterator
from typing import Any

import msgspec

from joiner.model.clock import rfc3339
from joiner.model.explanations import Explanation, Explanations
from joiner.model.plan import BlockCode
from joiner.model.records.disruptions import Disruption, Phase
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.records.state import State
from joiner.state import bucket
from joiner_cli.deployed import CommandError, Deployed


def explain(joiner: Deployed, name: str, namespace: str | None) -> dict[str, Any]:
    """`name` is a node's, its instance's id, or a pending pod's. It may start with node/, pod/ or a namespace."""
    aws, bucket_name = joiner.aws, joiner.settings.bucket
    for report in node_reports(joiner, joiner.table.read(), verdicts := bucket.read_explanations(aws, bucket_name)):
        if name.removeprefix("node/") in (report["node"], report["instance"]):
            own = [each for each in verdicts.policies if each.pool in (None, report["pool"])] if verdicts else []
            return report | {"policies": msgspec.to_builtins(own)}
    last, bare = bucket.read_pod_explanations(aws, bucket_name), name.removeprefix("pod/")
    wanted = f"{namespace}/{bare}" if namespace and "/" not in bare else bare
    found = [each for each in last.pods if wanted in (each.pod, each.pod.partition("/")[2])] if last else []
    if len(found) > 1:
        raise CommandError(f"several pending pods have that name; write one of {', '.join(each.pod for each in found)}")
    if not (last and found):
        no_node = "" if name.startswith("pod/") else f"has no node {name} in {joiner.settings.cluster}, and "
        raise CommandError(f"Joiner {no_node}saw no pod {wanted} pending in its last pass")
    return {**msgspec.to_builtins(found[0]), "at": rfc3339(last.at)}


def node_reports(joiner: Deployed, state: State, verdicts: Explanations | None) -> Iterator[dict[str, Any]]:
    """Joiner's own nodes, and then the other autoscaler's in the pools that are in shadow mode."""
    known, judged_at = ({each.instance_id: each for each in verdicts.nodes}, verdicts.at) if verdicts else ({}, 0)
    for claim in (claim for claim in state.claims if claim.instance_id):
        now, last = joiner.clock.now(), known.pop(claim.instance_id, None)
        current = _from_table(state, claim, now)
        if current is None and last and _still_holds(last):
            yield _report(last, judged_at)
            continue
        current = current or (
            False,
            BlockCode.NOT_TRIED.value,
            "no pass has judged it as it is now; ask again in a minute",
        )
        name = claim.node or (last.node if last else claim.instance_id)
        yield _report(Explanation(name, claim.instance_id, claim.pool, claim.offering, *current), now)
    yield from (_report(each, judged_at) for each in known.values() if each.is_shadow)


def _report(verdict: Explanation, at: float) -> dict[str, Any]:
    offering = verdict.offering
    return {
        "node": verdict.node,
        "instance": verdict.instance_id,
        "pool": verdict.pool,
        "instanceType": offering and offering.instance_type,
        "zone": offering and offering.zone,
        "capacityType": offering and offering.capacity_type,
        "hourlyPrice": offering and offering.price,
        "verdict": "remove" if verdict.goes else "keep",
        "code": verdict.code,
        "reason": verdict.reason,
        "shadow": verdict.is_shadow,
        "at": rfc3339(at),
    }


def fate(report: dict[str, Any]) -> str:
    words = ("would stay", "would go") if report["shadow"] else ("stays", "goes")
    return f"{words[report['verdict'] == 'remove']} ({report['code']})"


def in_words(report: dict[str, Any]) -> str:
    if "pod" in report:
        pools = [f"  pool {pool}: {why}" for pool, why in report["pools"].items() if not report["reason"].endswith(why)]
        return "\n".join(
            [f"{report['pod']} waits ({report['code']}): {report['reason']}", *pools, f"  as of {report['at']}"]
        )
    return (
        f"{report['node']} {fate(report)}: "
        f"{report['reason']}\n"
        f"  {report['instance']}, {report['capacityType']} {report['instanceType']} in {report['zone']}, "
        f"pool {report['pool']}, ${report['hourlyPrice'] or 0:.4f}/h; as of {report['at']}"
    ) + "".join(f"\n  {each['setting']}: {each['state']}" for each in report["policies"])


def _still_holds(verdict: Explanation) -> bool:
    """The table is newer, and has no sign of a removal, a pause or a boot."""
    return (verdict.is_shadow or not verdict.goes) and verdict.code not in (BlockCode.PAUSED, BlockCode.JOINING)


def _from_table(state: State, claim: NodeClaim, now: float) -> tuple[bool, str, str] | None:
    own = (each for each in state.disruptions if any(t.instance_id == claim.instance_id for t in each.targets))
    active = [each for each in own if each.phase is not Phase.ABANDONED]
    if disruption := max(active, key=lambda each: (not each.evicts, each.started_at), default=None):
        frozen = "every write is paused" if state.pauses.stops_every_write(now) else ""
        return (
            not disruption.evicts,
            disruption.reason.value,
            "; ".join(filter(None, [disruption.detail, _progress(disruption), frozen])),
        )
    if claim.phase is not NodeClaimPhase.READY:
        return False, BlockCode.JOINING.value, "it is not ready yet"
    pause = state.pauses.holding(claim.pool, now)
    return (False, BlockCode.PAUSED.value, pause) if pause else None


def _progress(disruption: Disruption) -> str:
    if disruption.phase is Phase.TERMINATING:
        return "its instance is being ended"
    if disruption.awaits_room:
        return "its pods stay until their replacement is ready"
    ending = f", and ends by {rfc3339(disruption.deadline)}" if disruption.has_forced_deadline else ""
    waiting = f"; {disruption.waits_for}" if disruption.waits_for else ""
    return f"it has been draining since {rfc3339(disruption.draining_at or disruption.started_at)}{ending}{waiting}"
