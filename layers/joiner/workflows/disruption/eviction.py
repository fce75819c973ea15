"""Removing pods from draining nodes: by eviction, by deletion before a deadline, or by detaching them to surge."""

import contextlib
import math
from collections.abc import Iterator
from http import HTTPStatus
from typing import NamedTuple

from joiner.aws.clients import AwsError
from joiner.kube import surge as kube_surge
from joiner.kube.transport import KubeError
from joiner.model.k8s.pods import Pod
from joiner.model.records.disruptions import Disruption
from joiner.planning.disruption.drain_steps import Step, eviction_order
from joiner.workflows.disruption.cancellation import cancel
from joiner.workflows.runtime.runtime import Runtime

_RECHECK_SECONDS = 2  # how old a drain's permission to remove pods may be


class _QueuedEviction(NamedTuple):
    pod: Pod
    disruption: Disruption


class _Removed(NamedTuple):
    pod: Pod
    disruption: Disruption
    verb: str  # "evicted" or "deleted"


class _Permission(NamedTuple):
    """Whether a drain may go on, as the table last said."""

    is_granted: bool
    read_at: float


class Evictor:
    """Removes the pods of one drain pass. Evictions are queued until the end, so that their order spans all nodes."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._queue: list[_QueuedEviction] = []
        self._permissions: dict[str, _Permission] = {}  # by disruption id
        self.has_progressed = False  # whether any pod has been evicted, deleted or detached
        self.refusals: dict[str, str] = {}  # by disruption id: why the API server would not remove one of its pods
        self._removed: list[_Removed] = []

    def remove_pods(self, disruption: Disruption, step: Step) -> None:
        """Queues the step's evictions, and deletes and detaches its other pods now."""
        self._permissions[disruption.id] = _Permission(True, self._runtime.clock.now())
        self._queue += [_QueuedEviction(pod, disruption) for pod in step.evict]
        deadline = disruption.deadline if disruption.has_forced_deadline else math.inf
        for pod in step.delete:
            if self._may_go_on(disruption):
                self._delete(disruption, pod, deadline)
        for pod in step.detach:
            if self._may_go_on(disruption):
                self._detach(disruption, pod)

    def evict_queued(self) -> None:
        """Evicts the queued pods through the Eviction API, which honours PodDisruptionBudgets."""
        for pod, disruption in sorted(self._queue, key=lambda queued: eviction_order(queued.pod)):
            if not self._may_go_on(disruption):
                continue
            with self._removing(disruption, pod):
                if self._runtime.kube.evict(pod):
                    self._runtime.telemetry.info("Pod evicted", pod=pod.key, node=pod.node)
                    self._removed.append(_Removed(pod, disruption, "evicted"))

    def announce_removals(self) -> None:
        """Creates an Event on each pod that was removed. Call it last, so that no eviction waits for an Event."""
        runtime = self._runtime
        try:
            for pod, disruption, verb in self._removed:
                message = f"Joiner {verb} this pod from {pod.node} ({disruption.describe_cause()})"
                runtime.kube.create_event(pod, "Evicted", message, runtime.clock.now())
        except KubeError as error:  # the rest would most likely fail too, and each could take seconds
            runtime.telemetry.warning("Event not created", about=pod.name, error=str(error))

    def _may_go_on(self, disruption: Disruption) -> bool:
        """Whether the drain is still neither cancelled nor paused. Removing many pods takes long enough for either."""
        now = self._runtime.clock.now()
        permission = self._permissions[disruption.id]
        if permission.is_granted and now >= permission.read_at + _RECHECK_SECONDS:
            permission = self._permissions[disruption.id] = _Permission(self._read_permission(disruption, now), now)
        return permission.is_granted

    def _read_permission(self, disruption: Disruption, now: float) -> bool:
        table, rules = self._runtime.table, disruption.reason.rules
        try:
            current = table.get(Disruption, disruption.id)
            pauses = table.pauses()
        except AwsError as error:
            self._runtime.telemetry.warning("Step failed", disruption=disruption.id, error=str(error))
            return rules.forced  # that instance ends in any case, so its pods are better off evicted
        is_paused = rules.cancellable and pauses.reason_for_pool(disruption.target.pool, now)
        return current is not None and current.is_under_way and not (is_paused or pauses.stops_every_write(now))

    def _delete(self, disruption: Disruption, pod: Pod, deadline: float) -> None:
        """Deletes a pod whatever its PodDisruptionBudget says, and cuts its grace period at `deadline`."""
        runtime = self._runtime
        with self._removing(disruption, pod):
            grace_seconds = int(min(pod.grace_seconds, deadline - runtime.clock.now()))
            runtime.kube.delete_pod(pod, max(grace_seconds, 1))  # 0 would not wait for the kubelet
            runtime.telemetry.warning("Pod deleted before the deadline", pod=pod.key, node=pod.node)
            self._removed.append(_Removed(pod, disruption, "deleted"))

    @contextlib.contextmanager
    def _removing(self, disruption: Disruption, pod: Pod) -> Iterator[None]:
        """Counts a removal as progress, or logs its failure. The next drain pass tries a failed removal again."""
        try:
            yield
        except KubeError as error:
            if error.budget_cause:
                refusal = f"a PodDisruptionBudget refuses to let {pod.key} go: {error.budget_cause}"
            else:
                refusal = f"{pod.key} could not be removed: {error}"
            self.refusals.setdefault(disruption.id, refusal)
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:  # which only means "not yet"
                self._runtime.telemetry.warning("Pod not removed", pod=pod.key, error=str(error))
        else:
            self.has_progressed = True

    def _detach(self, disruption: Disruption, pod: Pod) -> None:
        """Detaches a pod from its ReplicaSet, which then starts a successor while the pod keeps serving."""
        runtime = self._runtime
        try:
            kube_surge.detach(runtime.transport, pod, runtime.clock.now())
            runtime.telemetry.info("Pod stays until its successor is Ready", pod=pod.key, node=pod.node)
            self.has_progressed = True
        except KubeError as error:
            runtime.telemetry.warning("Pod not detached", pod=pod.key, error=str(error))
            rules = disruption.reason.rules
            if rules.forced:
                self._queue.append(_QueuedEviction(pod, disruption))
            elif error.status == HTTPStatus.FORBIDDEN and rules.cancellable:
                why = f"Joiner may not start a successor for {pod.key}; run joiner doctor"
                cancel(runtime, disruption, why, backs_off=True)
