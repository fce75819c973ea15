"""The blockers that come from a node's pods: do-not-disrupt, no controller, and PodDisruptionBudgets."""

from joiner.model.clock import rfc3339
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod, PodDisruptionBudget
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.plan import BlockCode, Blocker
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.candidates import Candidate


def for_node(candidate: Candidate, reason: Reason) -> Blocker | None:
    """Returns the first blocker among the node's running pods. A do-not-disrupt pod is named before any other."""
    snapshot = candidate.snapshot
    running = [pod for pod in candidate.pods if not pod.finished and pod.deletion_timestamp is None]
    for pod in running:
        if pod.is_protected(snapshot.now):
            message = f"{pod.key} is annotated {pod.protected_by}"
            if pod.started_at and pod.protected_for:
                message += f", until {rfc3339(pod.started_at + pod.protected_for)}"
            return Blocker(BlockCode.DO_NOT_DISRUPT, message)
    for pod in running:
        is_static_pod = pod.owner_kind == "Node"
        if not is_static_pod and (blocker := for_pod(snapshot, pod, reason)):
            return blocker
    return None


def for_pod(snapshot: Snapshot, pod: Pod, reason: Reason) -> Blocker | None:
    """Returns what keeps this pod from being evicted for this reason, apart from do-not-disrupt."""
    if pod.is_irreplaceable:
        advice = f'annotate it {labels.SAFE_TO_EVICT}: "true" if it may be lost'
        return Blocker(BlockCode.NO_CONTROLLER, f"{pod.key} has no controller to make another; {advice}")
    if pod.gang and reason.rules.spares_gangs:
        return Blocker(BlockCode.GANG, f"{pod.key} runs together with the other pods of {pod.gang}")
    if pod.is_placeholder or not reason.rules.respects_pdbs:
        return None

    pdbs = snapshot.pdbs_covering(pod)
    if not pod.shape.tolerates([DISRUPTED]):
        # The Eviction API lets a pod go that has not started, whatever its PodDisruptionBudgets say.
        return None if pod.is_starting else _pdb_blocker(snapshot, pod, pdbs)
    # The pod's successor may land on the draining node and end with it, which no PodDisruptionBudget could prevent.
    if not pod.is_daemon_or_static and (pdbs or reason.rules.blocked_by_tolerating_pods):
        message = f"{pod.key} tolerates {DISRUPTED}, so it could be scheduled straight back"
        return Blocker(BlockCode.TOLERATES_TAINT, message)
    return None


def _pdb_blocker(snapshot: Snapshot, pod: Pod, pdbs: list[PodDisruptionBudget]) -> Blocker | None:
    if not pdbs:
        return None
    if len(pdbs) > 1:
        names = " and ".join(pdb.key for pdb in pdbs)
        message = f"{names} both cover {pod.key}, so Kubernetes refuses to evict it"
        return Blocker(BlockCode.POD_DISRUPTION_BUDGET, message)

    (pdb,) = pdbs
    if pod.shared_claim and pdb.allowed < sum(map(pdb.covers, snapshot.shared_claim_users[pod.shared_claim])):
        message = f"the pods that share ResourceClaim {pod.shared_claim} must leave together, which {pdb.key} forbids"
        return Blocker(BlockCode.POD_DISRUPTION_BUDGET, message)
    if pdb.allowed >= 1 or (pod.unready and pdb.always_allows_unready):
        return None
    if pod.surges_in(snapshot.cluster.surge.namespaces):  # its successor starts first, and satisfies the budget
        return None
    return Blocker(BlockCode.POD_DISRUPTION_BUDGET, f"{pdb.key} allows no disruption")
