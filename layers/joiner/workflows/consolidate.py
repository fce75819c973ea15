"""The consolidate workflow: decide which nodes leave, carry on with every disruption, and keep the catalogue fresh."""

from collections.abc import Collection
from functools import partial

from joiner.aws.clients import AwsError
from joiner.model import events
from joiner.model.brake import UNINSTALL
from joiner.model.disruptions import VOLUNTARY_SECONDS, Disruption
from joiner.model.plan import Hold, Plan
from joiner.model.snapshot import Snapshot
from joiner.model.verdicts import Verdicts
from joiner.planning import planner
from joiner.planning.leaving.search import ROTATION_SECONDS
from joiner.state import objects
from joiner.state.lease import Lease
from joiner.workflows import (
    announce,
    catalog,
    decisions,
    drain,
    gauges,
    health,
    launch_templates,
    moves,
    upkeep,
    verdicts,
)
from joiner.workflows.observe import observe, with_fresh_state
from joiner.workflows.release import release_nodes
from joiner.workflows.runtime import Runtime
from joiner.workflows.sweep import sweep
from joiner.workflows.telemetry import Metric
from joiner.workflows.turn import CONSOLIDATE, take_turn

_OVERDUE_SECONDS = 600  # past a forced deadline, which leaves EC2 time to shut the instance down
_SEARCH_SECONDS = 60
_LEASE_ATTEMPTS = 5
_LEASE_PAUSE_SECONDS = 2


def run(runtime: Runtime, on_tick: bool) -> None:
    brake, acting = runtime.table.brake(), not runtime.settings.shadow
    runtime.telemetry.gauge(Metric.PAUSES, len(brake.active(runtime.clock.now())))
    if UNINSTALL in brake.pauses:
        if acting:
            release_nodes(runtime)
        objects.write_verdicts(runtime.aws, runtime.settings.bucket, Verdicts(runtime.clock.now(), (), released=True))
    if brake.stops_every_write(runtime.clock.now()):
        return
    if acting and brake.active(runtime.clock.now()):  # first, as a large cluster's pass takes a while
        drain.take_steps(runtime, runtime.table.find(Disruption))
    try:
        if on_tick:
            _refresh_catalog(runtime)
        _decide(runtime)
    finally:
        if acting:  # whatever became of the pass: a drain must not stall because provision is busy, or S3 is down
            under_way = runtime.table.find(Disruption)
            _report_overdue(runtime, under_way)
            drain.advance(runtime, under_way)


def _refresh_catalog(runtime: Runtime) -> None:
    try:
        catalog.refresh(runtime)
    except AwsError as error:
        runtime.telemetry.warning("Catalogue refresh failed", error=str(error))
        runtime.telemetry.count(Metric.CATALOG_REFRESH_FAILURES)


def _decide(runtime: Runtime) -> None:
    """The long search runs outside the lease, so that it holds up no launch. A second pass confirms what it finds."""
    if (outcome := take_turn(runtime, CONSOLIDATE, partial(_one_pass, shortlist=()))) is None:
        return
    snapshot, plan = outcome
    decisions.publish(runtime, CONSOLIDATE, snapshot, plan)
    if any(each.code is Hold.NOT_TRIED for each in plan.keep):
        situation = _situation(snapshot, plan)
        snapshot = with_fresh_state(runtime, snapshot) if plan.moves else snapshot
        plan = runtime.memo.get(
            situation, ROTATION_SECONDS, partial(planner.plan, snapshot, is_late=runtime.alarm(_SEARCH_SECONDS))
        )
        if plan.cut_short:
            runtime.telemetry.warning("Search cut short", seconds=_SEARCH_SECONDS)
        if plan.remove and not runtime.settings.shadow:
            runtime.memo.forget(situation)
            if confirmed := _confirm(runtime, plan):
                snapshot, plan = confirmed
                decisions.publish(runtime, CONSOLIDATE, snapshot, plan)
        elif plan.remove:
            decisions.publish(runtime, CONSOLIDATE, snapshot, plan)
    for removal in plan.remove if runtime.settings.shadow else ():
        runtime.telemetry.info("Removal planned", node=removal.node, reason=removal.reason, why=removal.detail)
    verdicts.publish(runtime, snapshot, plan)
    gauges.report(runtime, snapshot)
    if not runtime.settings.shadow:
        announce.blocked(runtime, snapshot, plan)


def _confirm(runtime: Runtime, found: Plan) -> tuple[Snapshot, Plan] | None:
    one_pass = partial(_one_pass, shortlist={removal.node for removal in found.remove})
    for _ in range(_LEASE_ATTEMPTS):
        if outcome := take_turn(runtime, CONSOLIDATE, one_pass):
            return outcome[0], verdicts.with_reasons_of(found, outcome[1])
        runtime.clock.sleep(_LEASE_PAUSE_SECONDS)
    return None


def _situation(snapshot: Snapshot, plan: Plan) -> int:
    """A search that found nothing is not repeated while this stays the same, except to pick up new prices."""
    placed = frozenset((pod.uid, pod.node) for pod in snapshot.pods if not pod.finished)
    hosts = frozenset((node.name, node.ready, node.taints) for node in snapshot.nodes)
    return hash((placed, hosts, plan.keep, frozenset(snapshot.barred)))


def _one_pass(runtime: Runtime, lease: Lease, shortlist: Collection[str]) -> tuple[Snapshot, Plan]:
    snapshot = observe(runtime, lease, for_removals=True)
    if not (runtime.settings.shadow or shortlist):  # a confirming pass follows one that has just done this
        sweep(runtime, lease, snapshot)
        launch_templates.clean_up(runtime, lease, snapshot)
        health.tend(runtime, lease, snapshot)
        upkeep.keep_up(runtime, lease, with_fresh_state(runtime, snapshot))
        snapshot = with_fresh_state(runtime, snapshot)
    snapshot, plan = moves.reviewed(runtime, lease, snapshot, partial(planner.plan, shortlist=shortlist))
    if runtime.settings.shadow:
        return snapshot, plan
    for move in plan.moves:
        moves.start(runtime, lease, snapshot, move)
    if any(pod.node for node in plan.launch for pod in node.pods):  # from a node that was deleted, or has stopped
        runtime.publish({events.PROVISION_REQUESTED: {}})
    return snapshot, plan


def _report_overdue(runtime: Runtime, under_way: list[Disruption]) -> None:
    for disruption in under_way:
        overdue_at = disruption.deadline + _OVERDUE_SECONDS * disruption.has_forced_deadline
        if disruption.due_at and disruption.draining_at:  # which can be weeks away
            overdue_at = min(overdue_at, disruption.draining_at + VOLUNTARY_SECONDS)
        if runtime.clock.now() > overdue_at:
            runtime.telemetry.warning("Disruption overdue", disruption=disruption.id, phase=disruption.phase)
            runtime.telemetry.count(Metric.OVERDUE)
