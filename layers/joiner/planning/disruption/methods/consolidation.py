"""The search for the group of nodes whose removal gains most. It stops after counted work."""

from collections.abc import Iterator

from joiner.model.plan import BlockCode, Plan
from joiner.model.records.reasons import Reason
from joiner.model.scenario import Scenario
from joiner.planning.disruption import consolidate_after, rescheduling
from joiner.planning.disruption.blockers import Why
from joiner.planning.disruption.budgets import Budgets
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.methods import spot_share
from joiner.planning.disruption.methods.ranking import promises
from joiner.planning.disruption.methods.savings import ConsolidationOption, evaluate
from joiner.planning.disruption.what_if import WhatIf

ROTATION_SECONDS = 300
_LARGEST_GROUP = 64
_CHUNKS_PER_SIZE = 3
_SINGLES = 48
_PRUNINGS = 24
_TOP_UPS = 3
_WORK = 3_000_000  # for one search, which takes some seconds
_MOVING, _PACKING = 50, 200


class Search:
    """Grows one group: by large chunks, which can be repacked together, and then node by node.

    The group is always planned as a whole, as its pods will be scheduled together.
    """

    def __init__(self, what_if: WhatIf, budgets: Budgets, unsettled: set[str]) -> None:
        """`unsettled` are the nodes that may go themselves once their consolidateAfter is up."""
        self._what_if, self._budgets, self._unsettled = what_if, budgets, unsettled
        self._homeless: set[Candidate] = set()
        self._work_left, self._promise = _WORK, dict[Candidate, float]()
        self.best: ConsolidationOption | None = None
        self.why: dict[Candidate, Why] = {}

    def confirm(self, group: list[Candidate]) -> None:
        if admitted := self._budgets.admitted(group, Reason.UNDERUTILIZED):
            self._try(admitted)

    def explore(self, candidates: list[Candidate]) -> None:
        self._promise = promises(candidates, self._what_if.options_cache)
        queue = self._in_order(candidates)
        size = len(self._next(queue, _LARGEST_GROUP))
        while size > 1:
            self._add_chunks(queue, size)
            size = -(-size // 2)
        self._prune()
        for each in queue[: _SINGLES + len(self._group)]:
            if self._next([each], 1) and (why := self._try([*self._group, each])):
                self.why[each] = why
        self._prune()
        for each in (each for each in queue if each not in self._group and each not in self.why):
            if not self._budgets.admitted([each], Reason.UNDERUTILIZED, beside=self._group):
                self.why[each] = BlockCode.BUDGET, self._budgets.shortfall(each.claim.pool, Reason.UNDERUTILIZED)

    @property
    def _group(self) -> list[Candidate]:
        return self.best.group if self.best else []

    def _in_order(self, candidates: list[Candidate]) -> list[Candidate]:
        """The most waste for the least disruption first. In every other period, those out of reach take turns."""
        ranked = sorted(candidates, key=self._promise.__getitem__, reverse=True)
        head, tail = ranked[: _SINGLES // 2], ranked[_SINGLES // 2 :]
        period, is_odd = divmod(int(self._what_if.snapshot.now // ROTATION_SECONDS), 2)
        turn = period * len(head) % len(tail) if is_odd and tail[len(head) :] else 0
        return head + tail[turn:] + tail[:turn]

    def _add_chunks(self, queue: list[Candidate], size: int) -> None:
        untried = queue
        for _ in range(_CHUNKS_PER_SIZE):
            chunk = self._next([each for each in untried if each not in self._homeless], size)
            if len(chunk) < 2:
                return
            self._try([*self._group, *chunk])
            if self._homeless.isdisjoint(chunk):  # otherwise the rest of it deserves another try
                untried = [each for each in untried if each not in chunk]

    def _prune(self) -> None:
        """A chunk can bring along nodes that were fine as they were, or whose like it would only buy again."""
        for each in list(self._suspects())[:_PRUNINGS]:
            if len(self._group) > 1:
                self._try([other for other in self._group if other is not each])

    def _suspects(self) -> Iterator[Candidate]:
        if self.best and self.best.plan.launch:
            yield from sorted(self._group, key=self._promise.__getitem__)

    def _next(self, queue: list[Candidate], count: int) -> list[Candidate]:
        others = [each for each in queue if each not in self._group]
        admitted = self._budgets.admitted(others, Reason.UNDERUTILIZED, beside=self._group)
        return admitted[: min(count, _LARGEST_GROUP - len(self._group))]

    def _try(self, group: list[Candidate]) -> Why | None:
        """Keeps the group if it beats the best so far, and otherwise says why not."""
        if self._work_left < 0 or self._what_if.deadline.is_over():
            return BlockCode.NOT_TRIED, "the search has not reached it yet"
        scenario, plan = self._what_if.without(group)
        self._charge(scenario, plan)
        if plan.unschedulable:
            stuck, nodes = plan.unschedulable[0], {each.pod.node for each in plan.unschedulable}
            self._homeless.update(each for each in group if each.node.name in nodes)
            return BlockCode.NO_ROOM, f"{stuck.pod.key} has nowhere to go: {stuck.reason}"
        found = evaluate(group, scenario, plan, beside=self.best)
        if not isinstance(found, ConsolidationOption):
            return found
        if pool := spot_share.worsened_pool(self._what_if.scenario, scenario, found.plan):
            return BlockCode.SPOT_SHARE, f"without it, pool {pool} would have more spot than its share or floor allows"
        early = next((each.node for each in plan.place if each.node in self._unsettled), None)
        if early and not all(map(_has_waited_twice, group)):
            return BlockCode.CONSOLIDATE_AFTER, f"its pods would go to {early}, and might soon have to move again"
        return self._rehearse(found, plan)

    def _rehearse(self, found: ConsolidationOption, plan: Plan) -> Why | None:
        """Pods that the scheduler would strand get nodes of their own, if the move still pays."""
        group, scenario = found.group, found.scenario
        for top_ups in range(_TOP_UPS + 1):
            self._charge(scenario, Plan())
            if not (pods := rescheduling.left_pending(scenario, found.plan, self._what_if.hosts_of(group))):
                self.best = found
                return None
            larger = self._what_if.topped_up(scenario, plan, pods) if top_ups < _TOP_UPS else None
            if not (
                larger
                and isinstance(dearer := evaluate(group, scenario, larger, beside=self.best), ConsolidationOption)
            ):
                break
            if spot_share.worsened_pool(self._what_if.scenario, scenario, dearer.plan):
                break
            found, plan = dearer, larger
        return (
            BlockCode.WOULD_STRAND,
            f"its pods fit elsewhere, but the scheduler would leave no room for {pods[0].key}",
        )

    def _charge(self, scenario: Scenario, plan: Plan) -> None:
        """In units of looking at one pod that stays."""
        bought = sum(len(node.pods) for node in plan.launch)
        self._work_left -= len(scenario.snapshot.pods) + _MOVING * len(scenario.pods_to_schedule) + _PACKING * bought


def _has_waited_twice(each: Candidate) -> bool:
    """So that a neighbour whose pods never stop changing does not keep it for ever."""
    wait = consolidate_after.wait_of(each.pool, each.claim) if each.pool else 0
    return (
        not wait
        or each.snapshot.now >= (consolidate_after.sampled(each.snapshot, each.claim).quiet_since or 0) + 2 * wait
    )
