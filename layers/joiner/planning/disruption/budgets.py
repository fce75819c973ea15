"""How many of a pool's nodes may start to leave now."""

import math
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim

from joiner.model.config.node_pool import DEFAULT_BUDGETS, Budget
from joiner.model.records.disruptions import Phase
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.candidates import Candidate


class Budgets:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._total, self._disturbed = snapshot, Counter[str](), Counter[str]()
        self._sizes: dict[tuple[str, Reason], float] = {}
        self._unwell: dict[str, str] = {}
        ending = {t.instance_id for d in snapshot.state.disruptions if d.phase is Phase.TERMINATING for t in d.targets}
        for claim in snapshot.state.claims:
            if claim.phase is NodeClaimPhase.READY and claim.instance_id not in ending:
                node = snapshot.node_of(claim)
                is_well = node is not None and node.ready and not node.deleting
                if node and not node.ready:
                    self._unwell[claim.pool] = node.name
                is_busy = claim.instance_id in snapshot.leaving or claim.instance_id in snapshot.making_room
                self._total[claim.pool] += 1
                self._disturbed[claim.pool] += is_busy or not is_well

    def size(self, pool: str, reason: Reason) -> float:
        """The smallest budget that applies now. Infinite where none does."""
        if (pool, reason) not in self._sizes:
            node_template = self._snapshot.node_templates.get(pool)
            budgets = node_template.pool.budgets if node_template else DEFAULT_BUDGETS
            sizes = (_size(each, self._total[pool]) for each in budgets if self._applies(each, reason))
            self._sizes[pool, reason] = min(sizes, default=math.inf)
        return self._sizes[pool, reason]

    def left(self, pool: str, reason: Reason) -> float:
        return max(self.size(pool, reason) - self._disturbed[pool], 0)

    def admitted(self, queue: list[Candidate], reason: Reason, beside: Iterable[Candidate] = ()) -> list[Candidate]:
        """The first of each pool that could leave now, along with those `beside`."""
        taken, admitted = Counter(each.claim.pool for each in beside), []
        for each in queue:
            taken[each.claim.pool] += 1
            admitted += [each] if taken[each.claim.pool] <= self.left(each.claim.pool, reason) else []
        return admitted

    def spend(self, pool: str) -> None:
        self._disturbed[pool] += 1

    def shortfall(self, pool: str, reason: Reason) -> str:
        if size := self.size(pool, reason):
            unwell = f" or not Ready, such as {self._unwell[pool]}" if pool in self._unwell else ""
            return f"the budgets of pool {pool} allow {size:.0f} at once now, and as many are leaving{unwell}"
        return f"the budgets of pool {pool} allow no disruption now"

    def _applies(self, budget: Budget, reason: Reason) -> bool:
        if budget.reasons and reason.rules.budget not in budget.reasons:
            return False
        return is_open(budget, self._snapshot.now, self._snapshot.cluster.time_zone)


def is_open(budget: Budget, now: float, time_zone: str) -> bool:
    if budget.schedule is None:
        return True
    opening = next(CronSim(budget.schedule, datetime.fromtimestamp(now - budget.duration, ZoneInfo(time_zone))), None)
    return opening is not None and opening.timestamp() <= now


def _size(budget: Budget, total: int) -> int:
    return -(-total * int(budget.nodes[:-1]) // 100) if budget.nodes.endswith("%") else int(budget.nodes)
