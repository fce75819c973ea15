"""What stands in for `workflows/provision.py`: register new nodes, plan, revalidate, launch and bind."""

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
from joiner.planning.nodeclaim import binding, failed_launches, join_barrier, top_ups
from joiner.workflows.nodeclaim.batcher import FIRST_WAIT_SECONDS, PLAN_GAP_SECONDS
from joiner_cli.simulation.account import Account
from joiner_cli.simulation.clock import WAKE_SECONDS, Turn, VirtualClock
from joiner_cli.simulation.cluster import Cluster
from joiner_cli.simulation.drain import Drains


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
        nodes_to_open = binding.nodes_to_open(snapshot)
        for node in nodes_to_open:
            self._cluster.put_node(replace(node, held_until=None))
        if self._register(snapshot) or nodes_to_open:
            self.wake(0)  # after the scheduler has had its turn at these nodes
            return
        snapshot = self._account.observe()
        if _needs_plan(snapshot):
            self._plan_and_launch(snapshot)

    def _plan_and_launch(self, snapshot: Snapshot) -> None:
        waiting = [disruption.id for disruption in snapshot.state.disruptions if disruption.awaits_room]
        while self._drains.revalidate(snapshot, plan := planner.plan_launches(snapshot)):
            snapshot = self._account.observe()
        self.unschedulable |= {entry.pod.uid: entry for entry in plan.unschedulable_pods if not entry.pod.node}

        nodes, awaits_scheduler = top_ups.launches_due(snapshot, plan)
        if nodes and self._awaits_batch(snapshot, nodes):
            self.wake()
        else:
            self._delayed_since = None
            self._table.write(backoff.before_launching(snapshot, nodes))
            self._account.launch(snapshot, self._account.with_ids(nodes))
        if awaits_scheduler:
            self.wake()
        self._bind(snapshot, plan)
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
        held_until = join_barrier.held_until(snapshot)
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
        held_until = binding.hold_at_registration(snapshot, claim, node)
        self._cluster.put_node(replace(node, labels=node.labels | READY_LABELS, taints=taints, held_until=held_until))
        ready = replace(claim, phase=NodeClaimPhase.READY, node=node.name, ready_at=snapshot.now)
        self._table.save(replace(ready, labels={}, annotations={}, taints=(), startup_taints=(), allocatable={}))

    def _bind(self, snapshot: Snapshot, plan: Plan) -> None:
        """Binds the plan's pods to the held nodes, and shortens the holds that are no longer needed."""
        if binding.has_pods_to_bind(snapshot, plan):
            snapshot = self._account.observe()  # with the nodes that this pass has launched
        bound = binding.bindings_for(snapshot, plan).in_order
        for pod, node_name in bound:
            self._cluster.bind(pod.uid, node_name)
        for node_name, deadline in binding.new_deadlines(snapshot, plan, bound, snapshot.now).items():
            self._cluster.put_node(replace(self._cluster.nodes[node_name], held_until=deadline))
            self.wake(deadline - snapshot.now)

    def _expire_shapes(self, snapshot: Snapshot) -> None:
        """Clears the pod shapes that a ready node is no longer kept for, and backs off those that it did not serve."""
        for claim in snapshot.state.claims:
            node = snapshot.node_of(claim)
            is_staying = claim.phase is NodeClaimPhase.READY and claim.instance_id not in snapshot.leaving
            if not (node and is_staying and claim.shapes) or outstanding_shapes(snapshot, claim):
                continue
            faults = failed_launches.unserved_shapes(snapshot, claim, node)
            if faults and not failed_launches.serves_pods(snapshot, node):
                backoffs = failed_launches.after_going_unused(snapshot, claim, faults)
            else:
                backoffs = failed_launches.shape_backoffs(snapshot, claim, faults)
            disproved = [] if faults else failed_launches.disproved_backoffs(snapshot, claim, node)
            self._table.write([replace(claim, shapes=()), *backoffs], delete=disproved)


def _needs_plan(snapshot: Snapshot) -> bool:
    """Whether a plan could change anything. Most ticks find that it could not."""
    return (
        bool(snapshot.pods_to_schedule)
        or any(disruption.is_under_way for disruption in snapshot.state.disruptions)
        or any(node.held_until for node in snapshot.nodes)
        or any(pool.replicas is not None for pool in snapshot.pools)
    )
