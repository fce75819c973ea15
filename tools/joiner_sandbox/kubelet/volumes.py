"""Stands in for the EBS CSI driver: reports each node's attach limit, and provisions volumes for the scheduler."""

from joiner_sandbox.kube_client import KubeClient, Object

DRIVER = "ebs.csi.aws.com"
_ZONE = "topology.kubernetes.io/zone"


def csi_node(name: str, limit: int) -> Object:
    driver = {"name": DRIVER, "nodeID": name, "allocatable": {"count": limit}}
    return {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "CSINode",
        "metadata": {"name": name},
        "spec": {"drivers": [driver]},
    }


def volume(name: str, claim: Object, *zones: str) -> Object:
    """A PersistentVolume that is bound to the PersistentVolumeClaim, and usable in any of the zones."""
    terms = [{"matchExpressions": [{"key": _ZONE, "operator": "In", "values": [zone]}]} for zone in zones]
    reference = {"namespace": "default"} | {
        k: v for k, v in claim["metadata"].items() if k in ("name", "namespace", "uid")
    }
    spec = {
        "capacity": claim["spec"]["resources"]["requests"],
        "accessModes": claim["spec"]["accessModes"],
        "storageClassName": claim["spec"].get("storageClassName", ""),
        "csi": {"driver": DRIVER, "volumeHandle": name},
        "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
        "claimRef": reference,
    }
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}


def provision(kube: KubeClient) -> None:
    for claim in kube.items("/api/v1/persistentvolumeclaims"):
        selected = claim["metadata"].get("annotations", {}).get("volume.kubernetes.io/selected-node")
        if selected and not claim["spec"].get("volumeName"):
            for node in kube.items(f"/api/v1/nodes?fieldSelector=metadata.name%3D{selected}"):
                made = volume(f"pvc-{claim['metadata']['uid']}", claim, node["metadata"]["labels"].get(_ZONE, ""))
                kube.unless_gone("POST", "/api/v1/persistentvolumes", made)
