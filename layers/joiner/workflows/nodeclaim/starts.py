"""Starting standby nodes: record the NodeClaim as an ordinary one, call StartInstances, then record the response.

StartInstances has no ClientToken, but does nothing to a running instance. So a call with no response is sent again.
"""

import contextlib
from collections.abc import Iterable

from msgspec.structs import replace

from joiner.aws import instances
from joiner.aws.clients import AwsError
from joiner.model.k8s import labels
from joiner.model.records import history
from joiner.model.records.node_claims import NodeClaim
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim import transitions
from joiner.state.lease import Lease
from joiner.state.table import StaleError
from joiner.workflows.nodeclaim.fleet_calls import report_error
from joiner.workflows.runtime.runtime import Runtime

_NO_CAPACITY = "InsufficientInstanceCapacity"  # a refusal, though it comes with the status of a server error


def start(runtime: Runtime, lease: Lease, snapshot: Snapshot, claims: Iterable[NodeClaim]) -> None:
    """Starts the nodes, whose NodeClaims are from `transitions.in_service`. A refused one is on standby again."""
    for claim in claims:
        with contextlib.suppress(StaleError):  # its instance has just been terminated
            (stored,) = lease.commit([claim])
            _send(runtime, lease, snapshot, stored)


def resend_unanswered(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> bool:
    """Sends again each start that has had no response. Returns whether there was any."""
    unanswered = [claim for claim in snapshot.state.claims if claim.awaits_start]
    for claim in unanswered:
        if claim.instance_id not in snapshot.leaving:
            with contextlib.suppress(StaleError):
                _send(runtime, lease, snapshot, claim)
    return bool(unanswered)


def _send(runtime: Runtime, lease: Lease, snapshot: Snapshot, claim: NodeClaim) -> None:
    node = snapshot.node_of(claim)
    try:
        with lease.kept_alive():
            instances.start(runtime.aws, claim.instance_id)
    except AwsError as error:
        is_refused = error.refused or error.code == _NO_CAPACITY
        report_error(runtime, "Start refused" if is_refused else "Start unanswered", str(error))
        if not is_refused:
            return
        # A registered Node shows that an earlier call worked. It may have pods, so it must not be stopped again.
        if not (node and labels.REGISTERED in node.labels):
            lease.commit([transitions.back_on_standby(claim)])
            return
    now = runtime.clock.now()
    started = replace(claim, awaits_start=False, launched_at=now, purpose=None)
    lease.commit([started], history=[history.started(claim, now)])
    runtime.telemetry.info("Standby node started", instance=claim.instance_id, pool=claim.pool)
