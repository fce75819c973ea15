"""Dynamic resource allocation (DRA): DeviceClasses, ResourceClaims, and the devices in ResourceSlices."""

from typing import NamedTuple

from msgspec import Struct

# Attributes that name one device. They are dropped, so that all the devices of one model are equal.
IDENTITY_ATTRIBUTES = frozenset(
    {"uuid", "parentUUID", "pciBusID", "pcieBusID", "pciAddress", "mac", "ipv4", "ipv6", "ifName", "rdmaDevice"}
)


class Device(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """A device as a CEL selector sees it. Each name has its domain, as in "gpu.nvidia.com/memory"."""

    driver: str
    attributes: tuple[tuple[str, str | int | bool], ...] = ()
    versions: tuple[tuple[str, str], ...] = ()  # the attributes that are semantic versions
    capacity: tuple[tuple[str, str], ...] = ()  # as quantities
    unsupported: str = ""  # a field of its ResourceSlice that Joiner does not model


class PublishedDevice(NamedTuple):
    """A device in a ResourceSlice."""

    id: str  # "driver/pool/name", by which an allocation refers to it
    node: str  # empty if it is not attached to one node
    device: Device
    is_tainted: bool


class DeviceRequest(Struct, frozen=True):
    """A request for devices in a ResourceClaim, or one of a request's firstAvailable alternatives."""

    name: str  # as an allocation gives it: "request", or "request/alternative"
    path: str  # of its field, such as spec.devices.requests[0].exactly
    device_class: str
    selectors: tuple[str, ...]  # CEL expressions
    count: int | None  # None means allocationMode: All


class ResourceClaim(Struct, frozen=True):
    """A ResourceClaim, or the claim that a ResourceClaimTemplate makes."""

    source: str  # such as "ResourceClaimTemplate default/gpu"
    requests: tuple[tuple[DeviceRequest, ...], ...]  # each request's alternatives, the most preferred first
    unsupported: str = ""  # a field that Joiner does not model
    allocated_devices: tuple[str, ...] = ()  # their ids
    allocated_requests: tuple[str, ...] = ()  # the names of the requests that those were allocated for


class DeviceObjects(Struct, frozen=True):
    """The cluster's objects in resource.k8s.io. Claims and templates are keyed by "namespace/name"."""

    classes: dict[str, tuple[str, ...]] = {}  # the CEL expressions of each DeviceClass
    claims: dict[str, ResourceClaim] = {}
    templates: dict[str, ResourceClaim] = {}
    devices: tuple[PublishedDevice, ...] = ()
    extended_resources: tuple[str, ...] = ()  # those that some DeviceClass serves, by its extendedResourceName
    problem: str = ""  # why the objects could not be listed
