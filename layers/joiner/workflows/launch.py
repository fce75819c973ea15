"""Every launch: record the claims and the exact request, call CreateFleet, then record the answer."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from joiner.aws import fleet, templates
from joiner.aws.clients import AwsError
from joiner.bootstrap.node import UserDataError
from joiner.model.claims import LAUNCH_SECONDS, SHORTAGE_SECONDS, Claim, Launch, Unavailable, offering_id, pool_id
from joiner.model.plan import NewNode
from joiner.model.snapshot import Snapshot
from joiner.planning import claims
from joiner.state.lease import Lease
from joiner.workflows import launch_templates
from joiner.workflows.runtime import Runtime
from joiner.workflows.telemetry import Metric

_BATCH = 50  # claims per launch, so that each commit fits one transaction
_POOL_PAUSE_SECONDS = 60
_RESERVE_SECONDS = 20  # of the invocation, below which no further launch is begun


class Batch(NamedTuple):
    token: str
    nodes: list[NewNode]

    @property
    def by_claim(self) -> dict[str, NewNode]:
        """By the id that each one's claim will have."""
        return {f"{self.token}-{index}": node for index, node in enumerate(self.nodes)}


def resend_unanswered(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> None:
    """An empty Describe would prove nothing. The same token gets the first call's answer, if there was one."""
    by_id = {claim.id: claim for claim in snapshot.state.claims}
    for launch in snapshot.state.launches:
        if snapshot.now > launch.created_at + LAUNCH_SECONDS:
            runtime.telemetry.warning("Launch overdue", launch=launch.id)
            runtime.telemetry.count(Metric.OVERDUE)
        if all(claim in by_id for claim in launch.claims):  # otherwise one is in a format that this version cannot read
            try:
                _send(runtime, lease, snapshot, launch, [by_id[claim] for claim in launch.claims])
            except AwsError as error:
                _report(runtime, "Launch unanswered", str(error))
                return


def start(runtime: Runtime, lease: Lease, snapshot: Snapshot, batches: Sequence[Batch]) -> bool:
    """Returns whether something was refused, in which case planning again may find another way."""
    refused: set[str] = set()
    for batch in batches:
        pool = batch.nodes[0].pool
        if runtime.clock.now() > runtime.ends_at - _RESERVE_SECONDS:
            break
        if pool in refused:
            continue  # its other nodes were planned on the same offerings
        try:
            launch, recorded = _record(runtime, lease, snapshot, batch)
        except (AwsError, UserDataError) as error:
            if isinstance(error, AwsError) and not error.refused:
                raise
            _report(runtime, "Launch refused", str(error))
            lease.commit([_pause(runtime, pool, str(error))])
            refused.add(pool)
            continue
        try:
            if not _send(runtime, lease, snapshot, launch, recorded):
                refused.add(pool)
        except AwsError as error:
            _report(runtime, "Launch unanswered", str(error))
            return False
    return bool(refused)


def batched(nodes: Sequence[NewNode]) -> list[Batch]:
    """Nodes that would make the same request share a call."""
    alike = defaultdict(list)
    for node in nodes:
        alike[node.pool, *node.chosen_labels.items(), node.offerings, claims.needs_efa(node)].append(node)
    parts = (group[start : start + _BATCH] for group in alike.values() for start in range(0, len(group), _BATCH))
    return [Batch(uuid.uuid4().hex, part) for part in parts]


def _record(runtime: Runtime, lease: Lease, snapshot: Snapshot, batch: Batch) -> tuple[Launch, list[Claim]]:
    token, first, now = batch.token, batch.nodes[0], runtime.clock.now()
    blueprint = snapshot.blueprints[first.pool]
    request = fleet.request(
        token,
        launch_templates.overrides(runtime, lease, snapshot, first),
        first.offerings[0].capacity_type,
        len(batch.nodes),
        templates.pool_tags(blueprint),
        blueprint.node_class.context,
    )
    new = [claims.planned(snapshot, node, claim, token, now) for claim, node in batch.by_claim.items()]
    launch = Launch(id=token, request=request, claims=tuple(claim.id for claim in new), created_at=now)
    stored_launch, *stored = lease.commit([launch, *new])
    assert isinstance(stored_launch, Launch)
    runtime.telemetry.info(
        "Claims recorded", launch=token, pool=first.pool, claims=len(new), pods=sum(len(n.pods) for n in batch.nodes)
    )
    return stored_launch, [claim for claim in stored if isinstance(claim, Claim)]


def _send(runtime: Runtime, lease: Lease, snapshot: Snapshot, launch: Launch, waiting: list[Claim]) -> bool:
    """Returns whether every claim got an instance."""
    lease.renew_if_due()
    answer = fleet.send(runtime.aws, launch.request)
    now = runtime.clock.now()
    joining = [
        claims.started(
            snapshot,
            claim,
            each.instance_id,
            each.override.image,
            (each.override.instance_type, each.override.zone, answer.capacity_type),
            now,
        )
        for claim, each in zip(waiting, answer.started, strict=False)
    ]
    unfilled = waiting[len(joining) :]
    bars = _bars(runtime, waiting[0].pool, answer, short=bool(unfilled))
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
    return not unfilled


def _bars(runtime: Runtime, pool: str, answer: fleet.Answer, short: bool) -> list[Unavailable]:
    """What to stay away from, so that the next plan does not make the same request."""
    if missing := [each for each in answer.refusals if each.code == templates.NOT_FOUND]:
        for override in (override for each in missing for override in each.overrides):
            runtime.memo.forget(override.template)
        return []
    shortages = [each for each in answer.refusals if each.code in fleet.SHORTAGES]
    if shortages:
        keys = {
            offering_id(o.instance_type, o.zone, answer.capacity_type) for each in shortages for o in each.overrides
        }
        until = runtime.clock.now() + SHORTAGE_SECONDS
        return [Unavailable(id=uuid.uuid4().hex, keys=tuple(sorted(keys)), reason=shortages[0].code, until=until)]
    cause = answer.refusals[0].message if answer.refusals else "EC2 launched nothing and gave no reason"
    return [_pause(runtime, pool, cause)] if short else []


def _pause(runtime: Runtime, pool: str, cause: str) -> Unavailable:
    until = runtime.clock.now() + _POOL_PAUSE_SECONDS
    return Unavailable(
        id=uuid.uuid4().hex, keys=(pool_id(pool),), reason=f"its last launch failed: {cause[:300]}", until=until
    )


def _report(runtime: Runtime, message: str, error: str) -> None:
    runtime.telemetry.warning(message, error=error)
    runtime.telemetry.count(Metric.LAUNCH_ERRORS)
