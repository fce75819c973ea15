"""A region's instance types and prices."""

import re

from msgspec import Struct

from joiner.model.k8s import labels
from joiner.model.k8s.quantities import EFA, Resources

# The capacity types, as values of karpenter.sh/capacity-type.
SPOT = "spot"
ON_DEMAND = "on-demand"
RESERVED = "reserved"
# A capacity reservation is paid for whether it is used or not, so it is priced at almost nothing. Using a share of the
# on-demand price, and not zero, keeps reservations in order among themselves.
_RESERVED_SHARE = 1e-7

# The groups are an instance family's category and generation, such as "m" and "7" of m7i.
_FAMILY = re.compile(r"([a-z]+)(?:-[0-9]+tb)?([0-9]+)")
_ACCELERATOR_SUFFIXES = ("/gpu", "/neuron", "/gaudi")  # of extended resource names


class InstanceType(Struct, frozen=True, omit_defaults=True):
    """An EC2 instance type, as DescribeInstanceTypes reports it."""

    name: str
    arch: str  # as a value of kubernetes.io/arch
    vcpu: int
    memory_mib: int
    max_enis: int  # the most network interfaces on the default network card
    ipv4_per_eni: int
    zones: tuple[str, ...] = ()  # the zones that offer it
    capacity_types: tuple[str, ...] = (SPOT, ON_DEMAND)
    devices: Resources = {}  # GPUs and the like, by extended resource name
    attributes: dict[str, str] = {}  # further karpenter.k8s.aws/instance-* labels, without that prefix
    local_disk_gb: int = 0  # the size of its instance store
    network_cards: int = 1
    placement_strategies: tuple[str, ...] = ("cluster", "partition", "spread")  # of placement groups
    nested_virtualization: bool = False
    enclaves: bool = False  # whether it supports Nitro Enclaves
    ebs_attachments: int = 26  # the EBS volumes that it can attach once it has its first two network interfaces
    cards_without_efa: tuple[int, ...] = ()  # for a type with EFA: the indexes of the network cards that take none

    @property
    def efa_cards(self) -> list[int]:
        """The index of the network card of each EFA that the type can have."""
        cards = [card for card in range(self.network_cards) if card not in self.cards_without_efa]
        return cards[: self.devices.get(EFA, 0)]

    @property
    def is_metal(self) -> bool:
        return "metal" in self.name

    @property
    def is_accelerated(self) -> bool:
        """Whether the type has GPUs or other accelerators."""
        return "gpu-count" in self.attributes or any(name != EFA for name in self.devices)

    @property
    def is_accelerated_or_metal(self) -> bool:
        """Whether the type has GPUs or other accelerators, or is bare metal.

        Such types are scarce or slow to boot, so they are launched only for pods that fit no other type.
        """
        return self.is_metal or self.is_accelerated

    def labels(self) -> dict[str, str]:
        """Returns the labels that every node of this type has, as Karpenter would set them."""
        family, _, size = self.name.partition(".")
        attributes = self.attributes | {
            "family": family,
            "size": size,
            "cpu": str(self.vcpu),
            "memory": str(self.memory_mib),
            "capability-flex": str("-flex" in family).lower(),
        }
        if match := _FAMILY.match(family):
            category, generation = match.groups()
            attributes |= {"category": category, "generation": generation}
        type_labels = {labels.INSTANCE_PREFIX + name: value for name, value in attributes.items()}
        type_labels[labels.NITRO_SANDBOX] = str(self.enclaves).lower()
        return labels.with_synonyms(type_labels | {labels.INSTANCE_TYPE: self.name, labels.ARCH: self.arch})


class Offering(Struct, frozen=True, gc=False, omit_defaults=True):
    """One way to launch a node: an instance type in a zone, with a capacity type, at a price."""

    instance_type: str
    zone: str
    capacity_type: str
    price: float  # the list or spot price, in dollars an hour
    reservation: str = ""  # the id of its capacity reservation
    effective: float | None = None  # in a plan, the price after any NodeOverlay, commitment and optimizeFor
    commitment: str = ""  # in a plan, the name of the commitment that covers it

    @property
    def cost(self) -> float:
        """The price that the planner compares offerings by."""
        return self.price if self.effective is None else self.effective


class Catalog(Struct, frozen=True):
    """A region's instance types, with their prices in dollars an hour. It is stored in the bucket."""

    types: dict[str, InstanceType]
    on_demand: dict[str, float] = {}  # prices by instance type; empty until the Pricing API has answered once
    spot: dict[str, dict[str, float]] = {}  # prices by instance type, then zone; empty if no spot price is known
    fetched_at: dict[str, float] = {}  # when each part was last fetched: "types", "on_demand" and "spot"
    format: int = 1

    @property
    def has_formula_prices(self) -> bool:
        """Whether no on-demand price is known yet, so that `formula_price` stands in for them."""
        return not self.on_demand

    def price(self, instance_type: str, zone: str, capacity_type: str) -> float | None:
        """Returns an offering's price, or None if EC2 has no such offering or its price is unknown."""
        details = self.types.get(instance_type)
        if details is None:
            return None
        if capacity_type == RESERVED:
            return (self.on_demand.get(instance_type) or formula_price(details)) * _RESERVED_SHARE
        if zone not in details.zones or capacity_type not in details.capacity_types:
            return None
        if capacity_type == SPOT and self.spot:
            return self.spot.get(instance_type, {}).get(zone)
        if self.has_formula_prices:
            return formula_price(details, capacity_type)
        return self.on_demand.get(instance_type)  # for spot, this is the most that it can cost


def formula_price(instance_type: InstanceType, capacity_type: str = ON_DEMAND) -> float:
    """Returns an estimated price, which ranks instance types about as AWS's list prices do."""
    price = (
        0.035 * instance_type.vcpu + 0.0035 * instance_type.memory_mib / 1024 + 0.00008 * instance_type.local_disk_gb
    )
    if instance_type.arch == "arm64":
        price *= 0.8
    accelerators = sum(count for name, count in instance_type.devices.items() if name.endswith(_ACCELERATOR_SUFFIXES))
    price += 0.6 * accelerators
    if capacity_type == SPOT:
        price *= 0.4
    return round(price, 6)
