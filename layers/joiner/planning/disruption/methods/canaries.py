"""Canaries: one new node has to run well before the rest of its pool is replaced for drift.

A canary is recognized from the nodes that exist, so nothing about it is stored.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from joiner.model.clock import rfc3339
from joiner.model.plan import BlockCode, Blocker, Removal
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.candidates import Candidate, is_pool_changing
from joiner.planning.disruption.drift import drifts


class Canaries:
    """The state of each pool's canary. Without `rollout.canary` in the Cluster, it blocks nothing."""

    def __init__(self, snapshot: Snapshot, nodes: Sequence[Candidate], causes: Mapping[Candidate, Removal]) -> None:
        self._snapshot = snapshot
        self.still_on_trial: dict[Candidate, Blocker] = {}  # the canaries, which stay until they have passed
        # The drifted nodes of the pools where no canary has passed. None means that the node may go, to make one.
        self._awaiting: dict[Candidate, Blocker | None] = {}

        trial_seconds = snapshot.cluster.rollout.canary_seconds
        if trial_seconds is None:
            return
        drifted_by_pool = defaultdict(list)
        for candidate, cause in causes.items():
            gets_replacement = candidate.workload_pods or candidate.pool_status.target_nodes
            if cause.reason.rules.needs_canary and candidate.pool and gets_replacement:
                drifted_by_pool[candidate.claim.pool].append(candidate)
        for pool, drifted in drifted_by_pool.items():
            self._judge_pool(pool, drifted, [node for node in nodes if node.claim.pool == pool], trial_seconds)

    def blocker(self, candidate: Candidate) -> Blocker | None:
        """Returns the canary that a drifted node waits for, if there is one or one is on its way."""
        return self._awaiting.get(candidate)

    def awaits_canary(self, candidate: Candidate) -> bool:
        """Whether the node has drifted, and no canary of its pool has passed."""
        return candidate in self._awaiting

    def one_per_unproven_pool(self, queue: list[Candidate]) -> list[Candidate]:
        """Returns the queue with only the first drifted node of each pool that has no canary yet."""
        kept = []
        unproven_pools = set()
        for candidate in queue:
            if self.awaits_canary(candidate):
                if candidate.claim.pool in unproven_pools:
                    continue
                unproven_pools.add(candidate.claim.pool)
            kept.append(candidate)
        return kept

    def _judge_pool(self, pool: str, drifted: list[Candidate], nodes: list[Candidate], trial_seconds: float) -> None:
        updated = self._updated_nodes(pool, drifted, nodes)
        problems = self._problems(updated, drifted, trial_seconds) if updated else {}
        if updated and not problems:
            return

        for node, problem in problems.items():
            self.still_on_trial[node] = Blocker(BlockCode.CANARY, f"it is its pool's canary, and {problem}")
        blocker = None
        if problems:
            canary, problem = next(iter(problems.items()))
            blocker = Blocker(BlockCode.CANARY, f"it waits for the canary {canary.node.name}: {problem}")
        elif is_pool_changing(self._snapshot, pool):
            blocker = Blocker(BlockCode.CANARY, "it waits for a canary, which is on its way")
        self._awaiting |= dict.fromkeys(drifted, blocker)

    def _updated_nodes(self, pool: str, drifted: list[Candidate], nodes: list[Candidate]) -> list[Candidate]:
        """Returns the pool's nodes that are newer than every drifted node and have not drifted, oldest first.

        If the drifted nodes run real pods, a node that runs none proves nothing, and is left out.
        """
        newest_drifted = max(node.claim.created_at for node in drifted)
        needs_pods = any(node.real_pods for node in drifted)
        return [
            node
            for node in sorted(nodes, key=lambda node: (node.claim.created_at, node.claim.id))
            if node.claim.phase is NodeClaimPhase.READY
            and node.claim.created_at > newest_drifted
            and node.claim.instance_id not in self._snapshot.leaving
            and (node.real_pods or not needs_pods)
            and not any(drifts(node, self._snapshot.node_templates[pool]))
        ]

    def _problems(
        self, updated: list[Candidate], drifted: list[Candidate], trial_seconds: float
    ) -> dict[Candidate, str]:
        """Returns why each updated node has not passed.

        The oldest is the canary. A later node counts too if it fails a workload that the drifted nodes run well.
        """
        canary, *later = updated
        healthy_workloads = {pod.workload for node in drifted for pod in node.pods if not pod.unready}
        problems = {canary: self._canary_problem(canary, trial_seconds)}
        for node in later:
            problems[node] = _unready_pod(node, healthy_workloads)
        return {node: problem for node, problem in problems.items() if problem}

    def _canary_problem(self, canary: Candidate, trial_seconds: float) -> str | None:
        if not canary.node.ready or canary.node.failing_condition:
            return "its Node is not healthy"
        if problem := _unready_pod(canary, workloads=None):
            return problem
        passes_at = (canary.claim.ready_at or 0) + trial_seconds
        if self._snapshot.now < passes_at:
            return f"its trial lasts until {rfc3339(math.ceil(passes_at))}"
        return None


def _unready_pod(node: Candidate, workloads: Collection[str] | None) -> str | None:
    """Names a running pod on the node that is not Ready. It has to be of these workloads, if any are given."""
    for pod in node.pods:
        is_relevant = workloads is None or pod.workload in workloads
        if is_relevant and pod.unready and not pod.finished and pod.deletion_timestamp is None:
            return f"{pod.key} is not Ready on it"
    return None
