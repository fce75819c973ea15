"""Kubernetes Events that say why a pod is still pending, and why a node has drifted or cannot be disrupted."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from joiner.kube.events import EventSubject
from joiner.kube.transport import KubeError
from joiner.model.plan import BlockCode, Plan, UnschedulablePod
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.candidates import candidates_of
from joiner.planning.disruption.drift import first_drift
from joiner.workflows.runtime.runtime import Runtime

# The most Events that one pass creates for each reason.
_MAX_FAILED_SCHEDULING = 100
_MAX_NOMINATED = 20
_MAX_NODE_EVENTS = 50

_WAITING_ITS_TURN = (BlockCode.BUDGET, BlockCode.NOT_TRIED)
_KEPT_BY_PODS = (
    BlockCode.POD_DISRUPTION_BUDGET,
    BlockCode.DO_NOT_DISRUPT,
    BlockCode.NO_CONTROLLER,
    BlockCode.TOLERATES_TAINT,
)

_REPEAT_SECONDS = 900  # before the same message about the same object is sent again
_UNBOUND_SECONDS = 180  # how long a pod fits a ready node, and stays unbound, before it gets an Event
_REMEMBER_FIT_SECONDS = 24 * 3600


class Event(NamedTuple):
    """A Kubernetes Event to create."""

    subject: EventSubject
    message: str

    @property
    def key(self) -> tuple[str, str]:
        return self.subject.uid, self.message


def announce_pending_pods(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> None:
    """Creates FailedScheduling Events on the pods for which Joiner launches no node."""
    events = [Event(entry.pod, _unschedulable_message(entry)) for entry in plan.unschedulable_pods]
    events += _events_for_unbound_pods(runtime, snapshot, plan)
    create_events(runtime, "FailedScheduling", events, _MAX_FAILED_SCHEDULING)


def announce_nominations(runtime: Runtime, plan: Plan) -> None:
    """Creates a Nominated Event on one pod of each new node, so that a burst of pods is not a burst of Events."""
    events = []
    for node in plan.launch:
        pods = node.real_pods
        if existing := next((pod for pod in pods if not pod.is_uncreated), None):
            message = f"Joiner is launching a node of pool {node.pool} for this pod and {len(pods) - 1} other(s)"
            events.append(Event(existing, message))
    create_events(runtime, "Nominated", events, _MAX_NOMINATED, is_warning=False)


def announce_nodes(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> None:
    """Creates an Event on each node that has drifted, and on each that its pods or a fault keep from leaving."""
    drifted = [
        Event(candidate.node, f"This node is due to be replaced, as it has drifted: {drift.description}")
        for candidate in candidates_of(snapshot)
        if candidate.claim.instance_id not in snapshot.leaving and (drift := first_drift(candidate))
    ]
    create_events(runtime, "Drifted", drifted, _MAX_NODE_EVENTS, is_warning=False)

    nodes = {node.name: node for node in snapshot.nodes}
    due, not_due = [], []
    for blocked in plan.blocked:
        event = Event(nodes[blocked.node], f"Joiner keeps this node ({blocked.code}): {blocked.reason}")
        if blocked.is_due_for_removal and blocked.code not in _WAITING_ITS_TURN:
            due.append(event)
        elif blocked.code in _KEPT_BY_PODS:
            not_due.append(event)
    create_events(runtime, "DisruptionBlocked", due, _MAX_NODE_EVENTS)
    create_events(runtime, "DisruptionBlocked", not_due, _MAX_NODE_EVENTS, is_warning=False)


def create_events(runtime: Runtime, reason: str, events: Sequence[Event], limit: int, is_warning: bool = True) -> None:
    """Creates up to `limit` of the Events that were not created recently. A later pass retries any that fail."""
    new_events = [event for event in events if not runtime.cooldowns.is_active(event.key)]
    for event in new_events[:limit]:
        create = partial(
            runtime.kube.create_event, event.subject, reason, event.message, runtime.clock.now(), is_warning
        )
        try:
            runtime.cooldowns.once(event.key, _REPEAT_SECONDS, create)
        except KubeError as error:
            runtime.telemetry.warning("Event not created", about=event.subject.name, error=str(error))


def _unschedulable_message(entry: UnschedulablePod) -> str:
    """Returns the pod's main reason, followed by each pool's reason where that differs."""
    pool_reasons = [
        f"pool {pool}: {reason}" for pool, reason in entry.reasons_by_pool.items() if reason != entry.reason
    ]
    distinct_reasons = dict.fromkeys([entry.reason, *pool_reasons])
    return f"Joiner cannot add a node ({entry.code}): " + "; ".join(distinct_reasons)


def _events_for_unbound_pods(runtime: Runtime, snapshot: Snapshot, plan: Plan) -> Iterator[Event]:
    """Yields an Event for each pod that has long fitted a ready node. Its scheduler has a rule that Joiner lacks."""
    joining_ids = {claim.instance_id for claim in snapshot.state.claims if claim.phase is not NodeClaimPhase.READY}
    ready_nodes = {node.name for node in snapshot.nodes if node.ready and node.instance_id not in joining_ids}
    for placement in plan.place:
        if placement.node not in ready_nodes:
            continue
        message = (
            f"Joiner adds no node: by every rule that it knows, the pod fits {placement.node}. "
            "The scheduler's own message says what keeps it off"
        )
        for pod in placement.real_pods:
            if pod.needs_node:
                fits_since = runtime.cache.get((pod.uid, placement.node), _REMEMBER_FIT_SECONDS, lambda: snapshot.now)
                if snapshot.now >= fits_since + _UNBOUND_SECONDS:
                    yield Event(pod, message)
