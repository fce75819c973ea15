"""How headroom carries over from provisioning to disruption.

Provisioning plans headroom as placeholder pods of the lowest priority. Disruption then treats the placeholders as
running where the plan has put them, unless they keep a real pod waiting.
"""

import dataclasses
from collections.abc import Collection

from msgspec.structs import replace

from joiner.model.k8s.pods import Pod
from joiner.model.plan import Placement, Plan, UnschedulableCode
from joiner.model.scenario import Scenario, scenario_of
from joiner.model.snapshot import Snapshot
from joiner.planning.provisioning.chaining import apply_plan, new_nodes_only
from joiner.planning.scheduling import scheduler
from joiner.planning.scheduling.pool_options import OptionsCache


def headroom_in_the_way(scenario: Scenario, options_cache: OptionsCache, plan: Plan) -> set[str]:
    """Returns the nodes that hold only headroom, if removing them would let a pod that waits at a limit get a node."""
    waiting = [entry.pod for entry in plan.unschedulable_pods if entry.code is UnschedulableCode.LIMIT_REACHED]
    if not waiting:
        return set()
    node_by_claim = _headroom_only_nodes(scenario.snapshot, plan)
    if not node_by_claim or options_cache.deadline.is_expired():
        return set()

    after_plan = new_nodes_only(apply_plan(scenario, plan, waiting))
    other_usage = {claim: usage for claim, usage in after_plan.usage_by_claim.items() if claim not in node_by_claim}
    without_headroom = scheduler.solve(dataclasses.replace(after_plan, usage_by_claim=other_usage), options_cache)
    return set(node_by_claim.values()) if without_headroom.launch else set()


def with_headroom_bound(scenario: Scenario, plan: Plan, released_nodes: Collection[str]) -> tuple[Scenario, Plan]:
    """Returns a scenario in which the placeholders run on their planned nodes, and the plan without those placements.

    A bound placeholder keeps its node or is rescheduled, as any pod is. Placeholders on `released_nodes` are dropped.
    """
    snapshot = scenario.snapshot
    if not snapshot.placeholders:
        return scenario, plan

    registered = {node.name for node in snapshot.nodes}
    bound: list[Pod] = []
    placements = []
    for placement in plan.place:
        if placement.node in registered:
            if placement.node not in released_nodes:
                bound += [replace(pod, node=placement.node, unschedulable=False) for pod in placement.headroom]
            placement = _without_placeholders(placement)
        if placement.pods:
            placements.append(placement)
    return scenario_of(replace(snapshot, pods=(*snapshot.pods, *bound))), replace(plan, place=tuple(placements))


def _headroom_only_nodes(snapshot: Snapshot, plan: Plan) -> dict[str, str]:
    """Returns the names, by NodeClaim id, of the otherwise empty nodes on which the plan puts only placeholders."""
    given_only_headroom = {placement.node for placement in plan.place if list(placement.pods) == placement.headroom}
    node_by_claim = {}
    for claim in snapshot.state.claims:
        node = snapshot.node_of(claim)
        if node is None or node.name not in given_only_headroom:
            continue
        if not any(pod.is_active_workload(snapshot.now) for pod in snapshot.pods_on(node)):
            node_by_claim[claim.id] = node.name
    return node_by_claim


def _without_placeholders(placement: Placement) -> Placement:
    held = sum(not pod.is_headroom for pod in placement.pods[: placement.nominated_count])
    return Placement(placement.node, tuple(pod for pod in placement.pods if not pod.is_headroom), held)
