"""The interrupt workflow: mark the node leaving, ask for its replacement, and drain it. It takes no lease.

It retries in code throughout. Lambda's own retries come after one minute and two, which is too late for a spot warning.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from joiner.aws import instances
from joiner.aws.clients import AwsError
from joiner.kube.transport import KubeError
from joiner.model import events
from joiner.model.ec2.instances import Instance
from joiner.model.records import backoffs, disruptions
from joiner.model.records.backoffs import BackOff, BackOffKey
from joiner.model.records.disruptions import SETTLE_SECONDS, Disruption, Phase, Target
from joiner.model.records.reasons import Reason
from joiner.state.memory_table import MemoryTable
from joiner.state.table import StaleError
from joiner.workflows.disruption import drain
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_NOTICE_SECONDS = 120
_RETRY_SECONDS = (0.5, 1, 2, 4, *[8] * 12)
_WITHOUT_TABLE_SECONDS = 15  # before DynamoDB is tried again, as each try can take seconds to fail
_AT_RISK_SECONDS = 3600
_REBALANCE_BAR_SECONDS = 900
_WARNINGS = {
    events.SPOT_WARNING: Reason.SPOT_INTERRUPTION,
    events.RESERVATION_WARNING: Reason.RESERVATION_RECLAIMED,
}

Result = TypeVar("Result")


def run(runtime: Runtime, event: events.Event) -> None:
    ids = events.instance_ids(event)
    found = _retrying(runtime, lambda: instances.find_all(runtime.aws, runtime.settings.cluster, ids))
    for instance in (each for each in found if each.ownership and not runtime.settings.shadow):
        # The instance's state now decides, not the notice's: notices can repeat, and arrive out of order.
        if not instance.alive:
            Interruption(runtime, instance, Reason.INSTANCE_STOPPED, runtime.clock.now()).drain_until_deadline()
        elif event.kind in _WARNINGS:
            Interruption(
                runtime, instance, _WARNINGS[event.kind], event.time.timestamp() + _NOTICE_SECONDS
            ).drain_until_deadline()
        elif event.kind == events.HEALTH:
            _retrying(runtime, partial(_note_scheduled, runtime, instance, event))
        elif event.kind == events.REBALANCE:
            _retrying(runtime, partial(_note_risk, runtime, instance))


class Interruption:
    """An instance that ends at a deadline, whatever Joiner does."""

    def __init__(self, runtime: Runtime, instance: Instance, reason: Reason, deadline: float) -> None:
        self._runtime, self._instance, self._reason, self._deadline = runtime, instance, reason, deadline
        self._recorded: list[Disruption] | None = None
        self._unrecorded: tuple[Runtime, Disruption] | None = None
        self._table_due_at = 0.0

    def drain_until_deadline(self) -> None:
        clock = self._runtime.clock
        leave_at = max(self._deadline, clock.now()) + 2 * SETTLE_SECONDS
        while True:
            failure, pause = None, 1.0
            try:
                if (pause := self._step()) == 0:
                    return
            except (AwsError, KubeError) as error:
                self._runtime.telemetry.warning("Retrying", error=str(error))
                failure = error
            if clock.now() >= leave_at:
                break
            clock.sleep(pause)
        if failure:
            raise failure

    def _step(self) -> float:
        """Returns how long to wait before the next, or 0 when there is no more to do."""
        runtime = self._runtime
        if runtime.clock.now() >= self._table_due_at:
            try:
                if self._recorded is None:
                    self._recorded = self._record()
                return drain.take_steps(runtime, self._recorded) or self._unless_record_is_lost()
            except AwsError as error:
                if error.service != "dynamodb" or not self._instance.alive:
                    raise
                runtime.telemetry.warning("Draining without the table", instance=self._instance.id, error=str(error))
                self._table_due_at = runtime.clock.now() + _WITHOUT_TABLE_SECONDS
        if self._unrecorded is None:
            disruption = self._begin(_target(self._instance, _node_name(runtime, self._instance)))
            self._unrecorded = dataclasses.replace(runtime, table_override=MemoryTable(disruption)), disruption
        return drain.take_steps(self._unrecorded[0], [self._unrecorded[1]]) or 1

    def _unless_record_is_lost(self) -> float:
        """A record that has gone says that the instance has too, except where the table was emptied."""
        runtime, instance = self._runtime, self._instance
        if not (self._recorded and instance.alive) or runtime.table.disruptions_of(instance.id):
            return 0
        current = instances.find(runtime.aws, runtime.settings.cluster, instance.id)
        self._recorded = None
        return 1 if current and current.alive and current.ownership else 0

    def _record(self) -> list[Disruption]:
        """The disruptions to carry on with, beginning one if need be."""
        runtime, instance = self._runtime, self._instance
        if _is_frozen(runtime, instance):
            return []
        under_way = runtime.table.disruptions_of(instance.id)
        if same := [each for each in under_way if each.reason is self._reason or each.phase is Phase.TERMINATING]:
            under_way = same
        elif (target := _known_target(runtime, instance)) or instance.alive:
            under_way = [self._begin(target or _target(instance, _node_name(runtime, instance)))]
            _write(runtime, under_way[0], *self._bars())
        # Otherwise this is the echo of a termination that is already cleared.
        if any(each.is_under_way for each in under_way):
            _wake(runtime, events.PROVISION_REQUESTED, instance)
        return under_way

    def _begin(self, target: Target) -> Disruption:
        return disruptions.begin(self._reason, target, self._runtime.clock.now(), self._deadline)

    def _bars(self) -> list[BackOff]:
        if not self._reason.rules.backs_off_offering:
            return []
        return [
            _bar(self._runtime, self._instance, _supply_id(self._instance), self._reason, backoffs.SHORTAGE_SECONDS)
        ]


def _note_scheduled(runtime: Runtime, instance: Instance, event: events.Event) -> None:
    """There is time to replace the node first, so the planners take it from here."""
    if _is_frozen(runtime, instance):
        return
    (code, due_at), is_over = events.scheduled_change(event), events.is_over(event, instance.id)
    if begun := [each for each in runtime.table.disruptions_of(instance.id) if each.reason.rules.scheduled_by_ec2]:
        drain.follow_schedule(runtime, begun[0], due_at, is_over)
        _wake(runtime, events.CONSOLIDATE_REQUESTED, instance)
    elif not is_over:
        target = _known_target(runtime, instance) or _target(instance, _node_name(runtime, instance))
        _write(runtime, disruptions.scheduled(target, code, due_at, runtime.clock.now()))
        _wake(runtime, events.PROVISION_REQUESTED, instance)


def _note_risk(runtime: Runtime, instance: Instance) -> None:
    """Only a mark: replacing the node is voluntary, so consolidate does it within the pool's budgets."""
    assert instance.ownership is not None
    if instance.ownership.pool in runtime.config.cluster.rebalanced and not _is_frozen(runtime, instance):
        marks = {backoffs.rebalance_key(instance.id): _AT_RISK_SECONDS, _supply_id(instance): _REBALANCE_BAR_SECONDS}
        with contextlib.suppress(StaleError):
            runtime.table.write([_bar(runtime, instance, key, Reason.REBALANCE, marks[key]) for key in marks])
        _wake(runtime, events.CONSOLIDATE_REQUESTED, instance)


def _known_target(runtime: Runtime, instance: Instance) -> Target | None:
    claim = runtime.table.claim_of(instance)
    if claim is None:
        return None
    with contextlib.suppress(KubeError):  # the gate looks for its Node again
        return disruptions.target_of(claim, claim.node or _node_name(runtime, instance))
    return disruptions.target_of(claim, "")


def _target(instance: Instance, node: str) -> Target:
    return Target(instance.id, instance.ownership.pool if instance.ownership else "", instance.launched_at, node)


def _node_name(runtime: Runtime, instance: Instance) -> str:
    return next((node.name for node in runtime.kube.nodes() if node.instance_id == instance.id), "")


def _supply_id(instance: Instance) -> BackOffKey:
    if instance.reservation:
        return backoffs.reservation_key(instance.reservation)
    return backoffs.offering_key(instance.instance_type, instance.zone, instance.capacity_type)


def _bar(runtime: Runtime, instance: Instance, key: BackOffKey, reason: Reason, seconds: float) -> BackOff:
    now = runtime.clock.now()
    return BackOff(id=f"{instance.id}/{key}/{now:.0f}", keys=(key,), reason=reason, until=now + seconds)


def _write(runtime: Runtime, disruption: Disruption, *others: BackOff) -> None:
    with contextlib.suppress(StaleError):  # a copy of this notice got there first
        runtime.table.write([disruption, *others])
        (target,) = disruption.targets
        runtime.telemetry.info("Interruption", instance=target.instance_id, node=target.node, reason=disruption.reason)
        runtime.telemetry.count(Metric.INTERRUPTIONS)


def _is_frozen(runtime: Runtime, instance: Instance) -> bool:
    is_frozen = runtime.table.pauses().stops_every_write(runtime.clock.now())
    if is_frozen:
        runtime.telemetry.warning("Notice ignored while every write is paused", instance=instance.id)
    return is_frozen


def _wake(runtime: Runtime, kind: str, instance: Instance) -> None:
    try:
        runtime.publish({kind: {"instance": instance.id}})
    except AwsError as error:  # the evicted pods or the tick will do it instead
        runtime.telemetry.warning("Replacement not requested", error=str(error))


def _retrying(runtime: Runtime, attempt: Callable[[], Result]) -> Result:
    for pause in _RETRY_SECONDS:
        try:
            return attempt()
        except (AwsError, KubeError) as error:
            runtime.telemetry.warning("Retrying", error=str(error))
            runtime.clock.sleep(pause)
    return attempt()
