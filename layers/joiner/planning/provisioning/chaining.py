"""Planning on top of another plan: the scenario that a plan leaves behind, and two plans merged into one."""

import dataclasses
from collections import Counter

from msgspec.structs import replace

from joiner.model.k8s.pods import Pod
from joiner.model.plan import Placement, Plan
from joiner.model.scenario import LimitUsage, Scenario
from joiner.model.state_nodes import StateNode, state_node_of
from joiner.planning.nodeclaim import transitions
from joiner.planning.simulation.topology_check import check_topology


def apply_plan(scenario: Scenario, plan: Plan, pods_to_schedule: list[Pod]) -> Scenario:
    """Returns the scenario after the plan is carried out, with other pods to schedule.

    The plan's new nodes count against limits but take no further pod, because EC2 has yet to choose their types.
    """
    snapshot = scenario.snapshot
    nodes = _nodes_with_placed_pods(scenario, plan)
    usage_by_claim = dict(scenario.usage_by_claim)
    for number, new_node in enumerate(plan.launch):
        # The name only has to differ from every other NodeClaim's, which includes those of earlier chained plans.
        name = f"(for {new_node.pods[0].key})" if new_node.pods else f"(static {len(scenario.usage_by_claim) + number})"
        while name in usage_by_claim:
            name += "'"
        claim = replace(transitions.planned(snapshot, new_node, name, "", snapshot.now), shapes=())
        node = state_node_of(snapshot, None, claim)
        nodes.append(node.with_pods((*node.pods, *new_node.pods), snapshot.storage))
        usage_by_claim[name] = LimitUsage(claim.pool, claim.limit_usage, new_node.offerings[0])
    reservations = filter(None, (new_node.offerings[0].reservation for new_node in plan.launch))
    return Scenario(
        snapshot,
        pods_to_schedule,
        usage_by_claim,
        state_nodes_override=nodes,
        reservation_slots_taken=(*scenario.reservation_slots_taken, *reservations),
        is_what_if=scenario.is_what_if,
        gang=scenario.gang,
        gang_requirements=scenario.gang_requirements,
    )


def with_pods_to_schedule(scenario: Scenario, pods: list[Pod]) -> Scenario:
    """Returns the scenario with other pods to schedule. Its state nodes are reused, which saves building them again."""
    return dataclasses.replace(scenario, pods_to_schedule=pods, state_nodes_override=scenario.state_nodes)


def new_nodes_only(scenario: Scenario) -> Scenario:
    """Returns the scenario with every existing node closed, so that only new nodes can take pods."""
    closed = [
        dataclasses.replace(node, accepts_other_pods=False, outstanding_shapes=Counter())
        for node in scenario.state_nodes
    ]
    return dataclasses.replace(scenario, state_nodes_override=closed)


def merge_plans(scenario: Scenario, first: Plan, second: Plan) -> Plan | None:
    """Returns the two plans as one, or None if topology spread or pod affinity would then keep a pod from binding.

    That can happen even though `second` was planned on top of `first`: its nodes can add a domain to a spread.
    """
    merged = joined(first, second)
    return None if check_topology(scenario, merged).refused else merged


def joined(first: Plan, second: Plan) -> Plan:
    """Returns the two plans as one, unchecked."""
    placements = {placement.node: placement for placement in first.place}
    for placement in second.place:
        earlier = placements.get(placement.node, Placement(placement.node, ()))
        placements[placement.node] = _merge_placements(earlier, placement)
    return Plan(
        launch=first.launch + second.launch,
        place=tuple(placements.values()),
        unschedulable=first.unschedulable + second.unschedulable,
        lower_bound=(first.lower_bound or 0) + (second.lower_bound or 0),
        binding_order=first.binding_order + second.binding_order,
        warnings=tuple(dict.fromkeys(first.warnings + second.warnings)),
    )


def _nodes_with_placed_pods(scenario: Scenario, plan: Plan) -> list[StateNode]:
    """Returns the existing nodes with the plan's pods on them. A node no longer holds room for a pod that it got."""
    placements = {placement.node: placement for placement in plan.place}
    nodes = []
    for node in scenario.state_nodes:
        if placement := placements.get(node.name):
            received = Counter(pod.shape for pod in placement.pods[: placement.nominated_count])
            node = dataclasses.replace(node, outstanding_shapes=node.outstanding_shapes - received)
            node = node.with_pods((*node.pods, *placement.pods), scenario.snapshot.storage)
        nodes.append(node)
    return nodes


def _merge_placements(first: Placement, second: Placement) -> Placement:
    """Joins two placements on the same node. The pods that the node was launched for stay in front."""
    held_pods = first.pods[: first.nominated_count] + second.pods[: second.nominated_count]
    other_pods = first.pods[first.nominated_count :] + second.pods[second.nominated_count :]
    return Placement(second.node, held_pods + other_pods, first.nominated_count + second.nominated_count)
