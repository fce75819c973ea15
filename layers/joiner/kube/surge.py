"""Detaching a pod from its ReplicaSet, and giving it back.

Without its pod-template-hash the pod is no longer the ReplicaSet's, which makes another. Its Services still select it,
and neither the Deployment nor its replicas change, so an HPA or a GitOps controller has nothing to undo.
"""

import json
from http import HTTPStatus
from typing import Any

from joiner.kube.api import KubeApi, pod_path
from joiner.kube.transport import KubeError, Transport
from joiner.model.clock import rfc3339
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod


def detach(transport: Transport, pod: Pod, now: float) -> None:
    """The Deployment owns it meanwhile, so that it goes with that, and Argo CD does not take it for a stray."""
    if replica_set := _replica_set(transport, pod):
        owners = [_reference(each, each) for each in replica_set["metadata"].get("ownerReferences", ())]
        own = {labels.TEMPLATE_HASH: None, labels.DETACHED_HASH: pod.labels[labels.TEMPLATE_HASH]}
        notes = {labels.DETACHED_FROM: pod.owner_name, labels.DETACHED_AT: rfc3339(now)}
        _patch(transport, pod, {"labels": own, "annotations": notes, "ownerReferences": owners})


def reattach(transport: Transport, pod: Pod) -> None:
    """The ReplicaSet then has one too many, and deletes the one that is not Ready. If it has gone, so must the pod."""
    if (replica_set := _replica_set(transport, pod)) is None:
        KubeApi(transport).evict(pod)
        return
    owner = _reference(replica_set, replica_set["metadata"]) | {"controller": True}
    own = {labels.TEMPLATE_HASH: pod.labels[labels.DETACHED_HASH], labels.DETACHED_HASH: None}
    notes = dict.fromkeys((labels.DETACHED_FROM, labels.DETACHED_AT))
    _patch(transport, pod, {"labels": own, "annotations": notes, "ownerReferences": [owner]})


def has_successor(transport: Transport, pod: Pod) -> bool:
    """Counted from the pods, as the ReplicaSet's status may not have caught up with the detachment."""
    if (replica_set := _replica_set(transport, pod)) is None:
        return True
    siblings = KubeApi(transport).pods_labelled(pod.namespace, labels.TEMPLATE_HASH, pod.labels[labels.DETACHED_HASH])
    own = (each for each in siblings if each.owner_name == pod.owner_name and each.node)
    return bool(sum(not (p.unready or p.finished or p.deleted_by) for p in own) >= replica_set["spec"]["replicas"])


def _replica_set(transport: Transport, pod: Pod) -> dict[str, Any] | None:
    try:
        path = f"/apis/apps/v1/namespaces/{pod.namespace}/replicasets/{pod.owner_name}"
        return dict(json.loads(transport.request("GET", path)))
    except KubeError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return None


def _reference(kind: dict[str, Any], identity: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": kind["apiVersion"], "kind": kind["kind"], "name": identity["name"], "uid": identity["uid"]}


def _patch(transport: Transport, pod: Pod, metadata: dict[str, Any]) -> None:
    try:
        transport.request("PATCH", pod_path(pod), {"metadata": metadata | {"uid": pod.uid}})
    except KubeError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
