"""Steering scale-in: the pod deletion costs that make a ReplicaSet delete its pods on the newest nodes first.

Left alone, a ReplicaSet thins all nodes evenly, and consolidation then has to evict the pods that remain. A cost
depends only on the node's age, so that most pods are annotated once in their life.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod
from joiner.model.snapshot import Snapshot

# Costs count minutes from here. They must stay small beside 2^27, by which a pod's cost adds to its node's
# disruption cost. Changing this would make the costs that pods already have look like a user's.
_EPOCH = datetime(2025, 1, 1, tzinfo=UTC).timestamp()
_SECONDS_PER_UNIT = 60
_NODES_KEPT = 2  # a ReplicaSet keeps a pod on this many nodes to the last, so that one node's loss does not stop it


def changes(snapshot: Snapshot) -> list[tuple[Pod, int]]:
    """Returns each pod that needs another deletion cost, with that cost. Those to be deleted first come first.

    A cost of 0 is Kubernetes' default, and means no annotation.
    """
    namespaces = snapshot.cluster.steered_namespaces
    if not namespaces:
        return []
    nodes = {node.name: node for node in snapshot.nodes}
    replica_sets = defaultdict(list)
    for pod in snapshot.pods:
        is_replica = pod.owner_kind == "ReplicaSet" and pod.detached_at is None
        if is_replica and pod.namespace in namespaces and pod.node in nodes and pod.is_running_workload:
            replica_sets[pod.workload].append(pod)

    steered_nodes = _steered_nodes(snapshot)
    changed = [
        (pod, cost)
        for pods in replica_sets.values()
        for pod, cost in _wanted_costs(pods, nodes)
        if cost != pod.deletion_cost and pod.node in steered_nodes
    ]
    return sorted(changed, key=lambda change: (change[1] != 0, change[1]))


def _steered_nodes(snapshot: Snapshot) -> set[str]:
    """Returns the names of the nodes that Joiner could remove once they are empty."""
    names = set()
    for claim in snapshot.state.claims:
        node, status = snapshot.node_of(claim), snapshot.pool_statuses[claim.pool]
        if node and status.may_disrupt and not status.is_static and claim.instance_id not in snapshot.leaving:
            names.add(node.name)
    return names


def _wanted_costs(pods: list[Pod], nodes: Mapping[str, Node]) -> Iterator[tuple[Pod, int]]:
    """Yields the costs for one ReplicaSet's pods. A cost that a user has set is never changed."""
    own = [pod for pod in pods if pod.deletion_cost in (0, _cost_on(nodes[pod.node]))]
    is_ranked_by_user = len(own) < len(pods)
    wants_spreading = any(pod.shape.spreads or pod.shape.anti_affinity for pod in pods)
    if is_ranked_by_user or wants_spreading:
        yield from ((pod, 0) for pod in own)
        return

    oldest_nodes = sorted({pod.node for pod in pods}, key=lambda name: (nodes[name].created_at, name))
    lacks_last_pod = set(oldest_nodes[:_NODES_KEPT])
    for pod in sorted(pods, key=lambda pod: (pod.deletion_cost != 0, pod.created_at or 0, pod.name)):
        yield pod, 0 if pod.node in lacks_last_pod else _cost_on(nodes[pod.node])
        lacks_last_pod.discard(pod.node)


def _cost_on(node: Node) -> int:
    """Returns the deletion cost of a pod on this node. It is negative, so that pods without a cost are deleted last."""
    return -max(int(node.created_at - _EPOCH) // _SECONDS_PER_UNIT, 1)
