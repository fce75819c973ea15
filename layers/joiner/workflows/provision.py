"""The provision workflow: register the nodes that are joining, then plan and launch for the pods that still need one.

An invocation makes one or more passes. Each pass holds the lease, and goes observe, register, plan, revalidate, launch.
With `placement: bind`, it then binds pods.
"""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from joiner.model import events, late_labels
from joiner.model.records.base import Record
from joiner.model.records.disruptions import Disruption
from joiner.model.snapshot import Snapshot
from joiner.planning import backoff, planner, standby
from joiner.planning.nodeclaim import top_ups
from joiner.state.lease import Lease
from joiner.workflows import shadow
from joiner.workflows.disruption import drain, revalidation
from joiner.workflows.housekeeping.garbage_collection import rebuild_claims
from joiner.workflows.nodeclaim import binding, gangs, launch, registration, starts, uncreated_pods
from joiner.workflows.nodeclaim.refusals import Refusals
from joiner.workflows.nodeclaim.waits import PassResult, Waits
from joiner.workflows.observe.snapshot import UserData, observe, with_fresh_nodes, with_fresh_state, with_own_writes
from joiner.workflows.reporting.provisioning import ProvisionReport
from joiner.workflows.runtime.leased_pass import PROVISION, run_under_lease
from joiner.workflows.runtime.runtime import Runtime

_PLANNING_SECONDS = 30  # for all the plans of one pass


def run(runtime: Runtime) -> None:
    """Makes passes until nothing is left that is worth a short wait, and then reports on the pending pods."""
    if runtime.is_every_write_paused():
        return
    waits = Waits(runtime)
    report = ProvisionReport(runtime)
    while True:
        result = run_under_lease(runtime, PROVISION, partial(_one_pass, waits=waits, report=report))
        if waits.wait_for_batch():
            continue
        report.publish_launches()
        if (seconds := waits.until_next_pass(result)) is None:
            break
        runtime.clock.sleep(seconds)

    if (final := waits.final_result) is None:
        return
    report.explain_pods(final.snapshot, shadow.with_launches(runtime, final.snapshot, final.plan))
    if not runtime.settings.shadow:
        _continue_disruptions(runtime, final.snapshot)


def _one_pass(runtime: Runtime, lease: Lease, waits: Waits, report: ProvisionReport) -> PassResult:
    """Observes, registers the nodes that have joined, plans and launches."""
    snapshot, user_data, _ = observe(runtime, lease, may_use_cache=True)
    if runtime.settings.shadow:  # no pool may launch, so this plan only finds the pods that fit already
        result = PassResult(snapshot, planner.plan_launches(snapshot))
    else:
        snapshot = _register(runtime, lease, snapshot, waits)
        result = _plan_and_launch(runtime, lease, snapshot, user_data, waits, report)
        gangs.update_holds(runtime, lease, result.snapshot, result.plan)
        gangs.answer_requests(runtime, lease, result.snapshot, result.plan)
        waits.come_back_at(*binding.bind_pods(runtime, lease, result.snapshot, result.plan))
    report.measure_pending_pods(snapshot, result.plan)
    return result


def _register(runtime: Runtime, lease: Lease, snapshot: Snapshot, waits: Waits) -> Snapshot:
    """Takes every existing NodeClaim as far towards `ready` as it can go, and returns the snapshot as it then is."""
    if not snapshot.state.rebuilt_markers:  # without their NodeClaims, running nodes would count against no limit
        rebuild_claims(runtime, lease, snapshot)
        snapshot = with_fresh_state(runtime, snapshot)
    binding.open_nodes(runtime, lease, snapshot)
    _store_observations(lease, snapshot.state.seen_labels, late_labels.records_to_keep(snapshot))
    _store_observations(lease, snapshot.state.seen_resources, snapshot.resources_to_remember())
    if snapshot.devices.to_remember is not None:
        _store_observations(lease, snapshot.state.seen_devices, snapshot.devices.to_remember)
    launch.resend_unanswered(runtime, lease, snapshot)
    if starts.resend_unanswered(runtime, lease, snapshot):
        snapshot = with_own_writes(runtime, snapshot)
    snapshot, barrier_ends_at = registration.advance_claims(runtime, lease, snapshot)
    snapshot = with_own_writes(runtime, snapshot)
    waits.come_back_at(barrier_ends_at)
    return snapshot


def _store_observations(lease: Lease, records: Iterable[Record], to_keep: Iterable[Record]) -> None:
    """Brings the table's records of one kind up to date. A pass in which they have not changed writes nothing."""
    stored = {record.id: record for record in records}
    for record in to_keep:
        earlier = stored.pop(record.id, None)
        update = replace(record, revision=earlier.revision) if earlier else record
        if update != earlier:
            lease.commit([update])
    for outdated in stored.values():
        lease.commit(delete=[outdated])


def _plan_and_launch(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, user_data: UserData, waits: Waits, report: ProvisionReport
) -> PassResult:
    """Plans, revalidates the disruptions under way, and launches.

    It plans again whenever EC2 refuses a launch, so that one pass goes from reserved to spot, to on-demand and to the
    next pool. It also plans again after giving back a gang's nodes or starting standby nodes, and if the pods are only
    the first of a scale-up.
    """
    refusals = Refusals()
    is_expired = runtime.deadline_in(_PLANNING_SECONDS)
    has_sought_uncreated = False
    while refusals.may_plan_again:
        with lease.kept_alive():
            plan = planner.plan_launches(snapshot, avoid=refusals.to_avoid, is_expired=is_expired)
        needs_new_plan = revalidation.revalidate_disruptions(runtime, lease, snapshot, plan)
        if needs_new_plan or gangs.release_unneeded(runtime, lease, snapshot, plan):
            snapshot = with_fresh_nodes(runtime, snapshot)
            continue

        nodes, awaits_scheduler = top_ups.launches_due(snapshot, plan)
        with lease.kept_alive():
            standby_claims = standby.to_start(snapshot, nodes, is_expired)
        if standby_claims:  # at once, as further pods of a burst can fill what room they have
            starts.start(runtime, lease, snapshot, standby_claims)
            snapshot = with_fresh_state(runtime, snapshot)
            continue
        if nodes and not has_sought_uncreated:
            has_sought_uncreated = True
            if uncreated := uncreated_pods.find(runtime, snapshot, nodes):
                snapshot = replace(snapshot, pods=(*snapshot.pods, *uncreated))
                continue

        result = PassResult(*uncreated_pods.left_out(snapshot, plan), awaits_scheduler)
        if nodes:
            is_retry = refusals.refused_plans > 0  # for the same pods, which have been batched and reported already
            if not is_retry and not waits.batcher.allows(snapshot, nodes):
                break
            report.note_launch(snapshot, plan, nodes, is_retry)
        for record in backoff.before_launching(snapshot, nodes):
            lease.commit([record])
        refused = launch.start(runtime, lease, snapshot, launch.batched(nodes), user_data)
        if not refused:
            break
        refusals.add(refused)
        snapshot = with_fresh_state(runtime, snapshot)
    return result


def _continue_disruptions(runtime: Runtime, snapshot: Snapshot) -> None:
    """Wakes consolidate if a drain's replacements have become ready, and removes the nodes that served no pod."""
    disruptions = snapshot.state.disruptions
    # Read again, as the pass updated these records after it had taken the snapshot.
    reread = (runtime.table.get(Disruption, disruption.id) for disruption in disruptions if disruption.awaits_room)
    if any(disruption and not disruption.awaits_room for disruption in reread):
        runtime.publish({events.CONSOLIDATE_REQUESTED: {}})
    drain.advance(runtime, [disruption for disruption in disruptions if disruption.reason.rules.failed_launch])
