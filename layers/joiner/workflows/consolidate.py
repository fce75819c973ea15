"""The consolidate workflow: remove empty nodes, carry on with every disruption, and keep the catalogue fresh."""

import contextlib

from msgspec.structs import replace

from joiner.model import disruptions
from joiner.model.disruptions import Disruption
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.planning.emptiness import empty_since
from joiner.state.lease import Lease
from joiner.state.table import StaleError
from joiner.workflows import catalog, drain, launch_templates
from joiner.workflows.observe import observe, with_fresh_state
from joiner.workflows.runtime import Runtime
from joiner.workflows.sweep import sweep
from joiner.workflows.telemetry import Metric
from joiner.workflows.turn import CONSOLIDATE, take_turn

_OVERDUE_SECONDS = 600  # past a forced deadline, which leaves EC2 time to shut the instance down


def run(runtime: Runtime, on_tick: bool) -> None:
    if on_tick:
        catalog.refresh(runtime)
    take_turn(runtime, CONSOLIDATE, _one_pass)
    if not runtime.settings.shadow:
        # With or without the lease: a drain must not stall because provision is busy.
        under_way = runtime.table.read().disruptions
        _report_overdue(runtime, under_way)
        drain.advance(runtime, under_way)


def _one_pass(runtime: Runtime, lease: Lease) -> None:
    snapshot = observe(runtime, lease)
    if not runtime.settings.shadow:
        sweep(runtime, lease, snapshot)
        launch_templates.clean_up(runtime, lease, snapshot)
        _time_emptiness(lease, snapshot)
        snapshot = with_fresh_state(runtime, snapshot)
    claims = {claim.id: claim for claim in snapshot.state.claims}
    with lease.kept_alive():
        plan = planner.plan(snapshot)
    for removal in plan.remove:
        runtime.telemetry.info("Removal planned", node=removal.node, reason=removal.reason)
        if not runtime.settings.shadow:
            target = disruptions.target_of(claims[removal.claim], removal.node)
            with contextlib.suppress(StaleError):  # the record of its last, abandoned removal is still there
                lease.commit([disruptions.begin(removal.reason, target, runtime.clock.now())])


def _time_emptiness(lease: Lease, snapshot: Snapshot) -> None:
    for claim in snapshot.state.claims:
        if (since := empty_since(snapshot, claim)) != claim.empty_since:
            with contextlib.suppress(StaleError):  # its instance has just been ended
                lease.commit([replace(claim, empty_since=since)])


def _report_overdue(runtime: Runtime, under_way: tuple[Disruption, ...]) -> None:
    for disruption in under_way:
        if runtime.clock.now() > disruption.deadline + _OVERDUE_SECONDS * disruption.reason.forced:
            runtime.telemetry.warning("Disruption overdue", disruption=disruption.id, phase=disruption.phase)
            runtime.telemetry.count(Metric.OVERDUE)
