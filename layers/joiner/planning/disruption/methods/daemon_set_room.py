"""Planning the evictions that let DaemonSets' pods onto crowded nodes."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from joiner.model.k8s.pods import Pod
from joiner.model.plan import BlockCode, Command, Removal
from joiner.model.records.reasons import Reason
from joiner.model.scenario import Scenario
from joiner.planning.disruption import daemon_set_fit
from joiner.planning.disruption.blockers import Blockers, Why
from joiner.planning.disruption.budgets import Budgets
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.what_if import WhatIf
from joiner.planning.validation.launches import validate_launches

_TRIALS = 4


class Room(NamedTuple):
    why: dict[Candidate, Why]  # for each crowded node, whether or not it loses pods now
    found: tuple[Scenario, Command] | None


def make_room(what_if: WhatIf, blockers: Blockers, budgets: Budgets, nodes: Sequence[Candidate]) -> Room:
    """All the nodes' pods are planned together, so that they can share whatever is bought for them."""
    crowded = {
        each: lack for each in nodes if daemon_set_fit.waiting_on(each) and (lack := daemon_set_fit.lack_on(each))
    }
    why: dict[Candidate, Why] = {}
    homeless: set[str] = set()

    def keep(each: Candidate, code: BlockCode, reason: str) -> None:
        why[each] = code, f"{daemon_set_fit.waiting_on(each)[0].key} has no room on it, {reason}"

    for _ in range(_TRIALS):
        chosen: dict[Candidate, list[Pod]] = {}
        for each, lack in crowded.items():
            evictable = [pod for pod in each.reschedulable_pods if pod.key not in homeless and blockers.may_evict(pod)]
            if hold := blockers.making_room(each):
                keep(each, hold[0], f"but {hold[1]}")
            elif not (pods := daemon_set_fit.victims(lack, evictable)):
                keep(each, BlockCode.NO_ROOM, "and too few of its pods may be evicted and can run elsewhere")
            elif not budgets.admitted([each], Reason.MAKING_ROOM, beside=chosen):
                keep(each, BlockCode.BUDGET, f"but {budgets.shortfall(each.claim.pool, Reason.MAKING_ROOM)}")
            else:
                keep(each, BlockCode.NOT_TRIED, "and no pod that can run elsewhere has been found yet")
                chosen[each] = pods
        if not chosen:
            break
        scenario, plan = what_if.moving(
            [pod for pods in chosen.values() for pod in pods], {e.node.name for e in crowded}
        )
        if plan.unschedulable:
            homeless.update(each.pod.key for each in plan.unschedulable)
            continue
        for each, pods in chosen.items():
            keep(each, BlockCode.MAKING_ROOM, f"so {', '.join(pod.key for pod in pods)} will be evicted")
            budgets.spend(each.claim.pool)
        removals = (
            Removal(each.node.name, each.claim.id, Reason.MAKING_ROOM, why[each][1], evicts=tuple(pods))
            for each, pods in chosen.items()
        )
        command, names = (
            Command(tuple(removals), validate_launches(scenario, plan)),
            {each.node.name for each in chosen},
        )
        # They are about to be tainted, so no later move may count on them.
        state_nodes = [
            dataclasses.replace(state_node, is_ready=False) if state_node.name in names else state_node
            for state_node in scenario.state_nodes
        ]
        return Room(why, (dataclasses.replace(scenario, known_nodes=state_nodes), command))
    return Room(why, None)
