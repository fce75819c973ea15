"""What the disruption methods share during one plan: the candidates, budgets, blockers and what-if."""

from collections.abc import Collection, Iterable, Mapping

from joiner.model.plan import BlockCode, BlockedNode, Blocker, Command, Plan, Removal
from joiner.model.scenario import Scenario
from joiner.planning.disruption import scale_in
from joiner.planning.disruption.blockers import Blockers
from joiner.planning.disruption.budgets import Budgets
from joiner.planning.disruption.candidates import Candidate, candidates_of
from joiner.planning.disruption.causes import cause_of
from joiner.planning.disruption.what_if import WhatIf
from joiner.planning.validation.removals import validate_command


class Selection:
    """A choice of nodes in progress.

    A method looks at the `eligible` nodes. It passes those that it disrupts to `accept`, and records in `blocked_by`
    why the others stay. A later method may still disrupt a blocked node, unless the node was excluded.
    The `rejected` nodes, whose removal has failed validation, are excluded from the start.
    """

    def __init__(
        self,
        what_if: WhatIf,
        shortlist: Collection[str] | None,
        rejected: Mapping[str, Blocker],
        kept_for_reuse: Collection[str] = (),
    ) -> None:
        self.snapshot = what_if.snapshot
        self.what_if = what_if
        self.shortlist = shortlist  # the only nodes that consolidation tries, if any are given
        self.kept_for_reuse = kept_for_reuse  # the names of empty nodes that stay, to take other nodes' pods
        self.budgets = Budgets(self.snapshot)
        self.blockers = Blockers(self.snapshot)
        self.blockers.nominate(what_if.last_plan)

        self.candidates = candidates_of(self.snapshot)
        most_expensive_first = sorted(self.candidates, key=lambda candidate: (-candidate.cost, candidate.claim.id))
        self._staying = {candidate.node.name: candidate for candidate in most_expensive_first}
        self._excluded: set[Candidate] = set()
        self.blocked_by: dict[Candidate, Blocker] = {}
        for candidate in self.candidates:
            if blocker := self.blockers.for_any_disruption(candidate) or rejected.get(candidate.node.name):
                self.exclude(candidate, blocker)

        # The nodes that are due for replacement whatever it costs, such as the drifted and the expired.
        self.causes = {candidate: cause for candidate in self.eligible() if (cause := cause_of(candidate))}
        self.causes |= scale_in.surplus_nodes(self.snapshot, self.eligible(), self.causes, self.blockers)

    def eligible(self) -> list[Candidate]:
        """Returns the nodes that a method may still disrupt, the most expensive first."""
        return [candidate for candidate in self._staying.values() if candidate not in self._excluded]

    def eligible_without_cause(self) -> list[Candidate]:
        """Returns the eligible nodes that are not due for replacement."""
        return [candidate for candidate in self.eligible() if candidate not in self.causes]

    def is_eligible(self, candidate: Candidate) -> bool:
        return candidate.node.name in self._staying and candidate not in self._excluded

    def exclude(self, candidate: Candidate, blocker: Blocker) -> None:
        """Keeps the node for this reason, and hides it from every later method."""
        self.blocked_by[candidate] = blocker
        self._excluded.add(candidate)

    def accept(
        self, removals: Iterable[Removal], scenario: Scenario, plan: Plan, saving: float | None = None
    ) -> Command:
        """Returns a validated command, and counts it against the budgets and the free capacity that later ones see.

        `plan` is for the evicted pods, and `scenario` is what it was made from.
        """
        command = validate_command(scenario, Command(tuple(removals), plan, saving))
        self.what_if = self.what_if.after(scenario, plan)
        self.blockers.nominate(plan)
        for removal in command.remove:
            self.budgets.spend(self._staying[removal.node].claim.pool)
            if not removal.pods_to_evict:
                del self._staying[removal.node]
        return command

    def blocked_nodes(self) -> list[BlockedNode]:
        """Returns every node that stays, by name, with what keeps it."""
        blocked = []
        for name, candidate in sorted(self._staying.items()):
            blocker = _naming_headroom(candidate, self.blocked_by[candidate])
            blocked.append(
                BlockedNode(name, blocker.code, blocker.message, is_due_for_removal=candidate in self.causes)
            )
        return blocked


def _naming_headroom(candidate: Candidate, blocker: Blocker) -> Blocker:
    """Rewords "in use" for a node that only headroom keeps, because a user sees no pod on that node."""
    is_in_use = blocker.code in (BlockCode.NOT_EMPTY, BlockCode.NO_SAVING)
    if is_in_use and candidate.workload_pods and not candidate.real_pods:
        buffer = candidate.workload_pods[0].owner_name
        return Blocker(BlockCode.HEADROOM, f"it runs no pod, and keeps room for {buffer}")
    return blocker
