"""When to launch for a burst. Planning for each pod as it came would buy one small node at a time."""

from collections.abc import Sequence

from joiner.model.k8s.pods import PodShape
from joiner.model.plan import NewNode
from joiner.model.records.disruptions import Disruption
from joiner.model.snapshot import Snapshot
from joiner.workflows.runtime.runtime import Runtime

QUIET_SECONDS = 0.5  # without a new pod, after which a burst is over
FIRST_WAIT_SECONDS = 2
PLAN_GAP_SECONDS = 10  # between launches, while a burst goes on


class Batcher:
    """One per invocation. It answers for the pods that it first put off; later ones bring their own events."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._started = runtime, runtime.clock.now()
        self._owed: set[str] = set()
        self._shapes: set[PodShape] = set()
        self._seen: set[str] = set()
        self._until: float | None = None  # while there is a wait to see out

    def allows(self, snapshot: Snapshot, nodes: Sequence[NewNode]) -> bool:
        """Called with a plan in hand, so that observing and planning count towards the quiet time."""
        clock, pods = self._runtime.clock, [pod for node in nodes for pod in node.pods]
        is_due = self._until is None and not self._owed.isdisjoint(pod.uid for pod in pods)
        if is_due or any(pod.is_critical for pod in pods):
            return True
        last_launch = max((claim.created_at for claim in snapshot.state.claims if claim.shapes), default=0)
        until = max(
            self._started + FIRST_WAIT_SECONDS, 0 if snapshot.is_interrupted else last_launch + PLAN_GAP_SECONDS
        )
        if clock.now() >= until:
            return True
        if (left := snapshot.now + QUIET_SECONDS - clock.now()) > 0:
            clock.sleep(left)
        self._shapes = {pod.shape for pod in pods}
        self._seen = {pod.uid for pod in snapshot.pods_to_schedule} | {each.id for each in snapshot.state.disruptions}
        if not self._has_grown():
            return True
        if not self._owed:
            self._owed, self._until = {pod.uid for pod in pods}, until
        return False

    def wait(self) -> bool:
        """Until the burst is over or its time is up, outside the lease. Returns whether a launch had been put off."""
        clock, until, self._until = self._runtime.clock, self._until, None
        while until and (left := until - clock.now()) > 0:
            clock.sleep(min(left, QUIET_SECONDS))
            if not self._has_grown():
                break
        return until is not None

    def _has_grown(self) -> bool:
        """A pod that the scheduler has yet to try counts if others like it need a node."""
        unbound = self._runtime.kube.recent_unbound_pods()
        found = {pod.uid for pod in unbound if pod.needs_node or pod.shape in self._shapes}
        found |= {each.id for each in self._runtime.table.find(Disruption) if each.reason.rules.forced}
        is_new, self._seen = not found <= self._seen, self._seen | found
        return is_new
