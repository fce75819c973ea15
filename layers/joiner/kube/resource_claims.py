"""Reading resource.k8s.io/v1: DeviceClasses, ResourceClaims, ResourceClaimTemplates and ResourceSlices."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from http import HTTPStatus

from joiner.kube import wire
from joiner.kube.api import KubeApi
from joiner.kube.transport import KubeError
from joiner.model.k8s import devices
from joiner.model.k8s.devices import IDENTITY_ATTRIBUTES, DeviceObjects, DeviceRequest, PublishedDevice

GROUP = "resource.k8s.io"
_ALLOCATION_MODES = ("ExactCount", "All")
_MAX_DEVICES = 32  # that Kubernetes allocates to one claim


class _Cel(wire.Wire, frozen=True):
    expression: str


class _Selector(wire.Wire, frozen=True):
    cel: _Cel


class _ClassSpec(wire.Wire, frozen=True):
    selectors: tuple[_Selector, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(wire.Wire, frozen=True):
    metadata: wire.Metadata
    spec: _ClassSpec = _ClassSpec()


class _ExactRequest(wire.Wire, frozen=True):
    """An ExactDeviceRequest, or one of firstAvailable's subrequests."""

    device_class_name: str
    name: str = ""
    selectors: tuple[_Selector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: wire.Count = 1
    admin_access: bool = False
    capacity: wire.Wire | None = None


class _Request(wire.Wire, frozen=True):
    name: str
    exactly: _ExactRequest | None = None
    first_available: tuple[_ExactRequest, ...] = ()


class _Constraint(wire.Wire, frozen=True):
    match_attribute: str = ""


class _DeviceClaim(wire.Wire, frozen=True):
    requests: tuple[_Request, ...] = ()
    constraints: tuple[_Constraint, ...] = ()


class _ClaimSpec(wire.Wire, frozen=True):
    devices: _DeviceClaim = _DeviceClaim()


class _Result(wire.Wire, frozen=True):
    """One device of an allocation."""

    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False


class _AllocatedDevices(wire.Wire, frozen=True):
    results: tuple[_Result, ...] = ()


class _Allocation(wire.Wire, frozen=True):
    devices: _AllocatedDevices = _AllocatedDevices()


class _ClaimStatus(wire.Wire, frozen=True):
    allocation: _Allocation = _Allocation()


class ResourceClaim(wire.Wire, frozen=True):
    metadata: wire.Metadata
    spec: _ClaimSpec
    status: _ClaimStatus = _ClaimStatus()


class _TemplateSpec(wire.Wire, frozen=True):
    spec: _ClaimSpec


class ResourceClaimTemplate(wire.Wire, frozen=True):
    metadata: wire.Metadata
    spec: _TemplateSpec


class _Attribute(wire.Wire, frozen=True, rename={"integer": "int", "boolean": "bool"}):
    integer: int | None = None
    boolean: bool | None = None
    string: str | None = None
    version: str | None = None


class _Capacity(wire.Wire, frozen=True):
    value: str | int


class _DeviceTaint(wire.Wire, frozen=True):
    effect: str = ""


class _Device(wire.Wire, frozen=True):
    name: str
    attributes: dict[str, _Attribute] = {}
    capacity: dict[str, _Capacity] = {}
    taints: tuple[_DeviceTaint, ...] = ()
    consumes_counters: tuple[wire.Wire, ...] = ()
    allow_multiple_allocations: bool = False


class _Pool(wire.Wire, frozen=True):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class _SliceSpec(wire.Wire, frozen=True):
    driver: str
    pool: _Pool
    node_name: str = ""
    devices: tuple[_Device, ...] = ()


class ResourceSlice(wire.Wire, frozen=True):
    metadata: wire.Metadata
    spec: _SliceSpec


def read(kube: KubeApi) -> DeviceObjects:
    """Lists the four kinds. If that fails, only the pods that have claims are affected, and they are told why."""
    root = f"/apis/{GROUP}/v1"
    try:
        return objects_of(
            kube.items(f"{root}/deviceclasses", DeviceClass),
            kube.items(f"{root}/resourceclaims", ResourceClaim),
            kube.items(f"{root}/resourceclaimtemplates", ResourceClaimTemplate),
            kube.items(f"{root}/resourceslices", ResourceSlice),
        )
    except KubeError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return DeviceObjects(problem=f"the cluster does not serve {GROUP}/v1, which came with Kubernetes 1.34")
        if error.status == HTTPStatus.FORBIDDEN:
            return DeviceObjects(problem=f"listing the objects in {GROUP} is forbidden; joiner rbac prints the role")
        raise


def objects_of(
    classes: Sequence[DeviceClass],
    claims: Iterable[ResourceClaim],
    templates: Iterable[ResourceClaimTemplate],
    slices: Iterable[ResourceSlice],
) -> DeviceObjects:
    """Converts the objects to the model's types."""
    return DeviceObjects(
        classes={source.metadata.name: _expressions(source.spec.selectors) for source in classes},
        claims={
            source.metadata.key: _claim(f"ResourceClaim {source.metadata.key}", "spec", source.spec, source.status)
            for source in claims
        },
        templates={
            source.metadata.key: _claim(
                f"ResourceClaimTemplate {source.metadata.key}", "spec.spec", source.spec.spec, _ClaimStatus()
            )
            for source in templates
        },
        devices=tuple(_published(spec, device) for spec in _complete_pools(slices) for device in spec.devices),
        extended_resources=tuple(filter(None, (source.spec.extended_resource_name for source in classes))),
    )


def _expressions(selectors: Iterable[_Selector]) -> tuple[str, ...]:
    return tuple(selector.cel.expression for selector in selectors)


def _claim(source: str, root: str, spec: _ClaimSpec, status: _ClaimStatus) -> devices.ResourceClaim:
    """Converts a claim. `root` is the path of its spec in the object."""
    requests = []
    unsupported = []
    for index, request in enumerate(spec.devices.requests):
        path = f"{root}.devices.requests[{index}]"
        written = {f"{path}.firstAvailable[{rank}]": each for rank, each in enumerate(request.first_available)}
        if request.exactly:
            written = {f"{path}.exactly": request.exactly}
        elif not written:
            unsupported.append(f"{path} without exactly or firstAvailable, as in {GROUP}/v1beta1,")
        requests.append(tuple(_request(request.name, own_path, each) for own_path, each in written.items()))
        unsupported += [f"{own_path}.{name}" for own_path, each in written.items() for name in _unsupported_in(each)]
    if sum(min((each.count or 1 for each in alternatives), default=0) for alternatives in requests) > _MAX_DEVICES:
        unsupported.append(f"the counts, of over {_MAX_DEVICES} devices in all, in {root}.devices.requests")
    for index, constraint in enumerate(spec.devices.constraints):
        name = "matchAttribute" if constraint.match_attribute else "distinctAttribute"
        unsupported.append(f"{root}.devices.constraints[{index}].{name}")
    results = [result for result in status.allocation.devices.results if not result.admin_access]
    return devices.ResourceClaim(
        source,
        tuple(requests),
        unsupported[0] if unsupported else "",
        allocated_devices=tuple(f"{result.driver}/{result.pool}/{result.device}" for result in results),
        allocated_requests=tuple(result.request for result in results),
    )


def _request(request_name: str, path: str, source: _ExactRequest) -> DeviceRequest:
    name = f"{request_name}/{source.name}" if source.name else request_name
    count = None if source.allocation_mode == "All" else max(source.count, 1)
    return DeviceRequest(name, path, source.device_class_name, _expressions(source.selectors), count)


def _unsupported_in(request: _ExactRequest) -> Iterator[str]:
    if request.admin_access:
        yield "adminAccess"
    if request.capacity is not None:
        yield "capacity"
    if request.allocation_mode not in _ALLOCATION_MODES:
        yield "allocationMode"


def _complete_pools(slices: Iterable[ResourceSlice]) -> Iterator[_SliceSpec]:
    """Yields the slices of each pool's newest generation, if the driver has published all of them."""
    by_pool: dict[tuple[str, str], list[_SliceSpec]] = defaultdict(list)
    for source in slices:
        by_pool[source.spec.driver, source.spec.pool.name].append(source.spec)
    for specs in by_pool.values():
        generation = max(spec.pool.generation for spec in specs)
        newest = [spec for spec in specs if spec.pool.generation == generation]
        if len(newest) >= newest[0].pool.resource_slice_count:
            yield from newest


def _published(spec: _SliceSpec, source: _Device) -> PublishedDevice:
    def qualified(name: str) -> str:
        return name if "/" in name else f"{spec.driver}/{name}"

    attributes: dict[str, str | int | bool] = {}
    versions = {}
    for name, attribute in source.attributes.items():
        if name.rpartition("/")[2] in IDENTITY_ATTRIBUTES:
            continue
        if attribute.version is not None:
            versions[qualified(name)] = attribute.version
        for value in (attribute.integer, attribute.boolean, attribute.string):
            if value is not None:
                attributes[qualified(name)] = value
    device = devices.Device(
        spec.driver,
        tuple(sorted(attributes.items())),
        tuple(sorted(versions.items())),
        tuple(sorted((qualified(name), str(capacity.value)) for name, capacity in source.capacity.items())),
        _unsupported_field(spec, source),
    )
    is_tainted = any(taint.effect in ("NoSchedule", "NoExecute") for taint in source.taints)
    return PublishedDevice(f"{spec.driver}/{spec.pool.name}/{source.name}", spec.node_name, device, is_tainted)


def _unsupported_field(spec: _SliceSpec, device: _Device) -> str:
    if not spec.node_name:
        return "no spec.nodeName"
    if device.consumes_counters:
        return "spec.devices[].consumesCounters"
    return "spec.devices[].allowMultipleAllocations" if device.allow_multiple_allocations else ""
