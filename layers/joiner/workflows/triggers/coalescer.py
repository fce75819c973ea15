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


class _Channel(NamedTuple):
    """The signals that share a gap between their events."""

    detail_type: str
    is_repeat: bool  # whether they are about pods that have been signalled before


class Coalescer:
    """Turns many signals into few events, separately for each detail-type.

    The first signal is due at once. While more signals keep coming, the gap between events doubles up to its limit.
    kube-scheduler updates every pending pod whenever a node joins. Such repeats have a gap of their own, so that they
    never delay the event for a new pod.
    """

    def __init__(self, trigger: str) -> None:
        self._trigger = trigger
        self._seen_pods: set[str] = set()
        self._names: dict[_Channel, set[str]] = defaultdict(set)
        self._next_event_at: dict[_Channel, float] = {}
        self._gap_seconds: dict[_Channel, float] = {}

    def add(self, signal: Signal | None) -> None:
        if signal:
            detail_type, name = signal
            is_pod = detail_type == events.PODS_UNSCHEDULABLE
            self._names[_Channel(detail_type, is_pod and name in self._seen_pods)].add(name)
            if is_pod:
                self._seen_pods.add(name)

    def take(self, now: float, everything: bool = False) -> dict[str, Json]:
        """Removes and returns the events that are due, or else `everything`, by detail-type.

        An event holds the objects' names, and nothing else about the objects.
        """
        due: dict[str, set[str]] = defaultdict(set)
        for channel in list(self._names):
            if everything or now >= self._next_event_at.get(channel, 0):
                due[channel.detail_type] |= self._names.pop(channel)
                self._start_gap(channel, now)
        return {
            detail_type: {"feeder": self._trigger, "count": len(names), "names": sorted(names)[:_NAMES_PER_EVENT]}
            for detail_type, names in due.items()
        }

    def _start_gap(self, channel: _Channel, now: float) -> None:
        is_same_burst = now < self._next_event_at.get(channel, 0) + _FIRST_GAP_SECONDS
        gap = _FIRST_GAP_SECONDS
        if is_same_burst:
            longest = _LONGEST_GAP_SECONDS.get(channel.detail_type, _FIRST_GAP_SECONDS)
            gap = min(2 * self._gap_seconds[channel], longest)
        self._gap_seconds[channel] = gap
        self._next_event_at[channel] = now + gap
