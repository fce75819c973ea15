"""Every launch: record the claims and the exact request, call CreateFleet, then record the answer."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from joiner.aws import fleet, templates
from joiner.aws.clients import AwsError
from joiner.bootstrap.node import UserDataError
from joiner.model.ec2.create_fleet import THROTTLED, FleetResponse
from joiner.model.k8s import labels
from joiner.model.plan import NewNode
from joiner.model.records.backoffs import BackOff
from joiner.model.records.node_claims import LAUNCH_SECONDS, Launch, NodeClaim
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim import launch_errors, transitions
from joiner.state.lease import Lease
from joiner.workflows.nodeclaim import launch_templates, throttle
from joiner.workflows.observe.snapshot import forget_resolved
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_BATCH = 50  # claims per launch, so that each commit fits one transaction
_RESERVE_SECONDS = 20  # of the invocation, below which no further launch is begun

Market = tuple[str, str]  # a pool, and a capacity type


class Batch(NamedTuple):
    token: str
    nodes: list[NewNode]

    @property
    def by_claim(self) -> dict[str, NewNode]:
        """By the id that each one's claim will have."""
        return {f"{self.token}-{index}": node for index, node in enumerate(self.nodes)}


def batched(nodes: Sequence[NewNode]) -> list[Batch]:
    """Nodes that would make the same request share a call."""
    alike = defaultdict(list)
    for node in nodes:
        alike[node.pool, *node.chosen_labels.items(), node.offerings, transitions.needs_efa(node)].append(node)
    parts = (group[start : start + _BATCH] for group in alike.values() for start in range(0, len(group), _BATCH))
    return [Batch(uuid.uuid4().hex, part) for part in parts]


def resend_unanswered(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    """An empty Describe would prove nothing. The same token gets the first call's answer, if there was one."""
    by_id = {claim.id: claim for claim in snapshot.state.claims}
    for launch in snapshot.state.launches:
        if snapshot.now > launch.created_at + LAUNCH_SECONDS:
            runtime.telemetry.warning("Launch overdue", launch=launch.id)
            runtime.telemetry.count(Metric.OVERDUE)
        # A claim is missing if it is in a format that this version cannot read.
        if all(claim in by_id for claim in launch.claims) and not throttle.wait_left(runtime):
            try:
                _send(runtime, lease, snapshot, launch, [by_id[claim] for claim in launch.claims])
            except AwsError as error:
                _unanswered(runtime, lease, error)
                return


def start(runtime: Runtime, lease: Lease, snapshot: Snapshot, batches: Sequence[Batch]) -> set[Market]:
    """Returns where something was refused, in which case planning again may find another way."""
    refused: set[Market] = set()
    for batch in batches:
        market = batch.nodes[0].pool, batch.nodes[0].offerings[0].capacity_type
        if market in refused:
            continue  # its other nodes were planned on the same offerings
        if runtime.clock.now() > runtime.ends_at - _RESERVE_SECONDS or throttle.wait_left(runtime):
            return set()
        try:
            recorded = _record(runtime, lease, snapshot, batch)
            if recorded is None or not _send(runtime, lease, snapshot, *recorded):
                refused.add(market)
        except AwsError as error:
            _unanswered(runtime, lease, error)
            return set()
    return refused


def _record(runtime: Runtime, lease: Lease, snapshot: Snapshot, batch: Batch) -> tuple[Launch, list[NodeClaim]] | None:
    """None where the pool's launch templates cannot be made."""
    token, first = batch.token, batch.nodes[0]
    try:
        overrides = launch_templates.overrides(runtime, lease, snapshot, first)
    except (AwsError, UserDataError) as error:
        if isinstance(error, AwsError) and not (error.refused and error.service == "ec2"):
            raise
        _report(runtime, "Launch refused", str(error))
        lease.commit([_stored(runtime, launch_errors.pool_pause(first.pool, str(error)))])
        return None
    node_template, now = snapshot.node_templates[first.pool], runtime.clock.now()
    request = fleet.request(
        token,
        overrides,
        node_template.reservation(first.offerings[0]) or first.offerings[0].capacity_type,
        len(batch.nodes),
        templates.pool_tags(node_template),
        node_template.node_class.context,
        is_ranked=any(each.effective is not None for each in first.offerings),
    )
    new = [transitions.planned(snapshot, node, claim, token, now) for claim, node in batch.by_claim.items()]
    launch = Launch(id=token, request=request, claims=tuple(claim.id for claim in new), created_at=now)
    stored_launch, *stored = lease.commit([launch, *new])
    assert isinstance(stored_launch, Launch)
    pods = sum(len(node.pods) for node in batch.nodes)
    for node in batch.nodes:
        if since := [snapshot.waiting_since(pod) for pod in node.pods if pod.created_at and not pod.node]:
            runtime.telemetry.sample(Metric.TIME_TO_LAUNCH, max(now - min(since), 0))
    runtime.telemetry.info("Claims recorded", launch=token, pool=first.pool, claims=len(new), pods=pods)
    return stored_launch, [claim for claim in stored if isinstance(claim, NodeClaim)]


def _send(runtime: Runtime, lease: Lease, snapshot: Snapshot, launch: Launch, waiting: list[NodeClaim]) -> bool:
    """Returns whether every claim got an instance."""
    lease.renew_if_due()
    answer = fleet.send(runtime.aws, launch.request)
    now, own = runtime.clock.now(), waiting[0].labels
    capacity_type = own.get(labels.CAPACITY_TYPE) or fleet.capacity_type_of(launch.request)
    market = launch_errors.LaunchScope(
        snapshot.catalog, waiting[0].pool, capacity_type, own.get(labels.RESERVATION, "")
    )
    joining = [
        transitions.started(snapshot, claim, each.instance_id, each.override.image, market.offering(each.override), now)
        for claim, each in zip(waiting, answer.started, strict=False)
    ]
    unfilled = waiting[len(joining) :]
    bars = [_stored(runtime, each) for each in launch_errors.backoffs_for(answer, market, is_short=bool(unfilled))]
    lease.commit([*joining, *bars], delete=[launch, *unfilled])
    for claim in joining:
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
    runtime.telemetry.count(Metric.NODES_LAUNCHED, len(joining))
    if unfilled:
        _report(runtime, "Launch refused", "; ".join(sorted({each.message for each in answer.refusals}))[:1000])
    _learn(runtime, lease, snapshot, answer)
    return not unfilled


def _learn(runtime: Runtime, lease: Lease, snapshot: Snapshot, answer: FleetResponse) -> None:
    """Whatever EC2 did not find is read or made again before the next request."""
    for refusal in answer.refusals:
        if refusal.code in launch_errors.TEMPLATE_GONE:
            for override in refusal.overrides:
                runtime.cache.forget(override.template)
        elif refusal.code.endswith(".NotFound"):
            forget_resolved(runtime, snapshot)
    if any(each.code in THROTTLED for each in answer.refusals):
        throttle.strike(runtime, lease)
    else:
        throttle.clear(runtime, lease)


def _unanswered(runtime: Runtime, lease: Lease, error: AwsError) -> None:
    if error.service != "ec2":
        raise error
    _report(runtime, "Launch unanswered", str(error))
    if error.code in THROTTLED:
        throttle.strike(runtime, lease)


def _stored(runtime: Runtime, bar: launch_errors.NewBackOff) -> BackOff:
    keys, reason, seconds = bar
    return BackOff(id=uuid.uuid4().hex, keys=keys, reason=reason, until=runtime.clock.now() + seconds)


def _report(runtime: Runtime, message: str, error: str) -> None:
    runtime.telemetry.warning(message, error=error)
    runtime.telemetry.count(Metric.LAUNCH_ERRORS)
