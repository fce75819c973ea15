"""The interrupt workflow: record that a node is leaving, ask provision for its replacement, and drain it.

The workflow takes no lease, and retries in code throughout. Lambda's retries come after one minute and after two, which
is too late for a spot interruption warning.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from joiner.aws import instances
from joiner.aws.clients import AwsError
from joiner.kube.transport import KubeError
from joiner.model import events
from joiner.model.ec2.catalog import SPOT
from joiner.model.ec2.instances import Instance
from joiner.model.records import backoffs, disruptions, history
from joiner.model.records.backoffs import BackOff, BackOffKey
from joiner.model.records.disruptions import SETTLE_SECONDS, Disruption, DisruptionPhase, Target
from joiner.model.records.reasons import Reason
from joiner.state.memory_table import MemoryTable
from joiner.state.table import StaleError
from joiner.workflows.disruption import drain
from joiner.workflows.disruption.cancellation import follow_schedule
from joiner.workflows.nodeclaim import emergencies
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_NOTICE_SECONDS = 120  # from EC2's warning until the instance is reclaimed
_POLL_SECONDS = 1
_RETRY_SECONDS = (0.5, 1, 2, 4, *[8] * 12)
_TABLE_RETRY_SECONDS = 15  # before DynamoDB is tried again, as each try can take seconds to fail
_REBALANCE_FLAG_SECONDS = 3600  # how long a rebalance recommendation stands
_REBALANCE_BACKOFF_SECONDS = 900  # how long the offering of a recommended instance is avoided
_WARNING_REASONS = {
    events.SPOT_WARNING: Reason.SPOT_INTERRUPTION,
    events.RESERVATION_WARNING: Reason.RESERVATION_RECLAIMED,
}

Result = TypeVar("Result")


def run(runtime: Runtime, event: events.Event) -> None:
    """Handles a notice from EC2 or AWS Health, for each of this cluster's instances that the notice names."""
    instance_ids = events.instance_ids(event)
    named = _with_retries(runtime, lambda: instances.find_all(runtime.aws, runtime.settings.cluster, instance_ids))
    if runtime.settings.shadow:
        return
    for instance in named:
        if instance.ownership:
            _handle_notice(runtime, instance, event)


def _handle_notice(runtime: Runtime, instance: Instance, event: events.Event) -> None:
    # The instance's current state decides, not the state in the notice: notices can repeat, and arrive out of order.
    if not instance.is_alive:
        Interruption(runtime, instance, Reason.INSTANCE_STOPPED, runtime.clock.now()).drain_until_deadline()
    elif event.kind in _WARNING_REASONS:
        deadline = event.time.timestamp() + _NOTICE_SECONDS
        Interruption(runtime, instance, _WARNING_REASONS[event.kind], deadline).drain_until_deadline()
    elif event.kind == events.HEALTH:
        _with_retries(runtime, partial(_record_scheduled_event, runtime, instance, event))
    elif event.kind == events.REBALANCE:
        _with_retries(runtime, partial(_record_rebalance_recommendation, runtime, instance))


class _InMemoryDrain(NamedTuple):
    runtime: Runtime  # whose table is a MemoryTable
    disruption: Disruption


class Interruption:
    """Drains an instance that ends at a deadline whatever Joiner does, even while DynamoDB does not answer."""

    def __init__(self, runtime: Runtime, instance: Instance, reason: Reason, deadline: float) -> None:
        self._runtime = runtime
        self._instance = instance
        self._reason = reason
        self._deadline = deadline
        self._recorded: list[Disruption] | None = None  # None until the table has been read and written
        self._in_memory: _InMemoryDrain | None = None
        self._retry_table_at = 0.0

    def drain_until_deadline(self) -> None:
        """Takes drain steps until none is left, or until shortly after the deadline. Raises if the last step failed."""
        clock = self._runtime.clock
        leave_at = max(self._deadline, clock.now()) + 2 * SETTLE_SECONDS
        while True:
            failure = None
            try:
                seconds = self._take_steps()
            except (AwsError, KubeError) as error:
                self._runtime.telemetry.warning("Retrying", error=str(error))
                failure = error
                seconds = _POLL_SECONDS
            if seconds is None or clock.now() >= leave_at:
                break
            clock.sleep(seconds)
        if failure:
            raise failure

    def _take_steps(self) -> float | None:
        """Takes the steps that need no wait. Returns the seconds until the next step, or None if the work is done."""
        runtime = self._runtime
        if runtime.clock.now() >= self._retry_table_at:
            try:
                return self._take_recorded_steps()
            except AwsError as error:
                if error.service != "dynamodb" or not self._instance.is_alive:
                    raise
                runtime.telemetry.warning("Draining without the table", instance=self._instance.id, error=str(error))
                self._retry_table_at = runtime.clock.now() + _TABLE_RETRY_SECONDS
        return self._take_steps_in_memory()

    def _take_recorded_steps(self) -> float | None:
        if self._recorded is None:
            self._recorded = self._record()
        seconds = drain.take_steps(self._runtime, self._recorded)
        if seconds is None and self._must_record_again():
            return _POLL_SECONDS
        return seconds

    def _take_steps_in_memory(self) -> float:
        """Drains without the table. This never finishes, as a termination needs the table."""
        if self._in_memory is None:
            disruption = self._new_disruption(_target_from_instance(self._runtime, self._instance))
            runtime = dataclasses.replace(self._runtime, table_override=MemoryTable(disruption))
            self._in_memory = _InMemoryDrain(runtime, disruption)
        return drain.take_steps(self._in_memory.runtime, [self._in_memory.disruption]) or _POLL_SECONDS

    def _must_record_again(self) -> bool:
        """Whether the disruption's record has gone although the instance still runs, as when the table was emptied."""
        runtime = self._runtime
        if not (self._recorded and self._instance.is_alive) or runtime.table.disruptions_of(self._instance.id):
            return False
        current = instances.find(runtime.aws, runtime.settings.cluster, self._instance.id)
        self._recorded = None
        return bool(current and current.is_alive and current.ownership)

    def _record(self) -> list[Disruption]:
        """Returns the disruptions to carry on with. Records a new disruption if need be, and wakes provision."""
        runtime = self._runtime
        instance = self._instance
        if _is_ignored_while_paused(runtime, instance) or _is_stopped_on_standby(runtime, instance):
            return []
        recorded = runtime.table.disruptions_of(instance.id)
        if not recorded and _hand_over_failed_launch(runtime, instance):
            return []
        sufficient = [
            disruption
            for disruption in recorded
            if disruption.reason is self._reason or disruption.phase is DisruptionPhase.TERMINATING
        ]
        if sufficient:
            recorded = sufficient
        else:
            target = _target_from_claim(runtime, instance)
            # For an ended instance with no NodeClaim, the notice only echoes a termination that is already cleaned up.
            if target or instance.is_alive:
                new_disruption = self._new_disruption(target or _target_from_instance(runtime, instance))
                _store_disruption(runtime, new_disruption, *self._offering_backoffs())
                recorded = [new_disruption]
        if under_way := [disruption for disruption in recorded if disruption.is_under_way]:
            _wake(runtime, events.PROVISION_REQUESTED, instance)
            emergencies.flag_workloads_on(runtime, under_way[0])
        return recorded

    def _new_disruption(self, target: Target) -> Disruption:
        disruption = disruptions.begin(self._reason, target, self._runtime.clock.now(), self._deadline)
        detail = "EC2 is taking its instance back" if self._instance.is_alive else self._instance.describe_end()
        return replace(disruption, detail=detail)

    def _offering_backoffs(self) -> list[BackOff]:
        """Returns a back-off for the instance's offering, if EC2 is taking that capacity back. Spot stays avoided."""
        if not self._reason.rules.backs_off_offering:
            return []
        key = _capacity_key(self._instance)
        backoff = _new_backoff(self._runtime, self._instance, key, self._reason, backoffs.SHORTAGE_SECONDS)
        if self._instance.capacity_type == SPOT:
            backoff = replace(backoff, avoid_until=self._runtime.clock.now() + backoffs.AVOID_INTERRUPTED_SECONDS)
        return [backoff]


def _is_stopped_on_standby(runtime: Runtime, instance: Instance) -> bool:
    claim = None if instance.is_alive or instance.is_terminating else runtime.table.claim_of(instance)
    return claim is not None and claim.explains_state_of(instance, runtime.clock.now())


def _hand_over_failed_launch(runtime: Runtime, instance: Instance) -> bool:
    """Notes on its NodeClaim that an instance has ended before it was ready. Returns False for any other instance.

    Provision does the rest, as choosing a back-off takes a snapshot. Until then, the NodeClaim holds its pods, so
    nothing is launched for them.
    """
    claim = None if instance.is_alive else runtime.table.claim_of(instance)
    if claim is None or not claim.is_failed_by_end_of(instance):
        return False
    with contextlib.suppress(StaleError):  # garbage collection finds the instance at the next tick
        runtime.table.save(replace(claim, end_reason=instance.state_reason))
    _wake(runtime, events.PROVISION_REQUESTED, instance)
    return True


def _record_scheduled_event(runtime: Runtime, instance: Instance, event: events.Event) -> None:
    """Records, moves or cancels the disruption for an AWS Health scheduled event.

    There is time to replace the node first, so provision and consolidate do the rest.
    """
    if _is_ignored_while_paused(runtime, instance):
        return
    event_code, due_at = events.scheduled_change(event)
    is_over = events.is_resolved(event, instance.id)
    for disruption in runtime.table.disruptions_of(instance.id):
        if disruption.reason.rules.scheduled_by_ec2:
            follow_schedule(runtime, disruption, due_at, is_over)
            _wake(runtime, events.CONSOLIDATE_REQUESTED, instance)
            return
    if not is_over:
        target = _target_from_claim(runtime, instance) or _target_from_instance(runtime, instance)
        _store_disruption(
            runtime, disruptions.begin_for_scheduled_event(target, event_code, due_at, runtime.clock.now())
        )
        _wake(runtime, events.PROVISION_REQUESTED, instance)


def _record_rebalance_recommendation(runtime: Runtime, instance: Instance) -> None:
    """Flags the instance as at risk and backs its offering off, if its pool acts on rebalance recommendations.

    Replacing the node is voluntary, so consolidate does that within the pool's budgets.
    """
    assert instance.ownership is not None
    if instance.ownership.pool not in runtime.config.cluster.rebalanced or _is_ignored_while_paused(runtime, instance):
        return
    durations = {
        backoffs.rebalance_key(instance.id): _REBALANCE_FLAG_SECONDS,
        _capacity_key(instance): _REBALANCE_BACKOFF_SECONDS,
    }
    records = [_new_backoff(runtime, instance, key, Reason.REBALANCE, seconds) for key, seconds in durations.items()]
    with contextlib.suppress(StaleError):  # a copy of this notice was handled first
        runtime.table.write(records)
    _wake(runtime, events.CONSOLIDATE_REQUESTED, instance)


def _target_from_claim(runtime: Runtime, instance: Instance) -> Target | None:
    """Returns the disruption target for the instance's NodeClaim, or None if the instance has no NodeClaim."""
    claim = runtime.table.claim_of(instance)
    if claim is None:
        return None
    try:
        node_name = claim.node or _node_name(runtime, instance)
    except KubeError:
        node_name = ""  # the termination checks look for the Node again
    return disruptions.target_of(claim, node_name)


def _target_from_instance(runtime: Runtime, instance: Instance) -> Target:
    """Returns a disruption target made from the instance's tags, without the table."""
    pool = instance.ownership.pool if instance.ownership else ""
    return Target(instance.id, pool, instance.launched_at, _node_name(runtime, instance))


def _node_name(runtime: Runtime, instance: Instance) -> str:
    """Returns the name of the instance's Node, or an empty string if it has none."""
    return next((node.name for node in runtime.kube.nodes() if node.instance_id == instance.id), "")


def _capacity_key(instance: Instance) -> BackOffKey:
    """Returns the back-off key of the capacity that the instance runs on: its reservation, or else its offering."""
    if instance.reservation:
        return backoffs.reservation_key(instance.reservation)
    return backoffs.offering_key(instance.instance_type, instance.zone, instance.capacity_type)


def _new_backoff(runtime: Runtime, instance: Instance, key: BackOffKey, reason: Reason, seconds: float) -> BackOff:
    now = runtime.clock.now()
    return BackOff(id=f"{instance.id}/{key}/{now:.0f}", keys=(key,), reason=reason, until=now + seconds)


def _store_disruption(runtime: Runtime, disruption: Disruption, *new_backoffs: BackOff) -> None:
    with contextlib.suppress(StaleError):  # a copy of this notice was handled first
        runtime.table.write([disruption, *new_backoffs], history=history.interruptions(disruption))
        target = disruption.target
        runtime.telemetry.info("Interruption", instance=target.instance_id, node=target.node, reason=disruption.reason)
        runtime.telemetry.count(Metric.INTERRUPTIONS)


def _is_ignored_while_paused(runtime: Runtime, instance: Instance) -> bool:
    """Whether every write is paused. If so, logs that the instance's notice is ignored."""
    is_paused = runtime.is_every_write_paused()
    if is_paused:
        runtime.telemetry.warning("Notice ignored while every write is paused", instance=instance.id)
    return is_paused


def _wake(runtime: Runtime, detail_type: str, instance: Instance) -> None:
    """Publishes a wake-up event. A failure is only logged, as the evicted pods or the tick will wake the Lambda."""
    try:
        runtime.publish({detail_type: {"instance": instance.id}})
    except AwsError as error:
        runtime.telemetry.warning("Replacement not requested", error=str(error))


def _with_retries(runtime: Runtime, attempt: Callable[[], Result]) -> Result:
    """Calls `attempt` until AWS and Kubernetes answer, for about 100 seconds. Raises the last attempt's error."""
    for seconds in _RETRY_SECONDS:
        try:
            return attempt()
        except (AwsError, KubeError) as error:
            runtime.telemetry.warning("Retrying", error=str(error))
            runtime.clock.sleep(seconds)
    return attempt()
