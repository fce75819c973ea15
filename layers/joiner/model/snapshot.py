"""Everything that a plan depends on."""

from collections import defaultdict
from functools import cached_property

from msgspec import Struct

from joiner.model.blueprint import Blueprint
from joiner.model.catalog import Catalog
from joiner.model.claims import Claim, Launch, SeenMemory, TemplateUse, Unavailable
from joiner.model.classes import NodeClass, ResolvedClass
from joiner.model.cluster import Cluster
from joiner.model.disruptions import Disruption, Phase
from joiner.model.nodes import Node
from joiner.model.pods import DaemonSet, Pod
from joiner.model.pools import Pool


class State(Struct, frozen=True):
    """The table's contents."""

    claims: tuple[Claim, ...] = ()
    launches: tuple[Launch, ...] = ()
    disruptions: tuple[Disruption, ...] = ()
    unavailable: tuple[Unavailable, ...] = ()
    seen_memory: tuple[SeenMemory, ...] = ()
    templates: tuple[TemplateUse, ...] = ()
    unreadable: tuple[str, ...] = ()  # keys of items in a format that this version does not know


class Snapshot(Struct, frozen=True, dict=True):
    now: float
    cluster: Cluster
    pools: tuple[Pool, ...]
    classes: dict[str, NodeClass]
    resolved: dict[str, ResolvedClass]
    catalog: Catalog
    state: State = State()
    nodes: tuple[Node, ...] = ()
    pods: tuple[Pod, ...] = ()
    daemon_sets: tuple[DaemonSet, ...] = ()
    format: int = 1

    @cached_property
    def blueprints(self) -> dict[str, Blueprint]:
        """By pool name, heaviest pool first."""
        seen = {record.id: record.capacity for record in self.state.seen_memory}
        return {
            pool.name: Blueprint(
                self.cluster, pool, self.classes[pool.node_class], self.resolved[pool.node_class], seen
            )
            for pool in sorted(self.pools, key=lambda pool: (-pool.weight, pool.name))
        }

    @cached_property
    def leaving(self) -> dict[str, Disruption]:
        """By instance id."""
        return {
            target.instance_id: disruption
            for disruption in self.state.disruptions
            if disruption.phase is not Phase.ABANDONED
            for target in disruption.targets
        }

    @cached_property
    def barred(self) -> dict[str, str]:
        """The reason for each offering or pool that is unavailable now."""
        return {key: each.reason for each in self.state.unavailable if each.until > self.now for key in each.keys}

    def node_of(self, claim: Claim) -> Node | None:
        return self._nodes_by_instance.get(claim.instance_id)

    def pods_on(self, node: Node | None) -> list[Pod]:
        return self._pods_by_node.get(node.name, []) if node else []

    @cached_property
    def _nodes_by_instance(self) -> dict[str, Node]:
        return {node.instance_id: node for node in self.nodes if node.instance_id}

    @cached_property
    def _pods_by_node(self) -> dict[str, list[Pod]]:
        by_node = defaultdict(list)
        for pod in self.pods:
            by_node[pod.node].append(pod)
        return by_node
