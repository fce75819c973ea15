"""Saving what a pass made of each node and each pending pod in the bucket, where `joiner explain` reads it."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from joiner.aws.clients import AwsError
from joiner.model.explanations import Explanations, NodeExplanation, PodExplanation, PodExplanations
from joiner.model.plan import BlockCode, Plan
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.candidates import candidates_of
from joiner.planning.disruption.drift import first_drift
from joiner.planning.gangs import request_status
from joiner.planning.nodeclaim.initialization import describe_missing, missing_resources, startup_taint_on
from joiner.planning.policy_status import policy_statuses
from joiner.state import bucket
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_NONE_PENDING = "no pod was pending"
_NONE_PENDING_SECONDS = 300  # not longer, as another container may have saved some pending pods since
_LONG_OVERDUE_SECONDS = 24 * 3600  # past a node's expiry
_REPEAT_WARNING_SECONDS = 3600
_MAX_VERSION_LENGTH = 100


class PlannedSnapshot(NamedTuple):
    """A snapshot, and the plan that was made from it."""

    snapshot: Snapshot
    plan: Plan


def publish_nodes(runtime: Runtime, snapshot: Snapshot, plan: Plan, shadow: PlannedSnapshot | None) -> None:
    """Saves why each node leaves or stays, and the status of each policy. `shadow` explains the shadow pools' nodes."""
    by_instance = {explanation.instance_id: explanation for explanation in _explain_nodes(snapshot, plan)}
    if shadow:
        for explanation in _explain_nodes(shadow.snapshot, shadow.plan):
            # The roles are swapped in a shadow snapshot, where the real pools are the observed ones.
            if not shadow.snapshot.pool_statuses[explanation.pool].is_observed_only:
                by_instance[explanation.instance_id] = replace(explanation, is_shadow=True)
    _report_overdue_expiries(runtime, snapshot)
    explanations = Explanations(snapshot.now, tuple(by_instance.values()), policies=policy_statuses(snapshot, plan))
    try:
        bucket.write_explanations(runtime.aws, runtime.settings.bucket, explanations)
    except AwsError as error:
        runtime.telemetry.warning("Explanations not saved", error=str(error))


def publish_released(runtime: Runtime) -> None:
    """Tells `joiner uninstall` that the nodes have been released."""
    released = Explanations(runtime.clock.now(), (), released=True)
    bucket.write_explanations(runtime.aws, runtime.settings.bucket, released)


def publish_pods(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> None:
    """Saves what the plan made of each pending pod and request. An empty list is seldom saved twice."""
    pending_keys = {pod.key for pod in snapshot.pending_pods}
    pods = tuple(explanation for explanation in _explain_pods(snapshot, plan) if explanation.pod in pending_keys)
    requests = tuple(
        PodExplanation(status.request.ref.key, status.code, status.latest.message)
        for status in request_status.statuses(snapshot, plan)
    )
    if not (pods or requests) and runtime.cooldowns.is_active(_NONE_PENDING):
        return
    try:
        bucket.write_pod_explanations(
            runtime.aws, runtime.settings.bucket, PodExplanations(snapshot.now, pods, requests=requests)
        )
    except AwsError as error:
        runtime.telemetry.warning("Explanations not saved", error=str(error))
        return
    if pods or requests:
        runtime.cooldowns.clear(_NONE_PENDING)
    else:
        runtime.cooldowns.start(_NONE_PENDING, _NONE_PENDING_SECONDS)


def with_blockers_from(searched: Plan, confirmed: Plan) -> Plan:
    """Returns the confirmed plan, with the search's blockers for the nodes that the confirming pass did not try."""
    searched_blockers = {blocked.node: blocked for blocked in searched.blocked}
    merged = tuple(
        searched_blockers.get(blocked.node, blocked) if blocked.code is BlockCode.NOT_TRIED else blocked
        for blocked in confirmed.blocked
    )
    return replace(confirmed, blocked=merged)


def _explain_nodes(snapshot: Snapshot, plan: Plan) -> Iterator[NodeExplanation]:
    removals = {removal.node: removal for removal in plan.remove}
    blocked_nodes = {blocked.node: blocked for blocked in plan.blocked}
    for candidate in candidates_of(snapshot):
        claim, node = candidate.claim, candidate.node
        drift = first_drift(candidate)
        explain = partial(
            NodeExplanation,
            node.name,
            claim.instance_id,
            claim.pool,
            claim.offering,
            image=claim.image,
            kubelet_version=node.kubelet_version[:_MAX_VERSION_LENGTH],
            drift=drift.description if drift else "",
        )
        if removal := removals.get(node.name):
            yield explain(is_leaving=True, code=removal.reason.value, reason=removal.detail)
        elif blocked := blocked_nodes.get(node.name):
            yield explain(is_leaving=False, code=blocked.code.value, reason=blocked.reason)


def _explain_pods(snapshot: Snapshot, plan: Plan) -> Iterator[PodExplanation]:
    for entry in plan.unschedulable:
        yield PodExplanation(entry.pod.key, entry.code, entry.reason, entry.reasons_by_pool)
    for new_node in plan.launch:
        message = _launch_message(snapshot, new_node.pool)
        for pod in new_node.pods:
            yield PodExplanation(pod.key, "Launching", message)
    ready_nodes = {claim.node for claim in snapshot.state.claims} | {node.name for node in snapshot.nodes if node.ready}
    awaited = _awaited_by_node(snapshot)
    for placement in plan.place:
        for pod in placement.pods:
            if placement.node in ready_nodes:
                yield PodExplanation(pod.key, "Fits", f"it fits {placement.node}{awaited.get(placement.node, '')}")
            else:
                yield PodExplanation(pod.key, "Launching", "its node is on the way")


def _awaited_by_node(snapshot: Snapshot) -> dict[str, str]:
    """Returns, by node name, a clause that names the taint or the device that a joining node is waiting on."""
    clauses = {}
    for claim in snapshot.state.claims:
        node = snapshot.node_of(claim)
        if node is None or claim.ready_at is not None:
            continue
        if taint := startup_taint_on(claim, node):
            clauses[node.name] = f", which has yet to lose the taint {taint}"
        elif missing := missing_resources(snapshot, claim, node):
            clauses[node.name] = f", on which {describe_missing(missing)} yet"
    return clauses


def _launch_message(snapshot: Snapshot, pool: str) -> str:
    status = snapshot.pool_statuses[pool]
    if status.is_handed_back:
        return f"pool {pool} is handed back, so its node is for the other autoscaler to launch"
    if status.is_managed:
        return f"a node of pool {pool} is being launched for it"
    return f"a node of pool {pool} would be launched for it"


def _report_overdue_expiries(runtime: Runtime, snapshot: Snapshot) -> None:
    """Counts the nodes that are still running a day after their expireAfter, and names them in a warning."""
    expiries = {candidate.node.name: candidate.expires_at for candidate in candidates_of(snapshot)}
    overdue = [name for name, expiry in expiries.items() if expiry and snapshot.now > expiry + _LONG_OVERDUE_SECONDS]
    runtime.telemetry.gauge(Metric.EXPIRY_OVERDUE, len(overdue))
    if overdue:
        warn = partial(runtime.telemetry.warning, "Nodes long past their expiry", nodes=overdue[:20])
        runtime.cooldowns.once(("overdue", *overdue), _REPEAT_WARNING_SECONDS, warn)
