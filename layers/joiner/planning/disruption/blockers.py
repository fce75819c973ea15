"""Blockers: what keeps a node from being disrupted. pod_blockers.py has those that come from its pods."""

import math
import re
from collections.abc import Iterator
from functools import cached_property

from joiner.model.clock import rfc3339
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.unreadable import UnreadableObject
from joiner.model.plan import BlockCode, Blocker, Plan, Removal, UnschedulablePod
from joiner.model.records import backoffs
from joiner.model.records.backoffs import BackOffKey
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import outstanding_shapes
from joiner.planning.disruption import consolidate_after, pod_blockers
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.repair import Repairs

EXPECTS_PODS = Blocker(BlockCode.NOMINATED, "pods are expected on it")
_CONSOLIDATION_WAIT_SECONDS = 900  # the longest that one slow drain holds up its pool's next consolidation
_OTHER_AUTOSCALERS = re.compile("karpenter|cluster-autoscaler")


class Blockers:
    """The checks of each disruption method. Each `for_` method returns the node's first blocker, or None."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._nominated = set(snapshot.committed_destinations)

    def nominate(self, plan: Plan) -> None:
        """Notes the nodes on which the plan places pods, so that no later command removes them."""
        self._nominated.update(placement.node for placement in plan.place)

    def is_nominated(self, candidate: Candidate) -> bool:
        return candidate.node.name in self._nominated

    def for_any_disruption(self, candidate: Candidate) -> Blocker | None:
        """Returns what keeps every method away from the node."""
        snapshot, claim = self._snapshot, candidate.claim
        if disruption := snapshot.leaving.get(claim.instance_id):
            return Blocker(BlockCode.LEAVING, f"it is already leaving ({disruption.reason})")
        if disruption := snapshot.making_room.get(claim.instance_id):
            return Blocker(BlockCode.MAKING_ROOM, disruption.detail)
        if candidate.node.deleting:
            return Blocker(BlockCode.LEAVING, "its Node is being deleted")
        if claim.phase is not NodeClaimPhase.READY:
            return Blocker(BlockCode.JOINING, "it is not ready yet")
        if claim.gang:
            return Blocker(BlockCode.BOOKED, f"it is held for the pods of {claim.gang}")
        if claim.missing_since is not None:
            return Blocker(BlockCode.NOT_READY, "EC2 does not list its instance")
        if snapshot.state.unreadable:
            message = f"this version cannot read the stored item {snapshot.state.unreadable[0]}"
            return Blocker(BlockCode.UNREADABLE_STATE, message)
        if unreadable := next(_unreadable_dependencies(candidate), None):
            return Blocker(BlockCode.SET_ASIDE, f"Joiner cannot read {unreadable.kind} {unreadable.name}")
        return candidate.pool_status.disruption_blocker

    def for_emptiness(self, candidate: Candidate) -> Blocker | None:
        return (
            _static_pool(candidate)
            or self._expected_pods(candidate)
            or _do_not_disrupt(candidate)
            or _consolidate_after(candidate)
            or pod_blockers.for_node(candidate, Reason.EMPTY)
        )

    def for_replacement(self, candidate: Candidate, cause: Removal) -> Blocker | None:
        if blocker := self._expected_pods(candidate):
            return blocker
        if cause.forceful:
            return None
        if blocker := _do_not_disrupt(candidate):
            return blocker

        rules = cause.reason.rules
        # With a terminationGracePeriod, a pod may delay the node's replacement but not prevent it.
        pods_only_delay = rules.bounded_by_grace_period and candidate.pool_status.termination_grace_period is not None
        if not pods_only_delay and (blocker := pod_blockers.for_node(candidate, cause.reason)):
            return blocker
        if rules.respects_backoff and (blocker := self._backoff(backoffs.node_key(candidate.claim.instance_id))):
            return blocker
        return self._other_autoscaler(candidate) if rules.needs_other_autoscaler else None

    def for_daemon_set_room(self, candidate: Candidate) -> Blocker | None:
        return (
            self._expected_pods(candidate)
            or _do_not_disrupt(candidate)
            or self._backoff(backoffs.daemon_set_room_key(candidate.claim.instance_id))
        )

    def for_spot_share(self, candidate: Candidate) -> Blocker | None:
        removal = candidate.removal(Reason.SPOT_SHARE)
        return self.for_replacement(candidate, removal) or self._pending_replicas(candidate)

    def for_consolidation(self, candidate: Candidate) -> Blocker | None:
        return (
            self._unhealthy(candidate)
            or _static_pool(candidate)
            or _only_when_empty(candidate)
            or _do_not_disrupt(candidate)
            or pod_blockers.for_node(candidate, Reason.UNDERUTILIZED)
            or self._expected_pods(candidate)
            or _consolidate_after(candidate)
            or _utilization(candidate)
            or self._consolidation_backoff(candidate)
            or self._pending_replicas(candidate)
            or self._earlier_consolidation(candidate)
        )

    def consolidate_after_alone(self, candidate: Candidate) -> Blocker | None:
        """Returns the node's consolidateAfter blocker, if its pool consolidates nodes that have pods."""
        if candidate.pool is None or candidate.pool.consolidation_policy == "WhenEmpty":
            return None
        return _consolidate_after(candidate)

    def may_evict_alone(self, pod: Pod) -> bool:
        """Whether the pod may be evicted from a node that stays."""
        if (
            pod.is_placeholder
            or pod.is_critical
            or pod.shared_claim
            or pod.deletion_timestamp is not None
            or pod.is_protected(self._snapshot.now)
        ):
            return False
        return pod_blockers.for_pod(self._snapshot, pod, Reason.MAKING_ROOM) is None

    def _expected_pods(self, candidate: Candidate) -> Blocker | None:
        """Blocks a node that a plan or kube-scheduler has chosen for pods, or whose own pods have yet to arrive."""
        is_nominated = self.is_nominated(candidate) or candidate.node.name in self._snapshot.preempting_pods
        if is_nominated or outstanding_shapes(self._snapshot, candidate.claim):
            return EXPECTS_PODS
        return None

    def _unhealthy(self, candidate: Candidate) -> Blocker | None:
        """Leaves an unhealthy node to repair, and says what repair will do."""
        node = candidate.node
        if node.ready and not node.failing_condition:
            return None
        outlook = self._repairs.why_not_yet(candidate.claim, node) or "it is due for repair"
        return Blocker(BlockCode.NOT_READY, f"{node.failing_condition or 'its Node is not Ready'}; {outlook}")

    def _other_autoscaler(self, candidate: Candidate) -> Blocker | None:
        """Blocks a hand-back until the other autoscaler runs, and has found nodes for the pods evicted so far."""
        if not self._is_other_autoscaler_running:
            message = "no pod of Karpenter or Cluster Autoscaler is Ready on a node that stays"
            return Blocker(BlockCode.NO_AUTOSCALER, message)
        return self._backoff(backoffs.hand_back_key(candidate.claim.pool)) or self._pending_replicas(candidate)

    def _consolidation_backoff(self, candidate: Candidate) -> Blocker | None:
        if not self._snapshot.active_backoffs:  # the usual case, which needs no key for each pod
            return None
        workload_keys = [backoffs.workload_key(pod.workload) for pod in candidate.reschedulable_pods]
        return self._backoff(backoffs.node_key(candidate.claim.instance_id), *workload_keys)

    def _backoff(self, *keys: BackOffKey) -> Blocker | None:
        for key in keys:
            if reason := self._snapshot.active_backoffs.get(key):
                return Blocker(BlockCode.BACK_OFF, reason)
        return None

    def _pending_replicas(self, candidate: Candidate) -> Blocker | None:
        """Blocks a node that runs a pod of a workload which already has a pod pending."""
        if not self._pending_by_workload:
            return None
        for pod in candidate.reschedulable_pods:
            if pending := self._pending_by_workload.get(pod.workload):
                return Blocker(BlockCode.PODS_PENDING, f"{pending}, of the same workload as {pod.key}, is pending")
        return None

    def _earlier_consolidation(self, candidate: Candidate) -> Blocker | None:
        """Blocks a node while another consolidation in its pool has pods to evict.

        kube-scheduler prefers empty nodes, so the pods of each would take the room on the other's replacements.
        """
        if draining := self._consolidating_pools.get(candidate.claim.pool):
            return Blocker(BlockCode.CONSOLIDATING, f"the consolidation of {draining} still has pods to evict")
        return None

    @cached_property
    def _consolidating_pools(self) -> dict[str, str]:
        """The pools in which a recent consolidation has pods to evict, each with a node that runs some."""
        snapshot = self._snapshot
        nodes = {node.name: node for node in snapshot.nodes}
        pools = {}
        for disruption in snapshot.state.disruptions:
            is_recent = snapshot.now < disruption.started_at + _CONSOLIDATION_WAIT_SECONDS
            if is_recent and disruption.is_under_way and disruption.reason.rules.needs_exact_replacement:
                pods = snapshot.pods_on(nodes.get(disruption.target.node))
                if any(pod.is_running_workload for pod in pods):
                    pools[disruption.target.pool] = disruption.target.node
        return pools

    @cached_property
    def _is_other_autoscaler_running(self) -> bool:
        """Whether a pod of Karpenter or Cluster Autoscaler is Ready on a node that is not being handed back."""
        snapshot = self._snapshot
        handed_back = {
            claim.node for claim in snapshot.state.claims if snapshot.pool_statuses[claim.pool].is_handed_back
        }
        for pod in snapshot.pods:
            is_serving = pod.node and not (pod.unready or pod.finished or pod.deletion_timestamp)
            names = f"{pod.owner_name} {pod.labels.get('app.kubernetes.io/name', '')}"
            if is_serving and pod.node not in handed_back and _OTHER_AUTOSCALERS.search(names):
                return True
        return False

    @cached_property
    def _repairs(self) -> Repairs:
        return Repairs(self._snapshot, statuses={})

    @cached_property
    def _pending_by_workload(self) -> dict[str, str]:
        """The key of one pending pod of each workload that has any."""
        return {pod.workload: pod.key for pod in self._snapshot.pods_to_schedule if pod.needs_node}


def no_room_for(unschedulable: UnschedulablePod) -> Blocker:
    """Returns the blocker of a node whose pod fits nowhere else."""
    return Blocker(BlockCode.NO_ROOM, f"{unschedulable.pod.key} has nowhere to go: {unschedulable.reason}")


def no_room_blockers(what_if_plan: Plan) -> dict[str, Blocker]:
    """Returns, by node name, a blocker for the first pod of each node that the plan finds no place for."""
    blockers: dict[str, Blocker] = {}
    for unschedulable in what_if_plan.unschedulable:
        blockers.setdefault(unschedulable.pod.node, no_room_for(unschedulable))
    return blockers


def _unreadable_dependencies(candidate: Candidate) -> Iterator[UnreadableObject]:
    """Yields the unreadable objects among the node's CSINode, and its workload pods' namespaces and volumes."""
    snapshot = candidate.snapshot
    if not (snapshot.storage.unreadable or snapshot.unreadable_namespaces):
        return
    for unreadable in snapshot.storage.unreadable:
        if (unreadable.kind, unreadable.name) == ("CSINode", candidate.node.name):
            yield unreadable
    for pod in candidate.workload_pods:
        yield from (namespace for namespace in snapshot.unreadable_namespaces if namespace.name == pod.namespace)
        yield from filter(None, map(snapshot.storage.unreadable_for, pod.volume_keys))


def _static_pool(candidate: Candidate) -> Blocker | None:
    if candidate.pool_status.is_static:
        return Blocker(BlockCode.STATIC, f"pool {candidate.claim.pool} has a fixed number of nodes")
    return None


def _only_when_empty(candidate: Candidate) -> Blocker | None:
    """Blocks a node whose pool removes only empty nodes, or that will be empty once its pods have terminated."""
    pool, pods = candidate.pool, candidate.workload_pods
    will_empty_itself = all(pod.deletion_timestamp is not None for pod in pods)
    if pool is None or pool.consolidation_policy == "WhenEmpty" or will_empty_itself:
        noun = "pods" if len(pods) > 1 else "pod"
        return Blocker(BlockCode.NOT_EMPTY, f"it runs {len(pods)} {noun}")
    return None


def _do_not_disrupt(candidate: Candidate) -> Blocker | None:
    """Blocks a node that is annotated against disruption, or whose pool's template now is."""
    if candidate.node.protected_by:
        return Blocker(BlockCode.DO_NOT_DISRUPT, f"it is annotated {candidate.node.protected_by}")
    annotations = candidate.pool.annotations if candidate.pool else {}
    for name in labels.NODE_PROTECTIONS:
        if labels.protects(annotations.get(name, "")):
            message = f"the template of pool {candidate.claim.pool} is annotated {name}"
            return Blocker(BlockCode.DO_NOT_DISRUPT, message)
    return None


def _consolidate_after(candidate: Candidate) -> Blocker | None:
    """Blocks a node that has been empty, or has had the same pods, for less than its consolidateAfter."""
    pool = candidate.pool
    assert pool is not None
    wait = consolidate_after.wait_of(pool, candidate.claim)
    if wait is None:
        return Blocker(BlockCode.CONSOLIDATION_OFF, f"pool {pool.name} has consolidateAfter: Never")

    claim = consolidate_after.sampled(candidate.snapshot, candidate.claim)
    since = claim.quiet_since if candidate.workload_pods else claim.empty_since
    if since is None or candidate.snapshot.now >= since + wait:
        return None
    state = "its pods have just changed" if candidate.workload_pods else "it is empty"
    message = f"{state}, and it may go at {rfc3339(math.ceil(since + wait))}"
    if pool.is_adaptive:
        message += "; the wait is longer, as a node like it was needed again soon after its removal"
    return Blocker(BlockCode.CONSOLIDATE_AFTER, message)


def _utilization(candidate: Candidate) -> Blocker | None:
    threshold = candidate.thresholds.utilization
    if threshold is None or candidate.utilization * 100 < threshold:
        return None
    message = f"it is {candidate.utilization:.0%} requested, and its pool's threshold is {threshold}%"
    return Blocker(BlockCode.UTILIZED, message)
