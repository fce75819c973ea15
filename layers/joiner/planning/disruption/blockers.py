"""What keeps a node from being tried for removal."""

import math
import re
from functools import cached_property

from joiner.model.clock import rfc3339
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.plan import BlockCode, Removal
from joiner.model.records.backoffs import BackOffKey, daemon_set_room_key, hand_back_key, node_key, workload_key
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import outstanding_shapes
from joiner.planning.disruption import consolidate_after
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.repair import Repairs

Why = tuple[BlockCode, str]
_AUTOSCALERS = re.compile("karpenter|cluster-autoscaler")


class Blockers:
    """Each method gives the first reason to stay, or None."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._now = snapshot, snapshot.now
        self.nominated: set[str] = set()  # grows with each move that is planned

    def any_removal(self, each: Candidate) -> Why | None:
        snapshot = self._snapshot
        if disruption := snapshot.leaving.get(each.claim.instance_id):
            return BlockCode.LEAVING, f"it is already leaving ({disruption.reason})"
        if disruption := snapshot.making_room.get(each.claim.instance_id):
            return BlockCode.MAKING_ROOM, disruption.detail
        if each.node.deleting:
            return BlockCode.LEAVING, "its Node is being deleted"
        if each.claim.phase is not NodeClaimPhase.READY:
            return BlockCode.JOINING, "it is not ready yet"
        if each.claim.missing_since is not None:
            return BlockCode.NOT_READY, "EC2 does not list its instance"
        if snapshot.state.unreadable:
            return (
                BlockCode.UNREADABLE_STATE,
                f"this version cannot read the stored item {snapshot.state.unreadable[0]}",
            )
        return each.pool_status.disruption_blocker

    def emptiness(self, each: Candidate) -> Why | None:
        return (
            _static(each)
            or self._expected(each)
            or self._protected(each)
            or self._waiting(each)
            or self._pods(each, Reason.EMPTY)
        )

    def replacement(self, each: Candidate, cause: Removal) -> Why | None:
        if cause.forceful:
            return self._expected(each)
        rules = cause.reason.rules
        # A terminationGracePeriod is the pool's word that a pod may delay its node's replacement, but not prevent it.
        is_bounded = (
            self._snapshot.pool_statuses[each.claim.pool].termination_grace_period is not None
            and cause.reason.rules.bounded_by_grace_period
        )
        return (
            self._expected(each)
            or self._protected(each)
            or (None if is_bounded else self._pods(each, cause.reason))
            or (self._backed_off(node_key(each.claim.instance_id)) if rules.respects_backoff else None)
            or (self._handing_back(each) if rules.needs_other_autoscaler else None)
        )

    def change_of_market(self, each: Candidate) -> Why | None:
        cause = Removal(each.node.name, each.claim.id, Reason.SPOT_SHARE)
        return self.replacement(each, cause) or self._short_of_pods(each)

    def making_room(self, each: Candidate) -> Why | None:
        return (
            self._expected(each)
            or self._protected(each)
            or self._backed_off(daemon_set_room_key(each.claim.instance_id))
        )

    def may_evict(self, pod: Pod) -> bool:
        """By itself, from a node that stays."""
        is_kept = pod.is_placeholder or pod.is_critical or pod.is_protected(self._now) or pod.deleted_by is not None
        return not (is_kept or self._pod(pod, Reason.MAKING_ROOM))

    def consolidation(self, each: Candidate) -> Why | None:
        if each.node.failing_condition or not each.node.ready:
            repair = self._repairs.hold(each.claim, each.node) or "it is due for repair"
            return BlockCode.NOT_READY, f"{each.node.failing_condition or 'its Node is not Ready'}; {repair}"
        if why := _static(each):
            return why
        count, reschedulable_pods = (
            len(each.workload_pods),
            each.reschedulable_pods if self._snapshot.active_backoffs else (),
        )
        if each.pool is None or each.pool.consolidation_policy == "WhenEmpty" or not _is_in_use(each):
            return BlockCode.NOT_EMPTY, f"it runs {count} pod{'s' * (count > 1)}"
        return (
            self._protected(each)
            or self._pods(each, Reason.UNDERUTILIZED)
            or self._expected(each)
            or self._waiting(each)
            or self._utilized(each)
            or self._backed_off(
                node_key(each.claim.instance_id), *(workload_key(pod.workload) for pod in reschedulable_pods)
            )
            or self._short_of_pods(each)
        )

    def timer(self, each: Candidate) -> Why | None:
        return self._waiting(each) if each.pool and each.pool.consolidation_policy != "WhenEmpty" else None

    def _handing_back(self, each: Candidate) -> Why | None:
        """Nothing is bought first, so no further node goes while the other autoscaler has yet to deliver."""
        if not self._has_successor:
            return BlockCode.NO_AUTOSCALER, "no pod of Karpenter or Cluster Autoscaler is Ready on a node that stays"
        return self._backed_off(hand_back_key(each.claim.pool)) or self._short_of_pods(each)

    def _expected(self, each: Candidate) -> Why | None:
        is_expected = each.node.name in self.nominated or each.node.name in self._snapshot.nominated
        if is_expected or outstanding_shapes(self._snapshot, each.claim):
            return BlockCode.NOMINATED, "pods are expected on it"
        return None

    def _protected(self, each: Candidate) -> Why | None:
        if each.node.protected_by:
            return BlockCode.DO_NOT_DISRUPT, f"it is annotated {each.node.protected_by}"
        template = each.pool.annotations if each.pool else {}
        for name in (name for name in labels.NODE_PROTECTIONS if labels.protects(template.get(name, ""))):
            return BlockCode.DO_NOT_DISRUPT, f"the template of pool {each.claim.pool} is annotated {name}"
        return None

    def _pods(self, each: Candidate, reason: Reason) -> Why | None:
        running = [pod for pod in self._snapshot.pods_on(each.node) if not pod.finished and pod.deleted_by is None]
        for pod in (pod for pod in running if pod.protected_by and pod.is_protected(self._now)):
            ends = pod.started_at and pod.protected_for and f", until {rfc3339(pod.started_at + pod.protected_for)}"
            return BlockCode.DO_NOT_DISRUPT, f"{pod.key} is annotated {pod.protected_by}{ends or ''}"
        return next(filter(None, (self._pod(pod, reason) for pod in running if pod.owner_kind != "Node")), None)

    def _pod(self, pod: Pod, reason: Reason) -> Why | None:
        if pod.is_irreplaceable:
            advice = f'annotate it {labels.SAFE_TO_EVICT}: "true" if it may be lost'
            return BlockCode.NO_CONTROLLER, f"{pod.key} has no controller to make another; {advice}"
        if pod.is_placeholder or not reason.rules.respects_pdbs:
            return None
        budgets = self._snapshot.budgets_over(pod)
        if pod.shape.tolerates([DISRUPTED]):
            # Its successor may land on the node and end with it, which no budget could prevent.
            if not pod.is_daemon_or_static and (budgets or reason.rules.blocked_by_tolerating_pods):
                return (
                    BlockCode.TOLERATES_TAINT,
                    f"{pod.key} tolerates {DISRUPTED}, so it could be scheduled straight back",
                )
        elif len(budgets) > 1:
            names = " and ".join(each.key for each in budgets)
            return BlockCode.POD_DISRUPTION_BUDGET, f"{names} both cover {pod.key}, so Kubernetes refuses to evict it"
        elif budgets and budgets[0].allowed < 1 and not (pod.unready and budgets[0].frees_unready):
            surges = pod.surges_in(self._snapshot.cluster.surge.namespaces)  # and its successor will satisfy the budget
            return None if surges else (BlockCode.POD_DISRUPTION_BUDGET, f"{budgets[0].key} allows no disruption")
        return None

    def _waiting(self, each: Candidate) -> Why | None:
        assert each.pool is not None
        if (wait := consolidate_after.wait_of(each.pool, each.claim)) is None:
            return BlockCode.CONSOLIDATION_OFF, f"pool {each.pool.name} has consolidateAfter: Never"
        sample = consolidate_after.sampled(self._snapshot, each.claim)
        since = sample.quiet_since if each.workload_pods else sample.empty_since
        if since is None or self._now >= since + wait:
            return None
        state = "its pods have just changed" if each.workload_pods else "it is empty"
        why = "; it lingers, as a node like it was bought back quickly" if each.pool.is_adaptive else ""
        return BlockCode.CONSOLIDATE_AFTER, f"{state}, and it may go at {rfc3339(math.ceil(since + wait))}{why}"

    def _utilized(self, each: Candidate) -> Why | None:
        threshold = each.thresholds.utilization
        if threshold is not None and each.utilization * 100 >= threshold:
            return (
                BlockCode.UTILIZED,
                f"it is {each.utilization:.0%} requested, and its pool's threshold is {threshold}%",
            )
        return None

    def _backed_off(self, *keys: BackOffKey) -> Why | None:
        reason = next(filter(None, map(self._snapshot.active_backoffs.get, keys)), None)
        return (BlockCode.BACK_OFF, reason) if reason else None

    def _short_of_pods(self, each: Candidate) -> Why | None:
        for pod in (pod for pod in each.reschedulable_pods if self._pending and pod.workload in self._pending):
            return (
                BlockCode.PODS_PENDING,
                f"{self._pending[pod.workload]}, of the same workload as {pod.key}, is pending",
            )
        return None

    @cached_property
    def _has_successor(self) -> bool:
        snapshot = self._snapshot
        going = {c.node for c in snapshot.state.claims if snapshot.pool_statuses[c.pool].is_handed_back}
        serving = (pod for pod in snapshot.pods if pod.node and not (pod.unready or pod.finished or pod.deleted_by))
        names = ((p.owner_name, p.labels.get("app.kubernetes.io/name", "")) for p in serving if p.node not in going)
        return any(_AUTOSCALERS.search(" ".join(each)) for each in names)

    @cached_property
    def _repairs(self) -> Repairs:
        return Repairs(self._snapshot, {})

    @cached_property
    def _pending(self) -> dict[str, str]:
        return {pod.workload: pod.key for pod in self._snapshot.pods_to_schedule if pod.needs_node}


def _static(each: Candidate) -> Why | None:
    return (BlockCode.STATIC, f"pool {each.claim.pool} has a fixed number of nodes") if each.is_static else None


def _is_in_use(each: Candidate) -> bool:
    """A node whose pods are all terminating will be empty by itself."""
    return any(pod.deleted_by is None for pod in each.workload_pods)
