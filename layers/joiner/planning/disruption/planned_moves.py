"""Keeps a consolidation that has not evicted yet from being cancelled by a mere repacking of its pods.

Every plan packs those pods afresh, first-fit, and can miss a tight fit that is still there. A consolidation was
accepted on a simulation of kube-scheduler, so only that simulation may cancel it.
"""

from joiner.model.plan import Plan
from joiner.model.scenario import Scenario
from joiner.model.state_nodes import state_node_of
from joiner.planning.disruption import rescheduling
from joiner.planning.provisioning import chaining
from joiner.planning.provisioning.provisioner import provision
from joiner.planning.scheduling.pool_options import OptionsCache
from joiner.planning.validation.launches import find_faults


def keeping_planned_moves(scenario: Scenario, options_cache: OptionsCache, plan: Plan) -> Plan:
    """Returns `plan`, unless it would cancel a consolidation whose pods the scheduler can still place.

    In that case, it returns a plan for the other pods, with the consolidation's pods where the scheduler puts them.
    """
    snapshot = scenario.snapshot
    leaving = {
        node.name: node
        for node in snapshot.nodes
        if (disruption := snapshot.leaving.get(node.instance_id)) and disruption.reason.rules.needs_exact_replacement
    }
    without_place = [pod for node in plan.launch for pod in node.pods] + [entry.pod for entry in plan.unschedulable]
    if not any(pod.node in leaving for pod in without_place):
        return plan

    moving = [pod for pod in scenario.pods_to_schedule if pod.node in leaving]
    others = [pod for pod in scenario.pods_to_schedule if pod.node not in leaving]
    for_others = provision(chaining.with_pods_to_schedule(scenario, others), options_cache)
    leaving_nodes = [state_node_of(snapshot, node, None) for node in leaving.values()]
    for_moving = rescheduling.on_existing_nodes(chaining.apply_plan(scenario, for_others, moving), leaving_nodes)
    merged = chaining.merge_plans(scenario, for_others, for_moving) if for_moving else None
    return merged if merged and not find_faults(scenario, merged) else plan
