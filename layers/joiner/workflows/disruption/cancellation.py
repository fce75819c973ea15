"""Cancelling a disruption, and following a scheduled event that EC2 has moved or cancelled."""

import contextlib

from msgspec.structs import replace

from joiner.model.records.backoffs import BackOffKey, daemon_set_room_key, hand_back_key, node_key, workload_key
from joiner.model.records.base import Record
from joiner.model.records.disruptions import Disruption, DisruptionPhase, with_event_rescheduled
from joiner.planning import backoff
from joiner.state.table import StaleError
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric


def cancel(runtime: Runtime, disruption: Disruption, why: str, backs_off: bool = False) -> None:
    """Records that a disruption is cancelled. Its next drain step untaints the node.

    With `backs_off`, the node and its workloads are not disrupted again for a while.
    """
    records: list[Record] = [replace(disruption, phase=DisruptionPhase.CANCELLED)]
    if backs_off:
        reason = f"an earlier removal was called off, as {why}"
        records.append(backoff.back_off(runtime.table.read(), _backoff_keys(disruption), reason, runtime.clock.now()))
    runtime.table.write(records)
    runtime.telemetry.info("Removal called off", disruption=disruption.id, why=why)
    runtime.telemetry.count(Metric.REMOVALS_CALLED_OFF)


def follow_schedule(runtime: Runtime, disruption: Disruption, due_at: float | None, is_over: bool) -> None:
    """Cancels a disruption whose scheduled event is over, or moves its deadline to the event's new time.

    If another Lambda changes the record first, the next poll of instance statuses makes the change.
    """
    with contextlib.suppress(StaleError):
        if is_over and disruption.is_under_way:
            cancel(runtime, disruption, "its scheduled event is over, or was cancelled")
        elif (moved := with_event_rescheduled(disruption, due_at, runtime.clock.now())) != disruption:
            runtime.table.save(moved)


def _backoff_keys(disruption: Disruption) -> list[BackOffKey]:
    target = disruption.target
    keys = [node_key(target.instance_id), *map(workload_key, disruption.workloads)]
    if disruption.reason.rules.needs_other_autoscaler:
        keys.append(hand_back_key(target.pool))
    if disruption.pod_uids_to_evict:
        keys.append(daemon_set_room_key(target.instance_id))
    return keys
