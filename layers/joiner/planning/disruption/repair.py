"""Which nodes have to go because they, or the capacity under them, are failing."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from joiner.model.clock import rfc3339
from joiner.model.ec2.instances import InstanceStatus
from joiner.model.k8s.nodes import Node
from joiner.model.records import disruptions
from joiner.model.records.disruptions import Disruption
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot

_IMPAIRED_SECONDS = 120
_GRACE_SECONDS = 300  # for a node whose kubelet can still stop its pods
_HALT_SHARE = 0.2


class Repairs:
    """`statuses` are EC2's, by instance id."""

    def __init__(self, snapshot: Snapshot, statuses: Mapping[str, InstanceStatus]) -> None:
        self._snapshot, self._statuses = snapshot, statuses
        ready = (claim for claim in snapshot.state.claims if claim.phase is NodeClaimPhase.READY)
        self._nodes = [(claim, node) for claim in ready if (node := snapshot.node_of(claim))]
        self.unhealthy = [
            (claim, node) for claim, node in self._nodes if node.failing_condition or self._impaired(claim)
        ]
        self._sizes = Counter(claim.pool for claim, _ in self._nodes)
        self._failing = Counter(claim.pool for claim, _ in self.unhealthy)

    def due(self) -> Iterator[Disruption]:
        for claim, node in self._nodes:
            if disruption := self._failure(claim, node) or self._notice(claim, node):
                yield disruption

    def halt(self, pool: str) -> str | None:
        """When many fail at once, the cause is seldom in the nodes, and ending them would only add to the harm."""
        counts = {f"pool {pool}": (self._failing[pool], self._sizes[pool])}
        counts["the cluster"] = len(self.unhealthy), len(self._nodes)
        for where, (failing, size) in counts.items():
            if failing > math.ceil(size * _HALT_SHARE):
                return f"repair is halted, as {failing} of the {size} nodes of {where} are unhealthy"
        return None

    def hold(self, claim: NodeClaim, node: Node) -> str | None:
        """Why a node with an ailment is not replaced now."""
        snapshot = self._snapshot
        if why := self._veto(claim, node):
            return why
        due = (snapshot.now if claim.unhealthy_since is None else claim.unhealthy_since) + node.toleration_seconds
        return f"it is replaced at {rfc3339(due)} unless it recovers" if snapshot.now < due else None

    def _veto(self, claim: NodeClaim, node: Node) -> str | None:
        if not self._snapshot.cluster.repair:
            return "repair is off"
        if node.protected_by:
            return f"it is annotated {node.protected_by}, so it is not repaired"
        return self._snapshot.state.pauses.holding(claim.pool, self._snapshot.now) or self.halt(claim.pool)

    def _failure(self, claim: NodeClaim, node: Node) -> Disruption | None:
        now = self._snapshot.now
        deadline = now + _GRACE_SECONDS * node.ready
        if self._impaired(claim) and not self._veto(claim, node):
            return self._begin(Reason.STATUS_CHECK_FAILED, claim, node, "it fails EC2's status checks", deadline)
        if node.failing_condition and not self.hold(claim, node):
            return self._begin(
                Reason.UNHEALTHY, claim, node, f"it has stayed unhealthy: {node.failing_condition}", deadline
            )
        return None

    def _notice(self, claim: NodeClaim, node: Node) -> Disruption | None:
        now, status = self._snapshot.now, self._statuses.get(claim.instance_id)
        node_template = self._snapshot.node_templates.get(claim.pool)
        block = node_template.reservation(claim.offering) if node_template and claim.offering else None
        if block and block.reclaimed_at and block.is_ending(now):
            why = f"its Capacity Block {block.id} is ending"
            return self._begin(Reason.RESERVATION_RECLAIMED, claim, node, why, block.reclaimed_at)
        if status and status.event:
            return disruptions.scheduled(disruptions.target_of(claim, node.name), status.event, status.due_at, now)
        return None

    def _impaired(self, claim: NodeClaim) -> bool:
        since = self._statuses[claim.instance_id].impaired_since if claim.instance_id in self._statuses else None
        return since is not None and self._snapshot.now >= since + _IMPAIRED_SECONDS

    def _begin(self, reason: Reason, claim: NodeClaim, node: Node, why: str, deadline: float) -> Disruption:
        target = disruptions.target_of(claim, node.name)
        return replace(disruptions.begin(reason, target, self._snapshot.now, deadline), detail=why)
