"""Taking a disruption's steps. Any Lambda may, as each step is safe to repeat and is recorded by conditional write."""

import contextlib
import math
from collections.abc import Iterable
from http import HTTPStatus

from msgspec.structs import replace

from joiner.aws.clients import AwsError
from joiner.kube import surge as kube_surge
from joiner.kube.transport import KubeError
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.records.backoffs import daemon_set_room_key, hand_back_key, node_key, workload_key
from joiner.model.records.base import Record
from joiner.model.records.disruptions import SETTLE_SECONDS, Disruption, Phase, rescheduled
from joiner.planning import backoff
from joiner.planning.disruption.drain_steps import Action, ObservedNode, Step, delete_by, eviction_order, next_step
from joiner.state.table import StaleError
from joiner.workflows.disruption import surge, termination
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_POLL_SECONDS = 1
_SHORT_WAIT_SECONDS = SETTLE_SECONDS + 3
_STAY_SECONDS = 55  # by when the next tick has come
_RESERVE_SECONDS = 10
_STEPS_AT_ONCE = 8


def advance(runtime: Runtime, disruptions: Iterable[Disruption]) -> None:
    """Takes steps until all are done or have stalled. The tick does the rest."""
    clock, waiting = runtime.clock, [each.id for each in disruptions]
    leave_at, idle_at = clock.now() + _STAY_SECONDS, clock.now() + _SHORT_WAIT_SECONDS
    while waiting:
        current = DrainPass(runtime)
        waiting = current.run(waiting)
        if current.has_moved or current.last_call < leave_at:  # which the next tick could be too late for
            idle_at = clock.now() + _SHORT_WAIT_SECONDS
        if not waiting or clock.now() >= min(leave_at, idle_at):
            current.note_waits()
            current.raise_failure()
            return
        clock.sleep(current.pause)


def take_steps(runtime: Runtime, disruptions: Iterable[Disruption]) -> float:
    """Those that need no wait. Returns how long to wait before the next, or 0 if there are none to come soon."""
    current = DrainPass(runtime)
    waiting = current.run([each.id for each in disruptions])
    current.raise_failure()
    return current.pause if waiting else 0


def cancel(runtime: Runtime, disruption: Disruption, why: str, backs_off: bool = False) -> None:
    """Its next step gives the node back."""
    records: list[Record] = [replace(disruption, phase=Phase.ABANDONED)]
    if backs_off:
        keys = [*(node_key(each.instance_id) for each in disruption.targets), *map(workload_key, disruption.workloads)]
        keys += [
            hand_back_key(each.pool) for each in disruption.targets if disruption.reason.rules.needs_other_autoscaler
        ]
        keys += [daemon_set_room_key(each.instance_id) for each in disruption.targets if disruption.evicts]
        reason = f"an earlier removal was called off, as {why}"
        records.append(backoff.back_off(runtime.table.read(), keys, reason, runtime.clock.now()))
    runtime.table.write(records)
    runtime.telemetry.info("Removal called off", disruption=disruption.id, why=why)
    runtime.telemetry.count(Metric.REMOVALS_CALLED_OFF)


def follow_schedule(runtime: Runtime, disruption: Disruption, due_at: float | None, is_over: bool) -> None:
    """A scheduled event can be moved or cancelled. If another step comes first, the next poll makes the change."""
    with contextlib.suppress(StaleError):
        if is_over and disruption.is_under_way:
            cancel(runtime, disruption, "its scheduled event is over, or was cancelled")
        elif (moved := rescheduled(disruption, due_at, runtime.clock.now())) != disruption:
            runtime.table.save(moved)


def untaint(runtime: Runtime, name: str, instance_id: str) -> None:
    """Undoes the taint, the label and any detachment, unless another disruption needs them, as after a spot warning."""
    if any(each.phase is not Phase.ABANDONED for each in runtime.table.disruptions_of(instance_id)):
        return
    node, pods = runtime.kube.node_and_pods(name, instance_id)
    if node:
        surge.reattach(runtime, pods)
        is_ours = node.labels.get(labels.EXCLUDE_FROM_LOAD_BALANCERS) == labels.BY_JOINER
        changes = {labels.EXCLUDE_FROM_LOAD_BALANCERS: None} if is_ours else {}
        runtime.kube.update_node(name, instance_id, labels=changes, remove=[DISRUPTED])


class DrainPass:
    """Takes every step that needs no wait. Evictions come last, so that they keep their order across nodes."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._evictions: list[Pod] = []
        self._pending: list[Pod] | None = None
        self._waits: list[tuple[Disruption, Step]] = []
        self.has_moved, self.last_call = False, math.inf
        self._failure: Exception | None = None

    def run(self, ids: list[str]) -> list[str]:
        """Returns those with more to do soon."""
        runtime, waiting = self._runtime, []
        for disruption_id in ids:
            try:
                if runtime.clock.now() < runtime.ends_at - _RESERVE_SECONDS and self._advance(disruption_id):
                    waiting.append(disruption_id)
            except (AwsError, KubeError) as error:
                runtime.telemetry.warning("Step failed", disruption=disruption_id, error=str(error))
                waiting.append(disruption_id)
                self._failure = error
        for pod in sorted(self._evictions, key=eviction_order):
            self._remove(pod, None)
        return waiting

    @property
    def pause(self) -> float:
        now = self._runtime.clock.now()
        return max(min(((step.until or now) - now for _, step in self._waits), default=0), _POLL_SECONDS)

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def note_waits(self) -> None:
        """For `joiner explain`. Only as the invocation leaves, so that a drain that moves costs no further write."""
        for disruption, step in self._waits:
            if step.reason != disruption.waits_for:
                with contextlib.suppress(StaleError, AwsError):
                    self._runtime.table.save(replace(disruption, waits_for=step.reason))

    def _advance(self, disruption_id: str) -> bool:
        runtime = self._runtime
        for _ in range(_STEPS_AT_ONCE):
            disruption, pauses = runtime.table.get(Disruption, disruption_id), runtime.table.pauses()
            if disruption is None or pauses.stops_every_write(now := runtime.clock.now()):
                return False
            holding = filter(None, (pauses.holding(target.pool, now) for target in disruption.targets))
            seen = replace(self._look(disruption), pause=next(holding, None))
            step = self._decide(disruption, seen)
            try:
                self._take(disruption, seen, step)
            except StaleError:
                continue  # another Lambda took a step
            except termination.TerminationBlockedError as closed:
                if not closed.for_good:
                    runtime.telemetry.info("Gate closed", disruption=disruption.id, why=str(closed))
                    return True
                with contextlib.suppress(StaleError):
                    cancel(runtime, disruption, str(closed))
            if step.action in (Action.WAIT, Action.REMOVE_PODS):
                self._waits.append((disruption, step))
                self.last_call = min([self.last_call, *(delete_by(disruption, pod) for pod in seen.pods)])
                return True
            self.has_moved = True
            if step.action in (Action.AWAIT_ROOM, Action.RELEASE, Action.TERMINATE):
                return False  # EC2 takes a while to shut an instance down, and says when it has
        return True

    def _look(self, disruption: Disruption) -> ObservedNode:
        if not disruption.is_under_way:
            return ObservedNode()
        kube = self._runtime.kube
        found = [kube.node_and_pods(target.node, target.instance_id) for target in disruption.targets]
        seen = ObservedNode(tuple(node for node, _ in found if node), tuple(pod for _, pods in found for pod in pods))
        if disruption.evicts:
            seen = replace(seen, pods=tuple(pod for pod in seen.pods if pod.uid in disruption.evicts))
        if disruption.phase is Phase.DRAINING:
            seen = surge.with_successors(self._runtime, disruption, seen)
        if not (disruption.workloads and disruption.phase is Phase.DRAINING):
            return seen
        if self._pending is None:
            self._pending = [pod for pod in kube.unbound_pods() if pod.needs_node]
        return replace(seen, pending=tuple(pod for pod in self._pending if pod.workload in disruption.workloads))

    def _decide(self, disruption: Disruption, seen: ObservedNode) -> Step:
        """Attachments cannot be listed by node, so they are read only when nothing else is left to wait for."""
        now = self._runtime.clock.now()
        step, ready = next_step(disruption, seen, now), {node.name for node in seen.nodes if node.ready}
        if step.action is not Action.ENTER_GATE or not ready or disruption.is_past_forced_deadline(now):
            return step
        volumes = self._runtime.kube.volumes_to_detach(ready, [pod for pod in seen.pods if not pod.finished])
        return next_step(disruption, replace(seen, volumes=tuple(volumes)), now)

    def _take(self, disruption: Disruption, seen: ObservedNode, step: Step) -> None:
        runtime = self._runtime
        match step.action:
            case Action.TAINT:
                _taint(runtime, disruption)
            case Action.START_DRAINING if not disruption.evicts:
                for node in (node for node in seen.nodes if labels.EXCLUDE_FROM_LOAD_BALANCERS not in node.labels):
                    runtime.kube.update_node(
                        node.name, node.instance_id, labels={labels.EXCLUDE_FROM_LOAD_BALANCERS: labels.BY_JOINER}
                    )
            case Action.REMOVE_PODS:
                self._remove_pods(disruption, step)
            case Action.FINISH:
                keys, why = (
                    [daemon_set_room_key(each.instance_id) for each in disruption.targets],
                    "pods have just been evicted",
                )
                pause = backoff.back_off(runtime.table.read(), keys, why, runtime.clock.now())
                runtime.table.write([replace(disruption, phase=Phase.ABANDONED), pause])
            case Action.ABANDON:
                cancel(runtime, disruption, step.reason, step.backs_off)
            case Action.RELEASE:
                for target in disruption.targets:
                    untaint(runtime, target.node, target.instance_id)
                runtime.table.write(delete=[disruption])
            case Action.ENTER_GATE:
                termination.approve(runtime, disruption)
            case Action.TERMINATE:
                termination.terminate(runtime, disruption)
        if step.record:
            runtime.table.save(step.record)

    def _remove_pods(self, disruption: Disruption, step: Step) -> None:
        self._evictions += step.evict
        for pod in step.delete:
            self._remove(pod, disruption.deadline if disruption.has_forced_deadline else math.inf)
        for pod in step.detach:
            self._detach(disruption, pod)

    def _detach(self, disruption: Disruption, pod: Pod) -> None:
        runtime = self._runtime
        try:
            kube_surge.detach(runtime.transport, pod, runtime.clock.now())
            runtime.telemetry.info("Pod stays until its successor is Ready", pod=pod.key, node=pod.node)
            self.has_moved = True
        except KubeError as error:
            runtime.telemetry.warning("Pod not detached", pod=pod.key, error=str(error))
            if disruption.reason.rules.forced:
                self._evictions.append(pod)
            elif error.status == HTTPStatus.FORBIDDEN and disruption.reason.rules.cancellable:
                why = f"Joiner may not start a successor for {pod.key}; run joiner doctor"
                cancel(runtime, disruption, why, backs_off=True)

    def _remove(self, pod: Pod, deadline: float | None) -> None:
        """With a deadline, past any PodDisruptionBudget."""
        runtime = self._runtime
        try:
            if deadline is None:
                if runtime.kube.evict(pod):
                    runtime.telemetry.info("Pod evicted", pod=pod.key, node=pod.node)
            else:
                grace = int(min(pod.grace_seconds, deadline - runtime.clock.now()))
                runtime.kube.delete_pod(pod, max(grace, 1))  # 0 would skip the kubelet
                runtime.telemetry.warning("Pod deleted before the deadline", pod=pod.key, node=pod.node)
            self.has_moved = True
        except KubeError as error:
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:  # which is a PodDisruptionBudget's "not yet"
                runtime.telemetry.warning("Pod not removed", pod=pod.key, error=str(error))


def _taint(runtime: Runtime, disruption: Disruption) -> None:
    nodes = [
        runtime.kube.update_node(target.node, target.instance_id, add=[DISRUPTED]) for target in disruption.targets
    ]
    now = runtime.clock.now()
    runtime.table.save(replace(disruption, tainted_at=now))
    if disruption.tainted_at is None:
        runtime.telemetry.count(Metric.DISRUPTIONS, len(nodes), Reason=disruption.reason.value)
    why = f"{disruption.reason}: {disruption.detail}" if disruption.detail else disruption.reason
    what = "evicting pods from" if disruption.evicts else "removing"
    for node in filter(None, nodes):
        runtime.telemetry.info("Node tainted", node=node.name, reason=disruption.reason)
        with contextlib.suppress(KubeError):
            runtime.kube.announce(node, "Disrupting", f"Joiner is {what} this node: {why}", now)
