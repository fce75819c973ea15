"""Reading Karpenter's custom resources and their CustomResourceDefinitions, as plain JSON."""

from http import HTTPStatus
from typing import Any, NamedTuple

from joiner.kube.api import KubeApi, parse
from joiner.kube.transport import KubeError, Transport

Object = dict[str, Any]

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_AUTO_MODE_GROUP = "eks.amazonaws.com"  # the API group of EKS Auto Mode's node classes


class Kind(NamedTuple):
    """A custom resource type."""

    group: str
    plural: str
    version: str = "v1"
    is_namespaced: bool = False

    @property
    def path(self) -> str:
        """The API path that lists objects of this kind."""
        return f"/apis/{self.group}/{self.version}/{self.plural}"

    def path_of(self, item: Object) -> str:
        """Returns the API path of one object of this kind."""
        scope = f"namespaces/{item['metadata']['namespace']}/" if self.is_namespaced else ""
        return f"/apis/{self.group}/{self.version}/{scope}{self.plural}/{item['metadata']['name']}"


NODE_POOLS = Kind("karpenter.sh", "nodepools")
NODE_CLAIMS = Kind("karpenter.sh", "nodeclaims")
NODE_CLASSES = Kind("karpenter.k8s.aws", "ec2nodeclasses")
NODE_OVERLAYS = Kind("karpenter.sh", "nodeoverlays", "v1alpha1")
CAPACITY_BUFFERS = Kind("autoscaling.x-k8s.io", "capacitybuffers", "v1beta1", is_namespaced=True)


def list_objects(transport: Transport, kind: Kind) -> list[Object] | None:
    """Returns the cluster's objects of this kind, or None if the kind is not installed.

    EKS Auto Mode uses the same kinds, and its objects are left out.
    """
    try:
        items = KubeApi(transport).items(kind.path, Object)
    except KubeError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    return [item for item in items if not _belongs_to_auto_mode(item)]


def definition_uid(transport: Transport, kind: Kind) -> str:
    """Returns the uid of the kind's CustomResourceDefinition, or "" if the CRD is missing or is being deleted."""
    crd = get(transport, f"{DEFINITIONS}/{kind.plural}.{kind.group}")
    return crd["metadata"]["uid"] if crd and not is_deleting(crd) else ""


def get(transport: Transport, path: str) -> Object | None:
    """Returns the object at an API path, or None if there is no such object."""
    try:
        return parse(transport.request("GET", path), Object)
    except KubeError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise


def key_of(item: Object) -> str:
    """Returns the object's name, after its namespace and a slash if it has one."""
    return "/".join(filter(None, (item["metadata"].get("namespace"), item["metadata"]["name"])))


def is_deleting(item: Object) -> bool:
    return "deletionTimestamp" in item["metadata"]


def value_at(item: Any, *path: str) -> Any:
    """Returns the value under a path of keys, or None if the path leads nowhere.

    Every step is checked, because an object whose definition has no schema can hold any value in any field.
    """
    for key in path:
        item = item.get(key) if isinstance(item, dict) else None
    return item


def _belongs_to_auto_mode(item: Object) -> bool:
    """Whether the object is a NodeClaim or a NodePool that refers to a node class of EKS Auto Mode."""
    node_claim_group = value_at(item, "spec", "nodeClassRef", "group")
    node_pool_group = value_at(item, "spec", "template", "spec", "nodeClassRef", "group")
    return _AUTO_MODE_GROUP in (node_claim_group, node_pool_group)
