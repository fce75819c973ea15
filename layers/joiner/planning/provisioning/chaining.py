"""Planning on top of a plan: the scene that one leaves behind, and two plans as one."""

import dataclasses
from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from joiner.model.k8s.pods import Pod
from joiner.model.plan import Placement, Plan
from joiner.model.scenario import LimitUsage, Scenario, scenario_of
from joiner.model.state_nodes import state_node_of
from joiner.planning.nodeclaim import transitions
from joiner.planning.simulation.topology_check import check_topology


def apply_plan(scenario: Scenario, plan: Plan, demand: list[Pod]) -> Scenario:
    """The plan's new nodes take no further pod, as EC2 has yet to choose what they are."""
    snapshot, placements = scenario.snapshot, {each.node: each for each in plan.place}
    state_nodes, usage_by_claim = list(scenario.state_nodes), dict(scenario.usage_by_claim)
    for index, state_node in enumerate(state_nodes):
        if placement := placements.get(state_node.name):
            held = state_node.held - Counter(pod.shape for pod in placement.pods[: placement.held])
            state_nodes[index] = dataclasses.replace(state_node, held=held).with_pods(
                (*state_node.pods, *placement.pods), snapshot.storage
            )
    for number, node in enumerate(plan.launch):
        name = f"(for {node.pods[0].key})" if node.pods else f"(static {len(scenario.usage_by_claim) + number})"
        while name in usage_by_claim:
            name += "'"
        claim = replace(transitions.planned(snapshot, node, name, "", snapshot.now), shapes=())
        state_node = state_node_of(snapshot, None, claim)
        state_nodes.append(state_node.with_pods((*state_node.pods, *node.pods), snapshot.storage))
        usage_by_claim[name] = LimitUsage(claim.pool, claim.limit_usage, node.offerings[0])
    slots = filter(None, (node.offerings[0].reservation for node in plan.launch))
    return Scenario(snapshot, demand, usage_by_claim, state_nodes, (*scenario.slots_taken, *slots), scenario.is_what_if)


def new_nodes_only(scenario: Scenario) -> Scenario:
    """So that only new nodes can take its pods."""
    state_nodes = [
        dataclasses.replace(state_node, is_open=False, held=Counter()) for state_node in scenario.state_nodes
    ]
    return dataclasses.replace(scenario, known_nodes=state_nodes)


def merge_plans(scenario: Scenario, first: Plan, second: Plan) -> Plan | None:
    """None where the second's nodes would keep one of the first's pods from binding."""
    place = {each.node: each for each in first.place}
    for each in second.place:
        old = place.get(each.node, Placement(each.node, ()))
        pods = (*old.pods[: old.held], *each.pods[: each.held], *old.pods[old.held :], *each.pods[each.held :])
        place[each.node] = Placement(each.node, pods, old.held + each.held)
    whole = Plan(
        launch=first.launch + second.launch,
        place=tuple(place.values()),
        unschedulable=first.unschedulable + second.unschedulable,
        lower_bound=(first.lower_bound or 0) + (second.lower_bound or 0),
        order=first.order + second.order,
        warnings=tuple(dict.fromkeys(first.warnings + second.warnings)),
    )
    return None if check_topology(scenario, whole).refused else whole


def with_headroom_bound(scenario: Scenario, plan: Plan, released_nodes: Collection[str]) -> tuple[Scenario, Plan]:
    """As if the placeholders ran where the plan has put them. They then keep a node, or move, as any pod does.

    Those on the nodes in `released_nodes` are left out.
    """
    snapshot = scenario.snapshot
    if not snapshot.placeholders:
        return scenario, plan
    nodes, bound, place = {node.name for node in snapshot.nodes}, list[Pod](), []
    for each in plan.place:
        if each.node in nodes:
            own = (pod for pod in each.pods if pod.is_placeholder and each.node not in released_nodes)
            bound += (replace(pod, node=each.node, unschedulable=False) for pod in own)
            held = sum(not pod.is_placeholder for pod in each.pods[: each.held])
            each = Placement(each.node, tuple(pod for pod in each.pods if not pod.is_placeholder), held)
        place += [each] if each.pods else []
    return scenario_of(replace(snapshot, pods=(*snapshot.pods, *bound))), replace(plan, place=tuple(place))
