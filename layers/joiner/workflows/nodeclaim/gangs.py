"""Carrying out what a plan means for gangs: giving nodes back, opening them, and answering ProvisioningRequests."""

import contextlib

from joiner.kube import provisioning_requests
from joiner.kube.transport import KubeError
from joiner.model.plan import Plan
from joiner.model.records.disruptions import Disruption
from joiner.model.snapshot import Snapshot
from joiner.planning.gangs import give_back, holds, request_status
from joiner.state.lease import Lease
from joiner.state.table import MAX_WRITES, StaleError
from joiner.workflows.nodeclaim.binding import set_hold
from joiner.workflows.runtime.runtime import Runtime


def release_unneeded(runtime: Runtime, lease: Lease, snapshot: Snapshot, plan: Plan) -> bool:
    """Stops holding the nodes that their gangs no longer need. Returns whether any record has changed."""
    has_changed = False
    for records in give_back.changes(snapshot, plan):
        with contextlib.suppress(StaleError):  # another Lambda has changed the node first
            first, *_ = lease.commit(records[:MAX_WRITES])
            has_changed = True
            if isinstance(first, Disruption):
                runtime.telemetry.info("Node given back", instance=first.target.instance_id, why=first.detail)
    return has_changed


def update_holds(runtime: Runtime, lease: Lease, snapshot: Snapshot, plan: Plan) -> None:
    """Uncordons the nodes of the gangs that can start, and renews the holds of the others."""
    for node, until in holds.changes(snapshot, plan):
        set_hold(runtime, lease, node, until)


def answer_requests(runtime: Runtime, lease: Lease, snapshot: Snapshot, plan: Plan) -> None:
    """Writes each ProvisioningRequest's conditions, if they have changed. A failure is left to the next pass."""
    for status in request_status.statuses(snapshot, plan):
        request = status.request
        if status.conditions == request.conditions:
            continue
        lease.renew_if_due()
        details = {"zone": status.zone} if status.zone else {}
        try:
            provisioning_requests.write_status(runtime.transport, request, status.conditions, details)
        except KubeError as error:
            runtime.telemetry.warning("ProvisioningRequest not updated", request=request.ref.key, error=str(error))
        else:
            runtime.telemetry.info(
                "ProvisioningRequest updated", request=request.ref.key, state=status.code, why=status.latest.message
            )
