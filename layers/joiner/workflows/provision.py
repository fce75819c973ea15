"""The provision workflow: finish joining nodes, then plan and launch for the pods that still need one."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from joiner.model import events
from joiner.model.ec2.catalog import RESERVED
from joiner.model.plan import Plan
from joiner.model.records.disruptions import Disruption
from joiner.model.snapshot import Snapshot
from joiner.planning import backoff, planner
from joiner.planning.nodeclaim.initialization import OPENING_SECONDS, shapes_being_bound
from joiner.state.lease import Lease
from joiner.workflows import shadow
from joiner.workflows.disruption import commands, drain
from joiner.workflows.housekeeping.garbage_collection import rebuild_claims
from joiner.workflows.nodeclaim import launch, registration, throttle
from joiner.workflows.nodeclaim.batcher import Batcher
from joiner.workflows.observe.snapshot import observe, with_fresh_state
from joiner.workflows.reporting import decisions, explanations, kube_events
from joiner.workflows.runtime.leased_pass import PROVISION, run_under_lease
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_SCHEDULER_SECONDS = 1
_PLANS_PER_PASS = 16
_PLANNING_SECONDS = 30
_TRIES_PER_MARKET = 2  # a wide pool has too many offerings to ask for them all while pods wait
_THROTTLE_WAIT_SECONDS = 10  # a longer one is left to the tick
_RESERVE_SECONDS = 60  # of the invocation, for the pass that follows a wait


class _Outcome(NamedTuple):
    snapshot: Snapshot
    plan: Plan
    put_off: bool  # whether some of its launches wait for the scheduler


@dataclass
class _Run:
    """What one invocation keeps from pass to pass."""

    batcher: Batcher
    acted: list[_Outcome] = field(default_factory=list)
    holds_until: float | None = None  # of new nodes that wait for the rest of their plan


def run(runtime: Runtime) -> None:
    if runtime.table.pauses().stops_every_write(runtime.clock.now()):
        return
    this = _Run(Batcher(runtime))
    outcome = _turns(runtime, this)
    while this.holds_until is not None:
        until, this.holds_until = this.holds_until, None
        if until > runtime.ends_at - _RESERVE_SECONDS:
            break
        runtime.clock.sleep(max(until - runtime.clock.now(), 0))
        outcome = _turns(runtime, this) or outcome
    if outcome is None:
        return
    plan = shadow.with_launches(runtime, outcome.snapshot, outcome.plan)
    runtime.telemetry.gauge(Metric.UNSCHEDULABLE_PODS, sum(each.is_alertable for each in plan.unschedulable_pods))
    explanations.publish_pods(runtime, outcome.snapshot, plan)
    if runtime.settings.shadow:
        return
    kube_events.reasons(runtime, outcome.snapshot, plan)
    under_way = outcome.snapshot.state.disruptions
    now_ready = (runtime.table.get(Disruption, each.id) for each in under_way if each.awaits_room)
    if any(each and not each.awaits_room for each in now_ready):
        runtime.publish({events.CONSOLIDATE_REQUESTED: {}})
    drain.advance(runtime, [each for each in under_way if each.reason.rules.failed_launch])


def _turns(runtime: Runtime, this: _Run) -> _Outcome | None:
    """A pass, and further ones after each short wait: for EC2's throttle, and for the scheduler."""
    outcome = _turn(runtime, this)
    while outcome and (outcome.plan.launch or outcome.snapshot.state.launches):
        if not 0 < (wait := throttle.wait_left(runtime)) <= _THROTTLE_WAIT_SECONDS:
            break
        runtime.clock.sleep(wait)
        outcome = _turn(runtime, this)
    until = runtime.clock.now() + OPENING_SECONDS
    while outcome and outcome.put_off:
        if runtime.clock.now() >= until:  # further nodes keep opening
            runtime.publish({events.PROVISION_REQUESTED: {}})
            break
        runtime.clock.sleep(_SCHEDULER_SECONDS)
        outcome = _turn(runtime, this)
    return outcome


def _turn(runtime: Runtime, this: _Run) -> _Outcome | None:
    outcome = run_under_lease(runtime, PROVISION, partial(_one_pass, this=this))
    if this.batcher.wait():
        outcome = run_under_lease(runtime, PROVISION, partial(_one_pass, this=this))
    while this.acted:
        snapshot, plan, _ = this.acted.pop(0)
        decisions.publish(runtime, PROVISION, snapshot, plan)
        kube_events.nominations(runtime, plan)
    return outcome


def _one_pass(runtime: Runtime, lease: Lease, this: _Run) -> _Outcome:
    snapshot = observe(runtime, lease)
    if runtime.settings.shadow:  # with no pool to buy from, this plan only finds the pods that fit already
        outcome = _Outcome(snapshot, planner.plan_launches(snapshot), put_off=False)
    else:
        if not snapshot.state.rebuilt_markers:  # without their claims, running nodes would count against no limit
            rebuild_claims(runtime, lease, snapshot)
            snapshot = with_fresh_state(runtime, snapshot)
        launch.resend_unanswered(runtime, lease, snapshot)
        snapshot, until = registration.advance_claims(runtime, lease, snapshot)
        snapshot, this.holds_until = with_fresh_state(runtime, snapshot), until or this.holds_until
        outcome = _launch(runtime, lease, snapshot, this)
    runtime.telemetry.gauge(Metric.PENDING_PODS, len(snapshot.pending_pods))
    excused = {entry.pod.key for entry in outcome.plan.unschedulable_pods if not entry.is_alertable}
    waiting = (pod for pod in snapshot.pending_pods if pod.key not in excused)
    waits = (snapshot.now - snapshot.waiting_since(pod) for pod in waiting)
    runtime.telemetry.gauge(Metric.LONGEST_WAIT, max([0, *waits]))
    return outcome


def _launch(runtime: Runtime, lease: Lease, snapshot: Snapshot, this: _Run) -> _Outcome:
    """Plans again after each refusal, so that one pass goes from reserved to spot, on-demand and the next pool."""
    refusals, is_expired = Counter[launch.Market](), runtime.deadline_in(_PLANNING_SECONDS)
    for _ in range(_PLANS_PER_PASS):
        spent = [market for market, count in refusals.items() if count >= _TRIES_PER_MARKET and market[1] != RESERVED]
        make_plan = partial(planner.plan_launches, avoid=spent, is_expired=is_expired)
        snapshot, plan = commands.reviewed(runtime, lease, snapshot, make_plan)
        in_doubt = shapes_being_bound(snapshot, plan)
        nodes = [node for node in plan.launch if not (node.pods and all(pod.shape in in_doubt for pod in node.pods))]
        outcome = _Outcome(snapshot, plan, put_off=len(nodes) < len(plan.launch))
        if nodes and not (refusals or this.batcher.allows(snapshot, nodes)):
            break
        if nodes:
            this.acted += [] if refusals else [outcome]  # a plan after a refusal is for the same pods
            pods, cost = sum(len(node.pods) for node in nodes), sum(node.offerings[0].price for node in nodes)
            runtime.telemetry.info(
                "Planned", nodes=len(nodes), pods=pods, hourly_cost=round(cost, 6), cut_short=plan.cut_short
            )
        if regrets := list(backoff.undone_consolidations(snapshot, nodes)):
            lease.commit(regrets)
        if not (refused := launch.start(runtime, lease, snapshot, launch.batched(nodes))):
            break
        refusals.update(refused)
        snapshot = with_fresh_state(runtime, snapshot)
    return outcome
