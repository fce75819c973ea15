"""Node repair: which nodes have to go because they, or the capacity under them, are failing."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from joiner.model.clock import rfc3339
from joiner.model.ec2.instances import InstanceStatus
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.records import disruptions
from joiner.model.records.disruptions import Disruption
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.budgets import Budgets

_IMPAIRED_SECONDS = 120  # for which an instance may fail EC2's status checks
_DRAIN_SECONDS = 300  # for a node whose kubelet can still stop its pods
_MAX_UNHEALTHY_SHARE = 0.2  # of a pool or of the cluster; beyond it, repair halts


class Repairs:
    """Judges the health of the ready NodeClaims from their Nodes' conditions and EC2's instance statuses."""

    def __init__(self, snapshot: Snapshot, statuses: Mapping[str, InstanceStatus]) -> None:
        self._snapshot = snapshot
        self._statuses = statuses  # by instance id
        self._budgets = Budgets(snapshot)
        ready_claims = [claim for claim in snapshot.state.claims if claim.phase is NodeClaimPhase.READY]
        self._nodes = [(claim, node) for claim in ready_claims if (node := snapshot.node_of(claim))]
        self.unhealthy = [
            (claim, node) for claim, node in self._nodes if node.failing_condition or self._is_impaired(claim)
        ]
        self._nodes_by_pool = Counter(claim.pool for claim, _ in self._nodes)
        self._unhealthy_by_pool = Counter(claim.pool for claim, _ in self.unhealthy)

    def due(self) -> Iterator[Disruption]:
        """Yields a disruption for each node that has failed, or whose capacity EC2 is about to take away."""
        repairs_by_pool = Counter[str]()
        for claim, node in sorted(self._nodes, key=lambda pair: pair[0].unhealthy_since or math.inf):
            disruption = self._for_failure(claim, node, repairs_by_pool[claim.pool])
            if disruption and claim.instance_id not in self._snapshot.leaving:
                repairs_by_pool[claim.pool] += 1
            if disruption := disruption or self._for_ec2_notice(claim, node):
                yield disruption

    def why_halted(self, pool: str) -> str | None:
        """Returns why repair is halted in the pool, if too many of its nodes or of the cluster's are unhealthy.

        When many nodes fail at once, the cause is seldom in the nodes, and terminating them would add to the harm.
        """
        scopes = (
            (f"pool {pool}", self._unhealthy_by_pool[pool], self._nodes_by_pool[pool]),
            ("the cluster", len(self.unhealthy), len(self._nodes)),
        )
        for scope, unhealthy, total in scopes:
            if unhealthy > math.ceil(total * _MAX_UNHEALTHY_SHARE):
                return f"repair is halted, as {unhealthy} of the {total} nodes of {scope} are unhealthy"
        return None

    def why_not_yet(self, claim: NodeClaim, node: Node, already_chosen: int = 0) -> str | None:
        """Returns why a node with a failing condition is not replaced now, or None if it is due."""
        if forbidden := self._why_forbidden(claim, node, already_chosen):
            return forbidden
        now = self._snapshot.now
        unhealthy_since = now if claim.unhealthy_since is None else claim.unhealthy_since
        due_at = unhealthy_since + node.toleration_seconds
        return f"it is replaced at {rfc3339(due_at)} unless it recovers" if now < due_at else None

    def _why_forbidden(self, claim: NodeClaim, node: Node, already_chosen: int) -> str | None:
        if not self._snapshot.cluster.repair:
            return "repair is off"
        if node.protected_by or node.forbids_repair:
            return f"it is annotated {node.protected_by or labels.DO_NOT_REPAIR}, so it is not repaired"
        is_counted = claim.instance_id in self._snapshot.leaving
        if not is_counted and already_chosen >= self._budgets.repairs_left(claim.pool):
            return f"the Unhealthy budget of pool {claim.pool} allows no further repair now"
        return self._snapshot.pool_statuses[claim.pool].pause or self.why_halted(claim.pool)

    def _for_failure(self, claim: NodeClaim, node: Node, already_chosen: int) -> Disruption | None:
        now = self._snapshot.now
        deadline = now + _DRAIN_SECONDS if node.ready else now
        if self._is_impaired(claim) and not self._why_forbidden(claim, node, already_chosen):
            return self._begin(Reason.STATUS_CHECK_FAILED, claim, node, "it fails EC2's status checks", deadline)
        if node.failing_condition and not self.why_not_yet(claim, node, already_chosen):
            detail = f"it has stayed unhealthy: {node.failing_condition}"
            return self._begin(Reason.UNHEALTHY, claim, node, detail, deadline)
        return None

    def _for_ec2_notice(self, claim: NodeClaim, node: Node) -> Disruption | None:
        """Returns a disruption if the node's Capacity Block is ending, or EC2 has scheduled an event for it."""
        now = self._snapshot.now
        node_template = self._snapshot.node_templates.get(claim.pool)
        reservation = node_template.reservation(claim.offering) if node_template and claim.offering else None
        if reservation and reservation.reclaimed_at and reservation.is_ending(now):
            detail = f"its Capacity Block {reservation.id} is ending"
            return self._begin(Reason.RESERVATION_RECLAIMED, claim, node, detail, reservation.reclaimed_at)
        status = self._statuses.get(claim.instance_id)
        if status and status.event:
            return disruptions.begin_for_scheduled_event(
                disruptions.target_of(claim, node.name), status.event, status.due_at, now
            )
        return None

    def _is_impaired(self, claim: NodeClaim) -> bool:
        status = self._statuses.get(claim.instance_id)
        if status is None or status.impaired_since is None:
            return False
        return self._snapshot.now >= status.impaired_since + _IMPAIRED_SECONDS

    def _begin(self, reason: Reason, claim: NodeClaim, node: Node, detail: str, deadline: float) -> Disruption:
        target = disruptions.target_of(claim, node.name)
        return replace(disruptions.begin(reason, target, self._snapshot.now, deadline), detail=detail)
