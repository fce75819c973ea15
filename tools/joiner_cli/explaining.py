"""`joiner explain NODE`: the last pass's verdict, brought up to date from the table."""

from typing import Any

from joiner.model.claims import Claim, ClaimPhase
from joiner.model.clock import rfc3339
from joiner.model.disruptions import Disruption, Phase
from joiner.model.plan import Hold
from joiner.model.snapshot import State
from joiner.model.verdicts import Verdict
from joiner.state import objects
from joiner_cli.deployed import CommandError, Deployed


def explain(joiner: Deployed, name: str) -> dict[str, Any]:
    """`name` is a node's, or its instance's id."""
    state, verdicts = joiner.table.read(), objects.read_verdicts(joiner.aws, joiner.settings.bucket)
    known = {each.instance_id: each for each in verdicts.nodes} if verdicts else {}
    names = {
        claim.node or (known[claim.instance_id].node if claim.instance_id in known else claim.instance_id): claim
        for claim in state.claims
        if claim.instance_id
    }
    claim = names.get(name) or next((each for each in names.values() if each.instance_id == name), None)
    if claim is None:
        hint = "; it has gone, or Joiner did not launch it"
        raise CommandError(f"Joiner has no node {name} in the cluster {joiner.settings.cluster}{hint}")
    now, verdict = joiner.clock.now(), known.get(claim.instance_id)
    current = _from_table(state, claim, now)
    if current is None and verdicts and verdict and _still_holds(verdict, joiner.settings.shadow):
        current, now = (verdict.goes, verdict.code, verdict.reason), verdicts.at
    current = current or (False, Hold.NOT_TRIED.value, "no pass has judged it as it is now; ask again in a minute")
    offering = claim.offering
    return {
        "node": next(own for own, each in names.items() if each is claim),
        "instance": claim.instance_id,
        "pool": claim.pool,
        "instanceType": offering and offering.instance_type,
        "zone": offering and offering.zone,
        "capacityType": offering and offering.capacity_type,
        "hourlyPrice": offering and offering.price,
        "verdict": "remove" if current[0] else "keep",
        "code": current[1],
        "reason": current[2],
        "at": rfc3339(now),
    }


def in_words(report: dict[str, Any]) -> str:
    return (
        f"{report['node']} {'goes' if report['verdict'] == 'remove' else 'stays'} ({report['code']}): "
        f"{report['reason']}\n"
        f"  {report['instance']}, {report['capacityType']} {report['instanceType']} in {report['zone']}, "
        f"pool {report['pool']}, ${report['hourlyPrice'] or 0:.4f}/h; as of {report['at']}"
    )


def _still_holds(verdict: Verdict, is_shadow: bool) -> bool:
    """The table is newer, and has no sign of a removal, a pause or a boot."""
    return (is_shadow or not verdict.goes) and verdict.code not in (Hold.PAUSED, Hold.JOINING)


def _from_table(state: State, claim: Claim, now: float) -> tuple[bool, str, str] | None:
    own = (each for each in state.disruptions if any(t.instance_id == claim.instance_id for t in each.targets))
    active = [each for each in own if each.phase is not Phase.ABANDONED]
    if disruption := max(active, key=lambda each: each.started_at, default=None):
        frozen = "every write is paused" if state.brake.stops_every_write(now) else ""
        return (
            True,
            disruption.reason.value,
            "; ".join(filter(None, [disruption.detail, _progress(disruption), frozen])),
        )
    if claim.phase is not ClaimPhase.READY:
        return False, Hold.JOINING.value, "it is not ready yet"
    pause = state.brake.holding(claim.pool, now)
    return (False, Hold.PAUSED.value, pause) if pause else None


def _progress(disruption: Disruption) -> str:
    if disruption.phase is Phase.TERMINATING:
        return "its instance is being ended"
    if disruption.awaits_room:
        return "its pods stay until their replacement is ready"
    ending = f", and ends by {rfc3339(disruption.deadline)}" if disruption.has_forced_deadline else ""
    waiting = f"; {disruption.waits_for}" if disruption.waits_for else ""
    return f"it has been draining since {rfc3339(disruption.draining_at or disruption.started_at)}{ending}{waiting}"
