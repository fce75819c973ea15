"""Taking a disruption through its steps: taint the node, evict its pods, and terminate its instance.

`planning/disruption/drain_steps.py` decides each step, and this module observes the node and carries the step out. Any
Lambda may do so without the lease, as each step is safe to repeat and is recorded by a conditional write.
"""

import contextlib
import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from joiner.aws.clients import AwsError
from joiner.kube.transport import KubeError
from joiner.model import events
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod
from joiner.model.records import history
from joiner.model.records.backoffs import daemon_set_room_key
from joiner.model.records.disruptions import SETTLE_SECONDS, Disruption, DisruptionPhase
from joiner.planning import backoff
from joiner.planning.disruption.drain_steps import Action, ObservedNode, Step, delete_by, next_step
from joiner.state.table import StaleError
from joiner.workflows.disruption import surge, taints, termination
from joiner.workflows.disruption.cancellation import cancel
from joiner.workflows.disruption.eviction import Evictor
from joiner.workflows.runtime.runtime import Runtime

POLL_SECONDS = 1
STALLED_SECONDS = SETTLE_SECONDS + 3  # drains that make no progress for this long are left to the tick
MAX_STAY_SECONDS = 55  # by then, the next tick has come
_RESERVE_SECONDS = 10  # no further disruption is advanced when the invocation has less time left than this
_REPEAT_EVENT_SECONDS = 900
_STEPS_PER_PASS = 8  # for one disruption


def advance(runtime: Runtime, disruptions: Iterable[Disruption]) -> None:
    """Takes steps, and sleeps between them, until the disruptions are done or have stalled. The tick does the rest."""
    clock = runtime.clock
    unfinished = [disruption.id for disruption in disruptions]
    leave_at = clock.now() + MAX_STAY_SECONDS
    stalled_at = clock.now() + STALLED_SECONDS
    while unfinished:
        drain_pass = DrainPass(runtime)
        unfinished = drain_pass.run(unfinished)
        is_delete_due_soon = drain_pass.next_forced_delete_at < leave_at  # the next tick could be too late for it
        if drain_pass.has_progressed or is_delete_due_soon:
            stalled_at = clock.now() + STALLED_SECONDS
        if not unfinished or clock.now() >= min(leave_at, stalled_at):
            drain_pass.record_waits()
            drain_pass.raise_failure()
            return
        clock.sleep(drain_pass.seconds_to_wait)


def take_steps(runtime: Runtime, disruptions: Iterable[Disruption]) -> float | None:
    """Takes the steps that need no wait. Returns the seconds until the next step, or None if no step is due soon."""
    drain_pass = DrainPass(runtime)
    unfinished = drain_pass.run([disruption.id for disruption in disruptions])
    drain_pass.raise_failure()
    return drain_pass.seconds_to_wait if unfinished else None


class _Wait(NamedTuple):
    disruption: Disruption
    step: Step
    nodes: tuple[Node, ...]


class DrainPass:
    """Takes every step that needs no wait, once for each disruption."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._evictor = Evictor(runtime)
        self._pending_pods: list[Pod] | None = None  # listed at most once in a pass
        self._waits: list[_Wait] = []
        self._has_taken_step = False
        self._failure: Exception | None = None
        self.next_forced_delete_at = math.inf  # when a pod must be deleted to get its grace period before a deadline

    def run(self, disruption_ids: list[str]) -> list[str]:
        """Advances the disruptions, and returns the ids of those that have more to do soon.

        A disruption whose step fails does not hold up the others. `raise_failure` raises the error afterwards.
        """
        runtime = self._runtime
        unfinished = []
        for disruption_id in disruption_ids:
            try:
                has_time = runtime.clock.now() < runtime.ends_at - _RESERVE_SECONDS
                if has_time and self._advance(disruption_id):
                    unfinished.append(disruption_id)
            except (AwsError, KubeError) as error:
                runtime.telemetry.warning("Step failed", disruption=disruption_id, error=str(error))
                unfinished.append(disruption_id)
                self._failure = error
        self._evictor.evict_queued()
        self._evictor.announce_removals()
        return unfinished

    @property
    def has_progressed(self) -> bool:
        """Whether the pass did anything but wait."""
        return self._has_taken_step or self._evictor.has_progressed

    @property
    def seconds_to_wait(self) -> float:
        """How long to sleep before the next pass: until the first wait ends, and at least the polling interval."""
        now = self._runtime.clock.now()
        first_wait_ends_at = min((wait.step.until or now for wait in self._waits), default=now)
        return max(first_wait_ends_at - now, POLL_SECONDS)

    def raise_failure(self) -> None:
        """Raises the error of the last step that failed, if any did."""
        if self._failure:
            raise self._failure

    def record_waits(self) -> None:
        """Stores what each drain is waiting for, which `joiner explain` shows, and says so in an Event.

        Call it only as the invocation ends, so that a drain which makes progress costs no further write.
        """
        runtime = self._runtime
        for disruption, step, nodes in self._waits:
            waits_for = self._evictor.refusals.get(disruption.id, step.reason)
            if waits_for != disruption.waits_for:
                with contextlib.suppress(StaleError, AwsError):
                    runtime.table.save(replace(disruption, waits_for=waits_for))
            for node in nodes if waits_for else ():
                message = f"Joiner's drain of this node is waiting: {waits_for}"
                announce = partial(runtime.kube.create_event, node, "DrainWaiting", message, runtime.clock.now())
                with contextlib.suppress(KubeError):
                    runtime.cooldowns.once((node.uid, message), _REPEAT_EVENT_SECONDS, announce)

    def _advance(self, disruption_id: str) -> bool:
        """Takes one disruption's steps until it has to wait. Returns whether it has more to do soon."""
        runtime = self._runtime
        for _ in range(_STEPS_PER_PASS):
            disruption = runtime.table.get(Disruption, disruption_id)
            pauses = runtime.table.pauses()
            now = runtime.clock.now()
            if disruption is None or pauses.stops_every_write(now):
                return False
            observed = replace(self._observe(disruption), pause=pauses.reason_for_pool(disruption.target.pool, now))
            if disruption.phase is DisruptionPhase.REPLACING:  # the step that starts the drain saves them
                disruption = disruption.with_pods(observed.pods)
            step = self._decide(disruption, observed)
            try:
                self._take(disruption, observed, step)
            except StaleError:
                continue  # another Lambda took a step first
            except termination.TerminationBlockedError as blocked:
                if not blocked.is_permanent:
                    runtime.telemetry.info("Termination postponed", disruption=disruption.id, why=str(blocked))
                    return True
                with contextlib.suppress(StaleError):
                    cancel(runtime, disruption, str(blocked))
            if step.action in (Action.WAIT, Action.REMOVE_PODS):
                self._note_wait(disruption, observed, step)
                return True
            self._has_taken_step = True
            # Polling is no use after these. Only a plan ends a wait for room, untainting deletes the record, and EC2
            # sends an event when an instance has shut down.
            if step.action in (Action.AWAIT_ROOM, Action.UNTAINT, Action.TERMINATE):
                return False
        return True

    def _note_wait(self, disruption: Disruption, observed: ObservedNode, step: Step) -> None:
        self._waits.append(_Wait(disruption, step, observed.nodes))
        for pod in observed.pods:
            self.next_forced_delete_at = min(self.next_forced_delete_at, delete_by(disruption, pod))

    def _observe(self, disruption: Disruption) -> ObservedNode:
        """Reads the node and its pods, and during a drain their successors."""
        if not disruption.is_under_way:
            return ObservedNode()
        node, pods = self._runtime.kube.node_and_pods(disruption.target.node, disruption.target.instance_id)
        if disruption.pod_uids_to_evict:
            pods = [pod for pod in pods if pod.uid in disruption.pod_uids_to_evict]
        observed = ObservedNode(nodes=(node,) if node else (), pods=tuple(pods))
        if disruption.phase is not DisruptionPhase.DRAINING:
            return observed
        observed = surge.with_successors(self._runtime, disruption, observed)
        if not disruption.workloads:
            return observed
        if self._pending_pods is None:
            self._pending_pods = [pod for pod in self._runtime.kube.unbound_pods() if pod.needs_node]
        pending_successors = tuple(pod for pod in self._pending_pods if pod.workload in disruption.workloads)
        if pending_successors and self._runtime.config.cluster.binds_pods:
            self._ask_for_binding()
        return replace(observed, pending=pending_successors)

    def _ask_for_binding(self) -> None:
        """Wakes provision for pending pods, once. Only provision can bind them to a held replacement."""
        key = ("bind", *(pod.uid for pod in self._pending_pods or ()))
        wake = partial(self._runtime.publish, {events.PROVISION_REQUESTED: {}})
        self._runtime.cooldowns.once(key, MAX_STAY_SECONDS, wake)

    def _decide(self, disruption: Disruption, observed: ObservedNode) -> Step:
        """Returns the next step.

        VolumeAttachments cannot be listed by node, so they are read only when nothing else is left to wait for.
        """
        now = self._runtime.clock.now()
        step = next_step(disruption, observed, now)
        ready_nodes = {node.name for node in observed.nodes if node.ready}
        if step.action is not Action.APPROVE_TERMINATION or not ready_nodes or disruption.is_past_forced_deadline(now):
            return step
        staying_pods = [pod for pod in observed.pods if not pod.finished]
        volumes = self._runtime.kube.volumes_to_detach(ready_nodes, staying_pods)
        return next_step(disruption, replace(observed, volumes=tuple(volumes)), now)

    def _take(self, disruption: Disruption, observed: ObservedNode, step: Step) -> None:
        runtime = self._runtime
        if step.action is Action.REMOVE_PODS and step.record:
            # Stored first, so that a command is either cancelled or evicts, and never both.
            self._evictor.remove_pods(runtime.table.save(step.record), step)
            return
        match step.action:
            case Action.TAINT:
                taints.taint(runtime, disruption)
            case Action.START_DRAINING if not disruption.pod_uids_to_evict:
                taints.exclude_from_load_balancers(runtime, observed.nodes)
            case Action.REMOVE_PODS:
                self._evictor.remove_pods(disruption, step)
            case Action.FINISH:
                _finish_partial_drain(runtime, disruption)
            case Action.CANCEL:
                cancel(runtime, disruption, step.reason, step.backs_off)
            case Action.UNTAINT:
                taints.untaint(runtime, disruption.target.node, disruption.target.instance_id)
                runtime.table.write(delete=[disruption])
            case Action.APPROVE_TERMINATION:
                termination.approve(runtime, disruption)
            case Action.TERMINATE:
                termination.terminate(runtime, disruption)
        if step.record:
            runtime.table.save(step.record)
            has_just_seen_pending_pod = step.record.pending_since and not disruption.pending_since
            if has_just_seen_pending_pod and disruption.has_evicted:  # the cheaper way out takes a plan to choose
                runtime.publish({events.PROVISION_REQUESTED: {}})


def _finish_partial_drain(runtime: Runtime, disruption: Disruption) -> None:
    """Ends a disruption that only made room for a DaemonSet, and backs off further such evictions from the node."""
    key = daemon_set_room_key(disruption.target.instance_id)
    now = runtime.clock.now()
    node_backoff = backoff.back_off(runtime.table.read(), [key], "pods have just been evicted", now)
    finished = replace(disruption, phase=DisruptionPhase.CANCELLED)
    runtime.table.write([finished, node_backoff], history=[history.evicted(disruption, now)])
