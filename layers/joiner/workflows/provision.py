"""The provision workflow: finish joining nodes, then plan and launch for the pods that still need one."""

from collections import Counter
from functools import partial
from typing import NamedTuple

from joiner.model import events
from joiner.model.catalog import RESERVED
from joiner.model.disruptions import Disruption, Reason
from joiner.model.plan import Plan
from joiner.model.snapshot import Snapshot
from joiner.planning import churn, planner
from joiner.planning.joining import OPENING_SECONDS, shapes_being_bound
from joiner.state.lease import Lease
from joiner.workflows import announce, decisions, drain, join, launch, moves, throttle, verdicts
from joiner.workflows.observe import observe, with_fresh_state
from joiner.workflows.runtime import Runtime
from joiner.workflows.sweep import rebuild_claims
from joiner.workflows.telemetry import Metric
from joiner.workflows.turn import PROVISION, take_turn

_GATHER_STEP_SECONDS = 0.25
_GATHER_SECONDS = 5
_SCHEDULER_SECONDS = 1
_PLANS_PER_PASS = 16
_TRIES_PER_MARKET = 2  # a wide pool has too many offerings to ask for them all while pods wait
_THROTTLE_WAIT_SECONDS = 10  # a longer one is left to the tick


class _Outcome(NamedTuple):
    snapshot: Snapshot
    plan: Plan
    put_off: bool  # whether some of its launches wait for the scheduler


def run(runtime: Runtime, burst_expected: bool) -> None:
    if runtime.table.brake().stops_every_write(runtime.clock.now()):
        return
    if burst_expected:
        _gather(runtime)
    outcome = _turn(runtime)
    while outcome and (outcome.plan.launch or outcome.snapshot.state.launches):
        if not 0 < (wait := throttle.wait_left(runtime)) <= _THROTTLE_WAIT_SECONDS:
            break
        runtime.clock.sleep(wait)
        outcome = _turn(runtime)
    until = runtime.clock.now() + OPENING_SECONDS
    while outcome and outcome.put_off:
        if runtime.clock.now() >= until:  # further nodes keep opening
            runtime.publish({events.PROVISION_REQUESTED: {}})
            break
        runtime.clock.sleep(_SCHEDULER_SECONDS)
        outcome = _turn(runtime)
    if outcome:
        verdicts.publish_pods(runtime, outcome.snapshot, outcome.plan)
    if outcome is None or runtime.settings.shadow:
        return
    announce.reasons(runtime, outcome.snapshot, outcome.plan)
    under_way = outcome.snapshot.state.disruptions
    now_ready = (runtime.table.get(Disruption, each.id) for each in under_way if each.awaits_room)
    if any(each and not each.awaits_room for each in now_ready):
        runtime.publish({events.CONSOLIDATE_REQUESTED: {}})
    drain.advance(runtime, [each for each in under_way if each.reason is Reason.NEVER_JOINED])


def _turn(runtime: Runtime) -> _Outcome | None:
    acted: list[_Outcome] = []
    outcome = take_turn(runtime, PROVISION, partial(_one_pass, acted=acted))
    for each in acted:
        decisions.publish(runtime, PROVISION, each.snapshot, each.plan)
        if not runtime.settings.shadow:
            announce.nominations(runtime, each.plan)
    return outcome


def _gather(runtime: Runtime) -> None:
    """The first pod or spot warning of a burst wakes us. Planning for it alone would buy one node at a time."""
    until, before = runtime.clock.now() + _GATHER_SECONDS, None
    while runtime.clock.now() < until:
        waiting = {(pod.uid, pod.unschedulable) for pod in runtime.kube.unbound_pods()}
        waiting |= {(each.id, True) for each in runtime.table.find(Disruption)}
        if before is not None and waiting <= before:
            return
        before = waiting
        runtime.clock.sleep(_GATHER_STEP_SECONDS)


def _one_pass(runtime: Runtime, lease: Lease, acted: list[_Outcome]) -> _Outcome:
    snapshot = observe(runtime, lease)
    if not runtime.settings.shadow:
        if not snapshot.state.censuses:  # without their claims, running nodes would count against no limit
            rebuild_claims(runtime, lease, snapshot)
            snapshot = with_fresh_state(runtime, snapshot)
        launch.resend_unanswered(runtime, lease, snapshot)
        snapshot = with_fresh_state(runtime, join.advance_claims(runtime, lease, snapshot))
    outcome = _launch(runtime, lease, snapshot, acted)
    runtime.telemetry.gauge(Metric.PENDING_PODS, sum(pod.needs_node for pod in snapshot.pods))
    waits = (snapshot.now - (pod.created_at or snapshot.now) for pod in snapshot.pods if pod.needs_node)
    runtime.telemetry.gauge(Metric.LONGEST_WAIT, max([0, *waits]))
    runtime.telemetry.gauge(Metric.UNSCHEDULABLE_PODS, len(outcome.plan.unschedulable))
    return outcome


def _launch(runtime: Runtime, lease: Lease, snapshot: Snapshot, acted: list[_Outcome]) -> _Outcome:
    """Plans again after each refusal, so that one pass goes from reserved to spot, on-demand and the next pool."""
    refusals = Counter[launch.Market]()
    for _ in range(_PLANS_PER_PASS):
        spent = [market for market, count in refusals.items() if count >= _TRIES_PER_MARKET and market[1] != RESERVED]
        snapshot, plan = moves.reviewed(runtime, lease, snapshot, partial(planner.plan_launches, rather_not=spent))
        in_doubt = shapes_being_bound(snapshot, plan)
        nodes = [node for node in plan.launch if not all(pod.shape in in_doubt for pod in node.pods)]
        outcome = _Outcome(snapshot, plan, put_off=len(nodes) < len(plan.launch))
        if nodes:
            acted += [] if refusals else [outcome]  # a plan after a refusal is for the same pods
            pods, cost = sum(len(node.pods) for node in nodes), sum(node.offerings[0].price for node in nodes)
            runtime.telemetry.info("Planned", nodes=len(nodes), pods=pods, hourly_cost=round(cost, 6))
        if runtime.settings.shadow:
            break
        if regrets := list(churn.regrets(snapshot, nodes)):
            lease.commit(regrets)
        if not (refused := launch.start(runtime, lease, snapshot, launch.batched(nodes))):
            break
        refusals.update(refused)
        snapshot = with_fresh_state(runtime, snapshot)
    return outcome
