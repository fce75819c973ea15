"""Taking a disruption's steps. Any Lambda may, as each step is safe to repeat and is recorded by conditional write."""

import contextlib
from collections.abc import Iterable
from http import HTTPStatus

from msgspec.structs import replace

from joiner.aws.clients import AwsError
from joiner.kube.transport import KubeError
from joiner.model import labels
from joiner.model.claims import Claim
from joiner.model.disruptions import SETTLE_SECONDS, Disruption, Phase
from joiner.model.taints import DISRUPTED
from joiner.planning.steps import Action, Step, next_step
from joiner.state.table import StaleError
from joiner.workflows import gate
from joiner.workflows.runtime import Runtime

_POLL_SECONDS = 1
_SHORT_WAIT_SECONDS = SETTLE_SECONDS + 3
_RESERVE_SECONDS = 10
_STEPS_AT_ONCE = 8


def advance(runtime: Runtime, disruptions: Iterable[Disruption], stay_until: float | None = None) -> None:
    """Takes steps until all are done or `stay_until`. By default that is a short wait, and the tick does the rest."""
    clock, last_moment = runtime.clock, runtime.ends_at - _RESERVE_SECONDS
    waiting, failure = [each.id for each in disruptions], None
    while waiting:
        still_waiting, failure = [], None
        for disruption_id in waiting:
            try:
                if clock.now() < last_moment and _advance_one(runtime, disruption_id):
                    still_waiting.append(disruption_id)
            except (AwsError, KubeError) as error:
                runtime.telemetry.warning("Step failed", disruption=disruption_id, error=str(error))
                still_waiting.append(disruption_id)
                failure = error
        waiting = still_waiting
        stay_until = stay_until or clock.now() + _SHORT_WAIT_SECONDS
        if not waiting or clock.now() >= stay_until:
            break
        clock.sleep(_POLL_SECONDS)
    if failure:
        raise failure


def lift_taint(runtime: Runtime, node: str, instance_id: str) -> None:
    """Unless a disruption still needs it there, as when a spot warning came during another."""
    active = (each for each in runtime.table.read().disruptions if each.phase is not Phase.ABANDONED)
    if not any(target.instance_id == instance_id for each in active for target in each.targets):
        runtime.kube.update_node(node, instance_id, remove=[DISRUPTED])


def _advance_one(runtime: Runtime, disruption_id: str) -> bool:
    """Takes every step that needs no wait. Returns whether there is more to do soon."""
    for _ in range(_STEPS_AT_ONCE):
        if (disruption := runtime.table.get(Disruption, disruption_id)) is None:
            return False
        step = _decide(runtime, disruption)
        try:
            _take(runtime, disruption, step)
        except StaleError:
            continue  # another Lambda took a step
        except gate.GateClosedError as closed:
            if not closed.for_good:
                runtime.telemetry.info("Gate closed", disruption=disruption.id, why=str(closed))
                return True
            with contextlib.suppress(StaleError):
                _abandon(runtime, disruption, str(closed))
        if step.action in (Action.WAIT, Action.REMOVE_PODS):
            return True
        if step.action in (Action.RELEASE, Action.TERMINATE):
            return False  # EC2 takes a while to shut an instance down, and says when it has
    return True


def _decide(runtime: Runtime, disruption: Disruption) -> Step:
    now = runtime.clock.now()
    found = [runtime.kube.node_and_pods(target.node, target.instance_id) for target in disruption.targets]
    claims = (runtime.table.get(Claim, claim) for claim in disruption.replacements)
    nodes, pods = [node for node, _ in found if node], [pod for _, pods in found for pod in pods]
    return next_step(disruption, nodes, pods, {claim.id: claim.phase for claim in claims if claim}, now)


def _take(runtime: Runtime, disruption: Disruption, step: Step) -> None:
    match step.action:
        case Action.TAINT:
            _taint(runtime, disruption)
        case Action.START_DRAINING:
            runtime.table.save(replace(disruption, phase=Phase.DRAINING))
        case Action.REMOVE_PODS:
            _remove_pods(runtime, disruption, step)
        case Action.ABANDON:
            _abandon(runtime, disruption, step.reason)
        case Action.RELEASE:
            for target in disruption.targets:
                lift_taint(runtime, target.node, target.instance_id)
            runtime.table.write(delete=[disruption])
        case Action.ENTER_GATE:
            gate.enter(runtime, disruption)
        case Action.TERMINATE:
            gate.terminate(runtime, disruption)


def _taint(runtime: Runtime, disruption: Disruption) -> None:
    # The label is never taken off again, so only a node that is certain to go gets it.
    leave_balancers = {labels.EXCLUDE_FROM_LOAD_BALANCERS: "joiner"} if disruption.reason.forced else {}
    nodes = [
        runtime.kube.update_node(target.node, target.instance_id, labels=leave_balancers, add=[DISRUPTED])
        for target in disruption.targets
    ]
    now = runtime.clock.now()
    runtime.table.save(replace(disruption, tainted_at=now))
    for node in filter(None, nodes):
        runtime.telemetry.info("Node tainted", node=node.name, reason=disruption.reason)
        with contextlib.suppress(KubeError):
            runtime.kube.announce(node, "Disrupting", f"Joiner is removing this node: {disruption.reason}", now)


def _remove_pods(runtime: Runtime, disruption: Disruption, step: Step) -> None:
    for pod in (*step.delete, *step.evict):
        try:
            if pod in step.delete:
                time_left = int(disruption.deadline - runtime.clock.now())
                runtime.kube.delete_pod(pod, max(min(pod.grace_seconds, time_left), 1))  # 0 would skip the kubelet
                runtime.telemetry.warning("Pod deleted before the deadline", pod=pod.key, node=pod.node)
            else:
                runtime.kube.evict(pod)
                runtime.telemetry.info("Pod evicted", pod=pod.key, node=pod.node)
        except KubeError as error:
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:  # which is a PodDisruptionBudget's "not yet"
                runtime.telemetry.warning("Pod not removed", pod=pod.key, error=str(error))


def _abandon(runtime: Runtime, disruption: Disruption, why: str) -> None:
    runtime.table.save(replace(disruption, phase=Phase.ABANDONED))
    runtime.telemetry.info("Removal called off", disruption=disruption.id, why=why)
