"""Whether a DaemonSet's pending pod fits its node, and which pods would have to be evicted for it to fit."""

from collections.abc import Iterable

from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import Resources
from joiner.model.node_template import NodeTemplate
from joiner.model.state_nodes import total_requests
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.scheduling.pod_matrix import BASIC_RESOURCES


def pending_daemon_pods(candidate: Candidate) -> list[Pod]:
    """Returns the DaemonSet pods that find no room on the node, if the Cluster asks Joiner to make room for them."""
    snapshot = candidate.snapshot
    if not snapshot.cluster.rollout.makes_room:
        return []
    return snapshot.unschedulable_daemon_pods.get(candidate.node.name, [])


def is_too_small(candidate: Candidate, node_template: NodeTemplate) -> bool:
    """Whether the node could not hold its DaemonSet pods even if it ran nothing else.

    The planner's estimate for the instance type has to agree, or the replacement would be the same type again.
    """
    snapshot, node, offering = candidate.snapshot, candidate.node, candidate.claim.offering
    instance_type = snapshot.catalog.types.get(offering.instance_type) if offering else None
    if instance_type is None or not pending_daemon_pods(candidate):
        return False
    daemon_pods = [
        daemon_set.pod
        for daemon_set in snapshot.daemon_sets
        if daemon_set.runs_on(node.labels, node_template.pool.taints)
    ]
    real_and_estimated = (node.allocatable, node_template.allocatable(instance_type))
    return all(_shortfall(candidate, daemon_pods, allocatable) for allocatable in real_and_estimated)


def shortfall_on(candidate: Candidate) -> Resources:
    """Returns what has to be freed for the pending DaemonSet pods, beyond what terminating pods will free."""
    staying = [pod for pod in candidate.pods if not (pod.finished or pod.deletion_timestamp or pod.is_placeholder)]
    allocatable = candidate.snapshot.allocatable_of(candidate.node)
    return _shortfall(candidate, staying + pending_daemon_pods(candidate), allocatable)


def pods_to_evict(shortfall: Resources, evictable: list[Pod]) -> list[Pod]:
    """Returns few pods whose eviction covers the shortfall, or no pod if evicting them all would not cover it.

    Each step takes the pod that covers most of what is still short. A tie goes to the lowest priority, and then to
    the smallest pod.
    """

    def share_covered(pod: Pod) -> float:
        return sum(min(pod.shape.requests.get(resource, 0) / amount, 1) for resource, amount in shortfall.items())

    remaining = sorted(evictable, key=lambda pod: (pod.priority, pod.shape.request_items, pod.key))
    chosen = []
    while shortfall:
        best = max(remaining, key=share_covered, default=None)
        if best is None or not share_covered(best):
            return []
        remaining.remove(best)
        chosen.append(best)
        shortfall = _positive_difference(shortfall, best.shape.requests)
    return chosen


def _shortfall(candidate: Candidate, pods: Iterable[Pod], allocatable: Resources) -> Resources:
    requested = total_requests(pods, candidate.snapshot.storage)
    return _positive_difference({resource: requested.get(resource, 0) for resource in BASIC_RESOURCES}, allocatable)


def _positive_difference(amounts: Resources, less: Resources) -> Resources:
    difference = {resource: amount - less.get(resource, 0) for resource, amount in amounts.items()}
    return {resource: amount for resource, amount in difference.items() if amount > 0}
