"""What stands in for `workflows/provision.py`: register the nodes that have joined, plan, revalidate and launch."""

from collections.abc import Callable

from msgspec.structs import replace

from joiner.model.k8s.nodes import Node
from joiner.model.k8s.taints import UNREGISTERED
from joiner.model.node_template import READY_LABELS
from joiner.model.plan import NewNode, Plan, UnschedulablePod
from joiner.model.records.disruptions import Disruption
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import outstanding_shapes
from joiner.planning import backoff, planner
from joiner.planning.nodeclaim import join_barrier, top_ups
from joiner.workflows.nodeclaim.batcher import FIRST_WAIT_SECONDS, PLAN_GAP_SECONDS
from joiner_cli.simulation.account import Account
from joiner_cli.simulation.clock import WAKE_SECONDS, Turn, VirtualClock
from joiner_cli.simulation.cluster import Cluster
from joiner_cli.simulation.drain import Drains

_OPENS_AFTER_SECONDS = 5


class Provision:
    """The provision Lambda. Its passes take no time."""

    def __init__(self, cluster: Cluster, account: Account, drains: Drains, clock: VirtualClock) -> None:
        self._cluster = cluster
        self._account = account
        self._table = account.table
        self._drains = drains
        self._clock = clock
        self._last_pod_at = 0.0  # when a pod last became unschedulable
        self._delayed_since: float | None = None  # when the batch that is being waited for was first planned
        self._closed: dict[str, None] = {}
        self.unschedulable: dict[str, UnschedulablePod] = {}  # by uid: the pods that some plan had no node for
        self.on_room_ready: Callable[[], None] = lambda: None

    def wake(self, seconds: float = WAKE_SECONDS) -> None:
        self._clock.after(seconds, self._run, Turn.PROVISION)

    def note_unschedulable_pod(self) -> None:
        self._last_pod_at = self._clock.now()
        self.wake()

    def _run(self) -> None:
        snapshot = self._account.observe()
        self._expire_shapes(snapshot)
        if self._register(snapshot) and not snapshot.cluster.binds_pods:
            self.wake(0)  # after the scheduler has had its turn at the new nodes
            return
        snapshot = self._account.observe()
        has_static_pool = any(pool.replicas is not None for pool in snapshot.pools)
        is_replacing = any(disruption.is_under_way for disruption in snapshot.state.disruptions)
        if snapshot.pods_to_schedule or is_replacing or has_static_pool:
            self._plan_and_launch(snapshot)

    def _plan_and_launch(self, snapshot: Snapshot) -> None:
        waiting = [disruption.id for disruption in snapshot.state.disruptions if disruption.awaits_room]
        while self._drains.revalidate(snapshot, plan := planner.plan_launches(snapshot)):
            snapshot = self._account.observe()
        self.unschedulable |= {entry.pod.uid: entry for entry in plan.unschedulable_pods if not entry.pod.node}
        self._bind(plan)

        nodes, awaits_scheduler = top_ups.launches_due(snapshot, plan)
        if nodes and self._awaits_batch(snapshot, nodes):
            self.wake()
        else:
            self._delayed_since = None
            self._table.write(list(backoff.undone_consolidations(snapshot, nodes)))
            self._account.launch(snapshot, self._account.with_ids(nodes))
        if awaits_scheduler:
            self.wake()
        reread = (self._table.get(Disruption, disruption_id) for disruption_id in waiting)
        if any(disruption and not disruption.awaits_room for disruption in reread):
            self.on_room_ready()

    def _awaits_batch(self, snapshot: Snapshot, nodes: list[NewNode]) -> bool:
        """Whether pods are still arriving, and the launch may wait for them as `Batcher` lets it."""
        now = snapshot.now
        if self._last_pod_at < now or any(pod.is_critical for node in nodes for pod in node.pods):
            return False
        self._delayed_since = self._delayed_since or now
        last_launch_at = max((claim.created_at for claim in snapshot.state.claims if claim.shapes), default=0)
        return now < max(self._delayed_since + FIRST_WAIT_SECONDS, last_launch_at + PLAN_GAP_SECONDS)

    def _register(self, snapshot: Snapshot) -> bool:
        """Makes the booted nodes ready, except those at a join barrier. Returns whether there were any."""
        held_until = {} if snapshot.cluster.binds_pods else join_barrier.held_until(snapshot)
        has_registered = False
        for claim in snapshot.state.claims:
            node = snapshot.node_of(claim)
            if claim.phase is not NodeClaimPhase.JOINING or node is None:
                continue
            if claim.id in held_until:
                self._table.save(replace(claim, registered_at=claim.registered_at or snapshot.now))
                self.wake(held_until[claim.id] - snapshot.now)
            else:
                self._make_ready(snapshot, claim, node)
                has_registered = True
        return has_registered

    def _make_ready(self, snapshot: Snapshot, claim: NodeClaim, node: Node) -> None:
        taints = tuple(taint for taint in node.taints if not taint.same_as(UNREGISTERED))
        if snapshot.cluster.binds_pods:
            self._cluster.closed.add(node.name)
            self._closed[node.name] = None
            self._clock.after(_OPENS_AFTER_SECONDS, self._open, Turn.MEASURE)
        self._cluster.put_node(replace(node, labels=node.labels | READY_LABELS, taints=taints))
        ready = replace(claim, phase=NodeClaimPhase.READY, node=node.name, ready_at=snapshot.now)
        self._table.save(replace(ready, labels={}, annotations={}, taints=(), startup_taints=(), allocatable={}))

    def _bind(self, plan: Plan) -> None:
        for placement in plan.place:
            if placement.node in self._closed:
                for pod in placement.real_pods:
                    if not pod.node:
                        self._cluster.bind(pod.uid, placement.node)

    def _open(self) -> None:
        held = {
            claim_id
            for disruption in self._table.find(Disruption)
            if any(pod.is_running_workload for pod in self._cluster.pods_on(disruption.target.node))
            for claim_id in disruption.replacements
        }
        for name in list(self._closed):
            claim = self._table.get(NodeClaim, name)
            if claim is None or (
                name not in held and self._clock.now() >= (claim.ready_at or 0) + _OPENS_AFTER_SECONDS
            ):
                del self._closed[name]
                self._cluster.closed.discard(name)
                if claim:
                    self._cluster.put_node(self._cluster.nodes[name])
        if self._closed:
            self._clock.after(1, self._open, Turn.MEASURE)

    def _expire_shapes(self, snapshot: Snapshot) -> None:
        for claim in snapshot.state.claims:
            if claim.phase is NodeClaimPhase.READY and claim.shapes and not outstanding_shapes(snapshot, claim):
                self._table.save(replace(claim, shapes=()))
