"""Adding gangs, ProvisioningRequests and DRA devices to a snapshot.

In a cluster that uses none of them, this costs only the discovery of the ProvisioningRequest CRD.
"""

from functools import partial
from http import HTTPStatus

from joiner.kube import pod_groups, provisioning_requests, resource_claims
from joiner.kube.api import KubeApi
from joiner.kube.transport import KubeError
from joiner.model.provisioning_requests import ProvisioningRequest
from joiner.model.snapshot import Snapshot
from joiner.planning.dra import claims
from joiner.planning.gangs import members
from joiner.state.lease import Lease
from joiner.workflows.runtime.runtime import Runtime

_SELECTOR_SECONDS = 5  # for evaluating new CEL selectors. The results are kept, so the next pass goes on from there.
_REPEAT_WARNING_SECONDS = 3600


def with_gangs_and_devices(runtime: Runtime, lease: Lease, snapshot: Snapshot) -> Snapshot:
    """Reads the objects that the snapshot's pods refer to, and the ProvisioningRequests, and resolves them."""
    gangs = pod_groups.read(runtime.transport, members.refs_in(snapshot.pods))
    snapshot = members.with_gangs(snapshot, gangs, _requests(runtime, snapshot.now))
    if not claims.are_in_use(snapshot):
        return snapshot
    objects = resource_claims.read(KubeApi(runtime.transport, on_page=lease.renew_if_due))
    with lease.kept_alive():
        return claims.resolve(snapshot, objects, runtime.deadline_in(_SELECTOR_SECONDS))


def _requests(runtime: Runtime, now: float) -> list[ProvisioningRequest] | None:
    """Returns the ProvisioningRequests: none if Joiner may not read them, and None if they cannot be read just now."""
    try:
        return provisioning_requests.read(runtime.transport, now)
    except KubeError as error:
        warn = partial(runtime.telemetry.warning, "ProvisioningRequests not read", error=str(error))
        runtime.cooldowns.once(("requests", error.status), _REPEAT_WARNING_SECONDS, warn)
        return [] if error.status == HTTPStatus.FORBIDDEN else None
