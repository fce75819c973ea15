"""The rights that Joiner needs in single namespaces, and has only where the Cluster asks for them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

from joiner.kube.transport import KubeError, Transport
from joiner.model.config.cluster import Cluster

Document = dict[str, Any]

_GROUP = "rbac.authorization.k8s.io"
_NAME = "joiner"
_LABEL = "joiner.dev/grant"


def rules_by_namespace(cluster: Cluster) -> dict[str, list[Document]]:
    rules: dict[str, list[Document]] = defaultdict(list)
    for namespace in cluster.surge.namespaces:
        rules[namespace].append({"apiGroups": [""], "resources": ["pods"], "verbs": ["patch"]})
        rules[namespace].append({"apiGroups": ["apps"], "resources": ["replicasets"], "verbs": ["get"]})
    for namespace, (kind, name) in sorted({(b.namespace, b.source) for b in cluster.buffers if b.template is None}):
        what = {"apiGroups": ["" if kind == "PodTemplate" else "apps"], "resources": [f"{kind.lower()}s"]}
        rules[namespace].append(what | {"resourceNames": [name], "verbs": ["get"]})
    return dict(sorted(rules.items()))


def documents(rules: dict[str, list[Document]]) -> Iterator[Document]:
    for namespace, own in rules.items():
        metadata = {"name": _NAME, "namespace": namespace, "labels": {_LABEL: "true"}}
        header = {"apiVersion": f"{_GROUP}/v1", "kind": "Role", "metadata": metadata}
        yield header | {"rules": own}
        yield header | {
            "kind": "RoleBinding",
            "roleRef": {"apiGroup": _GROUP, "kind": "Role", "name": _NAME},
            "subjects": [{"apiGroup": _GROUP, "kind": "Group", "name": "joiner"}],
        }


def apply(transport: Transport, rules: dict[str, list[Document]]) -> list[str]:
    """Takes back every other grant. Returns the namespaces that do not exist, and so have none yet."""
    missing = []
    for kind in ("RoleBinding", "Role"):
        for each in (each for each in applied(transport, kind) if each["metadata"]["namespace"] not in rules):
            transport.request("DELETE", f"{_collection(kind, each['metadata']['namespace'])}/{_NAME}")
    for document in documents(rules):
        path = _collection(document["kind"], namespace := document["metadata"]["namespace"])
        try:
            transport.request("POST", path, document)
        except KubeError as error:
            if error.status == HTTPStatus.CONFLICT:
                transport.request("PATCH", f"{path}/{_NAME}", document)
            elif error.status == HTTPStatus.NOT_FOUND:
                missing.append(namespace)
            else:
                raise
    return sorted(set(missing))


def applied(transport: Transport, kind: str = "Role") -> Sequence[Document]:
    return list(
        json.loads(transport.request("GET", f"/apis/{_GROUP}/v1/{kind.lower()}s?labelSelector={_LABEL}"))["items"]
    )


def _collection(kind: str, namespace: str) -> str:
    return f"/apis/{_GROUP}/v1/namespaces/{namespace}/{kind.lower()}s"
