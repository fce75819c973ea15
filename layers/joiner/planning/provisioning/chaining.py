"""Planning on top of a plan: the scene that one leaves behind, and two plans as one."""

import dataclasses
from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from joiner.model.k8s.pods import Pod
from joiner.model.plan import Placement, Plan
from joiner.model.scenario import Holding, Scene, scene_of
from joiner.model.state_nodes import host_of
from joiner.planning.nodeclaim import transitions
from joiner.planning.simulation.topology_filter import play


def after(scene: Scene, plan: Plan, demand: list[Pod]) -> Scene:
    """The plan's new nodes take no further pod, as EC2 has yet to choose what they are."""
    snapshot, placements = scene.snapshot, {each.node: each for each in plan.place}
    hosts, holdings = list(scene.hosts), dict(scene.holdings)
    for index, host in enumerate(hosts):
        if placement := placements.get(host.name):
            held = host.held - Counter(pod.shape for pod in placement.pods[: placement.held])
            hosts[index] = dataclasses.replace(host, held=held).with_pods(
                (*host.pods, *placement.pods), snapshot.storage
            )
    for number, node in enumerate(plan.launch):
        name = f"(for {node.pods[0].key})" if node.pods else f"(static {len(scene.holdings) + number})"
        while name in holdings:
            name += "'"
        claim = replace(transitions.planned(snapshot, node, name, "", snapshot.now), shapes=())
        host = host_of(snapshot, None, claim)
        hosts.append(host.with_pods((*host.pods, *node.pods), snapshot.storage))
        holdings[name] = Holding(claim.pool, claim.charge, node.offerings[0])
    slots = filter(None, (node.offerings[0].reservation for node in plan.launch))
    return Scene(snapshot, demand, holdings, hosts, (*scene.slots_taken, *slots), scene.is_supposed)


def closed(scene: Scene) -> Scene:
    """So that only new nodes can take its pods."""
    hosts = [dataclasses.replace(host, is_open=False, held=Counter()) for host in scene.hosts]
    return dataclasses.replace(scene, known_hosts=hosts)


def joined(scene: Scene, first: Plan, second: Plan) -> Plan | None:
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
    return None if play(scene, whole).refused else whole


def with_headroom_bound(scene: Scene, plan: Plan, given_up: Collection[str]) -> tuple[Scene, Plan]:
    """As if the placeholders ran where the plan has put them. They then keep a node, or move, as any pod does.

    Those on the nodes in `given_up` are left out.
    """
    snapshot = scene.snapshot
    if not snapshot.placeholders:
        return scene, plan
    nodes, bound, place = {node.name for node in snapshot.nodes}, list[Pod](), []
    for each in plan.place:
        if each.node in nodes:
            own = (pod for pod in each.pods if pod.is_placeholder and each.node not in given_up)
            bound += (replace(pod, node=each.node, unschedulable=False) for pod in own)
            held = sum(not pod.is_placeholder for pod in each.pods[: each.held])
            each = Placement(each.node, tuple(pod for pod in each.pods if not pod.is_placeholder), held)
        place += [each] if each.pods else []
    return scene_of(replace(snapshot, pods=(*snapshot.pods, *bound))), replace(plan, place=tuple(place))
