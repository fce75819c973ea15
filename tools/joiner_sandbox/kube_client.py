"""Plain JSON calls to the sandbox's API server, for everything that is not Joiner itself."""

import json
from http import HTTPStatus
from typing import Any

from joiner.kube.transport import KubeError, Transport

Object = dict[str, Any]

_CLUSTER_SCOPED = {
    *("Node", "Namespace", "PersistentVolume", "StorageClass", "CSINode", "CSIDriver", "PriorityClass", "RuntimeClass"),
    *("ClusterRole", "ClusterRoleBinding", "VolumeAttachment", "DeviceClass", "ResourceSlice"),
    *("CustomResourceDefinition", "NodePool", "NodeClaim", "EC2NodeClass", "NodeOverlay"),
}


class KubeClient:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    def call(self, method: str, path: str, body: object = None) -> Object:
        return dict(json.loads(self.transport.request(method, path, body)))

    def get(self, path: str) -> Object:
        return self.call("GET", path)

    def items(self, path: str) -> list[Object]:
        return list(self.get(path)["items"])

    def create(self, document: Object) -> Object:
        return self.call("POST", collection_of(document), document)

    def patch(self, path: str, changes: Object) -> Object:
        return self.call("PATCH", path, changes)

    def unless_gone(self, method: str, path: str, body: object = None) -> None:
        try:
            self.call(method, path, body)
        except KubeError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise

    def scale(self, deployment: str, replicas: int) -> None:
        self.patch(f"/apis/apps/v1/namespaces/default/deployments/{deployment}", {"spec": {"replicas": replicas}})

    def pods(self) -> list[Object]:
        return self.items("/api/v1/pods")

    def nodes(self) -> list[Object]:
        return self.items("/api/v1/nodes")


def collection_of(document: Object) -> str:
    version, kind = document["apiVersion"], document["kind"]
    root = f"/apis/{version}" if "/" in version else f"/api/{version}"
    scope = "" if kind in _CLUSTER_SCOPED else f"/namespaces/{document['metadata'].get('namespace', 'default')}"
    return f"{root}{scope}/{kind.lower()}{'es' if kind.endswith('s') else 's'}"


def path_of(document: Object) -> str:
    return f"{collection_of(document)}/{document['metadata']['name']}"
