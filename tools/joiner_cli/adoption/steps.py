"""The writes that hand one of Karpenter's nodes over to Joiner.

Each write is safe to repeat. Karpenter's NodeClaim is deleted last, so a run that is cut short finds the node again.
Until then, the node is as safe under a Karpenter that starts again as it is under Joiner.
"""

from collections.abc import Callable
from http import HTTPStatus

from joiner.aws import tags
from joiner.kube import karpenter
from joiner.kube.api import NODES, parse
from joiner.kube.karpenter import Object
from joiner.kube.transport import KubeError, Transport
from joiner.model.k8s import labels
from joiner.model.k8s.taints import DISRUPTED
from joiner_cli.adoption.inventory import KarpenterNode
from joiner_cli.deployed import CommandError
from joiner_cli.eks_cluster import EksCluster

_KARPENTER_FINALIZERS = ("karpenter.sh/termination", "karpenter.k8s.aws/termination")
_KARPENTER_TAGS = (*tags.CLAIMED_BY_KARPENTER, "karpenter.sh/nodeclaim")  # those for cost reports stay
_PATCH_ATTEMPTS = 5


def adopt_node(eks: EksCluster, entry: KarpenterNode) -> None:
    """Patches the Node, swaps Karpenter's tags on the instance for Joiner's, and deletes Karpenter's NodeClaim."""
    if entry.node and entry.instance:
        _patch(eks.transport, f"{NODES}/{entry.node.name}", lambda node: _adoption_patch(node, entry))
        joiner_tags = {
            tags.CLUSTER: eks.name,
            tags.POOL: entry.pool,
            tags.NODE_CLASS: entry.node_class,
            tags.LAUNCH: tags.ADOPTED,
            tags.CREATED: f"{entry.created_at:.0f}",
        }
        to_create = [{"Key": key, "Value": value} for key, value in joiner_tags.items()]
        to_delete = [{"Key": key} for key in _KARPENTER_TAGS]
        eks.aws.call("ec2", "create_tags", Resources=[entry.instance.id], Tags=to_create)
        eks.aws.call("ec2", "delete_tags", Resources=[entry.instance.id], Tags=to_delete)
    _delete_node_claim(eks.transport, entry.node_claim_path)


def release_node_classes(eks: EksCluster, still_used: set[str]) -> None:
    """Removes Karpenter's finalizer from each EC2NodeClass that is not in `still_used`.

    The finalizer would hang the class's deletion, or have Karpenter delete the instance profile of the adopted nodes.
    """
    for node_class in karpenter.list_objects(eks.transport, karpenter.NODE_CLASSES) or ():
        metadata = node_class["metadata"]
        has_finalizer = set(metadata.get("finalizers", ())) & set(_KARPENTER_FINALIZERS)
        if has_finalizer and metadata["name"] not in still_used:
            _patch(eks.transport, f"{karpenter.NODE_CLASSES.path}/{metadata['name']}", _release_patch)


def _delete_node_claim(transport: Transport, path: str) -> None:
    """Removes the finalizer from one of Karpenter's NodeClaims, and then deletes the NodeClaim.

    Karpenter terminates the instance of a NodeClaim that is deleted with its finalizer on. The precondition on the
    resourceVersion makes the deletion fail if the finalizer has been put back.
    """
    released = _patch(transport, path, _release_patch)
    if not released:
        return
    preconditions = {name: released["metadata"][name] for name in ("uid", "resourceVersion")}
    try:
        transport.request("DELETE", path, {"preconditions": preconditions})
    except KubeError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise


def _adoption_patch(node: Object, entry: KarpenterNode) -> Object:
    """Returns the patch that releases a Node from Karpenter, and notes its fingerprint and drifts for Joiner."""
    if karpenter.is_deleting(node):  # without its finalizer, the Node would go at once and take its pods along
        raise CommandError(f"the Node {entry.name} has just been deleted; run joiner adopt again")
    patch = _release_patch(node)
    patch["metadata"]["annotations"] = {
        labels.FINGERPRINT: entry.fingerprint,
        labels.ADOPTED_WITH: " ".join(entry.drifts) or None,
    }
    has_joiner_tags = entry.instance and entry.instance.ownership
    if not has_joiner_tags:
        # A disrupted taint can then only be Karpenter's, from a removal that it had begun to prepare.
        patch["spec"] = {"taints": [taint for taint in node["spec"].get("taints", ()) if taint["key"] != DISRUPTED.key]}
    return patch


def _release_patch(kube_object: Object) -> Object:
    """Returns the patch that removes Karpenter's owner references and finalizers from an object."""
    metadata = kube_object["metadata"]
    owners = [
        owner for owner in metadata.get("ownerReferences", ()) if not owner["apiVersion"].startswith("karpenter.sh/")
    ]
    finalizers = [name for name in metadata.get("finalizers", ()) if name not in _KARPENTER_FINALIZERS]
    return {"metadata": {"ownerReferences": owners, "finalizers": finalizers}}


def _patch(transport: Transport, path: str, make_patch: Callable[[Object], Object]) -> Object | None:
    """Reads an object and patches it, again after a conflict. Returns the result, or None if the object has gone.

    A merge patch replaces a list whole, so the patch names the resourceVersion lest it drop someone else's entries.
    """
    for attempt in range(1, _PATCH_ATTEMPTS + 1):
        current = karpenter.get(transport, path)
        if current is None:
            break
        patch = make_patch(current)
        patch["metadata"]["resourceVersion"] = current["metadata"]["resourceVersion"]
        try:
            return parse(transport.request("PATCH", path, patch), Object)
        except KubeError as error:
            if error.status != HTTPStatus.CONFLICT or attempt == _PATCH_ATTEMPTS:
                raise
    return None
