"""A model of kube-scheduler's default placement, which spreads pods out and so can waste a tight plan's room."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import CPU, MEMORY
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.plan import NewNode, Plan
from joiner.model.scenario import Scenario
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode, total_requests
from joiner.planning.disruption.drain_steps import eviction_order
from joiner.planning.scheduling import pod_groups
from joiner.planning.scheduling.existing_nodes import ExistingNodes
from joiner.planning.scheduling.pod_matrix import PodMatrix, as_matrix
from joiner.planning.simulation.node_labels import PossibleLabels, SimulatedNode
from joiner.planning.simulation.scoring import default_score
from joiner.planning.simulation.topology_filter import Bindings, have_rules


def left_pending(scenario: Scenario, plan: Plan, leaving: Sequence[StateNode]) -> list[Pod]:
    """The pods that would find no node: in the order of eviction, or if those that can be held up come last."""
    snapshot = scenario.snapshot
    # A tainted node still counts as a domain of a spread, until it is deleted.
    drained = [
        dataclasses.replace(state_node, taints=(*state_node.taints, DISRUPTED)).with_pods(
            (pod for pod in state_node.pods if pod.is_daemon_or_static), snapshot.storage
        )
        for state_node in leaving
    ]
    new = [_host(snapshot, node, f"(new node {index})") for index, node in enumerate(plan.launch)]
    model = _Scheduler(snapshot, [*scenario.state_nodes, *new, *drained], scenario.pods_to_schedule)
    prompt = sorted(scenario.pods_to_schedule, key=lambda pod: (pod.is_placeholder, eviction_order(pod)))
    slow = {pod.key for pod in prompt if pod.owner_kind == "StatefulSet" or snapshot.budgets_over(pod)}
    delayed = [pod for pod in prompt if pod.key not in slow] + [pod for pod in prompt[::-1] if pod.key in slow]
    return model.refused(prompt) or (model.refused(delayed) if slow else [])


def _host(snapshot: Snapshot, node: NewNode, name: str) -> StateNode:
    """With the least room that EC2's choice could leave it."""
    node_template = snapshot.node_templates[node.pool]
    rooms = [
        node_template.schedulable_resources(snapshot.catalog.types[kind])
        for kind in {each.instance_type for each in node.offerings}
    ]
    room = {resource: min(each.get(resource, 0) for each in rooms) for resource in rooms[0]}
    own = PossibleLabels(snapshot).of(node, node.offerings[0]) | {labels.HOSTNAME: name, labels.NODE_NAME_FIELD: name}
    daemons = tuple(each.pod for each in snapshot.daemon_sets if each.runs_on(own, node_template.pool.taints))
    return StateNode(
        name,
        own,
        node_template.pool.taints,
        room,
        daemons,
        Counter(),
        True,
        True,
        total_requests(daemons, snapshot.storage),
    )


class _Scheduler:
    """It filters by every hard rule, and scores by LeastAllocated and BalancedAllocation."""

    def __init__(self, snapshot: Snapshot, state_nodes: list[StateNode], pods: list[Pod]) -> None:
        self._snapshot, self._state_nodes, existing = snapshot, state_nodes, ExistingNodes(snapshot, state_nodes)
        self._matrix = matrix = PodMatrix(
            {pod_group.relax_all(): own for pod_group, own in pod_groups.group_pods(snapshot, pods, set()).items()}
        )
        self._want_of = {pod.key: index for index in range(len(matrix.pod_groups)) for pod in matrix.waiting(index)}
        self._accepting = [existing.accepting(pod_group) for pod_group in matrix.pod_groups]
        self._size = as_matrix((pod_group.requests for pod_group in matrix.pod_groups), matrix.resources)
        self._free = existing.free(matrix.resources).T.copy()
        self._labels = existing.labels
        self._whole = np.maximum(
            as_matrix((state_node.allocatable for state_node in state_nodes), (CPU, MEMORY)), 1
        ).T.copy()

    def refused(self, pods: list[Pod]) -> list[Pod]:
        """It tries a refused pod again once the others have bound."""
        free, sites, bindings = self._free.copy(), *self._bindings({pod.shape for pod in pods})

        def bind(pod: Pod) -> bool:
            size = self._size[pod_group := self._want_of[pod.key]]
            after = free - size[:, None]
            score = np.where(
                self._accepting[pod_group] & (after[size > 0] >= 0).all(0),
                default_score(after[:2] / self._whole),
                -np.inf,
            )
            while len(score) and score[state_node := score.argmax()] > -np.inf:
                if bindings is None or not (rule := next(bindings.broken_rules(pod, sites[state_node]), None)):
                    free[:, state_node] -= size
                    if bindings:
                        bindings.bind(pod, sites[state_node])
                    return True
                domains = self._labels.column(rule.key)[1]
                score[domains == domains[state_node]] = -np.inf  # the rule would refuse the rest of that domain too
            return False

        while pods and len(refused := [pod for pod in pods if not bind(pod)]) < len(pods):
            pods = refused
        return pods

    def _bindings(self, shapes: set[PodShape]) -> tuple[list[SimulatedNode], Bindings | None]:
        if not have_rules(self._snapshot, shapes):
            return [], None
        sites = [
            SimulatedNode(state_node.name, [state_node.labels], state_node.taints) for state_node in self._state_nodes
        ]
        bindings = Bindings(self._snapshot, set(sites), shapes)
        for state_node, site in zip(self._state_nodes, sites, strict=True):
            bindings.settle(site, state_node.pods)
        return sites, bindings
