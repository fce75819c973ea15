"""The provision workflow: finish joining nodes, then plan and launch for the pods that still need one."""

from functools import partial

from joiner.kube.transport import KubeError
from joiner.model.disruptions import Reason
from joiner.model.plan import Plan, Stuck
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.state.lease import Lease
from joiner.workflows import drain, join, launch
from joiner.workflows.observe import observe, with_fresh_state
from joiner.workflows.runtime import Runtime
from joiner.workflows.telemetry import Metric
from joiner.workflows.turn import PROVISION, take_turn

_GATHER_STEP_SECONDS = 0.25
_GATHER_SECONDS = 5
_PLANS_PER_PASS = 4  # each refusal by EC2 costs one: spot, then on-demand, then the next pool
_EVENTS_PER_PASS = 100
_EVENT_MEMO_SECONDS = 900


def run(runtime: Runtime, burst_expected: bool) -> None:
    if burst_expected:
        _gather(runtime)
    outcome = take_turn(runtime, PROVISION, _one_pass)
    if outcome is None or runtime.settings.shadow:
        return
    snapshot, plan = outcome
    _announce(runtime, plan.unschedulable)
    drain.advance(runtime, [each for each in snapshot.state.disruptions if each.reason is Reason.NEVER_JOINED])


def _gather(runtime: Runtime) -> None:
    """The first pod of a burst wakes us. Planning for it alone would buy a small node, and then another."""
    until, before = runtime.clock.now() + _GATHER_SECONDS, None
    while runtime.clock.now() < until:
        waiting = {(pod.uid, pod.unschedulable) for pod in runtime.kube.unbound_pods()}
        if before is not None and waiting <= before:
            return
        before = waiting
        runtime.clock.sleep(_GATHER_STEP_SECONDS)


def _one_pass(runtime: Runtime, lease: Lease) -> tuple[Snapshot, Plan]:
    snapshot, acting = observe(runtime, lease), not runtime.settings.shadow
    if acting:
        launch.resend_unanswered(runtime, lease, snapshot)
        join.advance_claims(runtime, lease, snapshot)
        snapshot = with_fresh_state(runtime, snapshot)
    for attempt in range(1, _PLANS_PER_PASS + 1):
        plan = planner.plan_launches(snapshot)
        if plan.launch:
            pods = sum(len(node.pods) for node in plan.launch)
            runtime.telemetry.info("Planned", nodes=len(plan.launch), pods=pods, hourly_cost=round(plan.hourly_cost, 6))
        if not (acting and launch.start(runtime, lease, snapshot, plan.launch)) or attempt == _PLANS_PER_PASS:
            break
        snapshot = with_fresh_state(runtime, snapshot)
    runtime.telemetry.gauge(Metric.PENDING_PODS, sum(pod.needs_node for pod in snapshot.pods))
    runtime.telemetry.gauge(Metric.UNSCHEDULABLE_PODS, len(plan.unschedulable))
    return snapshot, plan


def _announce(runtime: Runtime, stuck: tuple[Stuck, ...]) -> None:
    """Tells each pod's owner why it has no node."""
    news = [(each.pod, message) for each in stuck if (each.pod.uid, message := _explanation(each)) not in runtime.memo]
    for pod, message in news[:_EVENTS_PER_PASS]:
        say = partial(runtime.kube.announce, pod, "FailedScheduling", message, runtime.clock.now(), warning=True)
        try:
            runtime.memo.get((pod.uid, message), _EVENT_MEMO_SECONDS, say)
        except KubeError as error:
            runtime.telemetry.warning("Event not created", pod=pod.key, error=str(error))


def _explanation(stuck: Stuck) -> str:
    details = [f"pool {pool}: {text}" for pool, text in stuck.pools.items() if text != stuck.reason]
    return f"Joiner cannot add a node ({stuck.code}): " + "; ".join(dict.fromkeys([stuck.reason, *details]))
