"""What changes an offering's price for the planner: NodeOverlays, and commitments such as Reserved Instances."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct, field

from joiner.model.ec2.catalog import ON_DEMAND, Catalog, Offering
from joiner.model.k8s.quantities import CPU, HOURLY_COST, MICRODOLLARS, NODES, Resources
from joiner.model.k8s.requirements import Term

UNBOUNDED = 2**60  # the amount of a commitment that is a discount with no limit
MIN_PRICE_SHARE = 1e-6  # an effective price is at least this share of the list price, so free offerings keep an order


class Overlay(Struct, frozen=True, omit_defaults=True):
    """A Karpenter NodeOverlay, which changes the price or adds to the capacity of the offerings that it matches."""

    name: str
    requirements: Term = ()
    factor: float | None = None  # multiplies the price; None if the overlay leaves prices alone
    surcharge: float = 0  # is then added, in dollars an hour
    capacity: Resources = {}  # extended resources to add
    weight: int = 0

    @property
    def precedence(self) -> tuple[int, str]:
        """A sort key. As in Karpenter, the highest weight wins, and then the last name."""
        return self.weight, self.name

    def applied_to(self, price: float) -> float:
        """Returns the price as the overlay adjusts it."""
        if self.factor is None:
            return price
        return max(price * self.factor + self.surcharge, price * MIN_PRICE_SHARE)


class Commitment(Struct, frozen=True, omit_defaults=True):
    """A discount on some on-demand capacity: Reserved Instances, a Savings Plan, or a discount with no limit."""

    name: str
    type_or_family: str = field(name="covered")  # the instance type or instance family that it applies to
    discount: float  # as a share of the on-demand price
    unit: str = NODES  # of `amount`: NODES, CPU, or HOURLY_COST at the discounted price
    amount: int = UNBOUNDED
    zone: str = ""  # empty for a regional commitment
    expires_at: float | None = None

    def covers(self, offering: Offering) -> bool:
        """Whether the commitment applies to the offering, regardless of how much of it is left."""
        family, _, _ = offering.instance_type.partition(".")
        return (
            offering.capacity_type == ON_DEMAND
            and self.type_or_family in (offering.instance_type, family)
            and self.zone in ("", offering.zone)
        )

    def usage_of(self, offering: Offering, catalog: Catalog) -> int:
        """Returns how much of the commitment's amount one node of this offering uses."""
        if self.unit == HOURLY_COST:
            return max(round(offering.price * (1 - self.discount) * MICRODOLLARS), 1)
        instance_type = catalog.types.get(offering.instance_type)
        if instance_type and self.unit == CPU:
            return instance_type.vcpu * 1000
        return 1


class Coverage(NamedTuple):
    """What the commitments save on a set of nodes, and how much of each is unused."""

    discount: float  # in dollars an hour
    unused: dict[str, int]  # the unused amount of each commitment, by name


def coverage(commitments: Sequence[Commitment], offerings: Iterable[Offering], catalog: Catalog) -> Coverage:
    """Applies the commitments to the offerings of the running nodes, as AWS bills them.

    Each commitment in turn goes to whatever is not yet covered, the most expensive node first, and can cover part of a
    node.
    """
    if not commitments:
        return Coverage(0.0, {})
    running = sorted(offerings, key=lambda offering: (-offering.price, offering.instance_type, offering.zone))
    uncovered_shares = [1.0] * len(running)
    discount = 0.0
    unused = {}
    for commitment in commitments:
        remaining = float(commitment.amount)
        for index, offering in enumerate(running):
            if remaining > 0 and uncovered_shares[index] and commitment.covers(offering):
                usage = commitment.usage_of(offering, catalog)
                share = min(uncovered_shares[index], remaining / usage)
                uncovered_shares[index] -= share
                remaining -= share * usage
                discount += share * offering.price * commitment.discount
        unused[commitment.name] = max(round(remaining), 0)
    return Coverage(discount, unused)
