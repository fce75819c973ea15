"""Reporting the objects that Joiner has set aside, because it cannot read, plan or store them."""

from collections.abc import Iterator

from joiner.model.k8s.pods import TOO_LARGE_FOR_ANY_NODE, TOO_LARGE_TO_STORE
from joiner.model.plan import BlockCode, Plan
from joiner.model.snapshot import Snapshot
from joiner.workflows.reporting import kube_events
from joiner.workflows.reporting.kube_events import Event
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric

_MAX_EVENTS = 20  # in one pass


def report(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> None:
    """Sets the gauge of the objects that are set aside, and creates a SetAside Event on each.

    It is for consolidate, whose snapshot alone holds every kind.
    """
    rejected = list(_rejected_removals(snapshot, plan))
    for event in rejected[:_MAX_EVENTS]:
        runtime.telemetry.warning("Removal failed validation", node=event.subject.name, why=event.message)
    events = [*rejected, *_pod_events(snapshot), *_other_events(snapshot)]
    runtime.telemetry.gauge(Metric.OBJECTS_SET_ASIDE, len(events))
    if not runtime.settings.shadow:
        kube_events.create_events(runtime, "SetAside", events, _MAX_EVENTS)


def _rejected_removals(snapshot: Snapshot, plan: Plan) -> Iterator[Event]:
    reasons = {blocked.node: blocked.reason for blocked in plan.blocked if blocked.code is BlockCode.FAILED_VALIDATION}
    for node in snapshot.nodes:
        if node.name in reasons:
            yield Event(node, f"Joiner keeps this node: {reasons[node.name]}")


def _pod_events(snapshot: Snapshot) -> Iterator[Event]:
    for pod in snapshot.pods:
        if pod.finished:
            continue
        if pod.unreadable:
            yield Event(
                pod, f"Joiner cannot read this pod, so neither adds nor removes a node for it: {pod.unreadable}"
            )
        elif TOO_LARGE_TO_STORE in pod.shape.unsupported:
            yield Event(pod, f"Joiner adds no node for this pod, as it has {TOO_LARGE_TO_STORE}")


def _other_events(snapshot: Snapshot) -> Iterator[Event]:
    for node in snapshot.nodes:
        if node.unreadable:
            yield Event(node, f"Joiner cannot read this node, so keeps it: {node.unreadable}")
    for daemon_set in snapshot.daemon_sets:
        if problem := daemon_set.unreadable:
            yield Event(daemon_set, f"Joiner cannot read this DaemonSet, so may underestimate its pods: {problem}")
        elif daemon_set.is_too_large:
            yield Event(daemon_set, f"This DaemonSet {TOO_LARGE_FOR_ANY_NODE}")
    for budget in snapshot.pod_budgets:
        if problem := budget.unreadable:
            yield Event(budget, f"Joiner cannot read this budget, so takes it to allow no disruption: {problem}")
    for other in (*snapshot.storage.unreadable, *snapshot.unreadable_namespaces):
        yield Event(
            other, f"Joiner cannot read this {other.kind}, so keeps the nodes that depend on it: {other.problem}"
        )
