"""What each of CreateFleet's error codes says to stay away from."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from joiner.model.ec2.catalog import SPOT, Catalog, Offering
from joiner.model.ec2.create_fleet import THROTTLED, VCPU_QUOTA_ERRORS, FleetError, FleetResponse, Override
from joiner.model.records import backoffs
from joiner.model.records.backoffs import BackOffKey

_POOL_PAUSE_SECONDS = 60
_NO_CAPACITY = ("InsufficientInstanceCapacity", "InsufficientCapacity", "UnfulfillableCapacity", "Unsupported")
TEMPLATE_GONE = ("InvalidLaunchTemplateName.NotFoundException", "InvalidLaunchTemplateId.NotFound")
# Nothing is wrong with the pool or with the offerings, and a new request will do.
_PASSING = (*TEMPLATE_GONE, *THROTTLED, "IdempotentParameterMismatch", "IdempotentInstanceTerminated")


class NewBackOff(NamedTuple):
    """A back-off that is still to be stored, and so has a length in place of an end time."""

    keys: tuple[BackOffKey, ...]
    reason: str
    seconds: float


class LaunchScope(NamedTuple):
    """Where one request was buying."""

    catalog: Catalog
    pool: str
    capacity_type: str
    reservation: str

    def offering(self, chosen: Override) -> Offering:
        where = chosen.instance_type, chosen.zone, self.capacity_type
        return Offering(*where, self.catalog.price(*where) or 0, self.reservation)


def pool_pause(pool: str, cause: str) -> NewBackOff:
    return NewBackOff((backoffs.pool_key(pool),), f"its last launch failed: {cause[:300]}", _POOL_PAUSE_SECONDS)


def backoffs_for(answer: FleetResponse, market: LaunchScope, is_short: bool) -> Iterator[NewBackOff]:
    """So that the next plan does not make the same request. A call that was filled can still name what has run out."""
    refusals, faults = answer.refusals, list[FleetError]()
    for code in dict.fromkeys(each.code for each in refusals):
        own = [each for each in refusals if each.code == code]
        if keys := _scarce(code, [override for each in own for override in each.overrides], market):
            yield NewBackOff(tuple(sorted(keys)), code, backoffs.SHORTAGE_SECONDS)
        elif code not in _PASSING:
            faults += own
    at_fault = {override for each in faults for override in each.overrides}
    if faults and len(at_fault) < len(answer.asked):  # such as a type that lacks something that the class asks for
        yield NewBackOff(
            tuple(sorted(_offerings(at_fault, market))), faults[0].message[:300], backoffs.SHORTAGE_SECONDS
        )
    elif is_short and (faults or not refusals):
        yield pool_pause(market.pool, faults[0].message if faults else "EC2 launched nothing and gave no reason")


def _scarce(code: str, overrides: list[Override], market: LaunchScope) -> set[BackOffKey]:
    if code == "InsufficientFreeAddressesInSubnet":
        return {backoffs.subnet_key(each.subnet) for each in overrides}
    if code == "AuthFailure.ServiceLinkedRoleCreationNotPermitted":
        return {backoffs.capacity_type_key(SPOT)}
    if code in VCPU_QUOTA_ERRORS and not market.reservation:
        kinds = filter(None, (market.catalog.types.get(each.instance_type) for each in overrides))
        return {backoffs.quota_key(kind.name, market.capacity_type, kind.vcpu) for kind in kinds}
    if code in (*_NO_CAPACITY, *VCPU_QUOTA_ERRORS, "MaxFleetCountExceeded", "ReservationCapacityExceeded"):
        return _offerings(overrides, market)
    return set()


def _offerings(overrides: Iterable[Override], market: LaunchScope) -> set[BackOffKey]:
    if market.reservation:
        return {backoffs.reservation_key(market.reservation)}
    return {backoffs.offering_key(each.instance_type, each.zone, market.capacity_type) for each in overrides}
