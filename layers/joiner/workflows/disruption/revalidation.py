"""Keeping the disruptions under way in step with each new plan, whether provision or consolidate made the plan."""

import contextlib

from msgspec.structs import replace

from joiner.model.plan import Plan
from joiner.model.records.disruptions import Disruption
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.revalidation import Cancellation, revalidate
from joiner.state.lease import Lease
from joiner.state.table import StaleError
from joiner.workflows.disruption import drain
from joiner.workflows.disruption.cancellation import cancel, record_failed_savings
from joiner.workflows.runtime.runtime import Runtime


def revalidate_disruptions(runtime: Runtime, lease: Lease, snapshot: Snapshot, plan: Plan) -> bool:
    """Cancels the disruptions that the plan rules out, or else updates what each disruption waits for.

    Returns whether the caller must plan again, with fresh nodes and records. That is so after a cancellation, as the
    node is untainted and takes pods again at once.
    """
    changes = list(revalidate(snapshot, plan))
    cancellations = [change for change in changes if isinstance(change, Cancellation)]
    if cancellations:
        _cancel_and_untaint(runtime, lease, cancellations)
        return True
    for updated in changes:
        assert isinstance(updated, Disruption)
        _store_replacements(runtime, lease, updated)
    return False


def _cancel_and_untaint(runtime: Runtime, lease: Lease, cancellations: list[Cancellation]) -> None:
    cancelled: dict[str, Disruption] = {}
    for cancellation in cancellations:
        if cancellation.disruption.id in cancelled:  # with the rest of its command
            continue
        lease.renew_if_due()
        cancelled[cancellation.disruption.id] = cancellation.disruption
        with contextlib.suppress(StaleError):  # the drain has just taken a step, so the next plan judges it again
            disruptions = cancel(runtime, cancellation.disruption, cancellation.why, cancellation.backs_off)
            cancelled |= {disruption.id: disruption for disruption in disruptions}
            record_failed_savings(runtime.table, cancellation.failed_savings)
    drain.take_steps(runtime, cancelled.values())


def _store_replacements(runtime: Runtime, lease: Lease, updated: Disruption) -> None:
    """Stores what the plan says of a disruption's pods: their replacements, and whether they have a node.

    Drain steps change the record too, but never these fields, so a conflict is settled by reading it again.
    """
    while True:
        current = runtime.table.get(Disruption, updated.id)
        if current is None or not current.is_under_way:
            return
        with contextlib.suppress(StaleError):
            current = replace(current, replacements=updated.replacements, awaits_room=updated.awaits_room)
            lease.commit([replace(current, unschedulable_workloads=updated.unschedulable_workloads)])
            return
