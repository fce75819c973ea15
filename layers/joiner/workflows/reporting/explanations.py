"""Telling people what a pass made of each node and pod: in S3 for `joiner explain`, and as a metric."""

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from joiner.aws.clients import AwsError
from joiner.model.explanations import Explanation, Explanations, PodExplanation, PodExplanations
from joiner.model.plan import BlockCode, Plan
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.candidates import candidates_of
from joiner.planning.policy_status import policy_statuses
from joiner.state import bucket
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_NONE_PENDING = "no pod was pending"
_LONG_OVERDUE_SECONDS = 24 * 3600


def publish(runtime: Runtime, snapshot: Snapshot, plan: Plan, shadow: tuple[Snapshot, Plan] | None) -> None:
    found = {each.instance_id: each for each in _verdicts(snapshot, plan)}
    if shadow:
        supposed = (each for each in _verdicts(*shadow) if not shadow[0].pool_statuses[each.pool].is_observed_only)
        found |= {each.instance_id: replace(each, is_shadow=True) for each in supposed}
    expiries = {candidate.node.name: candidate.expires_at for candidate in candidates_of(snapshot)}
    overdue = [name for name, expiry in expiries.items() if expiry and snapshot.now > expiry + _LONG_OVERDUE_SECONDS]
    runtime.telemetry.gauge(Metric.EXPIRY_OVERDUE, len(overdue))
    if overdue:
        say = partial(runtime.telemetry.warning, "Nodes long past their expiry", nodes=overdue[:20])
        runtime.cache.get(("overdue", *overdue), 3600, say)
    verdicts = Explanations(snapshot.now, tuple(found.values()), policies=policy_statuses(snapshot, plan))
    try:
        bucket.write_explanations(runtime.aws, runtime.settings.bucket, verdicts)
    except AwsError as error:
        runtime.telemetry.warning("Verdicts not saved", error=str(error))


def _verdicts(snapshot: Snapshot, plan: Plan) -> Iterator[Explanation]:
    outcomes = {each.node: (False, each.code.value, each.reason) for each in plan.blocked}
    outcomes |= {each.node: (True, each.reason.value, each.detail) for each in plan.remove}
    for claim in snapshot.state.claims:
        if (node := snapshot.node_of(claim)) and node.name in outcomes:
            yield Explanation(node.name, claim.instance_id, claim.pool, claim.offering, *outcomes[node.name])


def publish_pods(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> None:
    """An idle cluster costs few writes."""
    ready = {claim.node for claim in snapshot.state.claims} | {node.name for node in snapshot.nodes if node.ready}
    found = [PodExplanation(each.pod.key, each.code, each.reason, each.pools) for each in plan.unschedulable]
    for node in plan.launch:
        status = snapshot.pool_statuses[node.pool]
        why = f"a node of pool {node.pool} {'is being' if status.is_managed else 'would be'} launched for it"
        if status.is_handed_back:
            why = f"pool {node.pool} is handed back, so its node is for the other autoscaler to launch"
        found += [PodExplanation(pod.key, "Launching", why) for pod in node.pods]
    for each in plan.place:
        code, why = ("Fits", f"it fits {each.node}") if each.node in ready else ("Launching", "its node is on the way")
        found += [PodExplanation(pod.key, code, why) for pod in each.pods]
    pending = {pod.key for pod in snapshot.pending_pods}
    pods = tuple(each for each in found if each.pod in pending)
    if pods or _NONE_PENDING not in runtime.cache:
        try:
            bucket.write_pod_explanations(runtime.aws, runtime.settings.bucket, PodExplanations(snapshot.now, pods))
        except AwsError as error:
            runtime.telemetry.warning("Verdicts not saved", error=str(error))
            return
        if pods:
            runtime.cache.forget(_NONE_PENDING)
        else:
            runtime.cache.get(_NONE_PENDING, 300, bool)  # not for long, as another container may have written since


def with_reasons_of(searched: Plan, confirmed: Plan) -> Plan:
    """A confirming pass tries only the shortlist. The search knows why the rest stay."""
    known = {each.node: each for each in searched.blocked}
    keep = (known.get(each.node, each) if each.code is BlockCode.NOT_TRIED else each for each in confirmed.blocked)
    return replace(confirmed, blocked=tuple(keep))
