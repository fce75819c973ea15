"""A NodePool's disruption budgets: how many of its nodes may start to leave now."""

import math
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim

from joiner.model.config.node_pool import DEFAULT_BUDGET_REASONS, DEFAULT_BUDGETS, DisruptionBudget
from joiner.model.k8s.quantities import divide_rounding_up
from joiner.model.plan import BlockCode, Blocker
from joiner.model.records.disruptions import DisruptionPhase
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.candidates import Candidate


class Budgets:
    """What is left of each pool's budgets. As in Karpenter, nodes that are leaving or not Ready use them up."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._node_count = Counter[str]()  # this and the next two are by pool
        self._disrupted_count = Counter[str]()
        self._not_ready_example: dict[str, str] = {}
        self._sizes: dict[tuple[str, Reason], float] = {}

        terminating = {
            disruption.target.instance_id
            for disruption in snapshot.state.disruptions
            if disruption.phase is DisruptionPhase.TERMINATING
        }
        for claim in snapshot.state.claims:
            if claim.phase is not NodeClaimPhase.READY or claim.instance_id in terminating:
                continue
            self._node_count[claim.pool] += 1
            node = snapshot.node_of(claim)
            if node and not node.ready:
                self._not_ready_example[claim.pool] = node.name
            is_healthy = node is not None and node.ready and not node.deleting
            is_disrupted = claim.instance_id in snapshot.leaving or claim.instance_id in snapshot.making_room
            if is_disrupted or not is_healthy:
                self._disrupted_count[claim.pool] += 1

    def size(self, pool: str, reason: Reason) -> float:
        """Returns the smallest of the pool's budgets that apply now, in nodes, or infinity if none applies."""
        if (pool, reason) not in self._sizes:
            node_template = self._snapshot.node_templates.get(pool)
            budgets = node_template.pool.budgets if node_template else DEFAULT_BUDGETS
            sizes = [_in_nodes(budget, self._node_count[pool]) for budget in budgets if self._applies(budget, reason)]
            self._sizes[pool, reason] = min(sizes, default=math.inf)
        return self._sizes[pool, reason]

    def left(self, pool: str, reason: Reason) -> float:
        """Returns how many more of the pool's nodes may start to leave for this reason."""
        return max(self.size(pool, reason) - self._disrupted_count[pool], 0)

    def allowed(
        self, queue: list[Candidate], reason: Reason, already_chosen: Iterable[Candidate] = ()
    ) -> list[Candidate]:
        """Returns the first nodes of the queue, pool by pool, that could leave together with those already chosen."""
        return self.allowed_by_reason(dict.fromkeys(queue, reason), already_chosen)

    def allowed_by_reason(self, queue: dict[Candidate, Reason], already_chosen: Iterable[Candidate]) -> list[Candidate]:
        """Returns the same as `allowed`, for a queue in which each node has a reason of its own."""
        chosen_by_pool = Counter(candidate.claim.pool for candidate in already_chosen)
        allowed = []
        for candidate, reason in queue.items():
            pool = candidate.claim.pool
            if chosen_by_pool[pool] < self.left(pool, reason):
                chosen_by_pool[pool] += 1
                allowed.append(candidate)
        return allowed

    def blocker(self, pool: str, reason: Reason, already_chosen: int = 0) -> Blocker | None:
        """Returns a blocker if the budgets allow no node of the pool to leave, beyond those already chosen."""
        if already_chosen < self.left(pool, reason):
            return None
        size = self.size(pool, reason)
        if not size:
            return Blocker(BlockCode.BUDGET, f"the budgets of pool {pool} allow no disruption now")
        message = f"the budgets of pool {pool} allow {size:.0f} at once now, and as many are leaving"
        if pool in self._not_ready_example:
            message += f" or not Ready, such as {self._not_ready_example[pool]}"
        return Blocker(BlockCode.BUDGET, message)

    def repairs_left(self, pool: str) -> float:
        """Returns how many more of the pool's nodes may start to leave as unhealthy.

        Nodes that are not Ready use none of this up, or they would block their own repair.
        """
        leaving = (disruption for disruption in self._snapshot.leaving.values() if disruption.target.pool == pool)
        return max(self.size(pool, Reason.UNHEALTHY) - sum(1 for _ in leaving), 0)

    def spend(self, pool: str) -> None:
        """Counts one more of the pool's nodes as leaving."""
        self._disrupted_count[pool] += 1

    def _applies(self, budget: DisruptionBudget, reason: Reason) -> bool:
        if reason.rules.budget not in (budget.reasons or DEFAULT_BUDGET_REASONS):
            return False
        return is_open(budget, self._snapshot.now, self._snapshot.cluster.time_zone)


def is_open(budget: DisruptionBudget, now: float, time_zone: str) -> bool:
    """Whether the budget is in force: it has no schedule, or its schedule has fired within its duration."""
    if budget.schedule is None:
        return True
    earliest_start = datetime.fromtimestamp(now - budget.duration, ZoneInfo(time_zone))
    start = next(CronSim(budget.schedule, earliest_start), None)
    return start is not None and start.timestamp() <= now


def _in_nodes(budget: DisruptionBudget, node_count: int) -> int:
    """Returns the budget as a number of nodes. A percentage is rounded up."""
    if not budget.nodes.endswith("%"):
        return int(budget.nodes)
    percent = int(budget.nodes.removesuffix("%"))
    return divide_rounding_up(node_count * percent, 100)
