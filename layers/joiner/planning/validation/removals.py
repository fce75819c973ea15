"""Verifies that a plan removes no node that it should not. Each move's own plan is checked as it is made."""

from collections.abc import Iterator

from joiner.model.plan import Command, Plan, Removal
from joiner.model.records.node_claims import NodeClaim
from joiner.model.snapshot import Snapshot
from joiner.planning.validation.launches import PlanRejectedError


def validate_removals(snapshot: Snapshot, plan: Plan) -> Plan:
    if fault := next(_faults(snapshot, plan), None):
        raise PlanRejectedError(fault)
    return plan


def _faults(snapshot: Snapshot, plan: Plan) -> Iterator[str]:
    claims = {claim.id: claim for claim in snapshot.state.claims}
    receiving = {
        placement.node for each in (plan, *(command.plan for command in plan.commands)) for placement in each.place
    }
    if len({removal.node for removal in (*plan.remove, *plan.evict)}) < len(plan.remove) + len(plan.evict):
        yield "a node is removed twice"
    for command, removal in ((each, removal) for each in plan.commands for removal in each.remove):
        node = snapshot.node_of(claims[removal.claim]) if removal.claim in claims else None
        if node is None or node.name != removal.node or node.instance_id in snapshot.leaving:
            yield f"{removal.node} is not Joiner's to remove"
        elif not snapshot.pool_statuses[claims[removal.claim].pool].may_disrupt:
            yield f"{removal.node} is in a pool that is left alone"
        elif node.name in receiving or (node.protected_by and not removal.forceful):
            yield f"{removal.node} is protected, or is about to receive pods"
        elif not removal.forceful:
            yield from _pods(snapshot, command, removal, claims[removal.claim])


def _pods(snapshot: Snapshot, command: Command, removal: Removal, claim: NodeClaim) -> Iterator[str]:
    homes = (*(node.pods for node in command.plan.launch), *(placement.pods for placement in command.plan.place))
    housed = {pod.key for pods in homes for pod in pods}
    may_force = (
        snapshot.pool_statuses[claim.pool].termination_grace_period is not None
        and removal.reason.rules.bounded_by_grace_period
    )
    for pod in removal.evicts or snapshot.pods_on(snapshot.node_of(claim)):
        if removal.reason.rules.needs_empty and pod.holds_node(snapshot.now):
            yield f"{removal.node} is not empty"
        elif (pod.is_protected(snapshot.now) or pod.is_irreplaceable) and not may_force:
            yield f"{pod.key} must not be evicted"
        elif pod.returns_after_eviction and pod.holds_node(snapshot.now) and pod.key not in housed:
            yield from () if removal.reason.rules.ignores_unschedulable else [f"{pod.key} would have nowhere to go"]
