"""Failed launches: nodes that were bought and serve no pod, and the back-offs that keep them from being bought again.

Each failure backs off the narrowest thing that explains it: a pod shape, an offering, a node class or a pool. Only a
like launch that has succeeded since can excuse a failure, so no cause can make Joiner launch without end.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from joiner.model.device_resources import driver_of
from joiner.model.ec2.instances import StateReason
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.node_template import NodeTemplate
from joiner.model.records.backoffs import BackOff, BackOffKey, failed_instance_type, is_failed_offering_key, shape_key
from joiner.model.records.node_claims import NodeClaim
from joiner.model.snapshot import Snapshot
from joiner.planning.backoff import back_off
from joiner.planning.nodeclaim.initialization import (
    describe_missing,
    missing_resources,
    startup_taint_on,
    unsuitable_shapes,
)

_LONGEST_BACK_OFF_SECONDS = 3600
_MAX_FAILED_OFFERINGS = 2  # once this many of a pool's offerings have failed, the offering is no longer the explanation
_RECENT_SECONDS = 1800  # how long after its back-off an offering still counts as one of those
_SAME_PLAN_SECONDS = 5  # NodeClaims that are created this close together come from one plan


def after_ending(snapshot: Snapshot, claim: NodeClaim, state_reason: StateReason) -> list[BackOff]:
    """Returns the back-offs for an instance that ended before its node was ready."""
    node_template = _unchanged_template(snapshot, claim)
    if node_template is None:
        return []
    why = f"its instance {claim.instance_id} ended before it was ready ({state_reason})"
    if not _alike_joined_since(snapshot, claim):
        if state_reason.blames_request:
            return [_back_off(snapshot, claim, [node_template.class_failure_key, node_template.join_failure_key], why)]
        if _have_several_types_failed(snapshot, node_template, claim):
            return [_back_off(snapshot, claim, [node_template.join_failure_key], why)]
    return _offering_or_shapes(snapshot, node_template, claim, why)


def after_deadline(snapshot: Snapshot, claim: NodeClaim, node: Node | None) -> list[BackOff]:
    """Returns the back-offs for an instance whose node was not ready by the join deadline."""
    node_template = _unchanged_template(snapshot, claim)
    if node_template is None:
        return []
    why = f"its instance {claim.instance_id} never joined the cluster"
    if node and (taint := startup_taint_on(claim, node)):
        why += f": its node kept the taint {taint}"
    elif node and node.ready and (faults := _shapes_lacking_devices(snapshot, claim, node)):
        return shape_backoffs(snapshot, claim, faults)
    joined = _alike_joined_since(snapshot, claim)
    if not joined:
        return [_back_off(snapshot, claim, [node_template.join_failure_key], why)]
    if any(other.offering == claim.offering for other in joined):  # so only this one instance was at fault
        return []
    return _offering_or_shapes(snapshot, node_template, claim, why)


def shapes_failed_at_deadline(snapshot: Snapshot, claim: NodeClaim, node: Node) -> dict[PodShape, str]:
    """Returns the shapes that still wait for a node which is kept, at its deadline, only because it runs other pods."""
    faults = unsuitable_shapes(snapshot, claim, node) | _shapes_lacking_devices(snapshot, claim, node)
    needed = _needed_shapes(snapshot)
    return {shape: fault for shape, fault in faults.items() if shape in needed}


def unserved_shapes(snapshot: Snapshot, claim: NodeClaim, node: Node) -> dict[PodShape, str]:
    """Returns the shapes that a ready node was launched for and has failed, each with what went wrong.

    A shape counts only while such a pod still needs a node, so a pod that was deleted or bound elsewhere is no failure.
    """
    unsuitable = unsuitable_shapes(snapshot, claim, node)
    needed = _needed_shapes(snapshot) if unsuitable else set()
    faults = {shape: fault for shape, fault in unsuitable.items() if shape in needed}
    others = [other for other in snapshot.state.claims if other.id != claim.id]
    if serves_pods(snapshot, node):
        # The node is no loss, and another NodeClaim may already have been planned on what it has shown.
        held = _shapes_held_by(snapshot, others) if faults else set()
        return {shape: fault for shape, fault in faults.items() if shape not in held}

    # Pods may be waiting for a slower node of the same plan, as a gang does. That node is judged in its turn.
    held = _shapes_held_by(snapshot, (other for other in others if _is_same_plan(other, claim)))
    unused = {shape for shape, _ in claim.shapes} - held
    waiting = (pod for pod in snapshot.pending_pods if not unused.isdisjoint(pod.possible_shapes))
    passed_over = {shape for pod in waiting if _has_passed_over(snapshot, pod, claim) for shape in pod.possible_shapes}
    return {shape: "was not used" for shape, _ in claim.shapes if shape in unused & passed_over} | faults


def serves_pods(snapshot: Snapshot, node: Node) -> bool:
    """Whether a workload pod is bound to the node. A finished pod counts, as the node has served it."""
    return any(not pod.is_daemon_or_static for pod in snapshot.pods_on(node))


def after_going_unused(snapshot: Snapshot, claim: NodeClaim, faults: Mapping[PodShape, str]) -> list[BackOff]:
    """Returns the back-offs for a ready node that serves no pod. `faults` are its `unserved_shapes`."""
    node_template = snapshot.node_templates.get(claim.pool)
    served_elsewhere = {
        pod.shape
        for other in snapshot.state.claims
        if other.pool == claim.pool and _is_same_plan(other, claim)
        for pod in snapshot.pods_on(snapshot.node_of(other))
    }
    if node_template and faults.keys() <= served_elsewhere:  # so the pods are not the explanation
        why = f"the node {claim.node} {next(iter(faults.values()))}"
        return _offering_or_shapes(snapshot, node_template, claim, why)
    return shape_backoffs(snapshot, claim, faults)


def shape_backoffs(snapshot: Snapshot, claim: NodeClaim, faults: Mapping[PodShape, str]) -> list[BackOff]:
    """Returns back-offs that stop the NodeClaim's pool from launching for these shapes, one for each distinct fault."""
    keys_by_fault = defaultdict(list)
    for shape, fault in faults.items():
        keys_by_fault[fault].append(shape_key(claim.pool, shape))
    name = claim.node or claim.instance_id
    return [
        _back_off(snapshot, claim, keys, f"the last node bought for such a pod, {name}, {fault}")
        for fault, keys in keys_by_fault.items()
    ]


def disproved_backoffs(snapshot: Snapshot, claim: NodeClaim, node: Node) -> list[BackOff]:
    """Returns the back-offs of the shapes that a new node was launched for and now runs."""
    if not snapshot.state.backoffs:  # the usual case, which saves working out the shapes' keys
        return []
    running = {pod.shape for pod in snapshot.pods_on(node)}
    keys = {shape_key(claim.pool, shape) for shape, _ in claim.shapes if shape in running}
    return [backoff for backoff in snapshot.state.backoffs if keys.intersection(backoff.keys)]


def _shapes_lacking_devices(snapshot: Snapshot, claim: NodeClaim, node: Node) -> dict[PodShape, str]:
    missing = missing_resources(snapshot, claim, node)
    fault = f"never advertised {' or '.join(sorted(missing))}, which is a device plugin's job"
    if any(map(driver_of, missing)):
        fault = f"never became ready, as {describe_missing(missing)}"
    return {shape: fault for shape, _ in claim.shapes if missing & shape.requests.keys()}


def _offering_or_shapes(snapshot: Snapshot, node_template: NodeTemplate, claim: NodeClaim, why: str) -> list[BackOff]:
    """Backs off the NodeClaim's offering. If others have failed too, also its pods, which would try each in turn."""
    keys = [node_template.offering_failure_key(claim.offering)] if claim.offering else []
    backoffs = [_back_off(snapshot, claim, keys, why)] if keys else []
    if claim.shapes and len(_other_failed_offerings(snapshot, node_template, claim)) >= _MAX_FAILED_OFFERINGS:
        backoffs.append(_back_off(snapshot, claim, [shape_key(claim.pool, shape) for shape, _ in claim.shapes], why))
    return backoffs


def _back_off(snapshot: Snapshot, claim: NodeClaim, keys: Iterable[BackOffKey], why: str) -> BackOff:
    record = back_off(snapshot.state, keys, why, snapshot.now, _LONGEST_BACK_OFF_SECONDS)
    return replace(record, id=f"{claim.instance_id}/{record.id}")  # several nodes can fail in one pass


def _unchanged_template(snapshot: Snapshot, claim: NodeClaim) -> NodeTemplate | None:
    """Returns the pool's node template, unless the pool or its image has changed, so that the next node may succeed."""
    node_template = snapshot.node_templates.get(claim.pool)
    if node_template is None or claim.fingerprint != node_template.fingerprint:
        return None
    return node_template if any(image.id == claim.image for image in node_template.resolved.images) else None


def _alike_joined_since(snapshot: Snapshot, failed: NodeClaim) -> list[NodeClaim]:
    """Returns the NodeClaims of the same pool and image that have become ready since the failed one was launched."""
    return [
        claim
        for claim in snapshot.state.claims
        if claim.pool == failed.pool and claim.image == failed.image and (claim.ready_at or 0) >= failed.created_at
    ]


def _have_several_types_failed(snapshot: Snapshot, node_template: NodeTemplate, claim: NodeClaim) -> bool:
    """Whether the pool's failures are many, and not all of one type. One bad type must not stop a spot replacement."""
    others = _other_failed_offerings(snapshot, node_template, claim)
    own_type = claim.offering.instance_type if claim.offering else ""
    return len(others) >= _MAX_FAILED_OFFERINGS and any(failed_instance_type(key) != own_type for key in others)


def _other_failed_offerings(snapshot: Snapshot, node_template: NodeTemplate, claim: NodeClaim) -> set[BackOffKey]:
    failed_keys = {
        key
        for backoff in snapshot.state.backoffs
        if snapshot.now < backoff.until + _RECENT_SECONDS
        for key in backoff.keys
        if is_failed_offering_key(key, node_template.join_failure_key)
    }
    if claim.offering:
        failed_keys.discard(node_template.offering_failure_key(claim.offering))
    return failed_keys


def _is_same_plan(one: NodeClaim, other: NodeClaim) -> bool:
    return abs(one.created_at - other.created_at) <= _SAME_PLAN_SECONDS


def _needed_shapes(snapshot: Snapshot) -> set[PodShape]:
    return {shape for pod in snapshot.pods_to_schedule for shape in pod.possible_shapes}


def _shapes_held_by(snapshot: Snapshot, claims: Iterable[NodeClaim]) -> set[PodShape]:
    return {shape for claim in claims for shape, _ in snapshot.nominated_shapes(claim)}


def _has_passed_over(snapshot: Snapshot, pod: Pod, claim: NodeClaim) -> bool:
    """Whether a pending pod is as old as the NodeClaim, and is not just waiting for a volume on a chosen node."""
    volume_claims = (snapshot.storage.claims.get(key) for key in pod.volume_keys)
    awaits_volume = any(each and each.selected_node and not each.volume for each in volume_claims)
    return (pod.created_at or 0) <= claim.created_at and not awaits_volume
