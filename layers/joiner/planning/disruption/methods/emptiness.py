"""The emptiness method: removes the nodes that run no workload pod."""

from collections import Counter
from collections.abc import Sequence

from joiner.model.plan import Command, NewNode, Plan
from joiner.model.records.reasons import Reason
from joiner.planning.disruption.blockers import EXPECTS_PODS
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.selection_state import Selection


def remove_empty_nodes(selection: Selection) -> list[Command]:
    """Returns one command for all the empty nodes that nothing blocks and that the budgets allow."""
    empty: list[Candidate] = []
    chosen_by_pool = Counter[str]()
    for candidate in selection.eligible():
        if candidate.pool is None or candidate.workload_pods or _is_left_to_replacement(selection, candidate):
            continue
        pool = candidate.claim.pool
        if candidate.node.name in selection.kept_for_reuse:
            selection.blocked_by[candidate] = EXPECTS_PODS
        elif blocker := (
            selection.blockers.for_emptiness(candidate)
            or selection.budgets.blocker(pool, Reason.EMPTY, already_chosen=chosen_by_pool[pool])
        ):
            selection.blocked_by[candidate] = blocker
        else:
            chosen_by_pool[pool] += 1
            empty.append(candidate)

    if not empty:
        return []
    removals = [candidate.removal(Reason.EMPTY, "it is empty") for candidate in empty]
    return [selection.accept(removals, selection.what_if.scenario_without(empty), Plan(lower_bound=0))]


def relaunched_nodes(selection: Selection, commands: Sequence[Command]) -> set[str]:
    """Returns the names of the empty nodes that these commands remove while they launch a node just like each."""
    healthy = {node.node.name: node for node in selection.candidates if node not in selection.causes}
    removed_as_empty = [
        healthy[removal.node]
        for command in commands
        for removal in command.remove
        if removal.reason.rules.needs_empty and removal.node in healthy
    ]
    names: set[str] = set()
    for command in commands:
        for new_node in command.plan.launch:
            for candidate in removed_as_empty:
                if candidate.node.name not in names and _could_be(new_node, candidate):
                    names.add(candidate.node.name)
                    break
    return names


def _is_left_to_replacement(selection: Selection, candidate: Candidate) -> bool:
    """Whether an empty node has to go for its cause: its static pool needs a new node, or no budget may delay it."""
    cause = selection.causes.get(candidate)
    return cause is not None and (candidate.pool_status.is_static or not cause.reason.rules.respects_budgets)


def _could_be(new_node: NewNode, candidate: Candidate) -> bool:
    """Whether EC2 could launch the new node with the candidate's instance type, zone and capacity type."""
    running = candidate.claim.offering
    if running is None or new_node.pool != candidate.claim.pool:
        return False
    return any(
        offering.instance_type == running.instance_type
        and offering.zone == running.zone
        and offering.capacity_type == running.capacity_type
        for offering in new_node.offerings
    )
