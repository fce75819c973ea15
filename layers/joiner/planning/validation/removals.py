"""Validates that a plan removes no node that it should not, and that each command has a sound plan for its pods."""

from collections import Counter
from collections.abc import Iterator

from joiner.model.k8s.nodes import Node
from joiner.model.plan import Command, Plan, Removal
from joiner.model.pool_status import PoolStatus
from joiner.model.records.disruptions import stays_for_now
from joiner.model.scenario import Scenario
from joiner.model.snapshot import Snapshot
from joiner.planning.validation.launches import PlanRejectedError, find_faults


class RemovalRejectedError(PlanRejectedError):
    """The removal of some nodes breaks a rule. `faults` has a broken rule for each, by node name."""

    def __init__(self, faults: dict[str, str]) -> None:
        super().__init__(next(iter(faults.values())))
        self.faults = faults


def validate_command(scenario: Scenario, command: Command) -> Command:
    """Returns the command if its plan for the evicted pods is sound, and raises RemovalRejectedError if it is not.

    The nodes at fault are those whose pods the fault names, or all of the command's nodes if it names none of theirs.
    """
    removed = [removal.node for removal in command.remove]
    faults: dict[str, str] = {}
    for fault in find_faults(scenario, command.plan):
        pod_keys = {*fault.pod_keys, *(pod.key for new_node in fault.nodes for pod in new_node.pods)}
        sources = {pod.node for pod in scenario.pods_to_schedule if pod.key in pod_keys}
        faults |= dict.fromkeys([name for name in removed if name in sources] or removed, fault.message)
    if faults:
        raise RemovalRejectedError(faults)
    return command


def validate_removals(snapshot: Snapshot, plan: Plan) -> Plan:
    """Returns the plan if its removals are safe, and raises RemovalRejectedError if they are not."""
    faults: dict[str, str] = {}
    for node, message in _faults(snapshot, plan):
        faults.setdefault(node, message)
    if faults:
        raise RemovalRejectedError(faults)
    return plan


def _faults(snapshot: Snapshot, plan: Plan) -> Iterator[tuple[str, str]]:
    """Yields the name of a node and the rule that its removal breaks."""
    removals = Counter(removal.node for command in plan.commands for removal in command.remove)
    yield from ((name, f"{name} is removed twice") for name, count in removals.items() if count > 1)

    claims = {claim.id: claim for claim in snapshot.state.claims}
    receiving_pods = {placement.node for placement in plan.place}
    receiving_pods |= {placement.node for command in plan.commands for placement in command.plan.place}
    for command in plan.commands:
        for removal in command.remove:
            claim = claims.get(removal.claim)
            node = snapshot.node_of(claim) if claim else None
            if claim is None or node is None or node.name != removal.node or node.instance_id in snapshot.leaving:
                yield removal.node, f"{removal.node} is not Joiner's to remove"
            elif not snapshot.pool_statuses[claim.pool].may_disrupt:
                yield removal.node, f"{removal.node} is in a pool that is left alone"
            elif node.name in receiving_pods or (node.protected_by and not removal.forceful):
                yield removal.node, f"{removal.node} is protected, or is about to receive pods"
            elif not removal.forceful:
                for message in _pod_faults(snapshot, command, removal, node, snapshot.pool_statuses[claim.pool]):
                    yield removal.node, message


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
