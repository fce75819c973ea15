"""Kubernetes Events that say why a pod is still pending, and why a node that should go does not."""

from collections.abc import Iterator, Sequence
from functools import partial

from joiner.kube.transport import KubeError
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod
from joiner.model.plan import BlockCode, Plan, UnschedulablePod
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.workflows.runtime.runtime import Runtime

_EVENTS_PER_PASS = 100
_REPEAT_SECONDS = 900
_DISAGREEMENT_SECONDS = 180


def reasons(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> None:
    for warning in plan.warnings:
        runtime.cache.get(warning, _REPEAT_SECONDS, partial(runtime.telemetry.warning, warning))
    messages = [(each.pod, _explanation(each)) for each in plan.unschedulable_pods]
    messages += _disagreements(runtime, snapshot, plan)
    _say(runtime, "FailedScheduling", messages, _EVENTS_PER_PASS)


def nominations(runtime: Runtime, plan: Plan) -> None:
    """For one pod of each new node: a burst of pods is not to become a burst of Events."""
    messages = [
        (pods[0], f"Joiner is launching a node of pool {node.pool} for this pod and {len(pods) - 1} other(s)")
        for node in plan.launch
        if (pods := node.real_pods)
    ]
    _say(runtime, "Nominated", messages, _EVENTS_PER_PASS // 5, warning=False)


def blocked(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> None:
    """On the nodes that are due to be replaced, and that something other than the budget keeps."""
    nodes = {node.name: node for node in snapshot.nodes}
    held = (each for each in plan.blocked if each.is_due and each.code not in (BlockCode.BUDGET, BlockCode.NOT_TRIED))
    messages = [(nodes[each.node], f"Joiner keeps this node ({each.code}): {each.reason}") for each in held]
    _say(runtime, "DisruptionBlocked", messages, _EVENTS_PER_PASS // 5)


def _say(
    runtime: Runtime, reason: str, messages: Sequence[tuple[Pod | Node, str]], most: int, warning: bool = True
) -> None:
    news = [(about, message) for about, message in messages if (about.uid, message) not in runtime.cache]
    for about, message in news[:most]:
        say = partial(runtime.kube.announce, about, reason, message, runtime.clock.now(), warning)
        try:
            runtime.cache.get((about.uid, message), _REPEAT_SECONDS, say)
        except KubeError as error:
            runtime.telemetry.warning("Event not created", about=about.name, error=str(error))


def _explanation(stuck: UnschedulablePod) -> str:
    details = [f"pool {pool}: {text}" for pool, text in stuck.pools.items() if text != stuck.reason]
    return f"Joiner cannot add a node ({stuck.code}): " + "; ".join(dict.fromkeys([stuck.reason, *details]))


def _disagreements(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> Iterator[tuple[Pod, str]]:
    """Pods that have long fitted a ready node, and stay unbound. Their scheduler has a rule that Joiner lacks."""
    joining = {claim.instance_id for claim in snapshot.state.claims if claim.phase is not NodeClaimPhase.READY}
    ready = {node.name for node in snapshot.nodes if node.ready and node.instance_id not in joining}
    for placement in (each for each in plan.place if each.node in ready):
        for pod in (pod for pod in placement.real_pods if pod.needs_node):
            since = runtime.cache.get((pod.uid, placement.node), 24 * 3600, lambda: snapshot.now)
            if snapshot.now >= since + _DISAGREEMENT_SECONDS:
                yield (
                    pod,
                    (
                        f"Joiner adds no node: by every rule that it knows, the pod fits {placement.node}. "
                        "The scheduler's own message says what keeps it off"
                    ),
                )
