"""The consolidate workflow: decide which nodes leave, carry on with every disruption, and keep the catalogue fresh."""

from collections.abc import Collection
from functools import partial

from joiner.aws.clients import AwsError
from joiner.model import events
from joiner.model.explanations import Explanations
from joiner.model.plan import Plan
from joiner.model.records.disruptions import VOLUNTARY_SECONDS, Disruption
from joiner.model.records.pauses import UNINSTALL
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.planning.disruption.budgets import is_open
from joiner.state import bucket
from joiner.state.lease import Lease
from joiner.workflows import shadow
from joiner.workflows.disruption import commands, consolidation_search, drain, repair
from joiner.workflows.disruption.release import release_nodes
from joiner.workflows.housekeeping import resync
from joiner.workflows.housekeeping.garbage_collection import collect
from joiner.workflows.nodeclaim import launch_templates
from joiner.workflows.observe import catalog, live_pools
from joiner.workflows.observe.snapshot import observe, with_fresh_state
from joiner.workflows.reporting import decisions, explanations, kube_events, metrics, pool_status
from joiner.workflows.runtime.leased_pass import CONSOLIDATE, run_under_lease
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_OVERDUE_SECONDS = 600  # past a forced deadline, which leaves EC2 time to shut the instance down
_LEASE_ATTEMPTS = 5
_LEASE_PAUSE_SECONDS = 2


def run(runtime: Runtime, on_tick: bool) -> None:
    pauses, acting = runtime.table.pauses(), not runtime.settings.shadow
    runtime.telemetry.gauge(Metric.PAUSES, len(pauses.active(runtime.clock.now())))
    if UNINSTALL in pauses.scopes:
        if acting:
            release_nodes(runtime)
        bucket.write_explanations(
            runtime.aws, runtime.settings.bucket, Explanations(runtime.clock.now(), (), released=True)
        )
    if pauses.stops_every_write(runtime.clock.now()):
        return
    if acting and pauses.active(runtime.clock.now()):  # first, as a large cluster's pass takes a while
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
    if on_tick and acting:
        _meet_live_window(runtime)


def _refresh_catalog(runtime: Runtime) -> None:
    try:
        catalog.refresh(runtime)
    except AwsError as error:
        runtime.telemetry.warning("Catalogue refresh failed", error=str(error))
        runtime.telemetry.count(Metric.CATALOG_REFRESH_FAILURES)


def _decide(runtime: Runtime) -> None:
    if (outcome := run_under_lease(runtime, CONSOLIDATE, partial(_one_pass, shortlist=()))) is None:
        return
    snapshot, plan = outcome
    decisions.publish(runtime, CONSOLIDATE, snapshot, plan)
    if consolidation_search.is_worthwhile(plan):
        situation = consolidation_search.situation(snapshot, plan)
        snapshot = with_fresh_state(runtime, snapshot) if plan.commands else snapshot
        if (plan := consolidation_search.run(runtime, snapshot, situation)).remove:
            runtime.cache.forget(situation)
            if confirmed := _confirm(runtime, plan):
                snapshot, plan = confirmed
                decisions.publish(runtime, CONSOLIDATE, snapshot, plan)
    explanations.publish(runtime, snapshot, plan, shadow.removals(runtime, snapshot))
    metrics.report(runtime, snapshot)
    if not runtime.settings.shadow:
        kube_events.blocked(runtime, snapshot, plan)
        pool_status.write(runtime, snapshot)


def _meet_live_window(runtime: Runtime) -> None:
    """The stack's schedules know only the files' budgets. Windows open and close on the minute, and ticks need not."""
    cluster, now = runtime.config.cluster, runtime.clock.now()
    edge = now - now % 60 + 60
    pools = live_pools.stored(runtime).pools.values() if cluster.live_pools else ()
    budgets = (budget for entry in pools if entry.good for budget in entry.good.budgets)
    changes = any(is_open(each, now, cluster.time_zone) != is_open(each, edge, cluster.time_zone) for each in budgets)
    if changes and edge < runtime.ends_at - _LEASE_PAUSE_SECONDS:
        runtime.clock.sleep(edge - now)
        runtime.publish({events.BUDGET_WINDOW: {}})


def _confirm(runtime: Runtime, found: Plan) -> tuple[Snapshot, Plan] | None:
    """A second pass, under the lease, for what the search has found."""
    one_pass = partial(_one_pass, shortlist={removal.node for removal in found.remove})
    for _ in range(_LEASE_ATTEMPTS):
        if outcome := run_under_lease(runtime, CONSOLIDATE, one_pass):
            return outcome[0], explanations.with_reasons_of(found, outcome[1])
        runtime.clock.sleep(_LEASE_PAUSE_SECONDS)
    return None


def _one_pass(runtime: Runtime, lease: Lease, shortlist: Collection[str]) -> tuple[Snapshot, Plan]:
    snapshot = observe(runtime, lease, for_removals=True)
    if runtime.settings.shadow:
        return snapshot, Plan()
    if not shortlist:  # a confirming pass follows one that has just done this
        collect(runtime, lease, snapshot)
        launch_templates.clean_up(runtime, lease, snapshot)
        repair.start_repairs(runtime, lease, snapshot)
        resync.resync(runtime, lease, with_fresh_state(runtime, snapshot))
        snapshot = with_fresh_state(runtime, snapshot)
    snapshot, plan = commands.reviewed(runtime, lease, snapshot, partial(planner.plan, shortlist=shortlist))
    for command in plan.commands:
        commands.start(runtime, lease, snapshot, command)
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
