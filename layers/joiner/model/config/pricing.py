"""What changes a price for the planner: NodeOverlays, and Reserved Instances and discounts."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from joiner.model.ec2.catalog import ON_DEMAND, Catalog, Offering
from joiner.model.k8s.quantities import CPU, HOURLY_COST, MICRODOLLARS, NODES, Resources
from joiner.model.k8s.requirements import Term

UNBOUNDED = 2**60
LEAST_SHARE = 1e-6  # of its list price, so that free offerings still have an order


class Overlay(Struct, frozen=True, omit_defaults=True):
    name: str
    requirements: Term = ()
    factor: float | None = None  # None where it leaves prices alone
    surcharge: float = 0
    capacity: Resources = {}

    def applied_to(self, price: float) -> float:
        return price if self.factor is None else max(price * self.factor + self.surcharge, price * LEAST_SHARE)


class Commitment(Struct, frozen=True, omit_defaults=True):
    name: str
    covered: str  # an instance type, or a family
    discount: float  # as a share of the on-demand price
    unit: str = NODES  # or CPU, or HOURLY_COST at the discounted price
    amount: int = UNBOUNDED
    zone: str = ""
    expires_at: float | None = None

    def covers(self, offering: Offering) -> bool:
        return (
            offering.capacity_type == ON_DEMAND
            and self.covered in (offering.instance_type, offering.instance_type.partition(".")[0])
            and self.zone in ("", offering.zone)
        )

    def use_by(self, offering: Offering, catalog: Catalog) -> int:
        if self.unit == HOURLY_COST:
            return max(round(offering.price * (1 - self.discount) * MICRODOLLARS), 1)
        kind = catalog.types.get(offering.instance_type)
        return kind.vcpu * 1000 if kind and self.unit == CPU else 1


class Coverage(NamedTuple):
    discount: float  # dollars an hour
    left: dict[str, int]  # by commitment


def coverage(commitments: Sequence[Commitment], offerings: Iterable[Offering], catalog: Catalog) -> Coverage:
    """As AWS bills: each commitment in turn goes to whatever runs and is not yet covered, even to part of a node."""
    running = sorted(offerings, key=lambda each: (-each.price, each.instance_type, each.zone)) if commitments else []
    uncovered, discount, left = [1.0] * len(running), 0.0, {}
    for commitment in commitments:
        rest = float(commitment.amount)
        for index, offering in enumerate(running):
            if rest > 0 and uncovered[index] and commitment.covers(offering):
                use = commitment.use_by(offering, catalog)
                share = min(uncovered[index], rest / use)
                uncovered[index], rest = uncovered[index] - share, rest - share * use
                discount += share * offering.price * commitment.discount
        left[commitment.name] = max(round(rest), 0)
    return Coverage(discount, left)
