"""A simulation of kube-scheduler placing the pods that a disruption evicts.

The scheduler spreads pods out, and knows nothing of the plan. So it can leave a pod pending that the plan had room for.
"""

import dataclasses
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.taints import CORDONED, DISRUPTED
from joiner.model.plan import NewNode, Placement, Plan
from joiner.model.scenario import Scenario
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode, total_requests
from joiner.planning.disruption.drain_steps import eviction_order
from joiner.planning.nodeclaim.binding import needs_scheduler
from joiner.planning.scheduling.kube_scheduler import KubeScheduler, Outcome
from joiner.planning.simulation.node_labels import PossibleLabels

_OTHER_ORDERS = 12


def left_pending(scenario: Scenario, plan: Plan, leaving: Sequence[StateNode]) -> list[Pod]:
    """Returns the evicted pods for which the scheduler would find no node, once the plan's nodes are ready.

    The pods are first scheduled in the order of their eviction. If all find a node, they are scheduled again with
    those that can be held up coming last: StatefulSet pods, and pods under a PodDisruptionBudget. Their order is not
    known, so the second run tries the opposite one.
    """
    return _simulate(scenario, plan, leaving).pending


def left_pending_in_other_orders(scenario: Scenario, plan: Plan, leaving: Sequence[StateNode]) -> Iterator[list[Pod]]:
    """Schedules the evicted pods in several seeded, shuffled orders, and yields those that each leaves pending."""
    schedule = _scheduler(scenario, plan, leaving)
    pods = sorted(scenario.pods_to_schedule, key=eviction_order)
    draw = random.Random(0)
    for _ in range(_OTHER_ORDERS):
        draw.shuffle(pods)
        if pending := schedule(sorted(pods, key=lambda pod: pod.is_placeholder)).pending:
            yield pending


def on_existing_nodes(scenario: Scenario, leaving: Sequence[StateNode]) -> Plan | None:
    """Returns the evicted pods as the scheduler would place them with no further node, or None if it cannot."""
    outcome = _simulate(scenario, Plan(), leaving)
    if outcome.pending:
        return None
    pods_by_node = _pods_by_node(outcome.bindings)
    return Plan(
        place=tuple(Placement(name, tuple(pods)) for name, pods in pods_by_node.items()),
        binding_order=tuple(pod for pod, _ in outcome.bindings),
    )


def _simulate(scenario: Scenario, plan: Plan, leaving: Sequence[StateNode]) -> Outcome:
    """Returns the outcome of the first order that leaves a pod pending, or else of the last one tried."""
    snapshot = scenario.snapshot
    schedule = _scheduler(scenario, plan, leaving)
    in_eviction_order = sorted(scenario.pods_to_schedule, key=lambda pod: (pod.is_placeholder, eviction_order(pod)))
    outcome = schedule(in_eviction_order)
    if outcome.pending:
        return outcome

    prompt, held_up = [], []
    for pod in in_eviction_order:
        if pod.owner_kind == "StatefulSet" or snapshot.pdbs_covering(pod):
            held_up.append(pod)
        else:
            prompt.append(pod)
    return schedule(prompt + held_up[::-1]) if held_up else outcome


def _scheduler(scenario: Scenario, plan: Plan, leaving: Sequence[StateNode]) -> Callable[[list[Pod]], Outcome]:
    """Returns a function that places the scenario's pods in a given order, once the plan's nodes are ready."""
    snapshot, pods = scenario.snapshot, scenario.pods_to_schedule
    new_nodes = [_as_ready(snapshot, node, f"(new node {index})") for index, node in enumerate(plan.launch)]
    drained_nodes = [_as_drained(snapshot, node) for node in leaving]
    if snapshot.binds_pods and new_nodes:
        return _with_binding(snapshot, [*scenario.state_nodes, *drained_nodes], new_nodes, pods)
    return KubeScheduler(snapshot, [*scenario.state_nodes, *new_nodes, *drained_nodes], pods).schedule


def _with_binding(
    snapshot: Snapshot, old_nodes: list[StateNode], new_nodes: list[StateNode], pods: list[Pod]
) -> Callable[[list[Pod]], Outcome]:
    """Returns a function that places pods as `placement: bind` does, while the new nodes are held.

    The scheduler gets each pod first. Joiner binds those that it refuses to the new nodes that were launched for their
    shapes. The rest may use any room that is left.
    """
    held = [dataclasses.replace(node, taints=(*node.taints, CORDONED)) for node in new_nodes]
    scheduler = KubeScheduler(snapshot, [*old_nodes, *held], pods)

    def schedule(in_order: list[Pod]) -> Outcome:
        bindings, refused = scheduler.schedule(in_order)
        outstanding = {node.name: node.outstanding_shapes.copy() for node in new_nodes}
        rest = []
        for pod in refused:
            name = next((name for name, shapes in outstanding.items() if shapes[pod.shape]), None)
            if name is None or needs_scheduler(pod, snapshot.storage):
                rest.append(pod)
            else:
                outstanding[name][pod.shape] -= 1
                bindings.append((pod, name))
        if not rest:
            return Outcome(bindings, [])

        added = _pods_by_node(bindings)
        nodes = [
            node.with_pods((*node.pods, *added[node.name]), snapshot.storage) if node.name in added else node
            for node in (*old_nodes, *new_nodes)
        ]
        further, pending = KubeScheduler(snapshot, nodes, rest).schedule(rest)
        return Outcome(bindings + further, pending)

    return schedule


def _pods_by_node(bindings: list[tuple[Pod, str]]) -> dict[str, list[Pod]]:
    pods_by_node = defaultdict(list)
    for pod, node_name in bindings:
        pods_by_node[node_name].append(pod)
    return pods_by_node


def _as_drained(snapshot: Snapshot, node: StateNode) -> StateNode:
    """Returns the node tainted and drained. Until it is deleted, it still counts as a domain of a topology spread."""
    tainted = dataclasses.replace(node, taints=(*node.taints, DISRUPTED))
    return tainted.with_pods((pod for pod in node.pods if pod.is_daemon_or_static), snapshot.storage)


def _as_ready(snapshot: Snapshot, node: NewNode, name: str) -> StateNode:
    """Returns a planned node as it will be once ready, with the least allocatable that EC2's choice could leave it."""
    node_template = snapshot.node_templates[node.pool]
    taints = node_template.pool.taints
    type_names = {offering.instance_type for offering in node.offerings}
    choices = [node_template.schedulable_resources(snapshot.catalog.types[type_name]) for type_name in type_names]
    allocatable = {resource: min(choice.get(resource, 0) for choice in choices) for resource in choices[0]}

    own_name = {labels.HOSTNAME: name, labels.NODE_NAME_FIELD: name}
    node_labels = PossibleLabels(snapshot).of(node, node.offerings[0]) | own_name
    daemon_pods = tuple(
        daemon_set.pod for daemon_set in snapshot.daemon_sets if daemon_set.runs_on(node_labels, taints)
    )
    return StateNode(
        name=name,
        labels=node_labels,
        taints=taints,
        allocatable=allocatable,
        pods=daemon_pods,
        outstanding_shapes=Counter(pod.shape for pod in node.pods),
        is_ready=True,
        accepts_other_pods=True,
        requested=total_requests(daemon_pods, snapshot.storage),
    )
