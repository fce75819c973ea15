"""Starting the removal of nodes that stay unhealthy, fail their status checks, or are about to lose their hardware."""

import contextlib
from functools import partial

from joiner.aws import statuses
from joiner.aws.clients import AwsError
from joiner.model.ec2.instances import InstanceStatus
from joiner.model.records import history
from joiner.model.records.disruptions import Disruption
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.repair import Repairs
from joiner.state.lease import Lease
from joiner.state.table import StaleError
from joiner.workflows.disruption.cancellation import follow_schedule
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_POLL_SECONDS = 50  # less than a tick, so that each tick reads the statuses and other wake-ups reuse them


def start_repairs(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    """Polls EC2's instance statuses, follows changes to scheduled events, and records the repairs that are due."""
    if not snapshot.state.claims:
        return
    instance_statuses = runtime.cache.get("statuses", _POLL_SECONDS, partial(_read_statuses, runtime))
    for disruption in snapshot.state.disruptions:
        status = instance_statuses.get(disruption.target.instance_id)
        if status and disruption.reason.rules.scheduled_by_ec2:
            follow_schedule(runtime, disruption, status.due_at, status.are_events_over)

    repairs = Repairs(snapshot, instance_statuses)
    _report_health(runtime, repairs)
    recorded_ids = {disruption.id for disruption in snapshot.state.disruptions}
    doomed_instance_ids = snapshot.state.doomed_instance_ids
    for disruption in repairs.due():
        if disruption.id not in recorded_ids and disruption.target.instance_id not in doomed_instance_ids:
            with contextlib.suppress(StaleError):  # interrupt recorded the same disruption first
                lease.commit([disruption], history=history.interruptions(disruption))
                _report_started(runtime, disruption)


def _read_statuses(runtime: Runtime) -> dict[str, InstanceStatus]:
    """Returns the statuses of the instances that are impaired or have an event, or nothing if EC2 does not answer."""
    try:
        return statuses.impaired_or_scheduled(runtime.aws)
    except AwsError as error:
        runtime.telemetry.warning("Instance statuses not read", error=str(error))
        return {}


def _report_health(runtime: Runtime, repairs: Repairs) -> None:
    halts = {repairs.why_halted(claim.pool) for claim, _ in repairs.unhealthy} - {None}
    runtime.telemetry.gauge(Metric.UNHEALTHY_NODES, len(repairs.unhealthy))
    runtime.telemetry.gauge(Metric.REPAIRS_HALTED, 1 if halts else 0)
    for why in halts:
        runtime.telemetry.warning("Repair halted", why=why)


def _report_started(runtime: Runtime, disruption: Disruption) -> None:
    target = disruption.target
    runtime.telemetry.info("Interruption", instance=target.instance_id, node=target.node, reason=disruption.reason)
    runtime.telemetry.count(Metric.INTERRUPTIONS)
