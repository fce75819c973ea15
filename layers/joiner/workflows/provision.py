"""The provision workflow: finish joining nodes, then plan and launch for the pods that still need one."""

from typing import NamedTuple

from joiner.model import events
from joiner.model.disruptions import Disruption, Reason
from joiner.model.plan import Plan
from joiner.model.snapshot import Snapshot
from joiner.planning import churn, planner
from joiner.planning.joining import OPENING_SECONDS, shapes_being_bound
from joiner.state.lease import Lease
from joiner.workflows import announce, drain, join, launch, moves
from joiner.workflows.observe import observe, with_fresh_state
from joiner.workflows.runtime import Runtime
from joiner.workflows.telemetry import Metric
from joiner.workflows.turn import PROVISION, take_turn

_GATHER_STEP_SECONDS = 0.25
_GATHER_SECONDS = 5
_SCHEDULER_SECONDS = 1
_PLANS_PER_PASS = 4  # each refusal by EC2 costs one: spot, then on-demand, then the next pool


class _Outcome(NamedTuple):
    snapshot: Snapshot
    plan: Plan
    put_off: bool  # whether some of its launches wait for the scheduler


def run(runtime: Runtime, burst_expected: bool) -> None:
    if runtime.table.brake().stops_every_write(runtime.clock.now()):
        return
    if burst_expected:
        _gather(runtime)
    outcome = take_turn(runtime, PROVISION, _one_pass)
    until = runtime.clock.now() + OPENING_SECONDS
    while outcome and outcome.put_off:
        if runtime.clock.now() >= until:  # further nodes keep opening
            runtime.publish({events.PROVISION_REQUESTED: {}})
            break
        runtime.clock.sleep(_SCHEDULER_SECONDS)
        outcome = take_turn(runtime, PROVISION, _one_pass)
    if outcome is None or runtime.settings.shadow:
        return
    announce.reasons(runtime, outcome.snapshot, outcome.plan)
    under_way = outcome.snapshot.state.disruptions
    now_ready = (runtime.table.get(Disruption, each.id) for each in under_way if each.awaits_room)
    if any(each and not each.awaits_room for each in now_ready):
        runtime.publish({events.CONSOLIDATE_REQUESTED: {}})
    drain.advance(runtime, [each for each in under_way if each.reason is Reason.NEVER_JOINED])


def _gather(runtime: Runtime) -> None:
    """The first pod of a burst wakes us. Planning for it alone would buy a small node, and then another."""
    until, before = runtime.clock.now() + _GATHER_SECONDS, None
    while runtime.clock.now() < until:
        waiting = {(pod.uid, pod.unschedulable) for pod in runtime.kube.unbound_pods()}
        if before is not None and waiting <= before:
            return
        before = waiting
        runtime.clock.sleep(_GATHER_STEP_SECONDS)


def _one_pass(runtime: Runtime, lease: Lease) -> _Outcome:
    snapshot, acting = observe(runtime, lease), not runtime.settings.shadow
    if acting:
        launch.resend_unanswered(runtime, lease, snapshot)
        snapshot = with_fresh_state(runtime, join.advance_claims(runtime, lease, snapshot))
    for attempt in range(1, _PLANS_PER_PASS + 1):
        snapshot, plan = moves.reviewed(runtime, lease, snapshot, planner.plan_launches)
        in_doubt = shapes_being_bound(snapshot, plan)
        nodes = [node for node in plan.launch if not all(pod.shape in in_doubt for pod in node.pods)]
        if nodes:
            pods, cost = sum(len(node.pods) for node in nodes), sum(node.offerings[0].price for node in nodes)
            runtime.telemetry.info("Planned", nodes=len(nodes), pods=pods, hourly_cost=round(cost, 6))
        if acting and (regrets := list(churn.regrets(snapshot, nodes))):
            lease.commit(regrets)
        if not (acting and launch.start(runtime, lease, snapshot, launch.batched(nodes))) or attempt == _PLANS_PER_PASS:
            break
        snapshot = with_fresh_state(runtime, snapshot)
    runtime.telemetry.gauge(Metric.PENDING_PODS, sum(pod.needs_node for pod in snapshot.pods))
    runtime.telemetry.gauge(Metric.UNSCHEDULABLE_PODS, len(plan.unschedulable))
    return _Outcome(snapshot, plan, put_off=len(nodes) < len(plan.launch))
