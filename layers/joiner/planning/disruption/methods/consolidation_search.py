"""The search for the group of nodes whose consolidation gains most.

It stops after a counted amount of work and not after a time, so that equal snapshots give equal plans.
"""

from joiner.model.k8s.pods import Pod
from joiner.model.plan import BlockCode, Blocker, Plan
from joiner.model.records.reasons import Reason
from joiner.model.scenario import Scenario
from joiner.planning.disruption import consolidate_after, rescheduling, small_savings
from joiner.planning.disruption.blockers import no_room_for
from joiner.planning.disruption.budgets import Budgets
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.methods import spot_share
from joiner.planning.disruption.methods.eviction_prices import EvictionPrices
from joiner.planning.disruption.methods.ranking import waste_per_eviction
from joiner.planning.disruption.methods.savings import ConsolidationOption, evaluate
from joiner.planning.disruption.what_if import WhatIf
from joiner.planning.scheduling.new_nodes import TooExpensiveError

ROTATION_SECONDS = 300  # how often a search starts from other nodes, where it cannot reach them all
NOT_REACHED = Blocker(BlockCode.NOT_TRIED, "the search has not reached it yet")
_FAILED_BEFORE = Blocker(
    BlockCode.WOULD_LEAVE_PENDING,
    "an earlier try with the same pods was called off, as the real replacements might have left it dearer",
)

_MAX_GROUP_SIZE = 64
_CHUNKS_PER_SIZE = 3
_MAX_SINGLE_NODES = 48
_MAX_PRUNINGS = 24
_MAX_EXTRA_LAUNCH_ROUNDS = 3

# Work is counted in units of looking at one pod that stays. The whole amount takes some seconds.
_WORK_PER_SEARCH = 3_000_000
_WORK_PER_EVICTED_POD = 50
_WORK_PER_PACKED_POD = 200


class Search:
    """Grows one group of nodes: first by large chunks, which can be repacked together, and then node by node.

    The group is always planned as a whole, because its pods will be scheduled together.
    """

    def __init__(
        self, what_if: WhatIf, budgets: Budgets, prices: EvictionPrices, within_consolidate_after: set[str]
    ) -> None:
        """`within_consolidate_after` names the nodes that may be consolidated themselves once that time is up."""
        self._what_if = what_if
        self._budgets = budgets
        self._prices = prices
        self._within_consolidate_after = within_consolidate_after
        self._immovable: set[Candidate] = set()  # nodes with a pod that has fitted nowhere
        self._waste: dict[Candidate, float] = {}
        self._work_left = _WORK_PER_SEARCH
        self.best: ConsolidationOption | None = None
        self.blocked_by: dict[Candidate, Blocker] = {}

    def confirm(self, group: list[Candidate]) -> None:
        """Tries just this group, or as much of it as the budgets allow."""
        if allowed := self._budgets.allowed(group, Reason.UNDERUTILIZED):
            self._try_group(allowed)

    def explore(self, candidates: list[Candidate]) -> None:
        """Searches these nodes, and leaves the best group that it finds in `best`."""
        self._waste = waste_per_eviction(candidates, self._what_if.options_cache)
        queue = self._in_search_order(candidates)

        chunk_size = len(self._next_nodes(queue, _MAX_GROUP_SIZE))
        while chunk_size > 1:
            self._add_chunks(queue, chunk_size)
            chunk_size = (chunk_size + 1) // 2
        self._prune()

        for candidate in queue[: _MAX_SINGLE_NODES + len(self._group)]:
            if self._next_nodes([candidate], 1) and (blocker := self._try_group([*self._group, candidate])):
                self.blocked_by[candidate] = blocker
        self._prune()

        for candidate in queue:
            if candidate in self._group or candidate in self.blocked_by:
                continue
            pool = candidate.claim.pool
            already_chosen = sum(member.claim.pool == pool for member in self._group)
            if blocker := self._budgets.blocker(pool, Reason.UNDERUTILIZED, already_chosen):
                self.blocked_by[candidate] = blocker

    @property
    def _group(self) -> list[Candidate]:
        return self.best.group if self.best else []

    def _in_search_order(self, candidates: list[Candidate]) -> list[Candidate]:
        """Returns the nodes with the most waste for each eviction first.

        One search does not reach the end of a long list. So in every other period the tail is rotated, and each
        node is tried in time.
        """
        ranked = sorted(candidates, key=self._waste.__getitem__, reverse=True)
        head, tail = ranked[: _MAX_SINGLE_NODES // 2], ranked[_MAX_SINGLE_NODES // 2 :]
        rotations, is_odd_period = divmod(int(self._what_if.snapshot.now // ROTATION_SECONDS), 2)
        if is_odd_period and len(tail) > len(head):
            start = rotations * len(head) % len(tail)
            tail = tail[start:] + tail[:start]
        return head + tail

    def _add_chunks(self, queue: list[Candidate], size: int) -> None:
        untried = queue
        for _ in range(_CHUNKS_PER_SIZE):
            chunk = self._next_nodes([node for node in untried if node not in self._immovable], size)
            if len(chunk) < 2:
                return
            self._try_group([*self._group, *chunk])
            # A chunk that failed for an immovable node is tried again without that node.
            if self._immovable.isdisjoint(chunk):
                untried = [node for node in untried if node not in chunk]

    def _prune(self) -> None:
        """Tries the group without each of its least wasteful nodes.

        A chunk can bring along nodes that were well used, and that the plan would only launch again.
        """
        if self.best is None or not self.best.plan.launch:
            return
        for member in sorted(self._group, key=self._waste.__getitem__)[:_MAX_PRUNINGS]:
            if len(self._group) > 1:
                self._try_group([other for other in self._group if other is not member])

    def _next_nodes(self, queue: list[Candidate], count: int) -> list[Candidate]:
        """Returns up to `count` nodes of the queue that could join the group within the budgets."""
        others = [node for node in queue if node not in self._group]
        allowed = self._budgets.allowed(others, Reason.UNDERUTILIZED, already_chosen=self._group)
        return allowed[: min(count, _MAX_GROUP_SIZE - len(self._group))]

    def _try_group(self, group: list[Candidate]) -> Blocker | None:
        """Keeps the group if it beats the best so far, and otherwise returns why it does not."""
        if self._work_left < 0 or self._what_if.deadline.is_expired():
            return NOT_REACHED
        try:
            scenario, plan = self._what_if.without(group, max_launch_cost=self._most_for_new_nodes(group))
        except TooExpensiveError:
            self._work_left -= len(self._what_if.snapshot.pods)
            added = self._prices.of([node for node in group if node not in self._group], is_replaced=True)
            message = f"moving its pods would save less than the minimum for them, which is ${added:.4f}/h"
            return Blocker(BlockCode.NO_SAVING, message)
        self._count_work(scenario, packed_pods=sum(len(node.pods) for node in plan.launch))
        if plan.unschedulable:
            names = {unschedulable.pod.node for unschedulable in plan.unschedulable}
            self._immovable.update(member for member in group if member.node.name in names)
            return no_room_for(plan.unschedulable[0])

        option = self._evaluate(group, scenario, plan)
        if isinstance(option, Blocker):
            return option
        if pool := spot_share.worsened_pool(self._what_if.scenario, scenario, option.plan):
            message = f"without it, pool {pool} would have more spot than its share or floor allows"
            return Blocker(BlockCode.SPOT_SHARE, message)
        return self._second_move_blocker(group, plan) or self._keep_if_schedulable(option, plan)

    def _most_for_new_nodes(self, group: list[Candidate]) -> float:
        """Returns the dollars an hour above which new nodes for the group's pods cannot beat the best so far."""
        best_gain = self.best.saving - self.best.required_saving if self.best else 0
        return max(sum(node.cost for node in group) - self._prices.of(group, is_replaced=True) - best_gain, 0)

    def _evaluate(self, group: list[Candidate], scenario: Scenario, plan: Plan) -> ConsolidationOption | Blocker:
        eviction_cost = self._prices.of(group, is_replaced=bool(plan.launch))
        return evaluate(group, scenario, plan, eviction_cost, best_so_far=self.best)

    def _second_move_blocker(self, group: list[Candidate], plan: Plan) -> Blocker | None:
        """Blocks a group whose pods would go to a node that may itself be consolidated soon."""
        receivers = [placement.node for placement in plan.place if placement.node in self._within_consolidate_after]
        if not receivers or all(map(_has_waited_twice, group)):
            return None
        message = f"its pods would go to {receivers[0]}, and might soon have to move again"
        return Blocker(BlockCode.CONSOLIDATE_AFTER, message)

    def _keep_if_schedulable(self, option: ConsolidationOption, plan: Plan) -> Blocker | None:
        """Makes the option the best so far if a simulation of kube-scheduler leaves none of its pods pending.

        Pods that would stay pending get further nodes, as long as the option still pays. `plan` is the option's
        plan before `evaluate` narrowed its offerings.
        """
        group, scenario = option.group, option.scenario
        for rounds_done in range(_MAX_EXTRA_LAUNCH_ROUNDS + 1):
            if option.plan.launch and small_savings.has_failed_before(option.saving, group):
                return _FAILED_BEFORE
            pending = self._left_pending(option)
            if not pending:
                self.best = option
                return None
            if rounds_done == _MAX_EXTRA_LAUNCH_ROUNDS:
                break
            larger_plan = self._what_if.with_new_nodes_for(scenario, plan, pending)
            if larger_plan is None:
                break
            larger_option = self._evaluate(group, scenario, larger_plan)
            if isinstance(larger_option, Blocker):
                break
            if spot_share.worsened_pool(self._what_if.scenario, scenario, larger_option.plan):
                break
            option, plan = larger_option, larger_plan
        message = f"its pods fit elsewhere, but the scheduler would leave no room for {pending[0].key}"
        return Blocker(BlockCode.WOULD_LEAVE_PENDING, message)

    def _left_pending(self, option: ConsolidationOption) -> list[Pod]:
        scenario, leaving = option.scenario, self._what_if.state_nodes_of(option.group)
        self._count_work(scenario, packed_pods=0)
        pending = rescheduling.left_pending(scenario, option.plan, leaving)
        if pending or not small_savings.is_small(option.saving, option.group):
            return pending
        self._count_work(scenario, packed_pods=len(scenario.pods_to_schedule))  # the further runs cost about as much
        return small_savings.pods_that_undo(option.saving, scenario, option.plan, leaving, self._what_if.options_cache)

    def _count_work(self, scenario: Scenario, packed_pods: int) -> None:
        self._work_left -= len(scenario.snapshot.pods)
        self._work_left -= _WORK_PER_EVICTED_POD * len(scenario.pods_to_schedule)
        self._work_left -= _WORK_PER_PACKED_POD * packed_pods


def _has_waited_twice(candidate: Candidate) -> bool:
    """Whether the node's pods have been the same for twice its consolidateAfter.

    After that long it goes anyway, so that a neighbour whose pods never stop changing does not keep it for ever.
    """
    wait = consolidate_after.wait_of(candidate.pool, candidate.claim) if candidate.pool else None
    if not wait:
        return True
    quiet_since = consolidate_after.sampled(candidate.snapshot, candidate.claim).quiet_since or 0
    return candidate.snapshot.now >= quiet_since + 2 * wait
