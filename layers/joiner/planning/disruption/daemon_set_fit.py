"""Nodes on which a DaemonSet's pod finds no room, and the pods whose eviction would make it."""

from collections.abc import Iterable

from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import Resources
from joiner.model.node_template import NodeTemplate
from joiner.model.state_nodes import total_requests
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.scheduling.pod_matrix import BASIC_RESOURCES


def waiting_on(each: Candidate) -> list[Pod]:
    snapshot = each.snapshot
    return snapshot.waiting_daemons.get(each.node.name, []) if snapshot.cluster.rollout.makes_room else []


def is_too_small(each: Candidate, node_template: NodeTemplate) -> bool:
    """For its DaemonSets alone. The planner has to think so too, or it would buy the same node again."""
    snapshot, node = each.snapshot, each.node
    kind = snapshot.catalog.types.get(each.claim.offering.instance_type) if each.claim.offering else None
    if not (kind and waiting_on(each)):
        return False
    daemons = [own.pod for own in snapshot.daemon_sets if own.runs_on(node.labels, node_template.pool.taints)]
    return all(_lack(each, daemons, room) for room in (node.allocatable, node_template.allocatable(kind)))


def lack_on(each: Candidate) -> Resources:
    """What has to be freed, beyond what pods that are shutting down will free."""
    staying = (pod for pod in each.snapshot.pods_on(each.node) if not (pod.finished or pod.deleted_by))
    real = [pod for pod in staying if not pod.is_placeholder]
    return _lack(each, [*real, *waiting_on(each)], each.node.allocatable)


def victims(lack: Resources, evictable: list[Pod]) -> list[Pod]:
    """One pod where one will do, and the least important and smallest such. None where all would not."""

    def relief(pod: Pod) -> float:
        return sum(min(pod.shape.requests.get(name, 0) / amount, 1) for name, amount in lack.items())

    chosen, left = list[Pod](), sorted(evictable, key=lambda pod: (pod.priority, pod.shape.request_items, pod.key))
    while lack:
        if not left or not relief(best := max(left, key=relief)):
            return []
        left.remove(best)
        chosen.append(best)
        lack = {name: rest for name, amount in lack.items() if (rest := amount - best.shape.requests.get(name, 0)) > 0}
    return chosen


def _lack(each: Candidate, pods: Iterable[Pod], room: Resources) -> Resources:
    load = total_requests(pods, each.snapshot.storage)
    return {name: over for name in BASIC_RESOURCES if (over := load.get(name, 0) - room.get(name, 0)) > 0}
