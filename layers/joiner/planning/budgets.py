"""How many of a pool's nodes may start to leave now."""

import math
from datetime import UTC, datetime

from cronsim import CronSim

from joiner.model.claims import ClaimPhase
from joiner.model.disruptions import Phase, Reason
from joiner.model.pools import Budget, Pool
from joiner.model.snapshot import Snapshot


def allowed_disruptions(snapshot: Snapshot, pool: Pool, reason: Reason) -> float:
    """Infinite where no budget applies."""
    total = disturbed = 0
    for claim in snapshot.state.claims:
        leaving = snapshot.leaving.get(claim.instance_id)
        ending = leaving is not None and leaving.phase is Phase.TERMINATING
        if claim.pool == pool.name and claim.phase is ClaimPhase.READY and not ending:
            node = snapshot.node_of(claim)
            total += 1
            disturbed += leaving is not None or node is None or not node.ready
    sizes = [_size(budget, total) for budget in pool.budgets if _applies(budget, reason, snapshot.now)]
    return max(min(sizes, default=math.inf) - disturbed, 0)


def _size(budget: Budget, total: int) -> int:
    return -(-total * int(budget.nodes[:-1]) // 100) if budget.nodes.endswith("%") else int(budget.nodes)


def _applies(budget: Budget, reason: Reason, now: float) -> bool:
    if budget.reasons and reason not in budget.reasons:
        return False
    if budget.schedule is None:
        return True
    opening = next(CronSim(budget.schedule, datetime.fromtimestamp(now - budget.duration, UTC)), None)
    return opening is not None and opening.timestamp() <= now
