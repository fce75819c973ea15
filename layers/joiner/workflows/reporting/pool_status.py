"""Writing the `status` of the cluster's live objects, in Karpenter's fields."""

from collections.abc import Iterator
from typing import NamedTuple

from joiner.aws.clients import AwsError
from joiner.kube import karpenter
from joiner.kube.karpenter import Kind, Object
from joiner.kube.transport import KubeError
from joiner.model.clock import rfc3339
from joiner.model.config.cluster import Mode
from joiner.model.config.live_pools import NODE_CLASS_NOT_FOUND, Content, Fault, LiveObject, LivePools
from joiner.model.config.node_class import Image, NodeClass
from joiner.model.config.node_pool import NodePool
from joiner.model.k8s.quantities import CPU, EPHEMERAL_STORAGE, MEMORY, NODES, PODS
from joiner.model.snapshot import Snapshot
from joiner.workflows.observe import live_pools
from joiner.workflows.reporting.metrics import total_limit_usage
from joiner.workflows.runtime.runtime import Runtime

_MAX_MESSAGE_LENGTH = 4000
_VALIDATION_SUCCEEDED = "ValidationSucceeded"


class _Status(NamedTuple):
    """The status that an object should have."""

    faults: dict[str, Fault | None]  # by condition type: why the condition is False, or None if it is True
    fields: Object  # everything but the conditions


def write(runtime: Runtime, snapshot: Snapshot) -> None:
    """Updates the status of the live objects that only Joiner uses.

    A Karpenter that runs beside Joiner writes the same fields on the other objects.
    """
    if not snapshot.cluster.live_pools:
        return
    try:
        live = live_pools.stored(runtime)
        shared_classes = _write_pools(runtime, snapshot, live)
        _write_classes(runtime, snapshot, live, shared_classes)
        if snapshot.cluster.mode is Mode.ACTIVE:
            _write_overlays_and_buffers(runtime, snapshot, live)
    except (AwsError, KubeError) as error:
        runtime.telemetry.warning("Status not written", error=str(error))


def _write_pools(runtime: Runtime, snapshot: Snapshot, live: LivePools) -> set[str]:
    """Updates the active NodePools. Returns the names of the node classes that the other NodePools refer to."""
    shared_classes = set()
    for item, entry in _validated_objects(runtime, karpenter.NODE_POOLS, live.pools):
        name = item["metadata"]["name"]
        if snapshot.pool_statuses[name].mode is Mode.ACTIVE:
            _patch(runtime, karpenter.NODE_POOLS, item, entry, _pool_status(snapshot, name, entry))
        else:
            shared_classes.add(str(karpenter.value_at(item, "spec", "template", "spec", "nodeClassRef", "name")))
    return shared_classes


def _write_classes(runtime: Runtime, snapshot: Snapshot, live: LivePools, shared_classes: set[str]) -> None:
    """Updates the EC2NodeClasses, except those that are shared. An unused class follows the cluster's default mode."""
    managed_classes = {pool.node_class for pool in snapshot.pools if snapshot.pool_statuses[pool.name].is_managed}
    for item, entry in _validated_objects(runtime, karpenter.NODE_CLASSES, live.classes):
        name = item["metadata"]["name"]
        is_managed = name in managed_classes or snapshot.cluster.mode is Mode.ACTIVE
        if is_managed and name not in shared_classes:
            _patch(runtime, karpenter.NODE_CLASSES, item, entry, _class_status(snapshot, name, entry))


def _write_overlays_and_buffers(runtime: Runtime, snapshot: Snapshot, live: LivePools) -> None:
    for item, overlay in _validated_objects(runtime, karpenter.NODE_OVERLAYS, live.overlays):
        _patch(runtime, karpenter.NODE_OVERLAYS, item, overlay, _Status({_VALIDATION_SUCCEEDED: overlay.fault}, {}))
    for item, entry in _validated_objects(runtime, karpenter.CAPACITY_BUFFERS, live.buffers):
        faults = {_VALIDATION_SUCCEEDED: entry.fault, "TemplateFound": None}
        if entry.last_valid and entry.last_valid.source_key not in snapshot.pod_templates:
            faults["TemplateFound"] = Fault("NotFound", f"Joiner cannot read {' '.join(entry.last_valid.source)}")
        _patch(runtime, karpenter.CAPACITY_BUFFERS, item, entry, _Status(faults, {}))


def _validated_objects(
    runtime: Runtime, kind: Kind, entries: dict[str, LiveObject[Content]]
) -> Iterator[tuple[Object, LiveObject[Content]]]:
    """Lists the objects of a kind, and yields each with its entry, unless it has been edited since its validation."""
    if not entries:
        return
    for item in karpenter.list_objects(runtime.transport, kind) or ():
        metadata = item["metadata"]
        entry = entries.get(karpenter.key_of(item))
        if entry and entry.uid == metadata["uid"] and entry.generation == metadata["generation"]:
            yield item, entry


def _pool_status(snapshot: Snapshot, name: str, entry: LiveObject[NodePool]) -> _Status:
    claims = [claim for claim in snapshot.state.claims if claim.pool == name]
    usage = total_limit_usage(claims)
    resources = {resource: str(usage[resource]) for resource in (MEMORY, PODS, EPHEMERAL_STORAGE, NODES)}
    resources[CPU] = f"{usage[CPU]}m" if usage[CPU] % 1000 else str(usage[CPU] // 1000)

    validation_fault = entry.fault
    class_fault = None
    node_template = snapshot.node_templates.get(name)
    if entry.fault and entry.fault.reason == NODE_CLASS_NOT_FOUND:
        validation_fault = None
        class_fault = entry.fault
    elif node_template and node_template.resolved.problem:
        class_fault = Fault("NodeClassNotReady", node_template.resolved.problem)
    faults = {_VALIDATION_SUCCEEDED: validation_fault, "NodeClassReady": class_fault}
    return _Status(faults, {"nodes": len(claims), "resources": resources})


def _class_status(snapshot: Snapshot, name: str, entry: LiveObject[NodeClass]) -> _Status:
    resolved = snapshot.resolved.get(name)
    if resolved is None or entry.last_valid is None:  # a node class's selectors are resolved only once a pool uses it
        return _Status({_VALIDATION_SUCCEEDED: entry.fault}, {})
    fields = {
        "subnets": [{"id": subnet.id, "zone": subnet.zone, "zoneID": subnet.zone_id} for subnet in resolved.subnets],
        "securityGroups": [{"id": group_id} for group_id in resolved.security_groups],
        "amis": [_ami_status(image) for image in resolved.images],
    }
    selector_fault = Fault("NoMatch", resolved.problem) if resolved.problem else None
    return _Status({_VALIDATION_SUCCEEDED: entry.fault, "SelectorsResolved": selector_fault}, fields)


def _ami_status(image: Image) -> Object:
    requirements = []
    for requirement in image.requirements:
        encoded: Object = {"key": requirement.key, "operator": requirement.operator}
        if requirement.values:
            encoded["values"] = list(requirement.values)
        requirements.append(encoded)
    return {"id": image.id, "requirements": requirements}


def _patch(runtime: Runtime, kind: Kind, item: Object, entry: LiveObject[Content], status: _Status) -> None:
    """Patches the object's status, unless the object has that status already."""
    wanted = status.fields | {"conditions": _conditions(runtime, item, entry, status.faults)}
    if not all(_is_written(karpenter.value_at(item, "status", field), value) for field, value in wanted.items()):
        runtime.transport.request("PATCH", f"{kind.path_of(item)}/status", {"status": wanted})


def _conditions(
    runtime: Runtime, item: Object, entry: LiveObject[Content], faults: dict[str, Fault | None]
) -> list[Object]:
    """Returns the object's status conditions. A last one, Ready, repeats the first fault."""
    first_fault = next(filter(None, faults.values()), None)
    transition_times = {
        (condition.get("type"), condition.get("status")): condition.get("lastTransitionTime")
        for condition in karpenter.value_at(item, "status", "conditions") or ()
    }
    conditions = []
    for condition_type, fault in (faults | {"Ready": first_fault}).items():
        status = "False" if fault else "True"
        conditions.append(
            {
                "type": condition_type,
                "status": status,
                "reason": fault.reason if fault else condition_type,
                "message": _condition_message(entry, condition_type, fault)[:_MAX_MESSAGE_LENGTH],
                "observedGeneration": entry.generation,
                "lastTransitionTime": transition_times.get((condition_type, status)) or rfc3339(runtime.clock.now()),
            }
        )
    return conditions


def _condition_message(entry: LiveObject[Content], condition_type: str, fault: Fault | None) -> str:
    if fault is None:
        return entry.warnings if condition_type == _VALIDATION_SUCCEEDED else ""
    if fault is entry.fault and entry.last_valid:
        return f"The last good version is still in use. {fault.message}"
    return fault.message


def _is_written(written: object, wanted: object) -> bool:
    """Whether a status field needs no patch.

    A merge patch leaves a mapping's other keys, such as the further resources that Karpenter counted.
    """
    if isinstance(written, dict) and isinstance(wanted, dict):
        return written.items() >= wanted.items()
    return written == wanted
