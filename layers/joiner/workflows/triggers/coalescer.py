"""What the watch and audit triggers share: which changes matter, and coalescing those changes into a few events."""

from collections import defaultdict
from typing import NamedTuple

from joiner.aws.clients import Json
from joiner.kube import decode, wire
from joiner.model import events
from joiner.model.k8s import labels
from joiner.model.k8s.taints import UNREGISTERED

_NAMES_PER_EVENT = 20
_FIRST_GAP_SECONDS = 1.0
_LONGEST_GAP_SECONDS = {events.PODS_UNSCHEDULABLE: 8.0}  # the gap between events about nodes never grows


class Signal(NamedTuple):
    """A change to a pod or a node that should wake a Lambda."""

    detail_type: str  # of the event to publish
    name: str


def pod_signal(wire_pod: wire.Pod) -> Signal | None:
    """Returns a signal if the pod needs a node."""
    pod = decode.pod(wire_pod)
    return Signal(events.PODS_UNSCHEDULABLE, pod.key) if pod.needs_node else None


def node_signal(wire_node: wire.Node, deleted: bool) -> Signal | None:
    """Returns a signal if the node belongs to a pool, and is being deleted or is not yet initialized."""
    metadata = wire_node.metadata
    # Custom user data may set no label, but it does register the node with the taint.
    belongs_to_pool = labels.NODE_POOL in metadata.labels or decode.node(wire_node).has_taint(UNREGISTERED)
    if not belongs_to_pool:
        return None
    if deleted or metadata.deletion_timestamp:
        return Signal(events.NODES_DELETED, metadata.name)
    if labels.INITIALIZED not in metadata.labels:
        return Signal(events.NODES_JOINING, metadata.name)
    return None


class Coalescer:
    """Turns many signals into few events, separately for each detail-type.

    The first signal is due at once. While more signals keep coming, the gap between events doubles up to its limit.
    """

    def __init__(self, trigger: str) -> None:
        self._trigger = trigger
        # All by detail-type.
        self._names: dict[str, set[str]] = defaultdict(set)
        self._next_event_at: dict[str, float] = {}
        self._gap_seconds: dict[str, float] = {}

    def add(self, signal: Signal | None) -> None:
        if signal:
            detail_type, name = signal
            self._names[detail_type].add(name)

    def take(self, now: float, everything: bool = False) -> dict[str, Json]:
        """Removes and returns the events that are due, or else `everything`, by detail-type.

        An event holds the objects' names, and nothing else about the objects.
        """
        due = {}
        for detail_type in list(self._names):
            if everything or now >= self._next_event_at.get(detail_type, 0):
                names = sorted(self._names.pop(detail_type))
                due[detail_type] = {"feeder": self._trigger, "count": len(names), "names": names[:_NAMES_PER_EVENT]}
                self._start_gap(detail_type, now)
        return due

    def _start_gap(self, detail_type: str, now: float) -> None:
        is_same_burst = now < self._next_event_at.get(detail_type, 0) + _FIRST_GAP_SECONDS
        gap = _FIRST_GAP_SECONDS
        if is_same_burst:
            gap = min(2 * self._gap_seconds[detail_type], _LONGEST_GAP_SECONDS.get(detail_type, _FIRST_GAP_SECONDS))
        self._gap_seconds[detail_type] = gap
        self._next_event_at[detail_type] = now + gap
