"""Carrying out a plan's moves, and keeping those under way in step with later plans."""

import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from joiner.model import events
from joiner.model.plan import Command, Plan, Removal
from joiner.model.records import disruptions
from joiner.model.records.base import Record
from joiner.model.records.disruptions import Disruption, RemovedNode
from joiner.model.records.node_claims import NodeClaim
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.revalidation import Cancellation, revalidate
from joiner.state.lease import Lease
from joiner.state.table import StaleError
from joiner.workflows.disruption import drain
from joiner.workflows.nodeclaim import launch
from joiner.workflows.observe.snapshot import with_fresh_state
from joiner.workflows.runtime.runtime import Runtime


def start(runtime: Runtime, lease: Lease, snapshot: Snapshot, command: Command) -> None:
    """The removals are recorded first, so that their replacements never count against a limit beside them."""
    claims, now = {claim.id: claim for claim in snapshot.state.claims}, runtime.clock.now()
    batches = launch.batched(command.plan.launch)
    sources = {claim: {pod.node for pod in node.pods} for batch in batches for claim, node in batch.by_claim.items()}
    for removal in command.remove:
        # The scheduler spreads pods over all the room there is, so a tight repacking has to wait for all of it.
        needed = tuple(
            claim for claim, nodes in sources.items() if command.saving or removal.node in (nodes or [removal.node])
        )
        disruption = _disruption(snapshot, claims[removal.claim], removal, needed, now)
        records: list[Record] = [disruption, *_departure(snapshot, claims[removal.claim], disruption, command)]
        try:
            lease.commit(records)
        except StaleError:  # the record of its last, abandoned removal is still there
            if batches:
                return
        else:
            runtime.telemetry.info("Removal planned", node=removal.node, reason=removal.reason, why=removal.detail)
    if launch.start(runtime, lease, snapshot, batches):
        runtime.publish({events.PROVISION_REQUESTED: {}})


def reviewed(
    runtime: Runtime, lease: Lease, snapshot: Snapshot, make_plan: Callable[[Snapshot], Plan]
) -> tuple[Snapshot, Plan]:
    """A plan that the removals under way agree with. A node whose removal is called off takes pods again at once."""
    while True:
        with lease.kept_alive():
            plan = make_plan(snapshot)
        changes = list(revalidate(snapshot, plan))
        call_offs = [each for each in changes if isinstance(each, Cancellation)]
        if not call_offs:
            break
        for each in call_offs:
            lease.renew_if_due()
            with contextlib.suppress(StaleError):  # it has just taken a step, and is judged again
                drain.cancel(runtime, each.disruption, each.why, each.backs_off)
        drain.take_steps(runtime, [each.disruption for each in call_offs])
        snapshot = replace(with_fresh_state(runtime, snapshot), nodes=tuple(runtime.kube.nodes()))
    for change in changes:
        assert isinstance(change, Disruption)
        _update(runtime, lease, change)
    return snapshot, plan


def _update(runtime: Runtime, lease: Lease, change: Disruption) -> None:
    """A drain's own steps change the record too, but never these two fields."""
    while (current := runtime.table.get(Disruption, change.id)) and current.is_under_way:
        with contextlib.suppress(StaleError):
            lease.commit([replace(current, replacements=change.replacements, awaits_room=change.awaits_room)])
            return


def _disruption(
    snapshot: Snapshot, claim: NodeClaim, removal: Removal, needed: tuple[str, ...], now: float
) -> Disruption:
    pods = (
        (removal.evicts or snapshot.pods_on(snapshot.node_of(claim)))
        if removal.reason.rules.watches_evicted_pods
        else []
    )
    rules = removal.reason.rules
    status = snapshot.pool_statuses[claim.pool]
    drain = None if rules.respects_pdbs else status.must_drain
    return replace(
        disruptions.begin(removal.reason, disruptions.target_of(claim, removal.node), now),
        detail=removal.detail,
        replacements=needed,
        awaits_room=bool(needed) and not removal.forceful,
        forceful=removal.forceful,
        grace_seconds=status.termination_grace_period if rules.uses_grace_period and not removal.evicts else None,
        pdb_timeout_seconds=drain.pdb_timeout_seconds if drain else None,
        evicts=tuple(pod.uid for pod in removal.evicts),
        workloads=tuple(sorted({pod.workload for pod in pods if pod.returns_after_eviction})),
    )


def _departure(snapshot: Snapshot, claim: NodeClaim, disruption: Disruption, command: Command) -> list[RemovedNode]:
    if not (
        command.saving or (disruption.reason.rules.needs_empty and snapshot.node_templates[claim.pool].pool.is_adaptive)
    ):
        return []
    now = disruption.started_at
    headroom = {pod.workload for pod in command.plan.placeholders}
    return [
        RemovedNode(
            id=f"{claim.instance_id}/{now:.3f}",
            pool=claim.pool,
            capacity=claim.limit_usage,
            idle_since=claim.empty_since or claim.quiet_since or now,
            left_at=now,
            workloads=(*disruption.workloads, *sorted(headroom)),
            saving=command.saving or 0,
        )
    ]
