"""Starting a disruption command: record a disruption for each node that leaves, then launch the replacements."""

import uuid
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from joiner.model import events
from joiner.model.plan import Command, NewNode, Removal
from joiner.model.records import disruptions
from joiner.model.records.base import Record
from joiner.model.records.disruptions import Disruption, RemovedNode
from joiner.model.records.node_claims import NodeClaim
from joiner.model.snapshot import Snapshot
from joiner.state.lease import Lease
from joiner.state.table import StaleError
from joiner.workflows.nodeclaim import launch
from joiner.workflows.observe.snapshot import UserData
from joiner.workflows.runtime.runtime import Runtime


def start(runtime: Runtime, lease: Lease, snapshot: Snapshot, commands: Iterable[Command], user_data: UserData) -> None:
    """Records the commands' disruptions, and launches their replacements. Wakes provision if EC2 refuses a launch.

    The disruptions come first, so that a node and its replacement never count against a limit together.
    """
    batches = [batch for command in commands for batch in _record(runtime, lease, snapshot, command)]
    refused = launch.start(runtime, lease, snapshot, batches, user_data)
    if refused:
        runtime.publish({events.PROVISION_REQUESTED: {}})


def _record(runtime: Runtime, lease: Lease, snapshot: Snapshot, command: Command) -> list[launch.Batch]:
    """Stores a disruption for each node that the command removes. Returns the replacements to launch."""
    batches = launch.batched(command.plan.launch, command.remove[0].reason)
    replacements = {claim_id: node for batch in batches for claim_id, node in batch.by_claim.items()}
    for removal, records in records_of(snapshot, command, uuid.uuid4().hex, replacements, runtime.clock.now()):
        try:
            lease.commit(records)
        except StaleError:  # the record of the node's last, cancelled disruption is still there
            if batches:
                return []
        else:
            runtime.telemetry.info("Removal planned", node=removal.node, reason=removal.reason, why=removal.detail)
    return batches


def records_of(
    snapshot: Snapshot, command: Command, command_id: str, replacements: Mapping[str, NewNode], now: float
) -> Iterator[tuple[Removal, list[Record]]]:
    """Yields each of the command's removals with the records to store for it. `replacements` is by NodeClaim id."""
    claims = {claim.id: claim for claim in snapshot.state.claims}
    source_nodes = {claim_id: {pod.node for pod in node.pods} for claim_id, node in replacements.items()}
    for removal in command.remove:
        claim = claims[removal.claim]
        disruption = _new_disruption(snapshot, claim, removal, _replacements_for(removal, command, source_nodes), now)
        if removal.reason.rules.needs_exact_replacement:
            destinations = _destinations_for(removal, command)
            disruption = replace(disruption, command=command_id, destinations=destinations, saving=command.saving or 0)
        records: list[Record] = [disruption]
        if removed_node := _removed_node_record(snapshot, claim, disruption, command):
            records.append(removed_node)
        yield removal, records


def _replacements_for(removal: Removal, command: Command, source_nodes: dict[str, set[str]]) -> tuple[str, ...]:
    """Returns the ids of the new NodeClaims that must be ready before this node is drained.

    `source_nodes` gives, for each new NodeClaim, the nodes that its pods come from. Every node waits for a replacement
    that has no pods.
    """
    if command.saving:
        # kube-scheduler spreads pods over all the room there is, so a tight repacking has to wait for all of its nodes.
        return tuple(source_nodes)
    return tuple(claim_id for claim_id, sources in source_nodes.items() if not sources or removal.node in sources)


def _destinations_for(removal: Removal, command: Command) -> tuple[str, ...]:
    """Returns the names of the existing nodes on which the command places pods of this node."""
    placements = command.plan.place
    return tuple(placement.node for placement in placements if any(pod.node == removal.node for pod in placement.pods))


def _new_disruption(
    snapshot: Snapshot, claim: NodeClaim, removal: Removal, replacements: tuple[str, ...], now: float
) -> Disruption:
    rules = removal.reason.rules
    status = snapshot.pool_statuses[claim.pool]

    evicted_pods = removal.pods_to_evict or snapshot.pods_on(snapshot.node_of(claim))
    watched_workloads = set()
    if rules.watches_evicted_pods:
        watched_workloads = {pod.workload for pod in evicted_pods if pod.returns_after_eviction}
    grace_seconds = None
    if rules.uses_grace_period and not removal.pods_to_evict:
        grace_seconds = status.termination_grace_period
    pdb_timeout_seconds = None
    if status.must_drain and not rules.respects_pdbs:
        pdb_timeout_seconds = status.must_drain.pdb_timeout_seconds

    return replace(
        disruptions.begin(removal.reason, disruptions.target_of(claim, removal.node), now).with_pods(evicted_pods),
        detail=removal.detail,
        replacements=replacements,
        awaits_room=bool(replacements) and not removal.forceful,
        forceful=removal.forceful,
        grace_seconds=grace_seconds,
        pdb_timeout_seconds=pdb_timeout_seconds,
        pod_uids_to_evict=tuple(pod.uid for pod in removal.pods_to_evict),
        workloads=tuple(sorted(watched_workloads)),
    )


def _removed_node_record(
    snapshot: Snapshot, claim: NodeClaim, disruption: Disruption, command: Command
) -> RemovedNode | None:
    """Returns the record by which a later launch can tell that it undoes this removal.

    Only a consolidation needs such a record, and an empty node of a pool whose consolidateAfter is adaptive.
    """
    is_empty = disruption.reason.rules.needs_empty
    needs_record = command.saving or (is_empty and snapshot.node_templates[claim.pool].pool.is_adaptive)
    if not needs_record:
        return None
    now = disruption.started_at
    headroom_workloads = {pod.workload for pod in command.plan.planned_pods if pod.is_headroom}
    return RemovedNode(
        id=f"{claim.instance_id}/{now:.3f}",
        pool=claim.pool,
        capacity=claim.limit_usage,
        idle_since=claim.empty_since or claim.quiet_since or now,
        left_at=now,
        workloads=(*disruption.workloads, *sorted(headroom_workloads)),
        saving=command.saving or 0,
    )
