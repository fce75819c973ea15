"""What-if planning: the provisioning pipeline, run on a scenario that lacks some nodes."""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.plan import Plan
from joiner.model.scenario import Scenario
from joiner.model.state_nodes import StateNode, surge_node_of
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.provisioning import chaining
from joiner.planning.provisioning.provisioner import provision
from joiner.planning.scheduling.pool_options import OptionsCache


class WhatIfResult(NamedTuple):
    """A scenario in which some pods are evicted, and the plan for those pods."""

    scenario: Scenario
    plan: Plan


class WhatIf:
    """Plans for evictions in the cluster as it will be after `last_plan`, so that no capacity is given away twice."""

    def __init__(self, before: Scenario, options_cache: OptionsCache, last_plan: Plan) -> None:
        self._before = before
        self.snapshot = before.snapshot
        self.options_cache = options_cache
        self.deadline = options_cache.deadline
        self.last_plan = last_plan

    @cached_property
    def scenario(self) -> Scenario:
        """The cluster after `last_plan`, in which only the ready nodes that stay take pods.

        A pod is never evicted for the sake of capacity that may not come, that is about to go, or that a command
        under way is counting on.
        """
        scenario = chaining.apply_plan(self._before, self.last_plan, [])
        held = {node.name for node in self.snapshot.nodes if node.held_until is not None}
        state_nodes = []
        for node in scenario.state_nodes:
            is_promised = node.name in self.snapshot.committed_destinations or node.name in held or node.gang
            takes_pods = node.is_ready and not is_promised and not self._is_about_to_go(node)
            if node.outstanding_shapes or node.accepts_other_pods != takes_pods:  # most nodes need no copy
                node = dataclasses.replace(node, outstanding_shapes=Counter(), accepts_other_pods=takes_pods)
            state_nodes.append(node)
        return dataclasses.replace(scenario, state_nodes_override=state_nodes, is_what_if=True)

    def without(
        self, group: Sequence[Candidate], closed: Collection[str] = (), max_launch_cost: float = math.inf
    ) -> WhatIfResult:
        """Plans for the group's pods as if its nodes had gone. The nodes named in `closed` take no pod.

        Packing takes most of the time, so it raises TooExpensiveError if new nodes must cost over `max_launch_cost`.
        """
        scenario = self.scenario_without(group, closed)
        limited = dataclasses.replace(scenario, max_launch_cost=max_launch_cost)
        return WhatIfResult(scenario, provision(limited, self.options_cache))

    def without_pods(self, result: WhatIfResult, staying: Collection[str]) -> WhatIfResult:
        """Plans again without the pods that have these keys."""
        pods = [pod for pod in result.scenario.pods_to_schedule if pod.key not in staying]
        scenario = dataclasses.replace(result.scenario, pods_to_schedule=pods)
        return WhatIfResult(scenario, provision(scenario, self.options_cache))

    def evicting(self, pods: list[Pod], closed: Collection[str]) -> WhatIfResult:
        """Plans for pods that are evicted from nodes which stay. The nodes named in `closed` take no pod."""
        scenario = dataclasses.replace(self.scenario_without((), closed), pods_to_schedule=pods)
        return WhatIfResult(scenario, provision(scenario, self.options_cache))

    def scenario_without(self, group: Sequence[Candidate], closed: Collection[str] = ()) -> Scenario:
        """Returns the scenario in which the group's nodes have gone, and their pods need a place."""
        removed_names = {candidate.node.name for candidate in group}
        staying, surging = [], []
        for node in self.scenario.state_nodes:
            if node.name not in removed_names:
                staying.append(dataclasses.replace(node, accepts_other_pods=False) if node.name in closed else node)
            elif surging_node := surge_node_of(self.snapshot, node):
                surging.append(surging_node)

        removed_claims = {candidate.claim.id for candidate in group}
        usage = {claim: used for claim, used in self.scenario.usage_by_claim.items() if claim not in removed_claims}
        pods = [pod for candidate in group for pod in candidate.reschedulable_pods]
        return dataclasses.replace(
            self.scenario, pods_to_schedule=pods, usage_by_claim=usage, state_nodes_override=staying + surging
        )

    def with_new_nodes_for(self, scenario: Scenario, plan: Plan, pods: list[Pod]) -> Plan | None:
        """Returns the plan with these pods moved to further new nodes, or None if no pool can launch those."""
        rest = _without_pods(plan, {pod.key for pod in pods})
        extra = provision(chaining.new_nodes_only(chaining.apply_plan(scenario, rest, pods)), self.options_cache)
        if extra.unschedulable:
            return None
        return chaining.merge_plans(scenario, rest, replace(extra, lower_bound=0))

    def after(self, scenario: Scenario, plan: Plan) -> "WhatIf":
        """Returns the what-if for the next command, once this plan has been accepted."""
        return WhatIf(scenario, self.options_cache, plan)

    def state_nodes_of(self, group: Sequence[Candidate]) -> list[StateNode]:
        return [self._state_nodes_by_name[candidate.node.name] for candidate in group]

    @cached_property
    def _state_nodes_by_name(self) -> dict[str, StateNode]:
        return {node.name: node for node in self.scenario.state_nodes}

    def _is_about_to_go(self, node: StateNode) -> bool:
        pool_status = self.snapshot.pool_statuses[node.labels.get(labels.NODE_POOL, "")]
        return node.labels.get(labels.ZONE) in self.snapshot.zones_to_leave or not pool_status.accepts_pods


def _without_pods(plan: Plan, pod_keys: set[str]) -> Plan:
    """Returns the plan without these pods, and without the new nodes that then have no pod."""

    def others(pods: Sequence[Pod]) -> tuple[Pod, ...]:
        return tuple(pod for pod in pods if pod.key not in pod_keys)

    launch = [replace(node, pods=others(node.pods)) for node in plan.launch]
    place = [replace(placement, pods=others(placement.pods)) for placement in plan.place]
    return replace(
        plan,
        launch=tuple(node for node in launch if node.pods),
        place=tuple(placement for placement in place if placement.pods),
        binding_order=others(plan.binding_order),
    )
