"""Selecting the nodes to disrupt: the disruption methods, tried in order, as in Karpenter's disruption controller."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from joiner.model.plan import BlockedNode, Command
from joiner.planning.disruption.methods import consolidation, daemon_set_room, emptiness, replacement, spot_share
from joiner.planning.disruption.selection_state import Selection
from joiner.planning.disruption.what_if import WhatIf

# Each method sees the cluster as the methods before it have left it, and shares the budgets with them.
METHODS: tuple[Callable[[Selection], list[Command]], ...] = (
    emptiness.remove_empty_nodes,
    replacement.replace_due_nodes,
    daemon_set_room.make_room_for_daemon_sets,
    spot_share.restore_spot_shares,
    consolidation.consolidate,
)


class Selected(NamedTuple):
    """The commands to carry out, and why each of the other nodes stays."""

    commands: list[Command]
    blocked: list[BlockedNode]


def select(what_if: WhatIf, shortlist: Collection[str] | None) -> Selected:
    """Runs every method. A `shortlist` of node names takes the place of consolidation's long search.

    If that would remove an empty node and launch one just like it, the methods run again with the empty node kept.
    The second result is used if pods are then placed on every node that was kept.
    """
    selection = Selection(what_if, shortlist)
    selected = _run_methods(selection)
    reusable = emptiness.relaunched_nodes(selection, selected.commands)
    if not reusable:
        return selected

    reusing = _run_methods(Selection(what_if, shortlist, kept_for_reuse=reusable))
    receiving = {placement.node for command in reusing.commands for placement in command.plan.place}
    return reusing if reusable <= receiving else selected


def _run_methods(selection: Selection) -> Selected:
    commands: list[Command] = []
    for method in METHODS:
        commands += method(selection)
    return Selected(commands, selection.blocked_nodes())
