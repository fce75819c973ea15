"""The replacement method: removes the nodes that have a cause, such as drift or expiry, whatever that costs.

causes.py detects the causes. This module decides which of those nodes can go now, and plans for their pods.
"""

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.plan import BlockCode, Blocker, Command, UnschedulableCode
from joiner.model.records.disruptions import stays_for_now
from joiner.planning.disruption import rescheduling
from joiner.planning.disruption.blockers import no_room_blockers
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.methods.canaries import Canaries
from joiner.planning.disruption.selection_state import Selection
from joiner.planning.disruption.what_if import WhatIfResult

_MAX_ATTEMPTS = 8
# A pod that is unschedulable for one of these will get a new node later, so it is not put on an outdated node now.
_TEMPORARY = (UnschedulableCode.NO_CAPACITY, UnschedulableCode.NODE_CLASS_NOT_READY, UnschedulableCode.ASLEEP)


def replace_due_nodes(selection: Selection) -> list[Command]:
    """Returns one command for all the due nodes that the budgets allow. Planning them together packs them better."""
    canaries = Canaries(selection.snapshot, selection.candidates, selection.causes)
    queue = _unblocked_due_nodes(selection, canaries)
    command = _first_feasible_command(selection, canaries, queue)

    launches_canary = command is not None and any(removal.reason.rules.needs_canary for removal in command.remove)
    for candidate in filter(selection.is_eligible, queue):
        if launches_canary and canaries.awaits_canary(candidate):
            blocker = Blocker(BlockCode.CANARY, "one node goes first, for a canary")
        else:
            over_budget = selection.budgets.blocker(candidate.claim.pool, selection.causes[candidate].reason)
            blocker = over_budget or Blocker(BlockCode.NOT_TRIED, "other nodes were tried first")
        _block(selection, candidate, blocker)

    for canary, blocker in canaries.still_on_trial.items():
        if selection.is_eligible(canary):
            selection.exclude(canary, blocker)
    return [command] if command else []


def _unblocked_due_nodes(selection: Selection, canaries: Canaries) -> list[Candidate]:
    """Returns the due nodes that nothing blocks: the empty ones first, and then the oldest."""
    queue = []
    for candidate in selection.eligible():
        cause = selection.causes.get(candidate)
        if cause is None:
            continue
        if blocker := selection.blockers.for_replacement(candidate, cause) or canaries.blocker(candidate):
            _block(selection, candidate, blocker)
        else:
            queue.append(candidate)
    queue.sort(key=lambda node: (bool(node.workload_pods), node.claim.created_at, node.claim.id))
    return queue


def _first_feasible_command(selection: Selection, canaries: Canaries, queue: list[Candidate]) -> Command | None:
    """Plans for the head of the queue. A node whose pods fit nowhere is blocked and taken out of `queue`."""
    for _ in range(_MAX_ATTEMPTS):
        group = _within_budgets(selection, canaries.one_per_unproven_pool(queue))
        if not group:
            return None
        result = _plan_without(selection, group)
        no_room = no_room_blockers(result.plan) or _spread_blockers(selection, group, result)
        infeasible = [node for node in group if node.node.name in no_room and not _goes_anyway(selection, node)]
        if not infeasible:
            result = _without_protected_pods(selection, group, result)
            return selection.accept([selection.causes[node] for node in group], result.scenario, result.plan)
        for candidate in infeasible:
            _block(selection, candidate, no_room[candidate.node.name])
            queue.remove(candidate)
    return None


def _within_budgets(selection: Selection, queue: list[Candidate]) -> list[Candidate]:
    """Returns the nodes that no budget limits, and then the first of the others that their pools' budgets allow."""
    group, limited = [], []
    for candidate in queue:
        cause = selection.causes[candidate]
        if cause.forceful or not cause.reason.rules.respects_budgets:
            group.append(candidate)
        else:
            limited.append(candidate)

    reasons = {candidate: selection.causes[candidate].reason for candidate in limited}
    return group + selection.budgets.allowed_by_reason(reasons, already_chosen=group)


def _plan_without(selection: Selection, group: list[Candidate]) -> WhatIfResult:
    """Plans for the group's pods, keeping them off other due nodes unless some pod then fits nowhere.

    A pod that is put on another outdated node has to move again, and proves nothing about a new image.
    """
    due_names = {candidate.node.name for candidate in selection.causes}
    on_current_nodes = selection.what_if.without(group, closed=due_names)
    if all(unschedulable.code in _TEMPORARY for unschedulable in on_current_nodes.plan.unschedulable):
        return on_current_nodes
    anywhere = selection.what_if.without(group)
    return min(on_current_nodes, anywhere, key=lambda result: len(result.plan.unschedulable))


def _without_protected_pods(selection: Selection, group: list[Candidate], result: WhatIfResult) -> WhatIfResult:
    """Leaves out the pods that cannot be evicted for a long while yet. Provision launches for them in time."""
    staying = {
        pod.key
        for node in group
        for pod in node.reschedulable_pods
        if stays_for_now(pod, selection.snapshot.now, node.pool_status.termination_grace_period)
    }
    if not staying:
        return result
    smaller = selection.what_if.without_pods(result, staying)
    return smaller if len(smaller.plan.unschedulable) <= len(result.plan.unschedulable) else result


def _spread_blockers(selection: Selection, group: list[Candidate], result: WhatIfResult) -> dict[str, Blocker]:
    """Returns, by node name, the nodes that a pod's topology spread ties to a zone which is being left.

    kube-scheduler counts a zone until its last Node has gone, so a required spread can refuse every other zone.
    """
    leaving_zone = {node.node.name for node in group if selection.causes[node].reason.rules.empties_zone}
    spread_pods = [
        pod for pod in result.scenario.pods_to_schedule if pod.node in leaving_zone and _spreads_beyond_hostname(pod)
    ]
    if not spread_pods:
        return {}
    pending = rescheduling.left_pending(result.scenario, result.plan, selection.what_if.state_nodes_of(group))
    advice = "would keep it pending; give that nodeTaintsPolicy: Honor, or a larger maxSkew"
    return {
        pod.node: Blocker(BlockCode.NO_ROOM, f"the spread of {pod.key} {advice}")
        for pod in pending
        if pod in spread_pods
    }


def _spreads_beyond_hostname(pod: Pod) -> bool:
    return any(spread.required and spread.key != labels.HOSTNAME for spread in pod.shape.spreads)


def _goes_anyway(selection: Selection, candidate: Candidate) -> bool:
    """Whether the node is removed even if one of its pods has nowhere else to run."""
    cause = selection.causes[candidate]
    return cause.forceful or cause.reason.rules.ignores_unschedulable


def _block(selection: Selection, candidate: Candidate, blocker: Blocker) -> None:
    """Records why a due node stays, after why it is due."""
    message = f"{selection.causes[candidate].detail}, but {blocker.message}"
    selection.blocked_by[candidate] = Blocker(blocker.code, message)
