"""Whether a Karpenter controller is running, by any sign of one."""

import contextlib
from datetime import datetime

from joiner.kube import karpenter
from joiner.kube.transport import Transport

_LEASES = "/apis/coordination.k8s.io/v1/leases?fieldSelector=metadata.name%3Dkarpenter-leader-election"
_PODS = "/api/v1/pods?labelSelector=app.kubernetes.io%2Fname%3Dkarpenter"
_LEASE_SECONDS = 30  # twice its term


def running_karpenter(transport: Transport, now: float) -> str | None:
    """In words, with what to do."""

    def items(path: str) -> list[karpenter.Object]:
        return list((karpenter.get(transport, path) or {}).get("items", ()))

    for each in items("/apis/apps/v1/deployments"):
        name, namespace = each["metadata"]["name"], each["metadata"]["namespace"]
        if _is_controller(each) and each["spec"]["replicas"]:
            return f"it is running; stop it with: kubectl -n {namespace} scale deployment {name} --replicas 0"
        if _is_controller(each) and each["status"].get("replicas"):
            return f"the pods of Deployment {namespace}/{name} have not stopped yet; try again in a moment"
    for each in (each for each in items(_PODS) if each["status"]["phase"] not in ("Succeeded", "Failed")):
        return f"its pod {each['metadata']['namespace']}/{each['metadata']['name']} has not stopped yet"
    for each in items(_LEASES):  # which also gives away one that runs outside the cluster
        with contextlib.suppress(KeyError):
            spec = each["spec"]
            if spec["holderIdentity"] and now < datetime.fromisoformat(spec["renewTime"]).timestamp() + _LEASE_SECONDS:
                return f"{spec['holderIdentity']} has just renewed its lease; stop that, and wait {_LEASE_SECONDS} s"
    return None


def _is_controller(deployment: karpenter.Object) -> bool:
    template = deployment["spec"]["template"]
    repositories = [each["image"].partition("@")[0] for each in template["spec"]["containers"]]
    return (
        deployment["metadata"]["name"] == "karpenter"
        or karpenter.at(template, "metadata", "labels", "app.kubernetes.io/name") == "karpenter"
        or any("karpenter/controller" in each for each in repositories)
    )
