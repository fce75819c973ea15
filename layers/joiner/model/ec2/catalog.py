"""A region's instance types and prices."""

import re

from msgspec import Struct

from joiner.model.k8s import labels
from joiner.model.k8s.quantities import EFA, Resources

SPOT = "spot"
ON_DEMAND = "on-demand"
RESERVED = "reserved"
_RESERVED_SHARE = 1e-7  # a reservation is paid for whether it is used or not

_FAMILY = re.compile(r"([a-z]+)(?:-[0-9]+tb)?([0-9]+)")


class InstanceType(Struct, frozen=True, omit_defaults=True):
    name: str
    arch: str
    vcpu: int
    memory_mib: int
    max_enis: int  # on the default network card
    ipv4_per_eni: int
    zones: tuple[str, ...] = ()
    capacity_types: tuple[str, ...] = (SPOT, ON_DEMAND)
    devices: Resources = {}  # GPUs and the like, by extended resource name
    attributes: dict[str, str] = {}  # further karpenter.k8s.aws/instance-* labels, without that prefix
    local_disk_gb: int = 0
    network_cards: int = 1
    placement_strategies: tuple[str, ...] = ("cluster", "partition", "spread")
    nested_virtualization: bool = False
    enclaves: bool = False
    ebs_attachments: int = 26  # that are left once the node has its first two network interfaces

    @property
    def is_metal(self) -> bool:
        return "metal" in self.name

    @property
    def is_accelerated_or_metal(self) -> bool:
        """Scarce or slow to boot, so bought only for pods that nothing else holds."""
        return self.is_metal or "gpu-count" in self.attributes or any(name != EFA for name in self.devices)

    def labels(self) -> dict[str, str]:
        family, _, size = self.name.partition(".")
        attributes = self.attributes | {
            "family": family,
            "size": size,
            "cpu": str(self.vcpu),
            "memory": str(self.memory_mib),
            "capability-flex": str("-flex" in family).lower(),
        }
        if match := _FAMILY.match(family):
            attributes |= {"category": match[1], "generation": match[2]}
        own = {labels.INSTANCE + name: value for name, value in attributes.items()}
        own[labels.NITRO_SANDBOX] = str(self.enclaves).lower()
        return labels.with_synonyms(own | {labels.INSTANCE_TYPE: self.name, labels.ARCH: self.arch})


class Offering(Struct, frozen=True, gc=False, omit_defaults=True):
    instance_type: str
    zone: str
    capacity_type: str
    price: float  # dollars an hour
    reservation: str = ""
    effective: float | None = None  # in a plan, where an overlay or a commitment changes what it is taken to cost
    commitment: str = ""

    @property
    def cost(self) -> float:
        return self.price if self.effective is None else self.effective


class Catalog(Struct, frozen=True):
    types: dict[str, InstanceType]
    on_demand: dict[str, float] = {}  # empty until the Pricing API has answered once
    spot: dict[str, dict[str, float]] = {}  # by type, then zone; empty where no spot price is known
    fetched_at: dict[str, float] = {}  # by part: "types", "on_demand", "spot"
    format: int = 1

    @property
    def illustrative(self) -> bool:
        return not self.on_demand

    def price(self, instance_type: str, zone: str, capacity_type: str) -> float | None:
        """None where EC2 has no such offering, or none with a price."""
        kind = self.types.get(instance_type)
        if kind and capacity_type == RESERVED:
            return (self.on_demand.get(instance_type) or formula_price(kind)) * _RESERVED_SHARE
        if kind is None or zone not in kind.zones or capacity_type not in kind.capacity_types:
            return None
        if capacity_type == SPOT and self.spot:
            return self.spot.get(instance_type, {}).get(zone)
        if self.illustrative:
            return formula_price(kind, capacity_type)
        return self.on_demand.get(instance_type)  # for spot, this is the most that it can cost


def formula_price(kind: InstanceType, capacity_type: str = ON_DEMAND) -> float:
    """A stand-in that ranks types about as AWS's list prices do."""
    price = 0.035 * kind.vcpu + 0.0035 * kind.memory_mib / 1024 + 0.00008 * kind.local_disk_gb
    if kind.arch == "arm64":
        price *= 0.8
    price += 0.6 * sum(count for name, count in kind.devices.items() if name.endswith(("/gpu", "/neuron", "/gaudi")))
    return round(price * (0.4 if capacity_type == SPOT else 1), 6)
