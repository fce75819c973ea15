"""The Roles and RoleBindings that Joiner gets in single namespaces, for features that the Cluster document enables."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

from joiner.kube import image_pulls
from joiner.kube.transport import KubeError, Transport
from joiner.model.config.cluster import Cluster

Document = dict[str, Any]

_API_GROUP = "rbac.authorization.k8s.io"
_NAME = "joiner"  # of the Role and the RoleBinding in each namespace
_LABEL = "joiner.dev/grant"  # marks the Roles and RoleBindings, so that they can be found and deleted later


def rules_by_namespace(cluster: Cluster) -> dict[str, list[Document]]:
    """Returns the RBAC rules that Joiner needs in each namespace.

    Surge and steered scale-in patch pods, and surge reads their ReplicaSets. A CapacityBuffer whose pod template is
    not in the manifests reads the one object that holds the template. Standby nodes pull images through a pod.
    """
    rules: dict[str, list[Document]] = defaultdict(list)
    if not cluster.shadow:
        for namespace in {*cluster.surge.namespaces, *cluster.steered_namespaces}:
            rules[namespace].append({"apiGroups": [""], "resources": ["pods"], "verbs": ["patch"]})
        for namespace in cluster.surge.namespaces:
            rules[namespace].append({"apiGroups": ["apps"], "resources": ["replicasets"], "verbs": ["get"]})
        if any(standby.images for standby in cluster.standby.values()):
            rules[image_pulls.NAMESPACE].append({"apiGroups": [""], "resources": ["pods"], "verbs": ["create"]})
    template_sources = {(buffer.namespace, buffer.source) for buffer in cluster.buffers if buffer.template is None}
    for namespace, (kind, name) in sorted(template_sources):
        api_group = "" if kind == "PodTemplate" else "apps"
        rules[namespace].append(
            {"apiGroups": [api_group], "resources": [f"{kind.lower()}s"], "resourceNames": [name], "verbs": ["get"]}
        )
    return dict(sorted(rules.items()))


def documents(rules: dict[str, list[Document]]) -> Iterator[Document]:
    """Yields a Role and a RoleBinding for each namespace in `rules`, after the one Namespace that is Joiner's own."""
    if image_pulls.NAMESPACE in rules:
        restricted = {"name": image_pulls.NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        yield {"apiVersion": "v1", "kind": "Namespace", "metadata": restricted}
    for namespace, namespace_rules in rules.items():
        metadata = {"name": _NAME, "namespace": namespace, "labels": {_LABEL: "true"}}
        yield {"apiVersion": f"{_API_GROUP}/v1", "kind": "Role", "metadata": metadata, "rules": namespace_rules}
        yield {
            "apiVersion": f"{_API_GROUP}/v1",
            "kind": "RoleBinding",
            "metadata": metadata,
            "roleRef": {"apiGroup": _API_GROUP, "kind": "Role", "name": _NAME},
            "subjects": [{"apiGroup": _API_GROUP, "kind": "Group", "name": "joiner"}],
        }


def apply(transport: Transport, rules: dict[str, list[Document]]) -> list[str]:
    """Creates or updates Joiner's Role and RoleBinding in the namespaces of `rules`, and deletes them elsewhere.

    Returns the namespaces that do not exist, in which nothing could be granted yet.
    """
    for kind in ("RoleBinding", "Role"):
        for existing in list_applied(transport, kind):
            namespace = existing["metadata"]["namespace"]
            if namespace not in rules:
                transport.request("DELETE", f"{_collection_path(kind, namespace)}/{_NAME}")
    missing_namespaces = set()
    for document in documents(rules):
        namespace = document["metadata"].get("namespace", "")
        path = _collection_path(document["kind"], namespace) if namespace else "/api/v1/namespaces"
        try:
            transport.request("POST", path, document)
        except KubeError as error:
            if error.status == HTTPStatus.CONFLICT:
                transport.request("PATCH", f"{path}/{document['metadata']['name']}", document)
            elif error.status == HTTPStatus.NOT_FOUND:
                missing_namespaces.add(namespace)
            else:
                raise
    return sorted(missing_namespaces)


def list_applied(transport: Transport, kind: str = "Role") -> Sequence[Document]:
    """Returns Joiner's Roles, or its RoleBindings, from all namespaces of the cluster."""
    body = transport.request("GET", f"/apis/{_API_GROUP}/v1/{kind.lower()}s?labelSelector={_LABEL}")
    return list(json.loads(body)["items"])


def _collection_path(kind: str, namespace: str) -> str:
    return f"/apis/{_API_GROUP}/v1/namespaces/{namespace}/{kind.lower()}s"
