"""The firstAvailable policy: a pod whose preferred devices cannot be had gets a node for its next alternative."""

from collections import Counter
from collections.abc import Callable, Hashable

from msgspec.structs import replace

from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.plan import Plan
from joiner.model.scenario import Scenario
from joiner.planning.deadline import Deadline
from joiner.planning.provisioning.chaining import with_pods_to_schedule
from joiner.planning.provisioning.policy import Solve


def first_available(scenario: Scenario, solve: Solve, deadline: Deadline) -> Plan:
    """Plans, then plans again with the next alternative of each pod that is left over.

    A running pod is not moved by choice to other devices than it has.
    """
    if scenario.is_what_if or not any(pod.other_shapes for pod in scenario.pods_to_schedule):
        return solve(scenario)
    plan = _falling_back(scenario, solve, deadline, key=lambda pod: pod.key)
    if not (scenario.gang and plan.unschedulable):
        return plan
    # Under a limit, the pods of a gang that get their first choice can leave the others nothing.
    together = _falling_back(scenario, solve, deadline, key=lambda pod: pod.shape)
    return min(plan, together, key=lambda each: len(each.unschedulable))


def _falling_back(scenario: Scenario, solve: Solve, deadline: Deadline, key: Callable[[Pod], Hashable]) -> Plan:
    """Plans until no pod that is left over has a further alternative. Pods with equal keys fall back together."""
    pods = _as_launched_for(scenario)
    while True:
        plan = solve(with_pods_to_schedule(scenario, pods))
        left_over = {key(entry.pod) for entry in plan.unschedulable if entry.pod.other_shapes}
        if not left_over or deadline.is_expired():
            return plan
        pods = [
            _with_shape(pod, pod.other_shapes[0]) if pod.other_shapes and key(pod) in left_over else pod for pod in pods
        ]


def _as_launched_for(scenario: Scenario) -> list[Pod]:
    """Returns the pods, each with the alternative for which a node is on its way, so that it gets no second node."""
    outstanding = sum((node.outstanding_shapes for node in scenario.state_nodes), Counter[PodShape]())
    outstanding.subtract(pod.shape for pod in scenario.pods_to_schedule if not pod.other_shapes)
    pods = []
    for pod in scenario.pods_to_schedule:
        awaited = (shape for shape in pod.possible_shapes if outstanding[shape] > 0)
        if pod.other_shapes and (shape := next(awaited, None)):
            outstanding[shape] -= 1
            pod = _with_shape(pod, shape)
        pods.append(pod)
    return pods


def _with_shape(pod: Pod, shape: PodShape) -> Pod:
    return replace(pod, shape=shape, other_shapes=tuple(other for other in pod.other_shapes if other != shape))
