"""Cancelling a disruption, and following a scheduled event that EC2 has moved or cancelled."""

import contextlib
from collections.abc import Mapping

from msgspec.structs import replace

from joiner.model.records import history
from joiner.model.records.backoffs import BackOffKey, daemon_set_room_key, hand_back_key, node_key, workload_key
from joiner.model.records.base import Record
from joiner.model.records.disruptions import Disruption, DisruptionPhase, with_event_rescheduled
from joiner.model.records.node_claims import FailedSaving, NodeClaim
from joiner.planning import backoff, growth
from joiner.state.record_store import RecordStore
from joiner.state.table import StaleError, in_transactions
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric


def cancel(runtime: Runtime, disruption: Disruption, why: str, backs_off: bool = False) -> list[Disruption]:
    """Cancels a disruption as `record_cancellation` does, and reports it."""
    cancelled = record_cancellation(runtime.table, disruption, why, backs_off, runtime.clock.now())
    for record in cancelled:
        runtime.telemetry.info("Removal called off", disruption=record.id, why=why)
    runtime.telemetry.count(Metric.REMOVALS_CALLED_OFF, len(cancelled))
    return cancelled


def record_cancellation(
    table: RecordStore, disruption: Disruption, why: str, backs_off: bool, now: float
) -> list[Disruption]:
    """Records that a disruption is cancelled, and returns every disruption that this cancels.

    Until a command's first eviction, all its nodes are cancelled together, and its replacements are given up. Each
    disruption's next drain step untaints its node. With `backs_off`, the node and its workloads are not disrupted
    again for a while.
    """
    command = _records_of_command(table, disruption)
    is_whole_command = bool(command) and not any(record.has_evicted for record in command)
    cancelled = [disruption]
    if is_whole_command:
        cancelled += [record for record in command if record.id != disruption.id and record.is_under_way]

    records: list[Record] = [replace(record, phase=DisruptionPhase.CANCELLED) for record in cancelled]
    if backs_off:
        reason = f"an earlier removal was called off, as {why}"
        state = table.read()
        if disruption.command and growth.is_changing(state, disruption.target.pool, now):
            # New pods often take a consolidation's room there, which says nothing about its workloads.
            keys = [node_key(record.target.instance_id) for record in cancelled]
        else:
            keys = _backoff_keys(disruption)
        records.insert(1, backoff.back_off(state, keys, reason, now))
    for group in in_transactions(records):
        entries = [history.called_off(record, why, now) for record in group if isinstance(record, Disruption)]
        table.write(group, history=entries)
    if is_whole_command:
        _give_up_replacements(table, {claim_id for record in cancelled for claim_id in record.replacements})
    return cancelled


def record_failed_savings(table: RecordStore, failed_savings: Mapping[str, FailedSaving]) -> None:
    """Stores each failed saving in the NodeClaim that has its key as id, so that it is not tried again."""
    for claim_id, failed_saving in failed_savings.items():
        if claim := table.get(NodeClaim, claim_id):
            with contextlib.suppress(StaleError):  # it is then tried once more
                table.save(replace(claim, failed_saving=failed_saving))


def follow_schedule(runtime: Runtime, disruption: Disruption, due_at: float | None, is_over: bool) -> None:
    """Cancels a disruption whose scheduled event is over, or moves its deadline to the event's new time.

    If another Lambda changes the record first, the next poll of instance statuses makes the change.
    """
    with contextlib.suppress(StaleError):
        if is_over and disruption.is_under_way:
            cancel(runtime, disruption, "its scheduled event is over, or was cancelled")
        elif (moved := with_event_rescheduled(disruption, due_at, runtime.clock.now())) != disruption:
            runtime.table.save(moved)


def _records_of_command(table: RecordStore, disruption: Disruption) -> list[Disruption]:
    """Returns the stored disruptions of the command, or none if the disruption stands alone or has evicted."""
    if not disruption.command or disruption.has_evicted:
        return []
    return [record for record in table.read().disruptions if record.command == disruption.command]


def _give_up_replacements(table: RecordStore, claim_ids: set[str]) -> None:
    """Makes unused replacements due for removal as empty nodes, without their consolidateAfter.

    A replacement on which a pod lands meanwhile is an ordinary node again, because its timer then starts afresh.
    """
    for claim_id in sorted(claim_ids):
        claim = table.get(NodeClaim, claim_id)
        if claim and claim.instance_id:
            with contextlib.suppress(StaleError):  # it then goes after its consolidateAfter
                table.save(replace(claim, shapes=(), empty_since=0))


def _backoff_keys(disruption: Disruption) -> list[BackOffKey]:
    target = disruption.target
    keys = [node_key(target.instance_id), *map(workload_key, disruption.workloads)]
    if disruption.reason.rules.needs_other_autoscaler:
        keys.append(hand_back_key(target.pool))
    if disruption.pod_uids_to_evict:
        keys.append(daemon_set_room_key(target.instance_id))
    return keys
