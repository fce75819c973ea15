"""Detaching a pod from its ReplicaSet, so that a replacement starts before the eviction, and reattaching the pod.

Without its pod-template-hash label, the pod no longer belongs to the ReplicaSet, which creates a replacement. Services
still select the detached pod. The Deployment and its replica count do not change, so an HPA or a GitOps controller has
nothing to undo.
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
    """Takes the pod out of its ReplicaSet, and records on the pod how to undo this. Does nothing without a ReplicaSet.

    The Deployment owns the pod meanwhile, so that deleting the Deployment deletes the pod, and so that Argo CD does not
    treat the pod as an orphan.
    """
    replica_set = _replica_set(transport, pod)
    if not replica_set:
        return
    owners = [
        {key: reference[key] for key in ("apiVersion", "kind", "name", "uid")}
        for reference in replica_set["metadata"].get("ownerReferences", ())
    ]
    changes = {
        "labels": {labels.TEMPLATE_HASH: None, labels.DETACHED_HASH: pod.labels[labels.TEMPLATE_HASH]},
        "annotations": {labels.DETACHED_FROM: pod.owner_name, labels.DETACHED_AT: rfc3339(now)},
        "ownerReferences": owners,
    }
    _patch_metadata(transport, pod, changes)


def reattach(transport: Transport, pod: Pod) -> None:
    """Returns a detached pod to its ReplicaSet, or evicts the pod if the ReplicaSet has gone.

    The ReplicaSet then has one pod too many, and deletes the pod that is not Ready.
    """
    replica_set = _replica_set(transport, pod)
    if replica_set is None:
        KubeApi(transport).evict(pod)
        return
    owner = {
        "apiVersion": replica_set["apiVersion"],
        "kind": replica_set["kind"],
        "name": replica_set["metadata"]["name"],
        "uid": replica_set["metadata"]["uid"],
        "controller": True,
    }
    changes = {
        "labels": {labels.TEMPLATE_HASH: pod.labels[labels.DETACHED_HASH], labels.DETACHED_HASH: None},
        "annotations": {labels.DETACHED_FROM: None, labels.DETACHED_AT: None},
        "ownerReferences": [owner],
    }
    _patch_metadata(transport, pod, changes)


def has_ready_replacement(transport: Transport, pod: Pod) -> bool:
    """Whether a detached pod is no longer needed: its ReplicaSet has all its replicas Ready, or has gone.

    The pods are counted directly, because the ReplicaSet's status may not have caught up with the detachment.
    """
    replica_set = _replica_set(transport, pod)
    if replica_set is None:
        return True
    template_hash = pod.labels[labels.DETACHED_HASH]
    same_template = KubeApi(transport).pods_with_label(pod.namespace, labels.TEMPLATE_HASH, template_hash)
    serving = [replica for replica in same_template if replica.owner_name == pod.owner_name and _is_serving(replica)]
    desired_replicas: int = replica_set["spec"]["replicas"]
    return len(serving) >= desired_replicas


def _is_serving(pod: Pod) -> bool:
    return bool(pod.node) and not (pod.unready or pod.finished or pod.deletion_timestamp)


def _replica_set(transport: Transport, pod: Pod) -> dict[str, Any] | None:
    """Returns the ReplicaSet that the pod belongs to or was detached from, or None if the ReplicaSet has gone."""
    path = f"/apis/apps/v1/namespaces/{pod.namespace}/replicasets/{pod.owner_name}"
    try:
        return dict(json.loads(transport.request("GET", path)))
    except KubeError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return None


def _patch_metadata(transport: Transport, pod: Pod, changes: dict[str, Any]) -> None:
    """Patches the pod's metadata, unless the pod has gone. A value of None removes a key.

    The patch includes the uid, so the API server rejects the patch for a newer pod of the same name.
    """
    try:
        transport.request("PATCH", pod_path(pod), {"metadata": changes | {"uid": pod.uid}})
    except KubeError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
