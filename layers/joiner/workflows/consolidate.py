"""The consolidate workflow: decide which nodes leave, carry on with every disruption, and keep the catalogue fresh.

Deciding takes up to three steps:

1. A pass under the lease does the housekeeping, and starts the disruptions that need no search.
2. The search for a consolidation runs outside the lease, so that it delays no launch.
3. A second pass under the lease observes again, and starts the consolidation if that still holds.
"""

from collections.abc import Collection
from functools import partial

from joiner.aws.clients import AwsError
from joiner.model import events
from joiner.model.plan import Plan
from joiner.model.records.disruptions import Disruption
from joiner.model.records.pauses import UNINSTALL
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.state.lease import Lease
from joiner.workflows import shadow
from joiner.workflows.disruption import budget_windows, commands, consolidation_search, drain, repair, revalidation
from joiner.workflows.disruption.release import release_nodes
from joiner.workflows.housekeeping import deletion_costs, garbage_collection, resync, standby
from joiner.workflows.nodeclaim import launch_templates
from joiner.workflows.observe import catalog
from joiner.workflows.observe.snapshot import UserData, observe, with_fresh_nodes, with_fresh_state, with_own_writes
from joiner.workflows.reporting import (
    decisions,
    explanations,
    karpenter_series,
    kube_events,
    metrics,
    pool_status,
    set_aside,
)
from joiner.workflows.reporting.explanations import PlannedSnapshot
from joiner.workflows.runtime.leased_pass import CONSOLIDATE, run_under_lease
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

# How the confirming pass waits for the lease, which provision may have taken during the search.
_LEASE_ATTEMPTS = 5
_LEASE_RETRY_SECONDS = 2


def run(runtime: Runtime, on_tick: bool) -> None:
    """Starts the disruptions that are due, and then takes every disruption's next steps."""
    may_act = not runtime.settings.shadow
    pauses = runtime.table.pauses()
    runtime.telemetry.gauge(Metric.PAUSES, len(pauses.active(runtime.clock.now())))
    if UNINSTALL in pauses.scopes:
        if may_act:
            release_nodes(runtime)
        explanations.publish_released(runtime)
    if pauses.stops_every_write(runtime.clock.now()):
        return
    if may_act and pauses.active(runtime.clock.now()):
        # A pause cancels drains. They go first, as a large cluster's pass takes a while.
        drain.take_steps(runtime, runtime.table.find(Disruption))
    try:
        if on_tick:
            _refresh_catalog(runtime)
        if decided := _decide(runtime):
            _report(runtime, decided.snapshot, decided.plan)
            if may_act:
                deletion_costs.write(runtime, decided.snapshot)
    finally:
        if may_act:  # however the pass ended: a drain must not stall because provision has the lease, or S3 is down
            disruptions = runtime.table.find(Disruption)
            metrics.report_overdue(runtime, disruptions)
            drain.advance(runtime, disruptions)
    if on_tick and may_act:
        budget_windows.wake_at_next_change(runtime)


def _decide(runtime: Runtime) -> PlannedSnapshot | None:
    """Takes the three steps, and returns the last plan. Returns None if the first pass did not get the lease."""
    first_pass = run_under_lease(runtime, CONSOLIDATE, partial(_one_pass, shortlist=()))
    if first_pass is None:
        return None
    snapshot, quick_plan = first_pass
    if not consolidation_search.is_worthwhile(quick_plan):
        return first_pass

    search_key = consolidation_search.cache_key(snapshot, quick_plan)
    if quick_plan.commands:
        snapshot = with_fresh_state(runtime, snapshot)
    searched_plan = consolidation_search.run(runtime, snapshot, search_key)

    if searched_plan.remove:
        consolidation_search.forget(runtime, search_key)
        if confirmed := _confirm(runtime, searched_plan):
            return confirmed
    return PlannedSnapshot(snapshot, searched_plan)


def _confirm(runtime: Runtime, searched_plan: Plan) -> PlannedSnapshot | None:
    """Makes a pass that tries only the nodes which the search would remove. Returns None if the lease stays held."""
    confirming_pass = partial(_one_pass, shortlist={removal.node for removal in searched_plan.remove})
    for _ in range(_LEASE_ATTEMPTS):
        if confirmed := run_under_lease(runtime, CONSOLIDATE, confirming_pass):
            return PlannedSnapshot(confirmed.snapshot, explanations.with_blockers_from(searched_plan, confirmed.plan))
        runtime.clock.sleep(_LEASE_RETRY_SECONDS)
    return None


def _one_pass(runtime: Runtime, lease: Lease, shortlist: Collection[str]) -> PlannedSnapshot:
    """Observes, does the housekeeping, plans, revalidates, and starts the plan's commands.

    Only the nodes on `shortlist` are tried for consolidation. No node is disrupted on a plan from cached pods.
    """
    snapshot, user_data, is_from_cache = observe(runtime, lease, for_removals=True, may_use_cache=not shortlist)
    if runtime.settings.shadow:
        return PlannedSnapshot(snapshot, Plan())
    if not shortlist:  # a confirming pass follows a pass that has just done the housekeeping
        snapshot = _keep_house(runtime, lease, snapshot, user_data)

    while True:
        with lease.kept_alive():
            plan = planner.plan(snapshot, shortlist=shortlist)
        if is_from_cache and (plan.commands or snapshot.state.disruptions):
            snapshot, user_data, is_from_cache = observe(runtime, lease, for_removals=True)
            continue
        needs_new_plan = revalidation.revalidate_disruptions(runtime, lease, snapshot, plan)
        if not needs_new_plan:
            break
        snapshot = with_fresh_nodes(runtime, snapshot)

    with lease.kept_alive():  # before acting, so that a crash leaves no removal without its decision
        decisions.publish(runtime, CONSOLIDATE, snapshot, plan)
    commands.start(runtime, lease, snapshot, plan.commands, user_data)
    # A pod that is still bound and needs a new node is on a node that was deleted, or whose instance has stopped.
    if any(pod.node for node in plan.launch for pod in node.pods):
        runtime.publish({events.PROVISION_REQUESTED: {}})
    return PlannedSnapshot(snapshot, plan)


def _keep_house(runtime: Runtime, lease: Lease, snapshot: Snapshot, user_data: UserData) -> Snapshot:
    """Brings the records up to date with EC2 and the cluster, and returns the snapshot with the new records."""
    owned_instances = garbage_collection.collect(runtime, lease, snapshot)
    launch_templates.clean_up(runtime, lease, snapshot)
    repair.start_repairs(runtime, lease, snapshot)
    resync.resync(runtime, lease, with_own_writes(runtime, snapshot))
    standby.advance(runtime, lease, with_own_writes(runtime, snapshot), owned_instances)
    standby.refill(runtime, lease, with_own_writes(runtime, snapshot), user_data)
    return with_own_writes(runtime, snapshot)


def _refresh_catalog(runtime: Runtime) -> None:
    try:
        catalog.refresh(runtime)
    except AwsError as error:
        runtime.telemetry.warning("Catalogue refresh failed", error=str(error))
        runtime.telemetry.count(Metric.CATALOG_REFRESH_FAILURES)


def _report(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> None:
    explanations.publish_nodes(runtime, snapshot, plan, shadow.plan_removals(runtime, snapshot))
    metrics.report_nodes(runtime, snapshot)
    karpenter_series.save_gauges(runtime, snapshot, plan)
    set_aside.report(runtime, snapshot, plan)
    if not runtime.settings.shadow:
        kube_events.announce_nodes(runtime, snapshot, plan)
        pool_status.write(runtime, snapshot)
