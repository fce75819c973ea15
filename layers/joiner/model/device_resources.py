"""DRA devices as resources, which is the form in which the planner packs them. planning/dra/ works them out."""

from collections.abc import Iterable

from msgspec import Struct

from joiner.model.ec2.dra_devices import EFA_DRIVER
from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.quantities import DEVICES_PREFIX, EFA, Resources
from joiner.model.records.node_claims import ObservedDevices


class DeviceResources(Struct, frozen=True, omit_defaults=True):
    """How many of the devices that pods select each node has, and each instance type will have."""

    # The free devices and those of the node's pods. A node has a driver's resource once that driver has published.
    by_node: dict[str, Resources] = {}
    published_by_node: dict[str, Resources] = {}  # all that it has, whoever they are allocated to
    by_type: dict[str, Resources] = {}
    by_pool: dict[str, dict[str, Resources]] = {}  # by pool and type, where a pool's nodes differ from `by_type`
    to_remember: tuple[ObservedDevices, ...] | None = None  # for the table; None if no ResourceSlice was listed

    def of_pool(self, pool: str) -> dict[str, Resources]:
        """Returns the devices of the pool's new nodes, by instance type."""
        return self.by_type | self.by_pool.get(pool, {})


def driver_resource(driver: str) -> str:
    """Returns the resource that counts a driver's devices, whichever claim selects them."""
    return DEVICES_PREFIX + driver


def selection_resource(driver: str, device_class: str, digest: str) -> str:
    """Returns the resource that counts the devices which one set of selectors matches."""
    return f"{driver_resource(driver)}/{device_class}/{digest}"


def driver_of(resource: str) -> str | None:
    """Returns the DRA driver whose devices the resource counts, or None if it is any other resource."""
    return resource.removeprefix(DEVICES_PREFIX).partition("/")[0] if resource.startswith(DEVICES_PREFIX) else None


def drivers_of(shapes: Iterable[PodShape]) -> set[str]:
    """Returns the DRA drivers of which pods of these shapes claim devices."""
    return {driver for shape in shapes for resource, _ in shape.request_items if (driver := driver_of(resource))}


def needs_efa(shapes: Iterable[PodShape]) -> bool:
    """Whether a pod of one of these shapes requests or claims an Elastic Fabric Adapter."""
    claimed = driver_resource(EFA_DRIVER)
    return any(resource in (EFA, claimed) for shape in shapes for resource, _ in shape.request_items)
