"""Launching instances: record the NodeClaims and the exact request, call CreateFleet, then record the response.

The request is stored before it is sent. If no response arrives, a later pass sends the same request with the same
ClientToken, so that no instance is launched twice.
"""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from joiner.aws import fleet, tags, templates
from joiner.aws.clients import AwsError
from joiner.bootstrap.node import UserDataError
from joiner.model import events
from joiner.model.ec2.create_fleet import THROTTLING_ERRORS
from joiner.model.k8s.gangs import GangRef
from joiner.model.plan import NewNode
from joiner.model.records.node_claims import LAUNCH_SECONDS, Launch, NodeClaim
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim import launch_errors, transitions
from joiner.state.lease import Lease
from joiner.workflows.nodeclaim import emergencies, fleet_calls, launch_templates, throttle
from joiner.workflows.nodeclaim.fleet_calls import CONCURRENT_CALLS, RecordedLaunch
from joiner.workflows.nodeclaim.refusals import CapacitySource
from joiner.workflows.observe.snapshot import UserData
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_NODES_PER_LAUNCH = 50  # so that each commit fits one transaction
_RESERVE_SECONDS = 20  # no further launch begins when the invocation has less time left than this

Item = TypeVar("Item")


class Batch(NamedTuple):
    """The nodes that one CreateFleet call launches. They have the same pool, labels, offerings and gang."""

    token: str  # the call's ClientToken
    nodes: list[NewNode]
    reason: Reason | None = None  # of the command whose replacements they are
    is_standby: bool = False

    @property
    def by_claim(self) -> dict[str, NewNode]:
        """The nodes, by the ids that their NodeClaims will have."""
        return {f"{self.token}-{index}": node for index, node in enumerate(self.nodes)}

    @property
    def gang(self) -> GangRef | None:
        return self.nodes[0].gang

    @property
    def source(self) -> CapacitySource:
        node = self.nodes[0]
        return CapacitySource(node.pool, node.offerings[0].capacity_type)


def batched(nodes: Sequence[NewNode], reason: Reason | None = None) -> list[Batch]:
    """Groups the nodes that would make the same request, so that they share a call."""
    by_request = defaultdict(list)
    for node in nodes:
        request = (node.pool, *node.chosen_labels.items(), node.offerings, transitions.needs_efa(node))
        by_request[request, node.gang, node.is_atomic].append(node)
    return [
        Batch(uuid.uuid4().hex, group[offset : offset + _NODES_PER_LAUNCH], reason)
        for group in by_request.values()
        for offset in range(0, len(group), _NODES_PER_LAUNCH)
    ]


def start(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, batches: Sequence[Batch], user_data: UserData
) -> set[CapacitySource]:
    """Records and sends the batches, emergencies first. Returns the sources that refused a launch.

    A new plan may get around those. It returns no source if it stops early, as a new plan in this pass would not help.
    """
    unfilled: list[Batch] = []

    def record_each(group: Sequence[Batch]) -> Iterator[RecordedLaunch]:
        for batch in group:
            if any(_is_outdated_by(other, batch) for other in unfilled):
                unfilled.append(batch)
            elif recorded := _record(runtime, lease, snapshot, batch, user_data):
                yield recorded
            else:
                unfilled.append(batch)

    unsent_count = len(batches)
    for group in _when_allowed(runtime, snapshot, _in_order(snapshot, batches)):
        try:
            outcome = fleet_calls.send_together(runtime, lease, snapshot, record_each(group))
        except AwsError as error:
            _handle_template_error(runtime, lease, error)
            return set()
        if not outcome.is_answered:
            return set()
        unfilled += [batch for batch in group if batch.token in outcome.unfilled]
        unsent_count -= len(group)
    return set() if unsent_count else {batch.source for batch in unfilled}


def _in_order(snapshot: Snapshot, batches: Sequence[Batch]) -> list[Sequence[Batch]]:
    """Returns the batches in the groups that are sent together.

    A gang's batches go one by one, its dearest nodes first. Those are the likeliest to be refused, after which the
    others need not be launched and given back.
    """

    def is_urgent(batch: Batch) -> bool:
        return any(emergencies.is_urgent(snapshot, pod) for node in batch.nodes for pod in node.pods)

    groups = _concurrent_groups(sorted((batch for batch in batches if not batch.gang), key=is_urgent, reverse=True))
    for gang in dict.fromkeys(batch.gang for batch in batches if batch.gang):
        own = [batch for batch in batches if batch.gang == gang]
        own.sort(key=lambda batch: (batch.nodes[0].is_atomic, batch.nodes[0].offerings[0].price), reverse=True)
        groups += [[batch] for batch in own]
    return sorted(groups, key=lambda group: is_urgent(group[0]), reverse=True)


def _is_outdated_by(unfilled: Batch, batch: Batch) -> bool:
    """Whether the batch is of a gang that will now lack nodes, or was planned on offerings that have been refused."""
    return unfilled.gang == batch.gang if unfilled.gang else unfilled.source == batch.source


def resend_unanswered(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    """Sends again each recorded request that has had no response.

    The same ClientToken gets the first call's response, if that call reached EC2. Looking for the instances would
    prove nothing, as DescribeInstances can miss new ones.
    """
    claims = {claim.id: claim for claim in snapshot.state.all_claims}
    unanswered = []
    for launch in snapshot.state.launches:
        if snapshot.now > launch.created_at + LAUNCH_SECONDS:
            runtime.telemetry.warning("Launch overdue", launch=launch.id)
            runtime.telemetry.count(Metric.OVERDUE)
        # A NodeClaim is missing if it is stored in a format that this version cannot read.
        if all(claim_id in claims for claim_id in launch.claims):
            unanswered.append(RecordedLaunch(launch, [claims[claim_id] for claim_id in launch.claims]))
    for group in _when_allowed(runtime, snapshot, _concurrent_groups(unanswered)):
        if not fleet_calls.send_together(runtime, lease, snapshot, group).is_answered:
            return


def _concurrent_groups(launches: Sequence[Item]) -> list[Sequence[Item]]:
    return [launches[offset : offset + CONCURRENT_CALLS] for offset in range(0, len(launches), CONCURRENT_CALLS)]


def _when_allowed(runtime: Runtime, snapshot: Snapshot, groups: Sequence[Sequence[Item]]) -> Iterator[Sequence[Item]]:
    """Yields each group of launches as soon as EC2's rate limit allows.

    It stops early if time runs out or EC2 throttles, and for a new interruption, which needs a new pass.
    """
    clock = runtime.clock
    started_at = clock.now()
    interruptions = emergencies.InterruptionCheck(runtime, snapshot)
    call_count = 0
    for group in groups:
        call_count += len(group)
        if (seconds := started_at + throttle.seconds_for(call_count) - clock.now()) > 0:
            clock.sleep(seconds)
        if clock.now() > runtime.ends_at - _RESERVE_SECONDS or throttle.seconds_left(runtime):
            return
        if interruptions.has_new_interruption():
            runtime.publish({events.PROVISION_REQUESTED: {}})
            return
        yield group


def _handle_template_error(runtime: Runtime, lease: Lease, error: AwsError) -> None:
    """Reports that EC2 did not make a launch template, and backs off if it throttled. Raises other services' errors."""
    if error.service != "ec2":
        raise error
    fleet_calls.report_error(runtime, "Launch unanswered", str(error))
    if error.code in THROTTLING_ERRORS:
        throttle.back_off(runtime, lease)


def _record(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, batch: Batch, user_data: UserData
) -> RecordedLaunch | None:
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
        fleet_calls.report_error(runtime, "Launch refused", str(error))
        lease.commit([fleet_calls.backoff_record(runtime, launch_errors.pool_backoff(node.pool, str(error)))])
        return None

    now = runtime.clock.now()
    node_template = snapshot.node_templates[node.pool]
    planned_offering = node.offerings[0]
    request = fleet.build_request(
        batch.token,
        overrides,
        node_template.reservation(planned_offering) or planned_offering.capacity_type,
        len(batch.nodes),
        tags.with_cost_tags(templates.pool_tags(node_template)),
        node_template.node_class.context,
        is_ranked=any(offering.effective is not None for offering in node.offerings),
        is_atomic=node.is_atomic,
    )
    claims = [
        replace(
            transitions.planned(snapshot, new_node, claim_id, batch.token, now),
            purpose=transitions.purpose_of(snapshot, new_node, batch.reason),
        )
        for claim_id, new_node in batch.by_claim.items()
    ]
    if batch.is_standby:
        claims = [transitions.for_standby(snapshot, claim) for claim in claims]
    launch = Launch(id=batch.token, request=request, claims=tuple(claim.id for claim in claims), created_at=now)
    stored_launch, *stored_claims = lease.commit([launch, *claims])
    assert isinstance(stored_launch, Launch)
    _report_recorded(runtime, snapshot, batch, now)
    return RecordedLaunch(stored_launch, [claim for claim in stored_claims if isinstance(claim, NodeClaim)])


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
