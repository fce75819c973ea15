"""Searching for a plan that holds a gang's minimum: in each zone if it needs one, and then in other orders and pools.

For ordinary pods, a plan that leaves a few over is good enough. For a gang it is worth nothing.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from joiner.model.device_resources import needs_efa
from joiner.model.k8s import labels
from joiner.model.k8s.gangs import Gang
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import CPU, MEMORY
from joiner.model.k8s.requirements import equal_to
from joiner.model.plan import Plan
from joiner.model.scenario import Scenario
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode
from joiner.planning.deadline import Deadline
from joiner.planning.provisioning.chaining import apply_plan, merge_plans
from joiner.planning.provisioning.policy import Solve


class Attempt(NamedTuple):
    """A plan for a gang's pods, and the scenario that it was made in."""

    scenario: Scenario
    plan: Plan

    @property
    def rank(self) -> tuple[int, float, int]:
        """Lower is better: the most pods, then the least cost, and then the reason that comes closest."""
        closeness = max((entry.code.closeness for entry in self.plan.unschedulable), default=0)
        return len(self.plan.unschedulable), self.plan.hourly_cost, -closeness


def best_attempt(scenario: Scenario, gang: Gang, solve: Solve, deadline: Deadline) -> Attempt:
    """Returns the best plan that holds the gang's shortfall of pods, or else the plain plan that came closest."""
    needed = scenario.snapshot.shortfall_of(gang.ref)
    plain = []
    for zone in _zones_to_try(scenario, gang):
        in_zone = dataclasses.replace(scenario, gang_requirements=equal_to({labels.ZONE: zone} if zone else {}))
        plain.append(attempt := Attempt(in_zone, solve(in_zone)))
        if not (attempt.plan.launch or attempt.plan.unschedulable):
            break
    plain.sort(key=lambda attempt: attempt.rank)
    if len(plain[0].plan.planned_pods) >= needed or not gang.may_launch:
        return plain[0]
    partial = (attempt for attempt in plain if attempt.plan.planned_pods)  # where no pod fits, no order can help
    for attempt in chain.from_iterable(_retries(each, needed, solve) for each in partial):
        if len(attempt.plan.planned_pods) >= needed:
            return attempt
        if deadline.is_expired():
            break
    return plain[0]


def _retries(failed: Attempt, needed: int, solve: Solve) -> Iterator[Attempt]:
    """Yields plans with the pods that were left over first, with the smallest pods first, and in each pool alone."""
    scenario, plan = failed
    pods = scenario.pods_to_schedule
    if len({pod.shape for pod in pods}) > 1:
        left_over = {entry.pod.shape for entry in plan.unschedulable}
        for first in ([pod for pod in pods if pod.shape in left_over], sorted(pods, key=_size)[:needed]):
            keys = {pod.key for pod in first}
            if len(first) < len(pods):
                head = solve(dataclasses.replace(scenario, pods_to_schedule=first))
                tail = solve(apply_plan(scenario, head, [pod for pod in pods if pod.key not in keys]))
                yield Attempt(scenario, merge_plans(scenario, head, tail) or plan)
    for pool in scenario.snapshot.node_templates if len(scenario.snapshot.pools) > 1 else ():
        requirements = (*scenario.gang_requirements, *equal_to({labels.NODE_POOL: pool}))
        in_pool = dataclasses.replace(scenario, gang_requirements=requirements)
        yield Attempt(in_pool, solve(in_pool))


def _size(pod: Pod) -> tuple[int, int, int]:
    """Returns a sort key: the pod's devices, then its CPU and its memory."""
    requests = pod.shape.requests
    devices = sum(amount for resource, amount in requests.items() if "/" in resource)
    return devices, requests.get(CPU, 0), requests.get(MEMORY, 0)


def _zones_to_try(scenario: Scenario, gang: Gang) -> list[str]:
    """Returns the zones in which the gang could run, that of its own nodes first, or [""] if it can span zones."""
    snapshot = scenario.snapshot
    if not (gang.needs_one_zone or _need_one_zone(snapshot, scenario.pods_to_schedule)):
        return [""]
    member_nodes = {pod.node for pod in snapshot.gang_members[gang.ref] if pod.node and pod.is_running_workload}
    if running_in := _zones_of(node for node in scenario.state_nodes if node.name in member_nodes):
        return running_in if len(running_in) == 1 else [""]
    own = _zones_of(node for node in scenario.state_nodes if node.gang == gang.ref)
    offered = sorted({zone for template in snapshot.node_templates.values() for zone in template.subnets})
    return list(dict.fromkeys((*own, *offered, *_zones_of(scenario.state_nodes)))) or [""]


def _need_one_zone(snapshot: Snapshot, pods: Sequence[Pod]) -> bool:
    """Whether the pods use EFA, whose traffic cannot leave a zone, or require to be in the zone of one of them."""
    by_shape = {pod.shape: pod for pod in pods}
    return needs_efa(by_shape) or any(
        term.selector.matches(pod.namespace, pod.labels, snapshot.namespaces)
        for shape in by_shape
        for term in shape.affinity
        if not term.weight and labels.SYNONYMS.get(term.key, term.key) in (labels.ZONE, labels.ZONE_ID)
        for pod in by_shape.values()
    )


def _zones_of(nodes: Iterable[StateNode]) -> list[str]:
    return sorted({node.labels[labels.ZONE] for node in nodes if labels.ZONE in node.labels})
