"""Launching instances: record the NodeClaims and the exact request, call CreateFleet, then record the response.

The request is stored before it is sent. If no response arrives, a later pass sends the same request with the same
ClientToken, so that no instance is launched twice.
"""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from joiner.aws import fleet, templates
from joiner.aws.clients import AwsError
from joiner.bootstrap.node import UserDataError
from joiner.model.ec2.create_fleet import THROTTLING_ERRORS, FleetResponse
from joiner.model.k8s import labels
from joiner.model.plan import NewNode
from joiner.model.records.backoffs import BackOff
from joiner.model.records.node_claims import LAUNCH_SECONDS, Launch, NodeClaim
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim import launch_errors, transitions
from joiner.state.lease import Lease
from joiner.workflows.nodeclaim import launch_templates, throttle
from joiner.workflows.nodeclaim.refusals import CapacitySource
from joiner.workflows.observe.snapshot import UserData, forget_resolved_classes
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_NODES_PER_LAUNCH = 50  # so that each commit fits one transaction
_RESERVE_SECONDS = 20  # no further launch begins when the invocation has less time left than this


class Batch(NamedTuple):
    """The nodes that one CreateFleet call launches. They have the same pool, labels and offerings."""

    token: str  # the call's ClientToken
    nodes: list[NewNode]

    @property
    def by_claim(self) -> dict[str, NewNode]:
        """The nodes, by the ids that their NodeClaims will have."""
        return {f"{self.token}-{index}": node for index, node in enumerate(self.nodes)}

    @property
    def source(self) -> CapacitySource:
        node = self.nodes[0]
        return CapacitySource(node.pool, node.offerings[0].capacity_type)


class _RecordedLaunch(NamedTuple):
    launch: Launch
    claims: list[NodeClaim]


def batched(nodes: Sequence[NewNode]) -> list[Batch]:
    """Groups the nodes that would make the same request, so that they share a call."""
    by_request = defaultdict(list)
    for node in nodes:
        by_request[node.pool, *node.chosen_labels.items(), node.offerings, transitions.needs_efa(node)].append(node)
    return [
        Batch(uuid.uuid4().hex, group[offset : offset + _NODES_PER_LAUNCH])
        for group in by_request.values()
        for offset in range(0, len(group), _NODES_PER_LAUNCH)
    ]


def start(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, batches: Sequence[Batch], user_data: UserData
) -> set[CapacitySource]:
    """Records and sends each batch. Returns the sources that refused a launch, which a new plan may get around.

    Returns no source if time has run out, or EC2 is throttling or does not answer, as a new plan would not help.
    """
    refused: set[CapacitySource] = set()
    for batch in batches:
        if batch.source in refused:
            continue  # this batch was planned on the offerings that have just been refused
        if runtime.clock.now() > runtime.ends_at - _RESERVE_SECONDS or throttle.seconds_left(runtime):
            return set()
        try:
            recorded = _record(runtime, lease, snapshot, batch, user_data)
            is_filled = recorded is not None and _send(runtime, lease, snapshot, recorded.launch, recorded.claims)
        except AwsError as error:
            _handle_no_response(runtime, lease, error)
            return set()
        if not is_filled:
            refused.add(batch.source)
    return refused


def resend_unanswered(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    """Sends again each recorded request that has had no response.

    The same ClientToken gets the first call's response, if that call reached EC2. Looking for the instances would
    prove nothing, as DescribeInstances can miss new ones.
    """
    claims = {claim.id: claim for claim in snapshot.state.claims}
    for launch in snapshot.state.launches:
        if snapshot.now > launch.created_at + LAUNCH_SECONDS:
            runtime.telemetry.warning("Launch overdue", launch=launch.id)
            runtime.telemetry.count(Metric.OVERDUE)
        # A NodeClaim is missing if it is stored in a format that this version cannot read.
        has_all_claims = all(claim_id in claims for claim_id in launch.claims)
        if has_all_claims and not throttle.seconds_left(runtime):
            try:
                _send(runtime, lease, snapshot, launch, [claims[claim_id] for claim_id in launch.claims])
            except AwsError as error:
                _handle_no_response(runtime, lease, error)
                return


def _record(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, batch: Batch, user_data: UserData
) -> _RecordedLaunch | None:
    """Stores a batch's request and NodeClaims.

    If the launch templates cannot be made, backs the pool off and returns None.
    """
    node = batch.nodes[0]  # stands for the whole batch
    try:
        overrides = launch_templates.fleet_overrides(runtime, lease, snapshot, node, user_data)
    except (AwsError, UserDataError) as error:
        is_pool_at_fault = isinstance(error, UserDataError) or (error.refused and error.service == "ec2")
        if not is_pool_at_fault:
            raise
        _report_error(runtime, "Launch refused", str(error))
        lease.commit([_backoff_record(runtime, launch_errors.pool_backoff(node.pool, str(error)))])
        return None

    now = runtime.clock.now()
    node_template = snapshot.node_templates[node.pool]
    planned_offering = node.offerings[0]
    request = fleet.build_request(
        batch.token,
        overrides,
        node_template.reservation(planned_offering) or planned_offering.capacity_type,
        len(batch.nodes),
        templates.pool_tags(node_template),
        node_template.node_class.context,
        is_ranked=any(offering.effective is not None for offering in node.offerings),
    )
    claims = [
        transitions.planned(snapshot, new_node, claim_id, batch.token, now)
        for claim_id, new_node in batch.by_claim.items()
    ]
    launch = Launch(id=batch.token, request=request, claims=tuple(claim.id for claim in claims), created_at=now)
    stored_launch, *stored_claims = lease.commit([launch, *claims])
    assert isinstance(stored_launch, Launch)
    _report_recorded(runtime, snapshot, batch, now)
    return _RecordedLaunch(stored_launch, [claim for claim in stored_claims if isinstance(claim, NodeClaim)])


def _send(runtime: Runtime, lease: Lease, snapshot: Snapshot, launch: Launch, claims: list[NodeClaim]) -> bool:
    """Calls CreateFleet and records the response. Returns whether every NodeClaim got an instance."""
    lease.renew_if_due()
    response = fleet.send(runtime.aws, launch.request)
    now = runtime.clock.now()
    scope = _scope_of(snapshot, launch, claims[0])
    joining = []
    for claim, instance in zip(claims, response.instances, strict=False):
        offering = scope.offering(instance.override)
        joining.append(
            transitions.started(snapshot, claim, instance.instance_id, instance.override.image, offering, now)
        )
    unfilled = claims[len(joining) :]
    new_backoffs = launch_errors.backoffs_for(response, scope, is_short=bool(unfilled))
    backoffs = [_backoff_record(runtime, backoff) for backoff in new_backoffs]
    lease.commit([*joining, *backoffs], delete=[launch, *unfilled])

    _report_launched(runtime, joining)
    if unfilled:
        messages = sorted({refusal.message for refusal in response.errors})
        _report_error(runtime, "Launch refused", "; ".join(messages)[:1000])
    _forget_missing_resources(runtime, snapshot, response)
    if any(refusal.code in THROTTLING_ERRORS for refusal in response.errors):
        throttle.back_off(runtime, lease)
    else:
        throttle.clear(runtime, lease)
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


def _handle_no_response(runtime: Runtime, lease: Lease, error: AwsError) -> None:
    """Reports a failed call to EC2, and backs off if it was throttled. Raises the error of any other service."""
    if error.service != "ec2":
        raise error
    _report_error(runtime, "Launch unanswered", str(error))
    if error.code in THROTTLING_ERRORS:
        throttle.back_off(runtime, lease)


def _backoff_record(runtime: Runtime, backoff: launch_errors.NewBackOff) -> BackOff:
    until = runtime.clock.now() + backoff.seconds
    return BackOff(id=uuid.uuid4().hex, keys=backoff.keys, reason=backoff.reason, until=until)


def _report_recorded(runtime: Runtime, snapshot: Snapshot, batch: Batch, now: float) -> None:
    """Logs the new NodeClaims, and samples how long each node's oldest pending pod has waited."""
    for node in batch.nodes:
        waiting_since = [snapshot.waiting_since(pod) for pod in node.pods if pod.created_at and not pod.node]
        if waiting_since:
            runtime.telemetry.sample(Metric.TIME_TO_LAUNCH, max(now - min(waiting_since), 0))
    runtime.telemetry.info(
        "Claims recorded",
        launch=batch.token,
        pool=batch.source.pool,
        claims=len(batch.nodes),
        pods=sum(len(node.pods) for node in batch.nodes),
    )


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
    runtime.telemetry.count(Metric.NODES_LAUNCHED, len(claims))


def _report_error(runtime: Runtime, message: str, error: str) -> None:
    runtime.telemetry.warning(message, error=error)
    runtime.telemetry.count(Metric.LAUNCH_ERRORS)
