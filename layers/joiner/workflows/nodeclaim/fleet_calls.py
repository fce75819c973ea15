"""Sending recorded launches to CreateFleet, several at once, and recording EC2's responses."""

import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from joiner.aws import fleet
from joiner.aws.clients import AwsError
from joiner.model.ec2.create_fleet import THROTTLING_ERRORS, FleetResponse
from joiner.model.k8s import labels
from joiner.model.records import history
from joiner.model.records.backoffs import BackOff
from joiner.model.records.node_claims import Launch, NodeClaim, Purpose
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim import launch_errors, transitions
from joiner.state.lease import Lease
from joiner.workflows.nodeclaim import launch_templates, throttle
from joiner.workflows.observe.snapshot import forget_resolved_classes
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

CONCURRENT_CALLS = 10  # as many as botocore keeps connections for


class RecordedLaunch(NamedTuple):
    """A launch and its NodeClaims, as they are stored."""

    launch: Launch
    claims: list[NodeClaim]


class Outcome(NamedTuple):
    """How a group of concurrent calls went."""

    unfilled: set[str]  # the ids of the launches for which EC2 gave fewer instances than were asked for
    is_answered: bool  # whether EC2 answered every call


def send_together(runtime: Runtime, lease: Lease, snapshot: Snapshot, launches: Iterable[RecordedLaunch]) -> Outcome:
    """Calls CreateFleet for each launch as soon as `launches` yields it, and records the responses.

    Only the calls to EC2 overlap. Each commit checks the lease's item, so concurrent commits would cancel each other.
    """
    unfilled = set()
    error_codes = set()
    unanswered_count = 0
    with lease.kept_alive(), ThreadPoolExecutor(CONCURRENT_CALLS) as threads:
        calls = [(recorded, threads.submit(fleet.send, runtime.aws, recorded.launch.request)) for recorded in launches]
        for recorded, call in calls:
            try:
                response = call.result()
            except AwsError as error:
                report_error(runtime, "Launch unanswered", str(error))
                error_codes.add(error.code)
                unanswered_count += 1
                continue
            error_codes.update(refusal.code for refusal in response.errors)
            if not _record_response(runtime, lease, snapshot, recorded, response):
                unfilled.add(recorded.launch.id)

    # Calls that were sent together are throttled together, so they count as one throttle.
    if not error_codes.isdisjoint(THROTTLING_ERRORS):
        throttle.back_off(runtime, lease)
    elif unanswered_count < len(calls):
        throttle.clear(runtime, lease)
    return Outcome(unfilled, is_answered=unanswered_count == 0)


def backoff_record(runtime: Runtime, backoff: launch_errors.NewBackOff) -> BackOff:
    """Returns the record of a back-off that starts now."""
    until = runtime.clock.now() + backoff.seconds
    return BackOff(id=uuid.uuid4().hex, keys=backoff.keys, reason=backoff.reason, until=until)


def report_error(runtime: Runtime, message: str, error: str) -> None:
    """Logs and counts a launch that EC2 refused or did not answer."""
    runtime.telemetry.warning(message, error=error)
    runtime.telemetry.count(Metric.LAUNCH_ERRORS)


def _record_response(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, recorded: RecordedLaunch, response: FleetResponse
) -> bool:
    """Stores the instances that EC2 launched, and the back-offs for its errors. Returns whether none is missing."""
    launch, claims = recorded
    now = runtime.clock.now()
    scope = _scope_of(snapshot, launch, claims[0])
    joining = []
    entries = []
    for claim, instance in zip(claims, response.instances, strict=False):
        offering = scope.offering(instance.override)
        started = transitions.started(snapshot, claim, instance.instance_id, instance.override.image, offering, now)
        joining.append(started)
        entries.append(history.launched(started, claim.purpose or Purpose("Pending"), now))
    unfilled = claims[len(joining) :]
    new_backoffs = launch_errors.backoffs_for(response, scope, is_short=bool(unfilled))
    backoffs = [backoff_record(runtime, backoff) for backoff in new_backoffs]
    if unfilled and fleet.has_minimum(launch.request):
        amount = f"for {len(claims)} instances at once"
        backoffs = [replace(each, gang=claims[0].gang, reason=f"{each.reason} {amount}") for each in backoffs]
    lease.commit([*joining, *backoffs], delete=[launch, *unfilled], history=entries)

    _report_launched(runtime, joining)
    if unfilled:
        messages = sorted({refusal.message for refusal in response.errors})
        report_error(runtime, "Launch refused", "; ".join(messages)[:1000])
    _forget_missing_resources(runtime, snapshot, response)
    return not unfilled


def _scope_of(snapshot: Snapshot, launch: Launch, claim: NodeClaim) -> launch_errors.LaunchScope:
    """Returns the pool, capacity type and reservation that a launch asked for. `claim` is any of its NodeClaims."""
    capacity_type = claim.labels.get(labels.CAPACITY_TYPE) or fleet.capacity_type_of(launch.request)
    reservation = claim.labels.get(labels.RESERVATION, "")
    return launch_errors.LaunchScope(snapshot.catalog, claim.pool, capacity_type, reservation)


def _forget_missing_resources(runtime: Runtime, snapshot: Snapshot, response: FleetResponse) -> None:
    """Has whatever EC2 did not find, such as a launch template or a subnet, made or read again for the next request."""
    for refusal in response.errors:
        if refusal.code in launch_errors.TEMPLATE_GONE:
            for override in refusal.overrides:
                launch_templates.forget(runtime, override.template)
        elif refusal.code.endswith(".NotFound"):
            forget_resolved_classes(runtime, snapshot)


def _report_launched(runtime: Runtime, claims: list[NodeClaim]) -> None:
    for claim in claims:
        assert claim.offering is not None
        runtime.telemetry.info(
            "Instance launched",
            pool=claim.pool,
            instance=claim.instance_id,
            instance_type=claim.offering.instance_type,
            zone=claim.offering.zone,
            capacity_type=claim.offering.capacity_type,
            price=claim.offering.price,
        )
        if claim.is_standby:
            runtime.telemetry.info("Standby node launched", instance=claim.instance_id, pool=claim.pool)
    runtime.telemetry.count(Metric.NODES_LAUNCHED, len(claims))
