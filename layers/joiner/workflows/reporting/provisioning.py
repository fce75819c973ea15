"""What one invocation of provision reports: its plans, its launches, and the pods that are still pending."""

from collections.abc import Sequence
from functools import partial

from joiner.model.plan import NewNode, Plan
from joiner.model.snapshot import Snapshot
from joiner.workflows.reporting import decisions, explanations, kube_events
from joiner.workflows.reporting.explanations import PlannedSnapshot
from joiner.workflows.runtime.leased_pass import PROVISION
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_REPEAT_WARNING_SECONDS = 900


class ProvisionReport:
    """Logs and measures during a pass, and saves the slow reports for when the lease has been released."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._unpublished: list[PlannedSnapshot] = []

    def note_launch(self, snapshot: Snapshot, plan: Plan, nodes: Sequence[NewNode], is_retry: bool) -> None:
        """Logs that the plan's `nodes` are about to be launched, and queues the plan unless it follows a refusal."""
        if not is_retry:
            self._unpublished.append(PlannedSnapshot(snapshot, plan))
        self._runtime.telemetry.info(
            "Planned",
            nodes=len(nodes),
            pods=sum(len(node.pods) for node in nodes),
            hourly_cost=round(sum(node.offerings[0].price for node in nodes), 6),
            cut_short=plan.cut_short,
        )

    def publish_launches(self) -> None:
        """Saves each queued plan as a decision, and tells its pods in Events. Call it outside the lease."""
        while self._unpublished:
            snapshot, plan = self._unpublished.pop(0)
            decisions.publish(self._runtime, PROVISION, snapshot, plan)
            kube_events.announce_nominations(self._runtime, plan)

    def measure_pending_pods(self, snapshot: Snapshot, plan: Plan) -> None:
        """Sets the gauges for pending pods. The longest wait leaves out the pods that are meant to wait."""
        meant_to_wait = {entry.pod.key for entry in plan.unschedulable_pods if not entry.is_alertable}
        waiting_pods = [pod for pod in snapshot.pending_pods if pod.key not in meant_to_wait]
        seconds_waited = [snapshot.now - snapshot.waiting_since(pod) for pod in waiting_pods]
        self._runtime.telemetry.gauge(Metric.PENDING_PODS, len(snapshot.pending_pods))
        self._runtime.telemetry.gauge(Metric.LONGEST_WAIT, max([0, *seconds_waited]))

    def explain_pods(self, snapshot: Snapshot, plan: Plan) -> None:
        """Reports what the final plan made of each pending pod: as a metric, in the bucket and in Events."""
        runtime = self._runtime
        runtime.telemetry.gauge(Metric.UNSCHEDULABLE_PODS, sum(entry.is_alertable for entry in plan.unschedulable_pods))
        explanations.publish_pods(runtime, snapshot, plan)
        if not runtime.settings.shadow:
            for warning in plan.warnings:
                runtime.cooldowns.once(warning, _REPEAT_WARNING_SECONDS, partial(runtime.telemetry.warning, warning))
            kube_events.announce_pending_pods(runtime, snapshot, plan)
