"""One node proves a change before the rest of its pool drifts. It is judged from the fleet, so nothing is stored."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from joiner.model.clock import rfc3339
from joiner.model.plan import BlockCode, Removal
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.blockers import Why
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.drift import drifts


class Canaries:
    def __init__(self, snapshot: Snapshot, nodes: Iterable[Candidate], causes: Mapping[Candidate, Removal]) -> None:
        self._snapshot = snapshot
        self.on_trial: dict[Candidate, Why] = {}  # the canaries, which stay until they have passed
        self._waits: dict[str, str] = {}  # by pool: what its drifted nodes wait for, or "" if one of them may go
        self._drifted: set[Candidate] = set()
        by_pool, soak = defaultdict(list), snapshot.cluster.rollout.canary_seconds
        for each in (each for each, cause in causes.items() if cause.reason.rules.needs_canary and soak is not None):
            if each.pool and (
                each.workload_pods or each.pool_status.target_nodes
            ):  # any other just goes, and nothing replaces it
                by_pool[each.claim.pool].append(each)
        for pool, drifted in by_pool.items():
            self._drifted.update(drifted)
            self._judge(pool, drifted, [each for each in nodes if each.claim.pool == pool], soak or 0)

    def hold(self, each: Candidate) -> Why | None:
        wait = self._waits.get(each.claim.pool) if each in self._drifted else None
        return (BlockCode.CANARY, wait) if wait else None

    def thinned(self, queue: list[Candidate]) -> list[Candidate]:
        """Only the first drifted node of each pool that has no canary yet."""
        first = {each.claim.pool: each for each in reversed(queue) if self.is_unproved(each)}
        return [each for each in queue if not self.is_unproved(each) or first[each.claim.pool] is each]

    def is_unproved(self, each: Candidate) -> bool:
        return each in self._drifted and each.claim.pool in self._waits

    def _judge(self, pool: str, drifted: list[Candidate], nodes: list[Candidate], soak: float) -> None:
        snapshot, newest = self._snapshot, max(each.claim.created_at for each in drifted)
        needs_pods = any(map(_serves, drifted))
        current = [
            each
            for each in sorted(nodes, key=lambda each: (each.claim.created_at, each.claim.id))
            if each.claim.phase is NodeClaimPhase.READY
            and each.claim.created_at > newest
            and each.claim.instance_id not in snapshot.leaving
            and (_serves(each) or not needs_pods)
            and not any(drifts(each, snapshot.node_templates[pool]))
        ]
        # The first is the canary. A later one counts too where it fails a workload that the old nodes serve.
        served = {pod.workload for each in drifted for pod in snapshot.pods_on(each.node) if not pod.unready}
        found = [(each, self._fault(each, soak)) for each in current[:1]]
        found += [(each, self._unready(each, served)) for each in current[1:]]
        faults = {each: why for each, why in found if why}
        if current and not faults:
            return
        self.on_trial |= {
            each: (BlockCode.CANARY, f"it is its pool's canary, and {why}") for each, why in faults.items()
        }
        own = (claim for claim in snapshot.state.claims if claim.pool == pool)
        is_coming = any(
            claim.phase is not NodeClaimPhase.READY or claim.instance_id in snapshot.leaving for claim in own
        )
        waits = (f"it waits for the canary {each.node.name}: {why}" for each, why in faults.items())
        self._waits[pool] = next(waits, "it waits for a canary, which is on its way" if is_coming else "")

    def _fault(self, each: Candidate, soak: float) -> str:
        """Empty once it has passed."""
        if not each.node.ready or each.node.failing_condition:
            return "its Node is not healthy"
        until = (each.claim.ready_at or 0) + soak
        trial = f"its trial lasts until {rfc3339(math.ceil(until))}" if self._snapshot.now < until else ""
        return self._unready(each, None) or trial

    def _unready(self, each: Candidate, workloads: set[str] | None) -> str:
        for pod in (pod for pod in self._snapshot.pods_on(each.node) if workloads is None or pod.workload in workloads):
            if pod.unready and not pod.finished and pod.deleted_by is None:
                return f"{pod.key} is not Ready on it"
        return ""


def _serves(each: Candidate) -> bool:
    return bool(each.real_pods)
