"""Standby nodes: which to start for pending pods, which to launch, and which to remove.

A standby node is an on-demand instance that has joined the cluster once, pulled its images and stopped.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from joiner.model.config import headroom
from joiner.model.ec2.catalog import ON_DEMAND
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.requirements import equal_to
from joiner.model.plan import NewNode, Plan, Removal
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.scenario import scenario_of
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.planning.disruption.candidates import Candidate
from joiner.planning.disruption.causes import cause_of
from joiner.planning.nodeclaim import transitions
from joiner.planning.provisioning.chaining import apply_plan, new_nodes_only
from joiner.planning.provisioning.static_pools import ONE_POD_PER_NODE
from joiner.planning.scheduling import scheduler
from joiner.planning.scheduling.limits import RemainingLimits
from joiner.planning.scheduling.pool_options import OptionsCache


def to_start(snapshot: Snapshot, nodes: Sequence[NewNode], is_expired: Callable[[], bool]) -> list[NodeClaim]:
    """Returns the NodeClaims of the standby nodes to start, in place of some of these new nodes.

    The planner sees them as nodes that are on their way, and fills them after all others. One is started only for a
    pod that is waiting or about to be, and not for headroom or a voluntary disruption. Nor is one started for a
    gang, as it could not be given back.
    """

    def is_waiting(pod: Pod) -> bool:
        return not (pod.is_placeholder or pod.gang) and (not pod.node or pod.node in snapshot.forced_nodes)

    stopped = {claim.id: claim for claim in _startable(snapshot, [n for n in nodes if any(map(is_waiting, n.pods))])}
    if not stopped:
        return []
    offered = [transitions.in_service(claim, (), snapshot.now) for claim in stopped.values()]
    state = replace(snapshot.state, claims=(*snapshot.state.claims, *offered))
    plan = planner.plan_launches(replace(snapshot, state=state), is_expired=is_expired)
    return [
        transitions.in_service(stopped[placement.node], placement.pods, snapshot.now)
        for placement in plan.place
        if placement.node in stopped and any(map(is_waiting, placement.pods))
    ]


def to_launch(snapshot: Snapshot) -> Plan:
    """Returns a plan for the standby nodes that the pools lack, and a warning for each pool that gets too few.

    Each is planned for a placeholder pod, so that limits and back-offs apply as to any launch.
    """
    placeholders = list(_placeholders(snapshot))
    if not placeholders:
        return Plan()
    # One instance type could never meet a pool's minValues.
    snapshot = replace(snapshot, pools=tuple(replace(pool, min_values={}) for pool in snapshot.pools))
    scenario = new_nodes_only(apply_plan(scenario_of(snapshot), Plan(), placeholders))
    plan = planner.without_faults(scenario, scheduler.solve(scenario, OptionsCache(snapshot)))

    zone_counts = Counter((claim.pool, claim.labels.get(labels.ZONE)) for claim in _staying(snapshot))
    nodes = []
    for node in plan.launch:  # spread over the zones, as a pod may be tied to any
        offering = min(node.offerings, key=lambda offering: zone_counts[node.pool, offering.zone])
        zone_counts[node.pool, offering.zone] += 1
        nodes.append(replace(node, offerings=(offering,), pods=()))
    warnings = {
        f"pool {pool} lacks standby nodes: {entry.reasons_by_pool.get(pool, entry.reason)}"
        for entry in plan.unschedulable
        for pool in [entry.pod.owner_name]
    }
    return Plan(launch=tuple(nodes), warnings=tuple(sorted(warnings)))


def to_remove(snapshot: Snapshot) -> Iterator[tuple[NodeClaim, Removal]]:
    """Yields the stopped nodes that are due for removal, or that their pool has too many of. No budget applies."""
    kept = Counter[str]()
    for claim in sorted(_staying(snapshot), key=lambda claim: -claim.created_at):
        if claim.phase is not NodeClaimPhase.STOPPED or not snapshot.pool_statuses[claim.pool].may_disrupt:
            continue
        removal = _cause_of(snapshot, claim)
        if removal is None:
            kept[claim.pool] += 1
            if kept[claim.pool] > snapshot.cluster.standby[claim.pool].nodes:
                removal = Removal("", claim.id, Reason.SCALED_IN, "its pool has too many standby nodes")
        if removal:
            yield claim, removal


def _cause_of(snapshot: Snapshot, claim: NodeClaim) -> Removal | None:
    """Returns why a stopped node must go, as for a running one. It may stay while its pool sleeps."""
    node = Node("", claim.instance_id, labels=claim.labels)  # as it would register
    removal = cause_of(Candidate(snapshot, claim, node))
    if removal and not removal.reason.rules.follows_pool_status:  # such a drain lasts only for a while
        return removal
    standby = snapshot.cluster.standby.get(claim.pool)
    if standby is None:
        return Removal("", claim.id, Reason.SCALED_IN, "its pool keeps no standby nodes")
    if claim.labels.get(labels.INSTANCE_TYPE) != standby.instance_type:
        return Removal("", claim.id, Reason.DRIFTED, f"its pool's standby nodes are now {standby.instance_type}")
    if claim.images_digest != standby.images_digest:
        return Removal("", claim.id, Reason.DRIFTED, "its pool's standby nodes now have other images")
    return None


def _staying(snapshot: Snapshot) -> list[NodeClaim]:
    return [claim for claim in snapshot.state.standby_claims if claim.instance_id not in snapshot.leaving]


def _startable(snapshot: Snapshot, nodes: Sequence[NewNode]) -> Iterator[NodeClaim]:
    """Yields the stopped nodes that limits allow, of the pools that would otherwise launch these nodes.

    A type with accelerators takes the place only of another such type.
    """
    stopped = [claim for claim in _staying(snapshot) if claim.phase is NodeClaimPhase.STOPPED]
    if not stopped:
        return

    def has_devices(instance_type: str) -> bool:
        known = snapshot.catalog.types.get(instance_type)
        return known is None or known.is_accelerated_or_metal

    pools = {node.pool for node in nodes}
    pools_with_devices = {node.pool for node in nodes if has_devices(node.offerings[0].instance_type)}
    limits = RemainingLimits(scenario_of(snapshot))
    for claim in stopped:
        needed_by = pools_with_devices if has_devices(claim.labels[labels.INSTANCE_TYPE]) else pools
        if claim.pool not in needed_by or _cause_of(snapshot, claim):
            continue
        left = zip(limits.names(claim.pool), limits.left(claim.pool), strict=True)
        if all(claim.limit_usage.get(resource, 0) <= amount for resource, amount in left):
            limits.spend(claim.pool, claim.limit_usage)
            yield claim


def _placeholders(snapshot: Snapshot) -> Iterator[Pod]:
    """Yields a placeholder pod, owned by the pool, for each standby node that a pool lacks."""
    counts = Counter(claim.pool for claim in _staying(snapshot))
    for pool in snapshot.pools:
        standby, status = snapshot.cluster.standby.get(pool.name), snapshot.pool_statuses[pool.name]
        if standby is None or status.is_static or not status.may_launch:
            continue
        selector = {
            labels.NODE_POOL: pool.name,
            labels.INSTANCE_TYPE: standby.instance_type,
            labels.CAPACITY_TYPE: ON_DEMAND,
        }
        shape = headroom.shape_for_pool(pool.name, ONE_POD_PER_NODE, pool.taints)
        template = headroom.PodTemplate(replace(shape, node_affinity=(equal_to(selector),)))
        yield from headroom.placeholders("", pool.name, template, standby.nodes - counts[pool.name])
