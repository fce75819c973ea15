"""Telling the owners of pending pods why they are still pending."""

from collections.abc import Iterator
from functools import partial

from joiner.kube.transport import KubeError
from joiner.model.claims import ClaimPhase
from joiner.model.plan import Plan, Stuck
from joiner.model.pods import Pod
from joiner.model.snapshot import Snapshot
from joiner.workflows.runtime import Runtime

_EVENTS_PER_PASS = 100
_REPEAT_SECONDS = 900
_DISAGREEMENT_SECONDS = 180


def reasons(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> None:
    for warning in plan.warnings:
        runtime.memo.get(warning, _REPEAT_SECONDS, partial(runtime.telemetry.warning, warning))
    messages = [(each.pod, _explanation(each)) for each in plan.unschedulable]
    messages += _disagreements(runtime, snapshot, plan)
    news = [(pod, message) for pod, message in messages if (pod.uid, message) not in runtime.memo]
    for pod, message in news[:_EVENTS_PER_PASS]:
        say = partial(runtime.kube.announce, pod, "FailedScheduling", message, runtime.clock.now(), warning=True)
        try:
            runtime.memo.get((pod.uid, message), _REPEAT_SECONDS, say)
        except KubeError as error:
            runtime.telemetry.warning("Event not created", pod=pod.key, error=str(error))


def _explanation(stuck: Stuck) -> str:
    details = [f"pool {pool}: {text}" for pool, text in stuck.pools.items() if text != stuck.reason]
    return f"Joiner cannot add a node ({stuck.code}): " + "; ".join(dict.fromkeys([stuck.reason, *details]))


def _disagreements(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> Iterator[tuple[Pod, str]]:
    """Pods that have long fitted a ready node, and stay unbound. Their scheduler has a rule that Joiner lacks."""
    joining = {claim.instance_id for claim in snapshot.state.claims if claim.phase is not ClaimPhase.READY}
    ready = {node.name for node in snapshot.nodes if node.ready and node.instance_id not in joining}
    for placement in (each for each in plan.place if each.node in ready):
        for pod in (pod for pod in placement.pods if pod.needs_node):
            since = runtime.memo.get((pod.uid, placement.node), 24 * 3600, lambda: snapshot.now)
            if snapshot.now >= since + _DISAGREEMENT_SECONDS:
                yield (
                    pod,
                    (
                        f"Joiner adds no node: by every rule that it knows, the pod fits {placement.node}. "
                        "The scheduler's own message says what keeps it off"
                    ),
                )
