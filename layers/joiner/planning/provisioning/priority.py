"""The pod priority policy: when limits or capacity run short, the pods of higher priority get nodes first."""

from collections import Counter

from joiner.model.plan import Plan, UnschedulableCode
from joiner.model.scenario import Scenario
from joiner.planning.deadline import Deadline
from joiner.planning.provisioning.chaining import apply_plan, merge_plans, with_pods_to_schedule
from joiner.planning.provisioning.policy import Solve

_SCARCITY_CODES = (UnschedulableCode.LIMIT_REACHED, UnschedulableCode.NO_CAPACITY)
_MAX_THRESHOLDS = 4  # each threshold that is tried costs at least one more plan


def priority(scenario: Scenario, solve: Solve, deadline: Deadline) -> Plan:
    """Plans all pods together, then plans again in two parts if a pod is starved while lower priorities are served.

    The pods at or above the starved priority are planned first, by themselves, and the others get what is left. The
    policy applies again within each part. Once time is up, no further split is tried.
    """
    plan = solve(scenario)
    for threshold in _starved_priorities(plan)[:_MAX_THRESHOLDS]:
        if deadline.is_expired():
            break
        higher_pods = [pod for pod in scenario.pods_to_schedule if pod.priority >= threshold]
        higher_plan = priority(with_pods_to_schedule(scenario, higher_pods), solve, deadline)
        if _shortfall(higher_plan, threshold) < _shortfall(plan, threshold):
            lower_pods = [pod for pod in scenario.pods_to_schedule if pod.priority < threshold]
            lower_plan = priority(apply_plan(scenario, higher_plan, lower_pods), solve, deadline)
            return merge_plans(scenario, higher_plan, lower_plan) or plan
    return plan


def _starved_priorities(plan: Plan) -> list[int]:
    """Returns the priorities, highest first, at which a pod lacks capacity that the plan gives to a lower priority."""
    starved = {entry.pod.priority for entry in plan.unschedulable if entry.code in _SCARCITY_CODES}
    if not starved:
        return []
    served = [pod.priority for node in plan.launch for pod in node.pods]
    served += [pod.priority for placement in plan.place for pod in placement.headroom]
    if not served:
        return []
    lowest_served = min(served)
    return sorted((level for level in starved if level > lowest_served), reverse=True)


def _shortfall(plan: Plan, threshold: int) -> list[tuple[int, int]]:
    """Returns each priority from the highest down to `threshold`, with its number of unschedulable pods.

    The lists of two plans compare so that the smaller list belongs to the plan that serves high priorities better.
    """
    counts = Counter(entry.pod.priority for entry in plan.unschedulable if entry.pod.priority >= threshold)
    return sorted(counts.items(), reverse=True)
