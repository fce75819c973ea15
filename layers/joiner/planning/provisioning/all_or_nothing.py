"""The all-or-nothing policy: a gang gets room for its whole minimum, or none. A ProvisioningRequest is a gang too.

Each gang is planned by itself, before the other pods. The nodes that are launched for it are planned for no other pod,
so they can be given back if EC2 does not provide them all.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from joiner.model.k8s import labels
from joiner.model.k8s.gangs import Gang, GangRef
from joiner.model.k8s.pods import Pod
from joiner.model.plan import Plan, UnschedulableCode, UnschedulablePod
from joiner.model.records.backoffs import gang_key
from joiner.model.scenario import Scenario
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode
from joiner.planning.deadline import Deadline
from joiner.planning.provisioning.chaining import apply_plan, joined
from joiner.planning.provisioning.gang_search import best_attempt
from joiner.planning.provisioning.policy import Solve
from joiner.planning.scheduling.dropping import without_pods, without_refused_pods


def all_or_nothing(scenario: Scenario, solve: Solve, deadline: Deadline) -> Plan:
    """Plans for each gang in turn, and then for the other pods. A disruption replaces a gang's nodes as any others."""
    snapshot = scenario.snapshot
    if scenario.is_what_if or not (snapshot.gangs or snapshot.claims_by_gang):
        return solve(scenario)
    waiting: dict[GangRef | None, list[Pod]] = defaultdict(list)
    for pod in scenario.pods_to_schedule:
        is_member = pod.gang and (snapshot.shortfall_of(pod.gang) or pod.gang in snapshot.claims_by_gang)
        waiting[pod.gang if is_member else None].append(pod)
    others = waiting.pop(None, [])

    def turn(gang: Gang) -> tuple[bool, bool, int, float, GangRef]:
        priority = max(pod.priority for pod in waiting[gang.ref])
        return not gang.is_booked, gang.ref not in snapshot.claims_by_gang, -priority, gang.created_at, gang.ref

    plan = Plan(lower_bound=0)
    rest = scenario
    for gang in sorted((gang for gang in snapshot.gangs if gang.ref in waiting), key=turn):
        own = _plan_for(_as_seen_by(gang, rest, waiting[gang.ref]), gang, solve, deadline)
        plan = joined(plan, own)
        if own.launch or own.place:
            rest = apply_plan(rest, own, [])
    plan = joined(plan, solve(_as_seen_by(None, rest, others)))
    return without_refused_pods(scenario, plan) if waiting else plan


def whole_gangs_only(snapshot: Snapshot, plan: Plan) -> Plan:
    """Returns the plan without the gangs that have fallen below their minimum, as when validation has dropped a pod."""
    if not snapshot.gangs:
        return plan
    planned = Counter(pod.gang for pod in plan.planned_pods if pod.gang)
    for entry in plan.unschedulable:
        ref = entry.pod.gang
        if ref and 0 < planned.pop(ref, 0) < snapshot.shortfall_of(ref):
            pods = [pod for pod in snapshot.pods_to_schedule if pod.gang == ref]
            refusal = _refused(pods, entry.code, f"{ref} gets no node, as {entry.pod.key} gets none: {entry.reason}")
            plan = without_pods(plan, {pod.key for pod in pods}, refusal.unschedulable)
    return plan


def _as_seen_by(gang: Gang | None, scenario: Scenario, pods: list[Pod]) -> Scenario:
    """Returns the scenario for these pods of one gang, or of none, with the nodes that are not for them closed."""
    ref = gang.ref if gang else None
    shapes = {shape for pod in pods for shape in pod.possible_shapes}

    def is_closed(node: StateNode) -> bool:
        if node.gang or gang is None:
            return node.gang != ref
        is_for_other_pods = not shapes.issuperset(node.outstanding_shapes)
        is_promised = node.name in scenario.snapshot.committed_destinations and any(pod.is_requested for pod in pods)
        return is_for_other_pods or is_promised or not (gang.may_launch or node.is_ready)

    nodes = [
        dataclasses.replace(node, accepts_other_pods=False, outstanding_shapes=Counter()) if is_closed(node) else node
        for node in scenario.state_nodes
    ]
    return dataclasses.replace(scenario, pods_to_schedule=pods, state_nodes_override=nodes, gang=ref)


def _plan_for(scenario: Scenario, gang: Gang, solve: Solve, deadline: Deadline) -> Plan:
    """Returns a plan in which at least the gang's shortfall of pods has room, or else none of them."""
    snapshot, pods, ref = scenario.snapshot, scenario.pods_to_schedule, gang.ref
    needed = snapshot.shortfall_of(ref)
    if gang.problem:
        return _refused(pods, UnschedulableCode.GANG_NOT_READY, f"{ref} gets no node, as {gang.problem}")
    if len(pods) < needed:
        message = f"{ref} needs {needed} pods at once, and only {len(pods)} are waiting for a node"
        return _refused(pods, UnschedulableCode.GANG_NOT_READY, message)
    if not (gang.is_booked or ref in snapshot.claims_by_gang) and deadline.is_expired():
        return _refused(pods, UnschedulableCode.GANG_NOT_READY, f"{ref} is left to the next pass, for lack of time")

    unrestricted = scenario
    scenario, plan = best_attempt(scenario, gang, solve, deadline)
    is_in_one_zone = any(requirement.key == labels.ZONE for requirement in scenario.gang_requirements)
    lead = f"{ref} needs room for {needed} pod(s) at once" + (", in one zone" if is_in_one_zone else "")
    placed = sum(len(placement.pods) for placement in plan.place)
    if not gang.may_launch and placed < needed:
        return _refused(pods, UnschedulableCode.NO_CAPACITY, f"{lead}, and the ready nodes have room for {placed}")
    if (planned := len(plan.planned_pods)) < needed:
        cause = max(plan.unschedulable, key=lambda entry: entry.code.closeness)
        if is_in_one_zone and cause.code is UnschedulableCode.NO_MATCHING_TYPE:  # which the zone alone may explain
            in_no_zone = replace(
                cause, reason="their selectors and volumes allow no zone in common", reasons_by_pool={}
            )
            cause = next(iter(solve(unrestricted).unschedulable), in_no_zone)
        some = f", but only {planned} would fit. After those," if planned else ":"
        return _refused(pods, cause.code, f"{lead}{some} {cause.reason}", cause)
    if placed < needed and (why := snapshot.active_backoffs.get(gang_key(ref))):
        return _refused(pods, UnschedulableCode.NO_CAPACITY, f"{lead}; {why}")
    if placed >= needed or len(pods) == needed:
        return _with_nodes_for(ref, plan, is_atomic=placed < needed)

    # Only the minimum is launched all at once, so that a shortage of the further nodes cannot keep the gang waiting.
    keys = {pod.key for pod in plan.planned_pods[:needed]}
    minimum = solve(dataclasses.replace(scenario, pods_to_schedule=[pod for pod in pods if pod.key in keys]))
    if minimum.unschedulable:
        return _with_nodes_for(ref, plan, is_atomic=True)
    further = solve(apply_plan(scenario, minimum, [pod for pod in pods if pod.key not in keys]))
    return joined(_with_nodes_for(ref, minimum, is_atomic=True), _with_nodes_for(ref, further, is_atomic=False))


def _with_nodes_for(ref: GangRef, plan: Plan, is_atomic: bool) -> Plan:
    return replace(plan, launch=tuple(replace(node, gang=ref, is_atomic=is_atomic) for node in plan.launch))


def _refused(pods: Iterable[Pod], code: UnschedulableCode, reason: str, cause: UnschedulablePod | None = None) -> Plan:
    by_pool = cause.reasons_by_pool if cause else {}
    return Plan(unschedulable=tuple(UnschedulablePod(pod, code, reason, by_pool) for pod in pods), lower_bound=0)
