"""Everything that a plan depends on."""

from collections import defaultdict
from functools import cached_property

from msgspec import Struct, field

from joiner.model.config import headroom
from joiner.model.config.cluster import Cluster
from joiner.model.config.headroom import PodTemplate
from joiner.model.config.node_class import NodeClass, ResolvedClass
from joiner.model.config.node_pool import NodePool
from joiner.model.config.pricing import Commitment
from joiner.model.ec2.catalog import Catalog
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import DaemonSet, Pod, PodDisruptionBudget, PodShape
from joiner.model.k8s.quantities import ATTACH_PREFIX, Resources
from joiner.model.k8s.storage import EBS_DRIVER, Storage
from joiner.model.node_template import NodeTemplate
from joiner.model.pool_status import PoolStatuses
from joiner.model.records.backoffs import BackOffKey
from joiner.model.records.disruptions import Disruption, Phase
from joiner.model.records.node_claims import KEEP_SHAPES_SECONDS, NodeClaim
from joiner.model.records.state import State

_ATTACH_SLACK = 4  # what disks and interfaces can explain of an EBS limit below the estimate


class Snapshot(Struct, frozen=True, dict=True):
    now: float
    cluster: Cluster
    pools: tuple[NodePool, ...]
    classes: dict[str, NodeClass]
    resolved: dict[str, ResolvedClass]
    catalog: Catalog
    state: State = State()
    nodes: tuple[Node, ...] = ()
    pods: tuple[Pod, ...] = ()
    daemon_sets: tuple[DaemonSet, ...] = ()
    storage: Storage = field(default_factory=Storage)
    namespaces: dict[str, dict[str, str]] = {}  # their labels
    pod_budgets: tuple[PodDisruptionBudget, ...] = ()
    # The pools in shadow mode, and live ones with no good version. Their nodes stay, and they get no more.
    unmanaged_pools: tuple[str, ...] = field(default=(), name="left_alone")
    pod_templates: dict[str, PodTemplate] = field(default={}, name="templates")  # that buffers refer to
    shifted_zones: tuple[str, ...] = ()  # by id
    format: int = 1

    @cached_property
    def node_templates(self) -> dict[str, NodeTemplate]:
        """By pool name, static pools and then the heaviest first."""
        seen = {record.id: record.capacity for record in self.state.seen_memory}
        return {
            pool.name: NodeTemplate(
                self.cluster,
                pool,
                self.classes[pool.node_class],
                self.resolved[pool.node_class],
                seen,
                self._seen_limits,
                self.active_backoffs,
            )
            for pool in sorted(self.pools, key=lambda pool: (pool.replicas is None, -pool.weight, pool.name))
        }

    @cached_property
    def leaving(self) -> dict[str, Disruption]:
        """By instance id."""
        return {
            target.instance_id: disruption
            for disruption in self.state.disruptions
            if disruption.phase is not Phase.ABANDONED and not disruption.evicts
            for target in disruption.targets
        }

    @cached_property
    def making_room(self) -> dict[str, Disruption]:
        """By instance id: the nodes that lose some pods, and stay."""
        under_way = (each for each in self.state.disruptions if each.evicts and each.is_under_way)
        return {target.instance_id: each for each in under_way for target in each.targets}

    @cached_property
    def pool_statuses(self) -> PoolStatuses:
        """What each pool may do and must do now, by pool name."""
        pools = {pool.name: pool for pool in self.pools}
        return PoolStatuses(self.cluster, pools, self.unmanaged_pools, self.state.pauses, self.now)

    @cached_property
    def zones_to_leave(self) -> dict[str, str]:
        """By name: in words, why each is being left."""
        why = dict.fromkeys(self.shifted_zones, "a zonal shift has moved traffic away from")
        why |= dict.fromkeys(self.cluster.zones_to_leave, "the Cluster asks to leave")
        known = [(each.zone, each.zone_id) for own in self.resolved.values() for each in own.subnets]
        known += [(n.labels.get(labels.ZONE, ""), n.labels.get(labels.ZONE_ID, "")) for n in self.nodes if why]
        return {zone: f"{said} {zone}" for zone, zone_id in known if (said := why.get(zone) or why.get(zone_id))}

    @cached_property
    def commitments(self) -> list[Commitment]:
        return [each for each in self.cluster.commitments if each.expires_at is None or self.now < each.expires_at]

    @cached_property
    def placeholders(self) -> list[Pod]:
        """Those that a plan has not bound to a node yet."""
        taints, wanted = {pool.name: pool.taints for pool in self.pools}, list[Pod]()
        for each in (each for each in self.cluster.buffers if self.pool_statuses[each.pool].accepts_pods):
            if template := each.template_in(self.pod_templates):
                if each.pool:  # whose taints can change with a live pool
                    template = PodTemplate(
                        headroom.shape_in(each.pool, template.shape.requests, taints.get(each.pool, ()))
                    )
                wanted += headroom.placeholders(each.namespace, each.name, template, each.count(template, self.now))
        bound = {pod.key for pod in self.pods if pod.is_placeholder} if wanted else set()
        return [pod for pod in wanted if pod.key not in bound]

    @property
    def is_interrupted(self) -> bool:
        """Whether some node is going whatever becomes of its pods."""
        return any(each.reason.rules.forced for each in self.leaving.values())

    @cached_property
    def active_backoffs(self) -> dict[BackOffKey, str]:
        """The reason for each key that is unavailable now."""
        return {key: each.reason for each in self.state.backoffs if each.until > self.now for key in each.keys}

    @cached_property
    def pending_pods(self) -> list[Pod]:
        """The real pods that kube-scheduler has found no node for."""
        return [pod for pod in self.pods if pod.needs_node]

    @cached_property
    def pods_to_schedule(self) -> list[Pod]:
        """The pods that need a place: pending ones, those that will come back from an eviction, and headroom."""
        leaving = {node.name for node in self.nodes if node.instance_id in self.leaving}
        evicted = {uid for each in self.making_room.values() for uid in each.evicts}
        return [
            pod
            for pod in self.pods
            if pod.needs_node or ((pod.node in leaving or pod.uid in evicted) and pod.returns_after_eviction)
        ] + self.placeholders

    @cached_property
    def waiting_daemons(self) -> dict[str, list[Pod]]:
        """By node: the DaemonSets' pods that the scheduler has refused, and that cannot preempt their way in."""
        by_node = defaultdict(list)
        for pod in self._pods_by_node.get("", ()):
            if pod.owner_kind == "DaemonSet" and pod.unschedulable and not (pod.nominated_node or pod.deleted_by):
                named = (each for term in pod.shape.terms for each in term if each.key == labels.NODE_NAME_FIELD)
                for name in {name for each in named for name in each.values}:
                    by_node[name].append(pod)
        return by_node

    @cached_property
    def nominated(self) -> dict[str, list[Pod]]:
        """By node: the unbound pods that are preempting their way onto it."""
        by_node = defaultdict(list)
        for pod in self._pods_by_node.get("", ()):
            if pod.nominated_node and not pod.is_daemon_or_static:
                by_node[pod.nominated_node].append(pod)
        return by_node

    @cached_property
    def volume_users(self) -> dict[str, Pod]:
        """By volume claim: a bound pod that has it, or else the first that waits for it."""
        bound = (pod for pod in self.pods if pod.node and not pod.finished)
        return {
            key: pod
            for pod in (*reversed(self.pods_to_schedule), *bound)
            if pod.volume_claims
            for key in pod.volume_keys
        }

    @cached_property
    def shapes(self) -> set[PodShape]:
        return {pod.shape for pod in (*self.pods, *self.placeholders)} | {each.shape for each in self.daemon_sets}

    def held_shapes(self, claim: NodeClaim) -> tuple[tuple[PodShape, int], ...]:
        """A replacement keeps its room for as long as the drain that it was bought for."""
        has_lapsed = claim.ready_at is not None and self.now >= claim.ready_at + KEEP_SHAPES_SECONDS
        return () if has_lapsed and claim.id not in self._replacements else claim.shapes

    def budgets_over(self, pod: Pod) -> list[PodDisruptionBudget]:
        if (alike := (pod.namespace, *pod.labels.items())) not in (known := self._known_budgets):
            known[alike] = [each for each in self._budgets_by_namespace.get(pod.namespace, ()) if each.covers(pod)]
        return known[alike]

    def waiting_since(self, pod: Pod) -> float:
        """The hours of a sleep are no wait."""
        return max([pod.created_at or self.now, *(each.window.closed_at(self.now) for each in self.cluster.sleeps)])

    def node_of(self, claim: NodeClaim) -> Node | None:
        return self._nodes_by_instance.get(claim.instance_id)

    def pods_on(self, node: Node | None) -> list[Pod]:
        return self._pods_by_node.get(node.name, []) if node else []

    @cached_property
    def _seen_limits(self) -> dict[str, Resources]:
        """An EBS limit far below its type's, or another driver's limit, is a setting that new nodes will share."""
        seen: dict[str, Resources] = defaultdict(dict)
        for node in self.nodes:
            kind = self.catalog.types.get(node.labels.get(labels.INSTANCE_TYPE, ""))
            for resource, limit in self.storage.attach_limits.get(node.name, {}).items():
                by_type = (
                    kind and resource == ATTACH_PREFIX + EBS_DRIVER and limit >= kind.ebs_attachments - _ATTACH_SLACK
                )
                scope = seen[kind.name if kind and by_type else ""]
                scope[resource] = min(limit, scope.get(resource, limit))
        return dict(seen)

    @cached_property
    def _replacements(self) -> set[str]:
        return {claim for each in self.state.disruptions if each.is_under_way for claim in each.replacements}

    @cached_property
    def _known_budgets(self) -> dict[tuple[object, ...], list[PodDisruptionBudget]]:
        return {}

    @cached_property
    def _budgets_by_namespace(self) -> dict[str, list[PodDisruptionBudget]]:
        by_namespace = defaultdict(list)
        for each in self.pod_budgets:
            by_namespace[each.namespace].append(each)
        return by_namespace

    @cached_property
    def _nodes_by_instance(self) -> dict[str, Node]:
        return {node.instance_id: node for node in self.nodes if node.instance_id}

    @cached_property
    def _pods_by_node(self) -> dict[str, list[Pod]]:
        by_node = defaultdict(list)
        for pod in self.pods:
            by_node[pod.node].append(pod)
        return by_node
