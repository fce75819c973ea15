"""What stands in for AWS: the table, and EC2, which launches each planned offering and bills it by the second."""

import itertools
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from joiner.model.ec2.catalog import Offering
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.taints import UNREGISTERED
from joiner.model.plan import NewNode
from joiner.model.records.backoffs import BackOff
from joiner.model.records.disruptions import Disruption, RemovedNode
from joiner.model.records.node_claims import NodeClaim
from joiner.model.records.state import State
from joiner.model.snapshot import Snapshot
from joiner.planning.nodeclaim import transitions
from joiner.state.memory_table import MemoryTable
from joiner_cli.simulation.clock import Timings, VirtualClock
from joiner_cli.simulation.cluster import Cluster


@dataclass
class Instance:
    """One instance, and the time for which it is billed."""

    id: str  # also the id of its NodeClaim, and the name of its Node
    pool: str
    offering: Offering
    launched_at: float
    terminated_at: float | None = None
    reason: str | None = None  # why it was terminated


class _Table(MemoryTable):
    def read(self) -> State:
        return State(
            claims=tuple(self.find(NodeClaim)),
            disruptions=tuple(self.find(Disruption)),
            backoffs=tuple(self.find(BackOff)),
            removed_nodes=tuple(self.find(RemovedNode)),
        )


class Account:
    """The instances and the table of a simulation."""

    def __init__(self, cluster: Cluster, clock: VirtualClock, timings: Timings, seed: int) -> None:
        self._cluster = cluster
        self._clock = clock
        self._timings = timings
        self._random = random.Random(f"boots {seed}")
        self._numbers = itertools.count(1)
        self.table = _Table()
        self.instances: dict[str, Instance] = {}  # by id, in order of launch

        self.on_node_created: Callable[[], None] = lambda: None
        self.on_node_deleted: Callable[[], None] = lambda: None

    def observe(self, for_removals: bool = False) -> Snapshot:
        """Takes a snapshot. `for_removals` adds the PodDisruptionBudgets."""
        pod_budgets = self._cluster.pod_budgets() if for_removals else ()
        return replace(self._cluster.snapshot(), state=self.table.read(), pod_budgets=pod_budgets)

    def with_ids(self, nodes: Iterable[NewNode]) -> dict[str, NewNode]:
        """Returns the nodes by new NodeClaim ids. As with real ids, their order says nothing of a node's age."""
        return {f"i-{self._random.getrandbits(32):08x}{next(self._numbers):09x}": node for node in nodes}

    def launch(self, snapshot: Snapshot, nodes: Mapping[str, NewNode]) -> None:
        """Stores a NodeClaim for each node, and boots its instance."""
        now = self._clock.now()
        for claim_id, node in nodes.items():
            offering = node.offerings[0]
            template = snapshot.node_templates[node.pool]
            instance_type = snapshot.catalog.types[offering.instance_type]
            image = template.image(instance_type)
            assert image is not None
            claim = transitions.planned(snapshot, node, claim_id, claim_id, now)
            claim = self.table.save(transitions.started(snapshot, claim, claim_id, image.id, offering, now))
            self.instances[claim_id] = Instance(claim_id, node.pool, offering, now)
            booted = Node(
                claim_id,
                instance_id=claim_id,
                labels=claim.labels | {labels.HOSTNAME: claim_id},
                taints=(*claim.taints, UNREGISTERED),
                capacity=template.capacity(instance_type),
                allocatable=claim.allocatable,
                ready=True,
                fingerprint=claim.fingerprint,
            )
            self._clock.after(self._random.triangular(*self._timings.boot), partial(self._register, booted))

    def terminate(self, disruption: Disruption) -> None:
        """Ends an instance's bill now. Its Node and records go once it has shut down."""
        instance = self.instances[disruption.target.instance_id]
        if instance.terminated_at is None:
            instance.terminated_at = self._clock.now()
            instance.reason = disruption.reason.value
            self._clock.after(self._timings.shutdown, partial(self._clean_up, instance.id))

    def _register(self, node: Node) -> None:
        if self.instances[node.instance_id].terminated_at is None:
            self._cluster.put_node(replace(node, created_at=self._clock.now()))
            self.on_node_created()

    def _clean_up(self, instance_id: str) -> None:
        self.table.write(delete=[*self.table.disruptions_of(instance_id), *self.table.find(NodeClaim, instance_id)])
        if instance_id in self._cluster.nodes:
            self._cluster.delete_node(instance_id)
            self.on_node_deleted()
