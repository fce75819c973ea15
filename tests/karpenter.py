"""Nodes as Karpenter leaves them: NodePool, NodeClaim and Node in a chain of owners, with finalizers and tags."""

from joiner.kube import karpenter
from joiner.kube.transport import KubeError
from joiner.manifests import crds
from joiner_sandbox.kube_client import path_of
from tests.documents import deployment, node_class

CLAIMS = karpenter.NODE_CLAIMS.path
FINALIZER = "karpenter.sh/termination"
POOL = "karpenter.sh/nodepool"
CONTROLLER = "/apis/apps/v1/namespaces/default/deployments/karpenter"


def install_definitions(loop):
    """Installs stand-ins for Karpenter's CRDs. They have no schema, so Joiner alone judges what is applied."""
    pools, classes, *_ = crds.definitions()
    for each in (pools, classes):
        del each["metadata"]["labels"]
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        each["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": anything}
    names = {"kind": "NodeClaim", "plural": "nodeclaims"}
    versions = [{key: value for key, value in pools["spec"]["versions"][0].items() if key != "subresources"}]
    claims = pools | {"metadata": {"name": "nodeclaims.karpenter.sh"}}
    claims["spec"] = pools["spec"] | {"names": names, "versions": versions}
    for each in (pools, classes, claims):
        loop.kube.unless_gone("POST", karpenter.DEFINITIONS, each)
    await_definitions(loop, karpenter.NODE_POOLS, karpenter.NODE_CLASSES, karpenter.NODE_CLAIMS)


def await_definitions(loop, *kinds):
    loop.wait(lambda: all(karpenter.list_objects(loop.kube.transport, kind) is not None for kind in kinds))


def delete_definitions(loop):
    for each in loop.kube.items(karpenter.DEFINITIONS):  # deleting the collection would leave their objects behind
        loop.kube.unless_gone("DELETE", f"{karpenter.DEFINITIONS}/{each['metadata']['name']}")
    loop.wait(lambda: not loop.kube.items(karpenter.DEFINITIONS))


def clear(loop):
    if loop.kube.items(karpenter.DEFINITIONS):
        for kind in (karpenter.NODE_POOLS, karpenter.NODE_CLASSES, karpenter.NODE_CLAIMS):
            for each in karpenter.list_objects(loop.kube.transport, kind) or ():
                loop.kube.unless_gone("PATCH", path_of(each), {"metadata": {"finalizers": None}})
        delete_definitions(loop)


def start_controller(loop):
    """Creates Karpenter's Deployment. Its pod fits no node, and Joiner launches none for it."""
    loop.apply(deployment("karpenter", 1, schedulerName="none"))


def stop_controller(loop):
    loop.kube.scale("karpenter", 0)
    loop.wait(lambda: not loop.kube.get(CONTROLLER)["status"].get("replicas"))


def take_over(loop, *pools):
    """Rewrites the nodes that Joiner has launched for these NodePools, so that they look like Karpenter's."""
    install_definitions(loop)
    own = node_class()
    loop.apply(own | {"metadata": own["metadata"] | {"finalizers": ["karpenter.k8s.aws/termination"]}})
    owners = {each["metadata"]["name"]: each for each in loop.apply(*pools)}
    theirs = [claim for claim in loop.box.state().claims if claim.pool in owners]
    for claim in theirs:
        name = f"{claim.pool}-{claim.instance_id[-5:]}"
        metadata = {"name": name, "labels": {POOL: claim.pool}, **_owned_by(owners[claim.pool])}
        (node_claim,) = loop.apply(
            {
                "apiVersion": "karpenter.sh/v1",
                "kind": "NodeClaim",
                "metadata": metadata,
                "spec": {"nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}},
                "status": {"providerID": loop.node(claim.node)["spec"]["providerID"], "nodeName": claim.node},
            }
        )
        notes = {"annotations": {"joiner.dev/fingerprint": None}}
        loop.kube.patch(f"/api/v1/nodes/{claim.node}", {"metadata": _owned_by(node_claim) | notes})
        ours = [{"Key": key} for key in tags_of(loop, claim.instance_id) if key.startswith("joiner.dev/")]
        loop.box.aws.call("ec2", "delete_tags", Resources=[claim.instance_id], Tags=ours)
        tags = {POOL: claim.pool, "karpenter.sh/nodeclaim": name, "karpenter.k8s.aws/ec2nodeclass": "default"}
        pairs = [{"Key": key, "Value": value} for key, value in (tags | {"eks:eks-cluster-name": "test"}).items()]
        loop.box.aws.call("ec2", "create_tags", Resources=[claim.instance_id], Tags=pairs)
    loop.box.table.write(delete=theirs)
    loop.box.bus.take()
    loop.lambdas.output.clear()
    return theirs


def await_garbage_collector(loop):
    """Waits until Kubernetes' garbage collector knows the new kinds, which it looks for only twice a minute.

    Until then, deleting an owner would prove nothing.
    """
    (owner,) = loop.apply({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": {"name": "probe"}})
    metadata = {"name": "probe", "ownerReferences": _owned_by(owner)["ownerReferences"]}
    (probe,) = loop.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
    loop.kube.call("DELETE", path_of(owner))
    loop.wait(lambda: _is_gone(loop, path_of(probe)))


def tags_of(loop, instance_id):
    found = loop.box.aws.call("ec2", "describe_instances", InstanceIds=[instance_id])["Reservations"][0]["Instances"][0]
    return {each["Key"]: each["Value"] for each in found["Tags"]}


def _owned_by(owner):
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "blockOwnerDeletion": True}
    reference |= {name: owner["metadata"][name] for name in ("name", "uid")}
    return {"ownerReferences": [reference], "finalizers": [FINALIZER]}


def _is_gone(loop, path):
    try:
        loop.kube.get(path)
    except KubeError:
        return True
    return False
