"""The cheaper way out when kube-scheduler leaves a pod pending that a committed command has evicted.

Either a further node is launched for the pod, or one of the nodes that are draining is kept. The command's other nodes
still leave, so its replacements never stay beside all the nodes that they were to replace.
"""

from collections import defaultdict

from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import default_allocatable
from joiner.model.k8s.requirements import any_satisfied
from joiner.model.plan import Plan
from joiner.model.records.disruptions import Disruption
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import total_requests
from joiner.planning.disruption.candidates import Candidate, candidates_of
from joiner.planning.scheduling.offerings import node_cost


def nodes_to_keep(snapshot: Snapshot, plan: Plan) -> dict[str, str]:
    """Returns the disruptions to cancel, by id and with the reason, where that costs no more than the launches.

    It is at most one for each command: that of the cheapest draining node which has room for the pending pods.
    """
    commands: dict[str, list[Disruption]] = defaultdict(list)
    for disruption in snapshot.committed.values():
        commands[disruption.command].append(disruption)
    if not (commands and plan.launch):
        return {}

    candidates = {candidate.claim.instance_id: candidate for candidate in candidates_of(snapshot)}
    to_keep = {}
    for disruptions in commands.values():
        workloads = {workload for disruption in disruptions for workload in disruption.workloads}
        new_nodes = [node for node in plan.launch if any(_is_successor(pod, workloads) for pod in node.pods)]
        if not new_nodes:
            continue
        pods = [pod for node in new_nodes for pod in node.pods]
        launch_cost = sum(node.offerings[0].cost + node_cost(snapshot.node_templates[node.pool]) for node in new_nodes)

        cost_by_id = {}
        for disruption in disruptions:
            candidate = candidates.get(disruption.target.instance_id)
            is_only_disruption = snapshot.leaving[disruption.target.instance_id] is disruption
            if candidate and is_only_disruption and candidate.cost <= launch_cost and _has_room(candidate, pods):
                cost_by_id[disruption.id] = candidate.cost
        if cost_by_id:
            cheapest = min(cost_by_id, key=cost_by_id.__getitem__)
            to_keep[cheapest] = f"{pods[0].key} was pending, and a further node would have cost no less than this one"
    return to_keep


def _is_successor(pod: Pod, workloads: set[str]) -> bool:
    return not pod.node and pod.workload in workloads


def _has_room(candidate: Candidate, pods: list[Pod]) -> bool:
    """Whether the pods select the node, and fit beside its pods that are not terminating."""
    node, storage = candidate.node, candidate.snapshot.storage
    staying = [pod for pod in candidate.pods if not pod.finished and pod.deletion_timestamp is None]
    requested = total_requests([*staying, *pods], storage)
    allocatable = candidate.snapshot.allocatable_of(node)
    fits = all(amount <= allocatable.get(name, default_allocatable(name)) for name, amount in requested.items())
    return node.ready and fits and all(any_satisfied(pod.shape.node_affinity, node.labels) for pod in pods)
