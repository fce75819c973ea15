"""The search for the group of nodes whose removal gains most. It stops after counted work."""

from collections.abc import Iterator

from joiner.model.disruptions import Reason
from joiner.model.plan import Hold
from joiner.planning.budgets import Budgets
from joiner.planning.leaving import scheduler, timers
from joiner.planning.leaving.candidates import Candidate
from joiner.planning.leaving.holds import Why
from joiner.planning.leaving.savings import Bargain, bargain
from joiner.planning.leaving.trials import Trials

ROTATION_SECONDS = 300
_LARGEST_GROUP = 64
_CHUNKS_PER_SIZE = 3
_SINGLES = 48
_PRUNINGS = 24
_PODS_PER_SEARCH = 3_000_000  # each trial looks at every pod, so a very large cluster gets fewer
_LEAST_TRIALS = 20


class Search:
    """Grows one group: by large chunks, which can be repacked together, and then node by node.

    The group is always planned as a whole, as its pods will be scheduled together.
    """

    def __init__(self, trials: Trials, budgets: Budgets, unsettled: set[str]) -> None:
        """`unsettled` are the nodes that may go themselves once their consolidateAfter is up."""
        self._trials, self._budgets, self._unsettled = trials, budgets, unsettled
        self._homeless: set[Candidate] = set()
        self._trials_left = max(_PODS_PER_SEARCH // max(len(trials.snapshot.pods), 1), _LEAST_TRIALS)
        self.best: Bargain | None = None
        self.why: dict[Candidate, Why] = {}

    def confirm(self, group: list[Candidate]) -> None:
        if admitted := self._budgets.admitted(group, Reason.UNDERUTILIZED):
            self._try(admitted)

    def explore(self, candidates: list[Candidate]) -> None:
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
                self.why[each] = Hold.BUDGET, self._budgets.shortfall(each.claim.pool, Reason.UNDERUTILIZED)

    @property
    def _group(self) -> list[Candidate]:
        return self.best.group if self.best else []

    def _in_order(self, candidates: list[Candidate]) -> list[Candidate]:
        """The most waste for the least disruption first. Those beyond one search's reach take turns."""
        ranked = sorted(candidates, key=_promise, reverse=True)
        head, tail = ranked[: _SINGLES // 2], ranked[_SINGLES // 2 :]
        turn = int(self._trials.snapshot.now // ROTATION_SECONDS) * len(head) % len(tail) if tail[len(head) :] else 0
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
            yield from sorted(self._group, key=_promise)

    def _next(self, queue: list[Candidate], count: int) -> list[Candidate]:
        others = [each for each in queue if each not in self._group]
        admitted = self._budgets.admitted(others, Reason.UNDERUTILIZED, beside=self._group)
        return admitted[: min(count, _LARGEST_GROUP - len(self._group))]

    def _try(self, group: list[Candidate]) -> Why | None:
        """Keeps the group if it beats the best so far, and otherwise says why not."""
        self._trials_left -= 1
        if self._trials_left < 0 or self._trials.patience.is_over():
            return Hold.NOT_TRIED, "the search has not reached it yet"
        scene, plan = self._trials.without(group)
        if plan.unschedulable:
            stuck, nodes = plan.unschedulable[0], {each.pod.node for each in plan.unschedulable}
            self._homeless.update(each for each in group if each.node.name in nodes)
            return Hold.NO_ROOM, f"{stuck.pod.key} has nowhere to go: {stuck.reason}"
        found = bargain(group, scene, plan, beside=self.best)
        if not isinstance(found, Bargain):
            return found
        early = next((each.node for each in plan.place if each.node in self._unsettled), None)
        if early and not all(map(_has_waited_twice, group)):
            return Hold.CONSOLIDATE_AFTER, f"its pods would go to {early}, and might soon have to move again"
        if pod := scheduler.stranded(scene, found.plan, self._trials.hosts_of(group)):
            return Hold.WOULD_STRAND, f"its pods fit elsewhere, but the scheduler would leave no room for {pod.key}"
        self.best = found
        return None


def _has_waited_twice(each: Candidate) -> bool:
    """So that a neighbour whose pods never stop changing does not keep it for ever."""
    wait = timers.wait_of(each.pool, each.claim) if each.pool else 0
    return not wait or each.snapshot.now >= (timers.sampled(each.snapshot, each.claim).quiet_since or 0) + 2 * wait


def _promise(each: Candidate) -> float:
    """A full node has some too, as a cheaper type may hold the same pods."""
    return each.cost * (1.1 - min(each.utilization, 1)) / each.disruption_cost
