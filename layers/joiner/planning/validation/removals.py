"""Validates that a plan removes no node that it should not. Each command's own plan is validated as it is made."""

from collections.abc import Iterator

from joiner.model.k8s.nodes import Node
from joiner.model.plan import Command, Plan, Removal
from joiner.model.pool_status import PoolStatus
from joiner.model.records.disruptions import stays_for_now
from joiner.model.snapshot import Snapshot
from joiner.planning.validation.launches import PlanRejectedError


def validate_removals(snapshot: Snapshot, plan: Plan) -> Plan:
    """Returns the plan if its removals are safe, and raises PlanRejectedError if they are not."""
    if fault := next(_faults(snapshot, plan), None):
        raise PlanRejectedError(fault)
    return plan


def _faults(snapshot: Snapshot, plan: Plan) -> Iterator[str]:
    names = [removal.node for command in plan.commands for removal in command.remove]
    if len(set(names)) < len(names):
        yield "a node is removed twice"

    claims = {claim.id: claim for claim in snapshot.state.claims}
    receiving_pods = {placement.node for placement in plan.place}
    receiving_pods |= {placement.node for command in plan.commands for placement in command.plan.place}
    for command in plan.commands:
        for removal in command.remove:
            claim = claims.get(removal.claim)
            node = snapshot.node_of(claim) if claim else None
            if claim is None or node is None or node.name != removal.node or node.instance_id in snapshot.leaving:
                yield f"{removal.node} is not Joiner's to remove"
            elif not snapshot.pool_statuses[claim.pool].may_disrupt:
                yield f"{removal.node} is in a pool that is left alone"
            elif node.name in receiving_pods or (node.protected_by and not removal.forceful):
                yield f"{removal.node} is protected, or is about to receive pods"
            elif not removal.forceful:
                yield from _pod_faults(snapshot, command, removal, node, snapshot.pool_statuses[claim.pool])


def _pod_faults(snapshot: Snapshot, command: Command, removal: Removal, node: Node, pool: PoolStatus) -> Iterator[str]:
    """Checks that every pod may be evicted, and that the command has a place for it."""
    rules = removal.reason.rules
    placed = {pod.key for new_node in command.plan.launch for pod in new_node.pods}
    placed |= {pod.key for placement in command.plan.place for pod in placement.pods}
    grace_period = pool.termination_grace_period
    may_evict_protected = rules.bounded_by_grace_period and grace_period is not None

    for pod in removal.pods_to_evict or snapshot.pods_on(node):
        is_workload = pod.is_active_workload(snapshot.now)
        needs_place = is_workload and pod.returns_after_eviction and not rules.ignores_unschedulable
        if rules.needs_empty and is_workload:
            yield f"{removal.node} is not empty"
        elif (pod.is_protected(snapshot.now) or pod.is_irreplaceable) and not may_evict_protected:
            yield f"{pod.key} must not be evicted"
        elif needs_place and pod.key not in placed and not stays_for_now(pod, snapshot.now, grace_period):
            yield f"{pod.key} would have nowhere to go"
