"""The writes that make one of Karpenter's nodes Joiner's.

Each is safe to repeat, and the NodeClaim goes last: a run that is cut short finds it again. Until then, the node is
as safe under a Karpenter that comes back as under Joiner.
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
from joiner_cli.adoption.inventory import Adoptee
from joiner_cli.deployed import CommandError
from joiner_cli.survey import Survey

_FINALIZERS = ("karpenter.sh/termination", "karpenter.k8s.aws/termination")
_TAGS = (
    labels.NODE_POOL,
    "karpenter.sh/nodeclaim",
    labels.NODE_CLASS,
    "karpenter.sh/managed-by",
    "eks:eks-cluster-name",
)
_ATTEMPTS = 5


def adopt(survey: Survey, each: Adoptee) -> None:
    if each.node and each.instance:
        _edit(survey.transport, f"{NODES}/{each.node.name}", lambda node: _as_joiners(node, each))
        own = {tags.CLUSTER: survey.name, tags.POOL: each.pool, tags.NODE_CLASS: each.node_class}
        own |= {tags.LAUNCH: tags.ADOPTED, tags.CREATED: f"{each.created_at:.0f}"}
        pairs = [{"Key": key, "Value": value} for key, value in own.items()]
        survey.aws.call("ec2", "create_tags", Resources=[each.instance.id], Tags=pairs)
        survey.aws.call("ec2", "delete_tags", Resources=[each.instance.id], Tags=[{"Key": key} for key in _TAGS])
    # Karpenter ends the instance of a NodeClaim that is deleted with its finalizer on, which the version rules out.
    if freed := _edit(survey.transport, each.path, _freed):
        precondition = {name: freed["metadata"][name] for name in ("uid", "resourceVersion")}
        try:
            survey.transport.request("DELETE", each.path, {"preconditions": precondition})
        except KubeError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise


def free_classes(survey: Survey, still_used: set[str]) -> None:
    """Left on, the finalizer would hang a deletion, or have Karpenter delete the instance profile of adopted nodes."""
    for each in karpenter.listed(survey.transport, karpenter.NODE_CLASSES) or ():
        metadata = each["metadata"]
        if metadata["name"] not in still_used and set(metadata.get("finalizers", ())) & set(_FINALIZERS):
            _edit(survey.transport, f"{karpenter.NODE_CLASSES.path}/{metadata['name']}", _freed)


def _as_joiners(node: Object, each: Adoptee) -> Object:
    if karpenter.is_deleting(node):  # without its finalizer, it would go at once, and take its pods along
        raise CommandError(f"the Node {each.name} has just been deleted; run joiner adopt again")
    notes = {labels.FINGERPRINT: each.fingerprint, labels.ADOPTED_WITH: " ".join(each.differences) or None}
    patch = _freed(node)
    patch["metadata"]["annotations"] = notes
    if not (each.instance and each.instance.ownership):  # a removal that Karpenter had only begun to prepare
        patch["spec"] = {"taints": [taint for taint in node["spec"].get("taints", ()) if taint["key"] != DISRUPTED.key]}
    return patch


def _freed(item: Object) -> Object:
    metadata = item["metadata"]
    owners = [
        each for each in metadata.get("ownerReferences", ()) if not each["apiVersion"].startswith("karpenter.sh/")
    ]
    finalizers = [each for each in metadata.get("finalizers", ()) if each not in _FINALIZERS]
    return {"metadata": {"ownerReferences": owners, "finalizers": finalizers}}


def _edit(transport: Transport, path: str, change: Callable[[Object], Object]) -> Object | None:
    """Lists are replaced as a whole, so the version guards against losing someone else's entries."""
    for attempt in range(1, _ATTEMPTS + 1):
        if (current := karpenter.get(transport, path)) is None:
            break
        patch = change(current)
        patch["metadata"]["resourceVersion"] = current["metadata"]["resourceVersion"]
        try:
            return parse(transport.request("PATCH", path, patch), Object)
        except KubeError as error:
            if error.status != HTTPStatus.CONFLICT or attempt == _ATTEMPTS:
                raise
    return None
