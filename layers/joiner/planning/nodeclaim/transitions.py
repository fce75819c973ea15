"""A NodeClaim at each step of its life. Each function returns the new record, and a workflow stores it."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from joiner.model import device_resources
from joiner.model.ec2.catalog import ON_DEMAND, Offering
from joiner.model.ec2.instances import Instance, Ownership
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.quantities import EFA, Resources
from joiner.model.node_template import NodeTemplate
from joiner.model.plan import NewNode
from joiner.model.records.node_claims import NodeClaim, NodeClaimPhase, Purpose, limit_usage_of
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.planning.backoff import adaptive_consolidate_after

_MAX_NAMED_SOURCES = 3


def needs_efa(node: NewNode) -> bool:
    """Whether one of the node's pods needs an Elastic Fabric Adapter."""
    return device_resources.needs_efa({pod.shape for pod in node.pods})


def planned(snapshot: Snapshot, node: NewNode, claim_id: str, launch: str, now: float) -> NodeClaim:
    """Returns the NodeClaim for a planned node, before EC2 is asked for it.

    Until EC2 has chosen, it counts against limits as its largest offering, and has the allocatable of its smallest.
    """
    node_template = snapshot.node_templates[node.pool]
    instance_types = [snapshot.catalog.types[name] for name in {offering.instance_type for offering in node.offerings}]
    capacities = [node_template.capacity(instance_type) for instance_type in instance_types]
    allocatables = [node_template.allocatable(instance_type) for instance_type in instance_types]
    largest = {name: max(capacity.get(name, 0) for capacity in capacities) for name in set().union(*capacities)}
    smallest = {name: min(allocatable.get(name, 0) for allocatable in allocatables) for name in allocatables[0]}
    has_efa = needs_efa(node) or bool(node_template.node_class.interfaces)
    return replace(
        _from_template(node_template, claim_id, launch, now),
        limit_usage=limit_usage_of(largest, max(offering.price for offering in node.offerings)),
        shapes=tuple(Counter(pod.shape for pod in node.pods).items()),
        gang=node.gang,
        labels=node_template.shared_labels() | node.chosen_labels | _certain_labels(node_template, node),
        annotations=node_template.pool.annotations | {labels.FINGERPRINT: node_template.fingerprint},
        fingerprint=node_template.fingerprint,
        certificates=snapshot.cluster.certificates,
        adaptive_consolidate_after=adaptive_consolidate_after(snapshot, node),
        allocatable=smallest if has_efa else _without_efa(smallest),
    )


def purpose_of(snapshot: Snapshot, node: NewNode, command_reason: Reason | None) -> Purpose:
    """Returns why the node is launched. `command_reason` is that of the new command that it is a replacement for."""
    pods = tuple(pod.key for pod in node.real_pods if not pod.is_uncreated)
    sources = sorted({pod.node for pod in node.real_pods if pod.node})
    reasons = (each.reason for each in snapshot.leaving.values() if each.target.node in sources)
    if reason := command_reason or next(reasons, None):
        named = ", ".join(sources[:_MAX_NAMED_SOURCES]) + (" and others" if sources[_MAX_NAMED_SOURCES:] else "")
        return Purpose(reason.value, f"it takes pods from {named}" if sources else "it replaces a node", pods)
    if node.gang:
        return Purpose(node.gang.kind, f"it is for {len(node.pods)} pod(s) of {node.gang}", pods)
    if node.real_pods:
        return _for_pending_pods(node.real_pods)
    if snapshot.pool_statuses[node.pool].is_static:
        return Purpose("Static", "its pool had fewer nodes than its replicas")
    return Purpose("Headroom", "the cluster had too little headroom")


def started(
    snapshot: Snapshot, claim: NodeClaim, instance_id: str, image: str, offering: Offering, now: float
) -> NodeClaim:
    """Returns the NodeClaim once EC2 has launched this offering for it. A deploy may have removed its pool by now."""
    claim = replace(
        claim,
        phase=NodeClaimPhase.JOINING,
        instance_id=instance_id,
        offering=offering,
        image=image,
        launched_at=now,
        purpose=None,
    )
    new_labels = {
        labels.INSTANCE_TYPE: offering.instance_type,
        labels.ZONE: offering.zone,
        labels.CAPACITY_TYPE: offering.capacity_type,
    }
    instance_type = snapshot.catalog.types.get(offering.instance_type)
    node_template = snapshot.node_templates.get(claim.pool)
    if instance_type:
        new_labels |= instance_type.labels()
    if instance_type and node_template:
        new_labels |= node_template.zone_labels(offering.zone) | node_template.capacity_type_labels(offering)
        allocatable = node_template.allocatable(instance_type)
        claim = replace(
            claim,
            limit_usage=limit_usage_of(node_template.capacity(instance_type), offering.price),
            allocatable=allocatable if EFA in claim.allocatable else _without_efa(allocatable),
        )
    return replace(claim, labels=claim.labels | labels.with_synonyms(new_labels))


def for_standby(snapshot: Snapshot, claim: NodeClaim) -> NodeClaim:
    """Returns a planned NodeClaim as that of a standby node."""
    return replace(
        claim,
        is_standby=True,
        purpose=Purpose("Standby", "its pool had too few standby nodes"),
        images_digest=snapshot.cluster.standby[claim.pool].images_digest,
        disk_cost=snapshot.node_templates[claim.pool].disk_cost,
    )


def in_service(claim: NodeClaim, pods: Sequence[Pod], now: float) -> NodeClaim:
    """Returns a standby node's NodeClaim as an ordinary one for these pods, before EC2 is asked to start it."""
    return replace(
        claim,
        is_standby=False,
        phase=NodeClaimPhase.JOINING,
        awaits_start=True,
        shapes=tuple(Counter(pod.shape for pod in pods).items()),
        purpose=_for_pending_pods([pod for pod in pods if not pod.is_placeholder]),
        built_at=claim.created_at,
        created_at=now,
        launched_at=now,
    )


def back_on_standby(claim: NodeClaim) -> NodeClaim:
    """Undoes `in_service` after a refusal. The node is not offered again until it has been seen to be stopped."""
    return replace(
        claim,
        is_standby=True,
        phase=NodeClaimPhase.STOPPING,
        awaits_start=False,
        shapes=(),
        purpose=None,
        built_at=None,
        created_at=claim.built_at or claim.created_at,
    )


def rebuilt(snapshot: Snapshot, instance: Instance, ownership: Ownership) -> NodeClaim:
    """Returns a NodeClaim for an instance that has this cluster's ownership tags and no NodeClaim."""
    now = snapshot.now
    if node_template := snapshot.node_templates.get(ownership.pool):
        claim = _from_template(node_template, instance.id, ownership.launch, now)
    else:
        claim = NodeClaim(
            id=instance.id,
            pool=ownership.pool,
            node_class=ownership.node_class,
            phase=NodeClaimPhase.LAUNCHING,
            created_at=now,
            limit_usage=limit_usage_of({}, 0),
        )
    # The node keeps the pool labels that it booted with, which may be those of an older version of the pool.
    created_at = ownership.created_at or instance.launched_at
    claim = replace(claim, labels={labels.NODE_POOL: claim.pool}, created_at=created_at)
    price = snapshot.catalog.price(instance.instance_type, instance.zone, instance.capacity_type) or 0
    offering = Offering(instance.instance_type, instance.zone, instance.capacity_type, price, instance.reservation)
    return started(snapshot, claim, instance.id, instance.image, offering, now)


def orphaned(node: Node, now: float) -> NodeClaim:
    """Returns a NodeClaim for a Node whose instance has gone, so that garbage collection looks again and removes it."""
    return NodeClaim(
        id=node.instance_id,
        pool=node.labels.get(labels.NODE_POOL, ""),
        node_class=node.labels.get(labels.NODE_CLASS, ""),
        phase=NodeClaimPhase.READY,
        created_at=0,
        limit_usage={},
        instance_id=node.instance_id,
        node=node.name,
        missing_since=now,
    )


def demoted(snapshot: Snapshot, claim: NodeClaim) -> NodeClaim:
    """Returns the NodeClaim once its capacity reservation has ended, and the instance runs on as on-demand."""
    reserved = claim.offering
    assert reserved is not None
    price = snapshot.catalog.price(reserved.instance_type, reserved.zone, ON_DEMAND) or 0
    offering = Offering(reserved.instance_type, reserved.zone, ON_DEMAND, price)
    return replace(claim, offering=offering, limit_usage=limit_usage_of(claim.limit_usage, price))


def _for_pending_pods(pods: Sequence[Pod]) -> Purpose:
    keys = tuple(pod.key for pod in pods if not pod.is_uncreated)
    uncreated = len(pods) - len(keys)
    to_come = f", and {uncreated} were still to be created" if uncreated else ""
    drivers = sorted(device_resources.drivers_of({pod.shape for pod in pods}))
    devices = f" with the devices of {' and '.join(drivers)} that they claim" if drivers else ""
    return Purpose("Pending", f"{len(keys)} pod(s) had no node{devices}{to_come}", keys)


def _certain_labels(node_template: NodeTemplate, node: NewNode) -> dict[str, str]:
    """Returns the labels that hold whichever offering EC2 picks, so that a spread can count the node meanwhile."""
    certain = node_template.capacity_type_labels(node.offerings[0])
    zones = {offering.zone for offering in node.offerings}
    if len(zones) == 1:
        certain |= node_template.zone_labels(zones.pop())
    return certain


def _from_template(node_template: NodeTemplate, claim_id: str, launch: str, now: float) -> NodeClaim:
    pool = node_template.pool
    return NodeClaim(
        id=claim_id,
        pool=pool.name,
        node_class=pool.node_class,
        phase=NodeClaimPhase.LAUNCHING,
        created_at=now,
        limit_usage=limit_usage_of({}, 0),
        launch=launch,
        annotations=pool.annotations,
        taints=pool.taints,
        startup_taints=pool.startup_taints,
    )


def _without_efa(allocatable: Resources) -> Resources:
    """An instance type's EFA devices exist only if they are attached at launch."""
    return {resource: amount for resource, amount in allocatable.items() if resource != EFA}
