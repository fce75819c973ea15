"""What both feeders share: which changes matter, and coalescing them into a few events."""

from collections import defaultdict

from joiner.aws.clients import Json
from joiner.kube import decode, wire
from joiner.model import events
from joiner.model.k8s import labels
from joiner.model.k8s.taints import UNREGISTERED

Signal = tuple[str, str]  # an event's detail-type, and the name of the pod or node

_NAMES_PER_EVENT = 20
_FIRST_GAP_SECONDS = 1.0
_LONGEST_GAP_SECONDS = {events.PODS_UNSCHEDULABLE: 8.0}


def pod_signal(source: wire.Pod) -> Signal | None:
    pod = decode.pod(source)
    return (events.PODS_UNSCHEDULABLE, pod.key) if pod.needs_node else None


def node_signal(source: wire.Node, deleted: bool) -> Signal | None:
    own = source.metadata.labels
    # Custom user data may set no label, but it does register the taint.
    if labels.NODE_POOL not in own and not decode.node(source).has_taint(UNREGISTERED):
        return None
    if deleted or source.metadata.deletion_timestamp:
        return events.NODES_DELETED, source.metadata.name
    return None if labels.INITIALIZED in own else (events.NODES_JOINING, source.metadata.name)


class Coalescer:
    """The first signal of a kind is due at once. While more keep coming, the gap between events doubles."""

    def __init__(self, feeder: str) -> None:
        self._feeder = feeder
        self._names: dict[str, set[str]] = defaultdict(set)
        self._quiet_until: dict[str, float] = {}
        self._gap: dict[str, float] = {}

    def add(self, signal: Signal | None) -> None:
        if signal:
            self._names[signal[0]].add(signal[1])

    def take(self, now: float, everything: bool = False) -> dict[str, Json]:
        """The events that are due, by detail-type. They hold names, and nothing else of the objects."""
        due = {}
        for kind in [kind for kind in self._names if everything or now >= self._quiet_until.get(kind, 0)]:
            names = self._names.pop(kind)
            due[kind] = {"feeder": self._feeder, "count": len(names), "names": sorted(names)[:_NAMES_PER_EVENT]}
            unbroken = now < self._quiet_until.get(kind, 0) + _FIRST_GAP_SECONDS
            longest = _LONGEST_GAP_SECONDS.get(kind, _FIRST_GAP_SECONDS)
            self._gap[kind] = min(2 * self._gap[kind], longest) if unbroken else _FIRST_GAP_SECONDS
            self._quiet_until[kind] = now + self._gap[kind]
        return due
