"""The consolidation method: removes a group of underutilized nodes whose pods fit on cheaper capacity."""

from joiner.model.plan import BlockCode, Command
from joiner.model.records.reasons import Reason
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.methods.consolidation_search import NOT_REACHED, Search
from joiner.planning.disruption.methods.eviction_prices import EvictionPrices
from joiner.planning.disruption.selection_state import Selection


def consolidate(selection: Selection) -> list[Command]:
    """Returns the command that saves most, if any pays for its evictions.

    With a shortlist, only that group is tried. An empty shortlist tries nothing, and just finds the blockers.
    """
    prices = EvictionPrices(selection.snapshot, selection.candidates, selection.what_if.options_cache)
    queue = _unblocked_nodes(selection, prices)
    within_consolidate_after = {
        candidate.node.name
        for candidate, blocker in selection.blocked_by.items()
        if blocker.code is BlockCode.CONSOLIDATE_AFTER
    }
    search = Search(selection.what_if, selection.budgets, prices, within_consolidate_after)
    if selection.shortlist is None:
        search.explore(queue)
    else:
        search.confirm([candidate for candidate in queue if candidate.node.name in selection.shortlist])

    commands = []
    if best := search.best:
        commands.append(selection.accept(best.removals(), best.scenario, best.plan, best.saving))

    for candidate in filter(selection.is_eligible, queue):
        if selection.blockers.is_nominated(candidate):  # it takes pods of the group that was just chosen
            blocker = selection.blockers.for_consolidation(candidate)
        else:
            blocker = search.blocked_by.get(candidate)
        selection.blocked_by.setdefault(candidate, blocker or NOT_REACHED)
    return commands


def _unblocked_nodes(selection: Selection, prices: EvictionPrices) -> list[Candidate]:
    """Returns the nodes with pods that nothing blocks. A blocker that an earlier method has recorded is kept."""
    queue = []
    for candidate in selection.eligible():
        if not candidate.workload_pods:
            continue
        if selection.shortlist and candidate.node.name not in selection.shortlist:
            # The search that made the shortlist knows why this node stays, so the costly checks are skipped.
            blocker = selection.blockers.consolidate_after_alone(candidate) or NOT_REACHED
            selection.blocked_by.setdefault(candidate, blocker)
        elif new_blocker := (
            selection.blockers.for_consolidation(candidate)
            or prices.blocker(candidate)
            or selection.budgets.blocker(candidate.claim.pool, Reason.UNDERUTILIZED)
        ):
            selection.blocked_by.setdefault(candidate, new_blocker)
        else:
            earlier = selection.blocked_by.get(candidate)
            if earlier is None or earlier.code is BlockCode.BUDGET:  # another reason's budget does not bind this one
                queue.append(candidate)
    return queue
