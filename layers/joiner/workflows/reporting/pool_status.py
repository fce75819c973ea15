"""Writing the status of the cluster's NodePools and EC2NodeClasses, in Karpenter's fields."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from joiner.aws.clients import AwsError
from joiner.kube import karpenter
from joiner.kube.karpenter import Kind, Object
from joiner.kube.transport import KubeError
from joiner.model.clock import rfc3339
from joiner.model.config.cluster import Mode
from joiner.model.config.live_pools import NO_CLASS, Fault, LiveObject
from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import NodePool
from joiner.model.k8s.quantities import CPU, EPHEMERAL_STORAGE, MEMORY, NODES, PODS
from joiner.model.snapshot import Snapshot
from joiner.workflows.observe import live_pools
from joiner.workflows.runtime.runtime import Runtime

_LONGEST_MESSAGE = 4000
_Conditions = dict[str, Fault | None]  # by type: why it is false


def write(runtime: Runtime, snapshot: Snapshot) -> None:
    """Only for what is Joiner's alone: a Karpenter that runs beside it writes the same fields."""
    if not snapshot.cluster.live_pools:
        return
    try:
        live = live_pools.stored(runtime)
        theirs = set[str]()
        for item, entry in _judged(runtime, karpenter.NODE_POOLS, live.pools):
            if snapshot.pool_statuses[name := item["metadata"]["name"]].mode is Mode.ACTIVE:
                _patch(runtime, karpenter.NODE_POOLS, item, entry, *_of_pool(snapshot, name, entry))
            else:
                theirs.add(str(karpenter.at(item, "spec", "template", "spec", "nodeClassRef", "name")))
        own = {pool.node_class for pool in snapshot.pools if snapshot.pool_statuses[pool.name].is_managed}
        for item, found in _judged(runtime, karpenter.NODE_CLASSES, live.classes):
            if (name := item["metadata"]["name"]) not in theirs and (
                name in own or snapshot.cluster.mode is Mode.ACTIVE
            ):
                _patch(runtime, karpenter.NODE_CLASSES, item, found, *_of_class(snapshot, name, found))
    except (AwsError, KubeError) as error:
        runtime.telemetry.warning("Status not written", error=str(error))


def _judged(runtime: Runtime, kind: Kind, entries: dict[str, Any]) -> Iterator[tuple[Object, Any]]:
    for item in karpenter.listed(runtime.transport, kind) or ():
        metadata = item["metadata"]
        entry = entries.get(metadata["name"])
        if entry and (entry.uid, entry.generation) == (metadata["uid"], metadata["generation"]):
            yield item, entry


def _of_pool(snapshot: Snapshot, name: str, entry: LiveObject[NodePool]) -> tuple[_Conditions, Object]:
    claims = [claim for claim in snapshot.state.claims if claim.pool == name]
    used = sum((Counter(claim.limit_usage) for claim in claims), Counter[str]())
    resources = {each: str(used[each]) for each in (MEMORY, PODS, EPHEMERAL_STORAGE, NODES)}
    resources[CPU] = f"{used[CPU]}m" if used[CPU] % 1000 else str(used[CPU] // 1000)
    lacks_class = entry.fault is not None and entry.fault.reason == NO_CLASS
    class_fault = entry.fault if lacks_class else None
    if not class_fault and (node_template := snapshot.node_templates.get(name)) and node_template.resolved.problem:
        class_fault = Fault("NodeClassNotReady", node_template.resolved.problem)
    conditions = {"ValidationSucceeded": None if lacks_class else entry.fault, "NodeClassReady": class_fault}
    return conditions, {"nodes": len(claims), "resources": resources}


def _of_class(snapshot: Snapshot, name: str, entry: LiveObject[NodeClass]) -> tuple[_Conditions, Object]:
    """A class's selectors are resolved only once a pool uses it."""
    if (resolved := snapshot.resolved.get(name)) is None or entry.good is None:
        return {"ValidationSucceeded": entry.fault}, {}
    found = {
        "subnets": [{"id": each.id, "zone": each.zone, "zoneID": each.zone_id} for each in resolved.subnets],
        "securityGroups": [{"id": each} for each in resolved.security_groups],
        "amis": [
            {
                "id": image.id,
                "requirements": [
                    {"key": each.key, "operator": each.operator}
                    | ({"values": list(each.values)} if each.values else {})
                    for each in image.suits
                ],
            }
            for image in resolved.images
        ],
    }
    unmatched = Fault("NoMatch", resolved.problem) if resolved.problem else None
    return {"ValidationSucceeded": entry.fault, "SelectorsResolved": unmatched}, found


def _patch(runtime: Runtime, kind: Kind, item: Object, entry: Any, conditions: _Conditions, fields: Object) -> None:
    conditions = conditions | {"Ready": next(filter(None, conditions.values()), None)}
    written = karpenter.at(item, "status", "conditions")
    before = {(each.get("type"), each.get("status")): each.get("lastTransitionTime") for each in written or ()}
    listed = []
    for name, fault in conditions.items():
        status = "False" if fault else "True"
        message = fault.message if fault else entry.warnings if name == "ValidationSucceeded" else ""
        if fault and fault is entry.fault and entry.good:
            message = f"The last good version is still in use. {message}"
        listed.append(
            {
                "type": name,
                "status": status,
                "reason": fault.reason if fault else name,
                "message": message[:_LONGEST_MESSAGE],
                "observedGeneration": entry.generation,
                "lastTransitionTime": before.get((name, status)) or rfc3339(runtime.clock.now()),
            }
        )
    wanted = fields | {"conditions": listed}
    if not all(_says(karpenter.at(item, "status", field), value) for field, value in wanted.items()):
        runtime.transport.request("PATCH", f"{kind.path}/{item['metadata']['name']}/status", {"status": wanted})


def _says(written: object, wanted: object) -> bool:
    """A merge patch leaves a mapping's other keys, such as the further resources that Karpenter counted."""
    return (
        written.items() >= wanted.items()
        if isinstance(written, dict) and isinstance(wanted, dict)
        else written == wanted
    )
