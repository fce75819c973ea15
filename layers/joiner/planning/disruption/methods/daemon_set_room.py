"""The DaemonSet method: evicts a few pods from nodes on which a DaemonSet's pod is pending. The nodes stay."""

import dataclasses

from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import Resources
from joiner.model.plan import BlockCode, Blocker, Command, Removal
from joiner.model.records.reasons import Reason
from joiner.planning.disruption import daemon_set_fit
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.selection_state import Selection
from joiner.planning.disruption.what_if import WhatIfResult

_MAX_ATTEMPTS = 4


def make_room_for_daemon_sets(selection: Selection) -> list[Command]:
    """Returns one command for all the crowded nodes, so that their evicted pods can share any new node.

    If a chosen pod fits nowhere else, the next attempt chooses other pods.
    """
    shortfalls: dict[Candidate, Resources] = {}
    for candidate in selection.eligible_without_cause():
        if daemon_set_fit.pending_daemon_pods(candidate) and (shortfall := daemon_set_fit.shortfall_on(candidate)):
            shortfalls[candidate] = shortfall
    crowded_names = {candidate.node.name for candidate in shortfalls}

    immovable: set[str] = set()  # the keys of pods that fit nowhere else
    for _ in range(_MAX_ATTEMPTS):
        evictions = _choose_evictions(selection, shortfalls, immovable)
        if not evictions:
            break
        result = selection.what_if.evicting([pod for pods in evictions.values() for pod in pods], closed=crowded_names)
        if not result.plan.unschedulable:
            return [_accept(selection, evictions, result)]
        immovable.update(unschedulable.pod.key for unschedulable in result.plan.unschedulable)
    return []


def _choose_evictions(
    selection: Selection, shortfalls: dict[Candidate, Resources], immovable: set[str]
) -> dict[Candidate, list[Pod]]:
    """Returns the pods to evict from each crowded node, and records a blocker for every crowded node."""
    evictions: dict[Candidate, list[Pod]] = {}
    for candidate, shortfall in shortfalls.items():
        pool = candidate.claim.pool
        evictable = [
            pod
            for pod in candidate.reschedulable_pods
            if pod.key not in immovable and selection.blockers.may_evict_alone(pod)
        ]
        pods = daemon_set_fit.pods_to_evict(shortfall, evictable)
        already_chosen = sum(other.claim.pool == pool for other in evictions)

        if blocker := selection.blockers.for_daemon_set_room(candidate):
            code, ending = blocker.code, f"but {blocker.message}"
        elif not pods:
            code, ending = BlockCode.NO_ROOM, "and too few of its pods may be evicted and can run elsewhere"
        elif blocker := selection.budgets.blocker(pool, Reason.MAKING_ROOM, already_chosen):
            code, ending = blocker.code, f"but {blocker.message}"
        else:
            code, ending = BlockCode.NOT_TRIED, "and no pod that can run elsewhere has been found yet"
            evictions[candidate] = pods
        selection.blocked_by[candidate] = Blocker(code, _explanation(candidate, ending))
    return evictions


def _accept(selection: Selection, evictions: dict[Candidate, list[Pod]], result: WhatIfResult) -> Command:
    removals = []
    for candidate, pods in evictions.items():
        detail = _explanation(candidate, f"so {', '.join(pod.key for pod in pods)} will be evicted")
        removals.append(
            Removal(candidate.node.name, candidate.claim.id, Reason.MAKING_ROOM, detail, pods_to_evict=tuple(pods))
        )
        selection.exclude(candidate, Blocker(BlockCode.MAKING_ROOM, detail))

    # These nodes are about to be tainted, so no later command may count on their free capacity.
    tainted = {removal.node for removal in removals}
    state_nodes = [
        dataclasses.replace(node, is_ready=False) if node.name in tainted else node
        for node in result.scenario.state_nodes
    ]
    return selection.accept(
        removals, dataclasses.replace(result.scenario, state_nodes_override=state_nodes), result.plan
    )


def _explanation(candidate: Candidate, ending: str) -> str:
    daemon_pod = daemon_set_fit.pending_daemon_pods(candidate)[0]
    return f"{daemon_pod.key} has no room on it, {ending}"
