"""Telling people what a pass made of each node: in S3 for `joiner explain`, and as a metric for overdue ones."""

from functools import partial

from msgspec.structs import replace

from joiner.aws.clients import AwsError
from joiner.model.plan import Hold, Plan
from joiner.model.snapshot import Snapshot
from joiner.model.verdicts import Verdict, Verdicts
from joiner.planning.leaving.candidates import Candidate
from joiner.planning.leaving.causes import expires_at
from joiner.state import objects
from joiner.workflows.runtime import Runtime
from joiner.workflows.telemetry import Metric

_LONG_OVERDUE_SECONDS = 24 * 3600


def publish(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> None:
    outcomes = {each.node: (False, each.code.value, each.reason) for each in plan.keep}
    outcomes |= {each.node: (True, each.reason.value, each.detail) for each in plan.remove}
    found, overdue = [], []
    for claim in snapshot.state.claims:
        if (node := snapshot.node_of(claim)) and node.name in outcomes:
            found.append(Verdict(node.name, claim.instance_id, claim.pool, claim.offering, *outcomes[node.name]))
            expiry = expires_at(Candidate(snapshot, claim, node))
            overdue += [node.name] if expiry and snapshot.now > expiry + _LONG_OVERDUE_SECONDS else []
    runtime.telemetry.gauge(Metric.EXPIRY_OVERDUE, len(overdue))
    if overdue:
        say = partial(runtime.telemetry.warning, "Nodes long past their expiry", nodes=overdue[:20])
        runtime.memo.get(("overdue", *overdue), 3600, say)
    try:
        objects.write_verdicts(runtime.aws, runtime.settings.bucket, Verdicts(snapshot.now, tuple(found)))
    except AwsError as error:
        runtime.telemetry.warning("Verdicts not saved", error=str(error))


def with_reasons_of(searched: Plan, confirmed: Plan) -> Plan:
    """A confirming pass tries only the shortlist. The search knows why the rest stay."""
    known = {each.node: each for each in searched.keep}
    keep = (known.get(each.node, each) if each.code is Hold.NOT_TRIED else each for each in confirmed.keep)
    return replace(confirmed, keep=tuple(keep))
