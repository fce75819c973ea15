"""The pod that makes a standby node pull images, with the kubelet's own credentials and on any AMI family.

Its containers have a command that does not exist, so no code of an image runs. The pod fails once it has them all.
"""

from collections.abc import Sequence

from joiner.kube.api import KubeApi
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod

NAMESPACE = "joiner-standby"
RESTRICTED_CONTEXT = {  # a securityContext that the restricted Pod Security level admits
    "allowPrivilegeEscalation": False,
    "runAsNonRoot": True,
    "runAsUser": 65535,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def start(kube: KubeApi, node: Node, images: Sequence[str]) -> None:
    """Creates the node's pod, unless it exists. The Node owns it, so it is no workload, and goes with the Node."""
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid, "controller": True}
    containers = [
        {"name": f"image-{number}", "image": image, "command": ["/nonexistent"], "securityContext": RESTRICTED_CONTEXT}
        for number, image in enumerate(images)
    ]
    spec = {
        "nodeName": node.name,
        "tolerations": [{"operator": "Exists"}],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "containers": containers,
    }
    metadata = {"name": f"pull-{node.instance_id}", "ownerReferences": [owner]}
    kube.create_if_absent(f"/api/v1/namespaces/{NAMESPACE}/pods", {"metadata": metadata, "spec": spec})


def has_pulled(pod: Pod) -> bool:
    """Whether this is such a pod, and has tried to start a container of each image."""
    return pod.namespace == NAMESPACE and pod.owner_kind == "Node" and pod.finished
