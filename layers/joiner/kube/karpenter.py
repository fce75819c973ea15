"""Karpenter's own kinds of object, as plain JSON."""

import importlib.resources
from http import HTTPStatus
from typing import Any, NamedTuple

from joiner.kube.api import KubeApi, parse
from joiner.kube.transport import KubeError, Transport

Object = dict[str, Any]

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_AUTO_MODE = "eks.amazonaws.com"


class Kind(NamedTuple):
    group: str
    plural: str
    version: str = "v1"

    @property
    def path(self) -> str:
        return f"/apis/{self.group}/{self.version}/{self.plural}"


NODE_POOLS = Kind("karpenter.sh", "nodepools")
NODE_CLAIMS = Kind("karpenter.sh", "nodeclaims")
NODE_CLASSES = Kind("karpenter.k8s.aws", "ec2nodeclasses")


def definitions_yaml() -> str:
    return (importlib.resources.files("joiner.kube") / "crds.yaml").read_text()


def listed(transport: Transport, kind: Kind) -> list[Object] | None:
    """None where the cluster has no such kind. EKS Auto Mode uses the same kinds, and its objects are left out."""
    try:
        items = [item for page in KubeApi(transport).pages(kind.path, Object, {}) for item in page.items]
    except KubeError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    groups = (("spec", "nodeClassRef", "group"), ("spec", "template", "spec", "nodeClassRef", "group"))
    return [item for item in items if all(at(item, *path) != _AUTO_MODE for path in groups)]


def definition(transport: Transport, kind: Kind) -> str:
    """Its uid, or nothing where it has gone or is being deleted."""
    found = get(transport, f"{DEFINITIONS}/{kind.plural}.{kind.group}")
    return found["metadata"]["uid"] if found and not is_deleting(found) else ""


def get(transport: Transport, path: str) -> Object | None:
    try:
        return parse(transport.request("GET", path), Object)
    except KubeError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise


def is_deleting(item: Object) -> bool:
    return "deletionTimestamp" in item["metadata"]


def at(item: Any, *path: str) -> Any:
    """None where there is nothing. An object with no schema can hold anything anywhere."""
    for key in path:
        item = item.get(key) if isinstance(item, dict) else None
    return item
