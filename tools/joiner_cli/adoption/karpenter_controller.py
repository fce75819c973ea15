"""Detects a running Karpenter controller, by its Deployment, its pods or its leader-election Lease."""

import contextlib
from datetime import datetime

from joiner.kube import addons, karpenter
from joiner.kube.transport import Transport

_LEASES = "/apis/coordination.k8s.io/v1/leases?fieldSelector=metadata.name%3Dkarpenter-leader-election"
_PODS = "/api/v1/pods?labelSelector=app.kubernetes.io%2Fname%3Dkarpenter"
_LEASE_SECONDS = 30  # twice the duration of Karpenter's Lease


def sign_of_karpenter(transport: Transport, now: float) -> str | None:
    """Returns a message that says how Karpenter is known to be running and what to do, or None if it is stopped."""

    def list_items(path: str) -> list[karpenter.Object]:
        return list((karpenter.get(transport, path) or {}).get("items", ()))

    for deployment in filter(addons.is_karpenter, list_items("/apis/apps/v1/deployments")):
        name = deployment["metadata"]["name"]
        namespace = deployment["metadata"]["namespace"]
        if deployment["spec"]["replicas"]:
            return f"it is running; stop it with: kubectl -n {namespace} scale deployment {name} --replicas 0"
        if deployment["status"].get("replicas"):
            return f"the pods of Deployment {namespace}/{name} have not stopped yet; try again in a moment"
    for pod in list_items(_PODS):
        if pod["status"]["phase"] not in ("Succeeded", "Failed"):
            return f"its pod {pod['metadata']['namespace']}/{pod['metadata']['name']} has not stopped yet"
    # The Lease also reveals a controller that runs outside the cluster.
    for lease in list_items(_LEASES):
        with contextlib.suppress(KeyError):
            spec = lease["spec"]
            if spec["holderIdentity"] and now < datetime.fromisoformat(spec["renewTime"]).timestamp() + _LEASE_SECONDS:
                return f"{spec['holderIdentity']} has just renewed its lease; stop that, and wait {_LEASE_SECONDS} s"
    return None
