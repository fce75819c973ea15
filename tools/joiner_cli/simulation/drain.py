"""What stands in for `workflows/disruption/`: it takes the steps that `drain_steps.next_step` decides."""

from collections import Counter

from msgspec.structs import replace

from joiner.model.k8s.pods import Pod
from joiner.model.k8s.taints import DISRUPTED
from joiner.model.plan import Plan
from joiner.model.records.backoffs import daemon_set_room_key
from joiner.model.records.disruptions import Disruption, DisruptionPhase
from joiner.model.snapshot import Snapshot
from joiner.planning import backoff
from joiner.planning.disruption.drain_steps import Action, ObservedNode, Step, eviction_order, next_step
from joiner.planning.disruption.revalidation import Cancellation, revalidate
from joiner.workflows.disruption.cancellation import record_cancellation, record_failed_savings
from joiner.workflows.disruption.drain import MAX_STAY_SECONDS, POLL_SECONDS, STALLED_SECONDS
from joiner_cli.simulation.account import Account
from joiner_cli.simulation.clock import Turn, VirtualClock
from joiner_cli.simulation.cluster import Cluster


class Drains:
    """The disruptions under way. As in a Lambda, they are polled until they stall, and then left to the next pass."""

    def __init__(self, cluster: Cluster, account: Account, clock: VirtualClock) -> None:
        self._cluster = cluster
        self._account = account
        self._table = account.table
        self._clock = clock
        self._leave_at = self._stalled_at = 0.0
        self.cancelled: Counter[str] = Counter()  # by reason for disruption

    def advance(self) -> None:
        """Starts to poll the disruptions, as consolidate does at the end of each invocation."""
        self._leave_at = self._clock.now() + MAX_STAY_SECONDS
        self._stalled_at = self._clock.now() + STALLED_SECONDS
        self._clock.after(0, self._poll, Turn.DRAIN)

    def revalidate(self, snapshot: Snapshot, plan: Plan) -> bool:
        """Keeps the disruptions in step with a plan. Returns whether any was cancelled, which calls for a new plan."""
        changes = list(revalidate(snapshot, plan))
        cancellations = [change for change in changes if isinstance(change, Cancellation)]
        for cancellation in cancellations:
            if disruption := self._table.get(Disruption, cancellation.disruption.id):  # or it went with its command
                self._cancel(disruption, cancellation.why, cancellation.backs_off)
                record_failed_savings(self._table, cancellation.failed_savings)
        if not cancellations:
            self._table.write([change for change in changes if isinstance(change, Disruption)])
        return bool(cancellations)

    def _poll(self) -> None:
        now = self._clock.now()
        evictions: list[Pod] = []
        is_unfinished = False
        for disruption in self._table.find(Disruption):
            is_unfinished |= self._take_steps(disruption.id, evictions)
        for pod in sorted(evictions, key=eviction_order):
            if self._cluster.evict(pod):
                self._stalled_at = now + STALLED_SECONDS
        if is_unfinished and now < min(self._leave_at, self._stalled_at):
            self._clock.after(POLL_SECONDS, self._poll, Turn.DRAIN)

    def _take_steps(self, disruption_id: str, evictions: list[Pod]) -> bool:
        """Takes steps until one has to wait, and adds to `evictions`. Returns whether there is more to do soon."""
        now = self._clock.now()
        while disruption := self._table.get(Disruption, disruption_id):
            step = next_step(disruption, self._observe(disruption), now)
            if step.action in (Action.AWAIT_ROOM, Action.TERMINATE):
                return False
            self._take(disruption, step)
            if step.action in (Action.WAIT, Action.REMOVE_PODS):
                evictions += step.evict
                return True
            self._stalled_at = now + STALLED_SECONDS
        return False

    def _observe(self, disruption: Disruption) -> ObservedNode:
        node = self._cluster.nodes.get(disruption.target.node)
        pods = self._cluster.pods_on(node.name) if node else []
        if disruption.pod_uids_to_evict:
            pods = [pod for pod in pods if pod.uid in disruption.pod_uids_to_evict]
        pending = [pod for pod in self._cluster.unbound_pods if pod.needs_node and pod.workload in disruption.workloads]
        return ObservedNode((node,) if node else (), tuple(pods), tuple(pending))

    def _take(self, disruption: Disruption, step: Step) -> None:
        now = self._clock.now()
        if step.record:
            self._table.save(step.record)
        match step.action:
            case Action.TAINT:
                self._set_taint(disruption, is_tainted=True)
                self._table.save(replace(disruption, tainted_at=now))
            case Action.SAVE_RECORD if step.record and step.record.pending_since and not disruption.pending_since:
                self._cluster.on_unschedulable()  # a plan chooses between a further node and keeping this one
            case Action.REMOVE_PODS:
                for pod in step.delete:
                    self._cluster.evict(pod, respects_budgets=False)
            case Action.CANCEL:
                self._cancel(disruption, step.reason, step.backs_off)
            case Action.FINISH:
                key = daemon_set_room_key(disruption.target.instance_id)
                self._table.save(backoff.back_off(self._table.read(), [key], "pods have just been evicted", now))
                self._release(disruption)
            case Action.APPROVE_TERMINATION:
                self._account.terminate(self._table.save(replace(disruption, phase=DisruptionPhase.TERMINATING)))

    def _cancel(self, disruption: Disruption, why: str, backs_off: bool) -> None:
        for cancelled in record_cancellation(self._table, disruption, why, backs_off, self._clock.now()):
            self.cancelled[cancelled.reason.value] += 1
            self._release(cancelled)

    def _release(self, disruption: Disruption) -> None:
        self._table.write(delete=[disruption])
        if not self._table.disruptions_of(disruption.target.instance_id):
            self._set_taint(disruption, is_tainted=False)

    def _set_taint(self, disruption: Disruption, is_tainted: bool) -> None:
        if node := self._cluster.nodes.get(disruption.target.node):
            others = tuple(taint for taint in node.taints if not taint.same_as(DISRUPTED))
            self._cluster.put_node(replace(node, taints=(*others, DISRUPTED) if is_tainted else others))
