"""Detects a running Karpenter controller, by its Deployment, its pods or its leader-election Lease."""

import contextlib
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from joiner.kube import addons, karpenter
from joiner.kube.transport import Transport
from joiner.model.clock import Clock

_LEASES = "/apis/coordination.k8s.io/v1/leases?fieldSelector=metadata.name%3Dkarpenter-leader-election"
_PODS = "/api/v1/pods?labelSelector=app.kubernetes.io%2Fname%3Dkarpenter"
_LEASE_SECONDS = 30  # twice the duration of Karpenter's Lease
_WAIT_SECONDS = 90  # for a pod's grace period, and then the Lease
_POLL_SECONDS = 2


class Sign(NamedTuple):
    """How Karpenter is known to be running."""

    message: str  # says what to do, too
    may_pass: bool  # whether a Karpenter that has just been stopped leaves this sign for a while


def wait_until_stopped(transport: Transport, clock: Clock, say: Callable[[str], None]) -> None:
    """Waits for the pods and the Lease of a Karpenter that has just been stopped. Returns at once if it is not."""
    give_up_at = clock.now() + _WAIT_SECONDS
    has_said = False
    while (sign := sign_of_karpenter(transport, clock.now())) and sign.may_pass and clock.now() < give_up_at:
        if not has_said:
            say(f"Waiting up to {_WAIT_SECONDS} s for Karpenter's pods to stop, and for its lease to run out")
            has_said = True
        clock.sleep(_POLL_SECONDS)


def sign_of_karpenter(transport: Transport, now: float) -> Sign | None:
    """Returns how Karpenter is known to be running, or None if it is stopped."""

    def list_items(path: str) -> list[karpenter.Object]:
        return list((karpenter.get(transport, path) or {}).get("items", ()))

    for deployment in filter(addons.is_karpenter, list_items("/apis/apps/v1/deployments")):
        name = deployment["metadata"]["name"]
        namespace = deployment["metadata"]["namespace"]
        if deployment["spec"]["replicas"]:
            command = f"kubectl -n {namespace} scale deployment {name} --replicas 0"
            return Sign(f"it is running; stop it with: {command}", may_pass=False)
        if deployment["status"].get("replicas"):
            return Sign(f"the pods of Deployment {namespace}/{name} have not stopped yet", may_pass=True)
    for pod in list_items(_PODS):
        if pod["status"]["phase"] not in ("Succeeded", "Failed"):
            key = f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
            return Sign(f"its pod {key} has not stopped yet", may_pass=True)
    # The Lease also reveals a controller that runs outside the cluster.
    for lease in list_items(_LEASES):
        with contextlib.suppress(KeyError):
            spec = lease["spec"]
            if spec["holderIdentity"] and now < datetime.fromisoformat(spec["renewTime"]).timestamp() + _LEASE_SECONDS:
                return Sign(f"{spec['holderIdentity']} has just renewed its lease; stop that", may_pass=True)
    return None
