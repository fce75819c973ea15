"""The snapshot: everything that a plan depends on, as one pass observed it."""

from collections import defaultdict
from functools import cached_property

from msgspec import Struct, field

from joiner.model import observed_resources
from joiner.model.config import fingerprints
from joiner.model.config.cluster import Cluster
from joiner.model.config.headroom import PodTemplate
from joiner.model.config.live_pools import Refusal
from joiner.model.config.node_class import NodeClass, ResolvedClass
from joiner.model.config.node_pool import NodePool
from joiner.model.config.policies import last_wake_time
from joiner.model.config.pricing import Commitment
from joiner.model.device_resources import DeviceResources
from joiner.model.ec2.catalog import Catalog
from joiner.model.k8s import labels
from joiner.model.k8s.gangs import Gang, GangRef
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import DaemonSet, Pod, PodDisruptionBudget, PodShape
from joiner.model.k8s.quantities import Resources
from joiner.model.k8s.storage import Storage
from joiner.model.k8s.unreadable import UnreadableObject
from joiner.model.node_template import NodeTemplate, observed_attach_limits
from joiner.model.placeholders import unbound_placeholders
from joiner.model.pool_status import PoolStatuses
from joiner.model.provisioning_requests import ProvisioningRequest
from joiner.model.records.backoffs import BINDING_KEY, BackOffKey
from joiner.model.records.disruptions import Disruption, DisruptionPhase
from joiner.model.records.node_claims import KEEP_SHAPES_SECONDS, NodeClaim, ObservedResources
from joiner.model.records.state import State
from joiner.model.zones import reasons_to_leave_zones


class Snapshot(Struct, frozen=True, dict=True):
    """The configuration, the cluster, EC2's catalog and the table at one moment.

    A plan is a pure function of a snapshot, so a stored snapshot can be planned again. The cached properties are
    indexes and views of the fields, and are not stored.
    """

    now: float
    cluster: Cluster
    pools: tuple[NodePool, ...]
    classes: dict[str, NodeClass]  # the EC2NodeClasses, by name
    resolved: dict[str, ResolvedClass]  # what their selectors match, by node class name
    catalog: Catalog
    state: State = State()  # the table's records
    nodes: tuple[Node, ...] = ()
    pods: tuple[Pod, ...] = ()
    daemon_sets: tuple[DaemonSet, ...] = ()
    storage: Storage = field(default_factory=Storage)
    namespaces: dict[str, dict[str, str]] = {}  # the labels of each namespace
    pod_budgets: tuple[PodDisruptionBudget, ...] = ()
    # The pools in shadow mode, and the live pools with no valid version. Joiner neither adds nor removes their nodes.
    unmanaged_pools: tuple[str, ...] = field(default=(), name="left_alone")
    # The templates that CapacityBuffers refer to, by `CapacityBuffer.source_key`.
    pod_templates: dict[str, PodTemplate] = field(default={}, name="templates")
    shifted_zones: tuple[str, ...] = ()  # the ids of the zones that a zonal shift has moved traffic away from
    format: int = 1
    unreadable_namespaces: tuple[UnreadableObject, ...] = ()  # `namespaces` may lack their labels
    refusals: tuple[Refusal, ...] = ()  # of live pools and node classes, which may be why a pod gets no node
    devices: DeviceResources = field(default_factory=DeviceResources)  # those that pods claim through DRA
    gangs: tuple[Gang, ...] = ()
    requests: tuple[ProvisioningRequest, ...] | None = ()  # None if they could not be read
    requested_pods: tuple[Pod, ...] = ()  # the placeholders for the pods that ProvisioningRequests still expect

    @cached_property
    def node_templates(self) -> dict[str, NodeTemplate]:
        """Each pool's node template by pool name, in the order to try them: static pools first, then by weight."""
        observed_memory = {record.id: record.capacity for record in self.state.seen_memory}
        return {
            pool.name: NodeTemplate(
                self.cluster,
                pool,
                self.classes[pool.node_class],
                self.resolved[pool.node_class],
                observed_memory,
                self._seen_limits,
                self.active_backoffs,
                self._observations_of(pool),
                self.devices.of_pool(pool.name),
            )
            for pool in sorted(self.pools, key=lambda pool: (pool.replicas is None, -pool.weight, pool.name))
        }

    @cached_property
    def leaving(self) -> dict[str, Disruption]:
        """The disruptions that are removing a node, by its instance id. Of several for one node, the most urgent."""
        least_urgent_first = sorted(self.state.disruptions, key=_urgency)
        return {
            disruption.target.instance_id: disruption
            for disruption in least_urgent_first
            if disruption.phase is not DisruptionPhase.CANCELLED and not disruption.pod_uids_to_evict
        }

    @cached_property
    def committed(self) -> dict[str, Disruption]:
        """The disruptions under way whose command has begun to evict, by id. No forecast cancels or replans those."""
        commands = {disruption.command for disruption in self.state.disruptions if disruption.has_evicted}
        return {
            disruption.id: disruption
            for disruption in self.state.disruptions
            if disruption.is_under_way and disruption.command in commands
        }

    @cached_property
    def committed_destinations(self) -> set[str]:
        """The names of the nodes that are still to receive pods from a committed command."""
        return {node for disruption in self.committed.values() for node in disruption.destinations}

    @cached_property
    def replacement_claim_ids(self) -> set[str]:
        """The NodeClaims that were launched for a disruption that is still under way."""
        return {
            claim_id
            for disruption in self.state.disruptions
            if disruption.is_under_way
            for claim_id in disruption.replacements
        }

    @cached_property
    def making_room(self) -> dict[str, Disruption]:
        """The disruptions that are evicting some pods from a node that stays, by its instance id."""
        return {
            disruption.target.instance_id: disruption
            for disruption in self.state.disruptions
            if disruption.pod_uids_to_evict and disruption.is_under_way
        }

    @cached_property
    def pool_statuses(self) -> PoolStatuses:
        """What each pool may do and must do now, by pool name."""
        pools = {pool.name: pool for pool in self.pools}
        return PoolStatuses(self.cluster, pools, self.unmanaged_pools, self.state.pauses, self.now)

    @cached_property
    def zones_to_leave(self) -> dict[str, str]:
        """The zones that Joiner is moving out of: the reason in words, by zone name."""
        return reasons_to_leave_zones(self.cluster, self.shifted_zones, self.resolved.values(), self.nodes)

    @cached_property
    def commitments(self) -> list[Commitment]:
        """The Cluster's commitments that have not expired."""
        return [
            commitment
            for commitment in self.cluster.commitments
            if commitment.expires_at is None or self.now < commitment.expires_at
        ]

    @cached_property
    def placeholders(self) -> list[Pod]:
        """The placeholder pods that headroom asks for now, and that no plan has bound to a node yet."""
        return unbound_placeholders(
            self.cluster, self.pools, self.pool_statuses, self.pod_templates, self.pods, self.now
        )

    @property
    def has_forced_disruption(self) -> bool:
        """Whether some instance is about to end whatever becomes of its pods, as after a spot interruption."""
        return any(disruption.reason.rules.forced for disruption in self.leaving.values())

    @cached_property
    def forced_nodes(self) -> set[str]:
        """The names of the nodes that are about to end whatever becomes of their pods."""
        forced = (disruption for disruption in self.leaving.values() if disruption.reason.rules.forced)
        return {disruption.target.node for disruption in forced if disruption.target.node}

    @cached_property
    def active_backoffs(self) -> dict[BackOffKey, str]:
        """The keys that are backed off now, each with the reason. Those of only one gang are left out."""
        active = (backoff for backoff in self.state.backoffs if backoff.until > self.now and not backoff.gang)
        return {key: backoff.reason for backoff in active for key in backoff.keys}

    @property
    def binds_pods(self) -> bool:
        """Whether Joiner binds pods to new nodes: the Cluster says so, and the API server has not just forbidden it."""
        return self.cluster.binds_pods and BINDING_KEY not in self.active_backoffs

    @cached_property
    def pending_pods(self) -> list[Pod]:
        """The real pods that kube-scheduler has found no node for."""
        return [pod for pod in self.pods if pod.needs_node]

    @cached_property
    def pods_to_schedule(self) -> list[Pod]:
        """The pods that need a node: pending pods, pods whose eviction will bring a successor, and placeholders.

        The pods that a committed command has yet to evict are left out. Their places were decided with the command,
        and packing them again from a half-drained node would launch nodes that they do not need.
        """
        leaving_nodes = {
            node.name: self.leaving[node.instance_id] for node in self.nodes if node.instance_id in self.leaving
        }
        evicted_uids = {uid for disruption in self.making_room.values() for uid in disruption.pod_uids_to_evict}
        pods = []
        for pod in self.pods:
            if disruption := leaving_nodes.get(pod.node):
                needs_place = disruption.id not in self.committed and not disruption.leaves_pod_for_now(pod, self.now)
            else:
                needs_place = pod.uid in evicted_uids
            if pod.needs_node or (needs_place and pod.returns_after_eviction):
                pods.append(pod)
        return [*pods, *self.placeholders, *self.requested_pods]

    @cached_property
    def unschedulable_daemon_pods(self) -> dict[str, list[Pod]]:
        """The unschedulable DaemonSet pods that cannot preempt their way in, by the name of the node they are for."""
        by_node = defaultdict(list)
        for pod in self._unbound_pods:
            if (
                pod.owner_kind == "DaemonSet"
                and pod.unschedulable
                and not (pod.nominated_node or pod.deletion_timestamp)
            ):
                for node_name in _nodes_named_by(pod):
                    by_node[node_name].append(pod)
        return by_node

    @cached_property
    def preempting_pods(self) -> dict[str, list[Pod]]:
        """The unbound workload pods that are preempting their way onto a node, by the name of that node."""
        by_node = defaultdict(list)
        for pod in self._unbound_pods:
            if pod.nominated_node and not pod.is_daemon_or_static:
                by_node[pod.nominated_node].append(pod)
        return by_node

    @cached_property
    def volume_users(self) -> dict[str, Pod]:
        """The pod that gets each PersistentVolumeClaim: a bound pod that uses it, or else the first pod to schedule."""
        bound = (pod for pod in self.pods if pod.node and not pod.finished)
        return {
            claim_key: pod
            for pod in (*reversed(self.pods_to_schedule), *bound)  # a later pod overwrites an earlier one
            if pod.volume_claims
            for claim_key in pod.volume_keys
        }

    @cached_property
    def shared_claim_users(self) -> dict[str, list[Pod]]:
        """The running pods of each ResourceClaim that several pods use, by its "namespace/name"."""
        users = defaultdict(list)
        for pod in self.pods:
            if pod.shared_claim and pod.node and pod.is_running_workload:
                users[pod.shared_claim].append(pod)
        return users

    @cached_property
    def gangs_by_ref(self) -> dict[GangRef, Gang]:
        return {gang.ref: gang for gang in self.gangs}

    @cached_property
    def gang_members(self) -> dict[GangRef, list[Pod]]:
        """The pods of each gang, with the placeholders for those that are only requested."""
        members = defaultdict(list)
        for pod in (*self.pods, *self.requested_pods):
            if pod.gang:
                members[pod.gang].append(pod)
        return members

    @cached_property
    def claims_by_gang(self) -> dict[GangRef, list[NodeClaim]]:
        """The NodeClaims that are held for each gang that has any, without those that are leaving."""
        by_gang: dict[GangRef, list[NodeClaim]] = {}
        for claim in self.state.claims:
            if claim.gang and claim.instance_id not in self.leaving:
                by_gang.setdefault(claim.gang, []).append(claim)
        return by_gang

    def shortfall_of(self, ref: GangRef) -> int:
        """Returns how many of a gang's pods need a node before it has its minimum."""
        return self._shortfalls.get(ref, 0)

    @cached_property
    def _shortfalls(self) -> dict[GangRef, int]:
        waiting = {pod.key for pod in self.pods_to_schedule if pod.gang}
        shortfalls = {}
        for gang in self.gangs:
            members = self.gang_members[gang.ref]
            if gang.min_count is None:
                shortfalls[gang.ref] = sum(pod.key in waiting for pod in members)
            else:
                placed = sum(pod.has_place and pod.key not in waiting for pod in members)
                shortfalls[gang.ref] = max(gang.min_count - placed, 0)
        return shortfalls

    @cached_property
    def shapes(self) -> set[PodShape]:
        """The shapes of all pods, placeholders and DaemonSets."""
        pod_shapes = {pod.shape for pod in (*self.pods, *self.placeholders, *self.requested_pods)}
        return pod_shapes | {daemon_set.shape for daemon_set in self.daemon_sets}

    def nominated_shapes(self, claim: NodeClaim) -> tuple[tuple[PodShape, int], ...]:
        """Returns the pod shapes that a NodeClaim was launched for, with their counts, until they expire.

        They expire soon after the node is ready. A replacement keeps them for as long as the drain that it was
        launched for goes on, and a gang's node for as long as it is held.
        """
        has_expired = claim.ready_at is not None and self.now >= claim.ready_at + KEEP_SHAPES_SECONDS
        return () if has_expired and not (claim.gang or claim.id in self.replacement_claim_ids) else claim.shapes

    def pdbs_covering(self, pod: Pod) -> list[PodDisruptionBudget]:
        """Returns the PodDisruptionBudgets that cover the pod. Pods with equal labels share one cached answer."""
        cache = self._pdbs_by_pod_labels
        key = (pod.namespace, *pod.labels.items())
        if key not in cache:
            cache[key] = [pdb for pdb in self._pdbs_by_namespace.get(pod.namespace, ()) if pdb.covers(pod)]
        return cache[key]

    def waiting_since(self, pod: Pod) -> float:
        """Returns when the pod began to wait: its creation, or the end of the last sleep window if that is later."""
        return max(pod.created_at or self.now, last_wake_time(self.cluster.sleeps, self.now))

    def node_of(self, claim: NodeClaim) -> Node | None:
        """Returns the Node of a NodeClaim's instance, or None if it has not registered or has been deleted."""
        return self._nodes_by_instance.get(claim.instance_id)

    def allocatable_of(self, node: Node) -> Resources:
        """Returns the Node's allocatable, with the DRA devices that it has published."""
        devices = self.devices.by_node.get(node.name)
        return node.allocatable | devices if devices else node.allocatable

    def pods_on(self, node: Node | None) -> list[Pod]:
        """Returns the pods that are bound to the node, including finished pods."""
        return self._pods_by_node.get(node.name, []) if node else []

    def resources_to_remember(self) -> list[ObservedResources]:
        """Returns the ObservedResources that the table should hold."""
        return [
            ObservedResources(
                id=f"{pool}/{name}",
                pool=pool,
                instance_type=name,
                fingerprint=template.fingerprint,
                resources=seen.resources,
            )
            for pool, template in self.node_templates.items()
            for name, seen in template.observed.items()
            if seen.is_surprise
        ]

    def _observations_of(self, pool: NodePool) -> dict[str, observed_resources.Observation]:
        fingerprint = fingerprints.fingerprint(pool, self.classes[pool.node_class])
        nodes = [node for node in self.nodes if node.labels.get(labels.NODE_POOL) == pool.name]
        stored = self.state.seen_resources
        return observed_resources.observations(pool.name, fingerprint, nodes, stored, self.catalog, self.now)

    @cached_property
    def _seen_limits(self) -> dict[str, Resources]:
        return observed_attach_limits(self.nodes, self.storage, self.catalog)

    @cached_property
    def _pdbs_by_pod_labels(self) -> dict[tuple[object, ...], list[PodDisruptionBudget]]:
        """The cache of the PodDisruptionBudgets that cover a pod, by the pod's namespace and labels."""
        return {}

    @cached_property
    def _pdbs_by_namespace(self) -> dict[str, list[PodDisruptionBudget]]:
        by_namespace = defaultdict(list)
        for pdb in self.pod_budgets:
            by_namespace[pdb.namespace].append(pdb)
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

    @property
    def _unbound_pods(self) -> list[Pod]:
        return self._pods_by_node.get("", [])


def _urgency(disruption: Disruption) -> tuple[bool, bool]:
    """Returns a sort key: a forced disruption comes last, and before it any other that cannot be cancelled."""
    return disruption.reason.rules.forced, not disruption.reason.rules.cancellable


def _nodes_named_by(pod: Pod) -> set[str]:
    """Returns the node names in the pod's node affinity, which is how a DaemonSet ties each of its pods to a node."""
    return {
        node_name
        for term in pod.shape.node_affinity
        for requirement in term
        if requirement.key == labels.NODE_NAME_FIELD
        for node_name in requirement.values
    }
