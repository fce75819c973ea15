"""Reads DRA's objects, PodGroups and ProvisioningRequests from files."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from joiner.kube import pod_groups, provisioning_requests, resource_claims, wire
from joiner.manifests.findings import Findings, did_you_mean
from joiner.manifests.object_decoding import Wire, decode_object
from joiner.manifests.tree import Map
from joiner.model.ec2.dra_devices import DEFAULT_CLASSES
from joiner.model.k8s.devices import DeviceObjects
from joiner.model.k8s.gangs import AUTOSCALING, Gang
from joiner.model.provisioning_requests import ProvisioningRequest

_DEVICE_KINDS = ("DeviceClass", "ResourceClaim", "ResourceClaimTemplate", "ResourceSlice")
KINDS = (  # with their API groups
    *((resource_claims.GROUP, kind) for kind in _DEVICE_KINDS),
    *((api_group, "PodGroup") for api_group in pod_groups.API_GROUPS),
    (AUTOSCALING, "ProvisioningRequest"),
)


class BatchObjects(NamedTuple):
    """What was read."""

    devices: DeviceObjects = DeviceObjects()
    pod_groups: tuple[Gang, ...] = ()
    requests: tuple[provisioning_requests.ProvisioningRequest, ...] = ()
    pod_templates: Mapping[str, wire.Pod] = {}  # of the PodTemplates, by "namespace/name"

    def requests_at(self, now: float) -> list[ProvisioningRequest]:
        """Returns the requests with their pods. One that has no creationTimestamp is taken to be made now."""
        return provisioning_requests.requests_of(
            self.requests, lambda namespace, name: self.pod_templates.get(f"{namespace}/{name}"), now
        )


def read(documents: Sequence[Map], pod_templates: Mapping[str, wire.Pod], findings: Findings) -> BatchObjects:
    """Returns the objects of KINDS. The DeviceClasses that the two drivers install need not be in the input."""

    def decode_all(kind: str, schema: type[Wire], api_group: str) -> list[Wire]:
        own = (each for each in documents if each["kind"] == kind and each["apiVersion"].startswith(f"{api_group}/"))
        return [source for document in own if (source := decode_object(document, schema, findings))]

    devices = resource_claims.objects_of(
        decode_all("DeviceClass", resource_claims.DeviceClass, resource_claims.GROUP),
        decode_all("ResourceClaim", resource_claims.ResourceClaim, resource_claims.GROUP),
        decode_all("ResourceClaimTemplate", resource_claims.ResourceClaimTemplate, resource_claims.GROUP),
        decode_all("ResourceSlice", resource_claims.ResourceSlice, resource_claims.GROUP),
    )
    gangs = [
        pod_groups.gang_of(api_group, source)
        for api_group in pod_groups.API_GROUPS
        for source in decode_all("PodGroup", pod_groups.PodGroup, api_group)
    ]
    requests = decode_all("ProvisioningRequest", provisioning_requests.ProvisioningRequest, AUTOSCALING)
    for document in documents:
        if document["kind"] == "ProvisioningRequest":
            _check_request(document.at("spec"), findings)
    devices = replace(devices, classes=DEFAULT_CLASSES | devices.classes)
    return BatchObjects(devices, tuple(gangs), tuple(requests), pod_templates)


def _check_request(spec: Map, findings: Findings) -> None:
    """Warns of a class that Joiner does not serve, and of a misspelt parameter."""
    parameters = spec.at("parameters")
    for key in parameters.keys() - set(provisioning_requests.PARAMETERS):
        if fix := did_you_mean(key, provisioning_requests.PARAMETERS):
            findings.warning(parameters.place_of(key), f"Joiner ignores this parameter{fix}")
    name = spec.text("provisioningClassName")
    if name and name not in provisioning_requests.CLASSES:
        fix = did_you_mean(name, provisioning_requests.CLASSES) or f"; use {' or '.join(provisioning_requests.CLASSES)}"
        findings.warning(spec.place_of("provisioningClassName"), f"Joiner leaves requests of this class alone{fix}")
