"""Selecting the nodes to disrupt: the disruption methods, tried in order, as in Karpenter's disruption controller."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from joiner.model.plan import BlockCode, BlockedNode, Blocker, Command
from joiner.planning.disruption.methods import consolidation, daemon_set_room, emptiness, replacement, spot_share
from joiner.planning.disruption.selection_state import Selection
from joiner.planning.disruption.what_if import WhatIf
from joiner.planning.validation.removals import RemovalRejectedError, validate_removals

# Each method sees the cluster as the methods before it have left it, and shares the budgets with them.
METHODS: tuple[Callable[[Selection], list[Command]], ...] = (
    emptiness.remove_empty_nodes,
    replacement.replace_due_nodes,
    daemon_set_room.make_room_for_daemon_sets,
    spot_share.restore_spot_shares,
    consolidation.consolidate,
)
_MAX_ATTEMPTS = 10  # each can be a whole search, so a fault that every node has must not cost one for each node
_FAILED_CHECK = "a plan to disrupt it failed validation, which is a bug in Joiner"


class Selected(NamedTuple):
    """The commands to carry out, and why each of the other nodes stays."""

    commands: list[Command]
    blocked: list[BlockedNode]


def select(what_if: WhatIf, shortlist: Collection[str] | None) -> Selected:
    """Returns validated commands. A `shortlist` of node names takes the place of consolidation's long search.

    A node whose removal fails validation stays, and the methods run again without it. Dropping its command would not
    do, as later commands count on the limits that it frees, and it would take its share of the budget in every pass.
    """
    rejected: dict[str, Blocker] = {}
    for _ in range(_MAX_ATTEMPTS):
        try:
            return select_or_raise(what_if, shortlist, rejected)
        except RemovalRejectedError as error:
            for name, fault in error.faults.items():
                rejected[name] = Blocker(BlockCode.FAILED_VALIDATION, f"{_FAILED_CHECK}: {fault}")
    not_tried = Blocker(BlockCode.NOT_TRIED, "too many plans for other nodes have failed validation")
    every_node = {node.name: not_tried for node in what_if.snapshot.nodes} | rejected
    return Selected([], Selection(what_if, shortlist, every_node).blocked_nodes())


def select_or_raise(
    what_if: WhatIf, shortlist: Collection[str] | None, rejected: Mapping[str, Blocker] | None = None
) -> Selected:
    """Makes one selection that keeps the `rejected` nodes. Raises RemovalRejectedError if it fails validation."""
    selected = _select_reusing_nodes(what_if, shortlist, rejected or {})
    validate_removals(what_if.snapshot, replace(what_if.last_plan, commands=tuple(selected.commands)))
    return selected


def _select_reusing_nodes(
    what_if: WhatIf, shortlist: Collection[str] | None, rejected: Mapping[str, Blocker]
) -> Selected:
    """Runs every method.

    If that would remove an empty node and launch one just like it, the methods run again with the empty node kept.
    The second result is used if pods are then placed on every node that was kept.
    """
    selection = Selection(what_if, shortlist, rejected)
    selected = _run_methods(selection)
    reusable = emptiness.relaunched_nodes(selection, selected.commands)
    if not reusable:
        return selected

    reusing = _run_methods(Selection(what_if, shortlist, rejected, kept_for_reuse=reusable))
    receiving = {placement.node for command in reusing.commands for placement in command.plan.place}
    return reusing if reusable <= receiving else selected


def _run_methods(selection: Selection) -> Selected:
    commands: list[Command] = []
    for method in METHODS:
        commands += method(selection)
    return Selected(commands, selection.blocked_nodes())
