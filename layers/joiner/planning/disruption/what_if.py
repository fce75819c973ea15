"""What would happen without some nodes: the provisioning pipeline, run on a scene that lacks them."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

from msgspec.structs import replace

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.plan import Plan
from joiner.model.scenario import Scenario
from joiner.model.state_nodes import StateNode, surging_node_of
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.provisioning import chaining
from joiner.planning.provisioning.provisioner import provision
from joiner.planning.scheduling.pool_options import OptionsCache


class WhatIf:
    """Starts from a scene in which `done` has been carried out, so that no room is given away twice."""

    def __init__(self, before: Scenario, options_cache: OptionsCache, done: Plan) -> None:
        self.snapshot, self._before, self.options_cache, self.done = before.snapshot, before, options_cache, done
        self.deadline = options_cache.deadline

    def without(self, group: Sequence[Candidate], closed: Collection[str] = ()) -> tuple[Scenario, Plan]:
        """The hosts named in `closed` take no pod."""
        scenario = self.scene_without(group, closed)
        return scenario, provision(scenario, self.options_cache)

    def moving(self, pods: list[Pod], closed: Collection[str]) -> tuple[Scenario, Plan]:
        """For pods that leave nodes which stay."""
        scenario = dataclasses.replace(self.scene_without((), closed), pods_to_schedule=pods)
        return scenario, provision(scenario, self.options_cache)

    def scene_without(self, group: Sequence[Candidate], closed: Collection[str] = ()) -> Scenario:
        names, ids = {each.node.name for each in group}, {each.claim.id for each in group}
        state_nodes = [
            dataclasses.replace(state_node, is_open=False) if state_node.name in closed else state_node
            for state_node in self.scenario.state_nodes
            if state_node.name not in names
        ]
        state_nodes += filter(
            None,
            (
                surging_node_of(self.snapshot, state_node)
                for state_node in self.scenario.state_nodes
                if state_node.name in names
            ),
        )
        usage_by_claim = {claim: each for claim, each in self.scenario.usage_by_claim.items() if claim not in ids}
        pods = [pod for each in group for pod in each.reschedulable_pods]
        return dataclasses.replace(
            self.scenario, pods_to_schedule=pods, usage_by_claim=usage_by_claim, known_nodes=state_nodes
        )

    def topped_up(self, scenario: Scenario, plan: Plan, pods: list[Pod]) -> Plan | None:
        """The plan with further nodes for these pods, if any can be had."""
        keys = {pod.key for pod in pods}

        def others(own: Sequence[Pod]) -> tuple[Pod, ...]:
            return tuple(pod for pod in own if pod.key not in keys)

        launch = tuple(replace(node, pods=own) for node in plan.launch if (own := others(node.pods)))
        place = tuple(replace(each, pods=own) for each in plan.place if (own := others(each.pods)))
        rest = replace(plan, launch=launch, place=place, order=others(plan.order))
        extra = provision(chaining.new_nodes_only(chaining.apply_plan(scenario, rest, pods)), self.options_cache)
        return None if extra.unschedulable else chaining.merge_plans(scenario, rest, replace(extra, lower_bound=0))

    def after(self, scenario: Scenario, plan: Plan) -> "WhatIf":
        return WhatIf(scenario, self.options_cache, plan)

    def hosts_of(self, group: Sequence[Candidate]) -> list[StateNode]:
        return [self._state_nodes[each.node.name] for each in group]

    @cached_property
    def scenario(self) -> Scenario:
        """Only ready nodes are open: a pod is not evicted for room that may never come, or that is about to go."""
        snapshot, scenario = self.snapshot, chaining.apply_plan(self._before, self.done, [])
        state_nodes = list(scenario.state_nodes)
        for index, state_node in enumerate(state_nodes):
            is_going = state_node.labels.get(labels.ZONE) in snapshot.zones_to_leave
            is_going = is_going or not snapshot.pool_statuses[state_node.labels.get(labels.NODE_POOL, "")].accepts_pods
            if state_node.held or state_node.is_open != (state_node.is_ready and not is_going):
                state_nodes[index] = dataclasses.replace(
                    state_node, held=Counter(), is_open=state_node.is_ready and not is_going
                )
        return dataclasses.replace(scenario, known_nodes=state_nodes, is_what_if=True)

    @cached_property
    def _state_nodes(self) -> dict[str, StateNode]:
        return {state_node.name: state_node for state_node in self.scenario.state_nodes}
