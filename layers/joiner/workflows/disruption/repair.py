"""Starting the removal of nodes that stay unhealthy, fail their status checks, or are about to lose their hardware."""

import contextlib
from functools import partial

from joiner.aws import statuses
from joiner.aws.clients import AwsError
from joiner.model.ec2.instances import InstanceStatus
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.repair import Repairs
from joiner.state.lease import Lease
from joiner.state.table import StaleError
from joiner.workflows.disruption import drain
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_POLL_SECONDS = 50


def start_repairs(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    if not snapshot.state.claims:
        return
    troubled = runtime.cache.get("statuses", _POLL_SECONDS, partial(_statuses, runtime))
    for each in (each for each in snapshot.state.disruptions if each.reason.rules.scheduled_by_ec2):
        if status := troubled.get(each.target.instance_id):
            drain.follow_schedule(runtime, each, status.due_at, status.is_over)
    repairs = Repairs(snapshot, troubled)
    halts = {why for claim, _ in repairs.unhealthy if (why := repairs.halt(claim.pool))}
    runtime.telemetry.gauge(Metric.UNHEALTHY_NODES, len(repairs.unhealthy))
    runtime.telemetry.gauge(Metric.REPAIRS_HALTED, int(bool(halts)))
    for why in halts:
        runtime.telemetry.warning("Repair halted", why=why)
    begun = {each.id for each in snapshot.state.disruptions}
    doomed = snapshot.state.doomed_instance_ids
    for disruption in repairs.due():
        (target,) = disruption.targets
        if disruption.id not in begun and target.instance_id not in doomed:
            with contextlib.suppress(StaleError):  # interrupt got there first
                lease.commit([disruption])
                runtime.telemetry.info(
                    "Interruption", instance=target.instance_id, node=target.node, reason=disruption.reason
                )
                runtime.telemetry.count(Metric.INTERRUPTIONS)


def _statuses(runtime: Runtime) -> dict[str, InstanceStatus]:
    try:
        return statuses.troubled(runtime.aws)
    except AwsError as error:
        runtime.telemetry.warning("Instance statuses not read", error=str(error))
        return {}
