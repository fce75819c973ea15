"""CreateFleet's error codes, and the back-off that each calls for, so that the next plan asks for something else."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from joiner.model.ec2.catalog import SPOT, Catalog, Offering
from joiner.model.ec2.create_fleet import THROTTLING_ERRORS, VCPU_QUOTA_ERRORS, FleetError, FleetResponse, Override
from joiner.model.records import backoffs
from joiner.model.records.backoffs import BackOffKey

TEMPLATE_GONE = ("InvalidLaunchTemplateName.NotFoundException", "InvalidLaunchTemplateId.NotFound")
_NO_CAPACITY = (
    "InsufficientInstanceCapacity",
    "InsufficientCapacity",
    "UnfulfillableCapacity",
    "Unsupported",
    "MaxFleetCountExceeded",
    "ReservationCapacityExceeded",
)
# Nothing is wrong with the pool or with the offerings, and a new request will do.
_RETRYABLE = (*TEMPLATE_GONE, *THROTTLING_ERRORS, "IdempotentParameterMismatch", "IdempotentInstanceTerminated")
_POOL_BACK_OFF_SECONDS = 60
_MAX_MESSAGE_LENGTH = 300


class NewBackOff(NamedTuple):
    """A back-off that is still to be stored, and so has a length in place of an end time."""

    keys: tuple[BackOffKey, ...]
    reason: str
    seconds: float


class LaunchScope(NamedTuple):
    """What all the overrides of one CreateFleet request have in common."""

    catalog: Catalog
    pool: str
    capacity_type: str
    reservation: str

    def offering(self, chosen: Override) -> Offering:
        """Returns the offering for the override that EC2 chose, at today's price."""
        price = self.catalog.price(chosen.instance_type, chosen.zone, self.capacity_type) or 0
        return Offering(chosen.instance_type, chosen.zone, self.capacity_type, price, self.reservation)


def pool_backoff(pool: str, cause: str) -> NewBackOff:
    """Returns a short back-off for a whole pool, after an error that any of its launches would get."""
    reason = f"its last launch failed: {cause[:_MAX_MESSAGE_LENGTH]}"
    return NewBackOff((backoffs.pool_key(pool),), reason, _POOL_BACK_OFF_SECONDS)


def backoffs_for(response: FleetResponse, scope: LaunchScope, is_short: bool) -> Iterator[NewBackOff]:
    """Yields the back-offs for a response. `is_short` says that EC2 launched fewer instances than were asked for.

    Even a request that was filled can name capacity that has run out.
    """
    unexpected: list[FleetError] = []
    for code in dict.fromkeys(error.code for error in response.errors):
        errors = [error for error in response.errors if error.code == code]
        overrides = [override for error in errors for override in error.overrides]
        if keys := _exhausted_keys(code, overrides, scope):
            yield NewBackOff(tuple(sorted(keys)), code, backoffs.SHORTAGE_SECONDS)
        elif code not in _RETRYABLE:
            unexpected += errors

    failed_overrides = {override for error in unexpected for override in error.overrides}
    if unexpected and len(failed_overrides) < len(response.overrides):
        # Only some overrides failed, as when an instance type lacks something that the node class asks for.
        keys = _offering_keys(failed_overrides, scope)
        yield NewBackOff(tuple(sorted(keys)), unexpected[0].message[:_MAX_MESSAGE_LENGTH], backoffs.SHORTAGE_SECONDS)
    elif is_short and unexpected:
        yield pool_backoff(scope.pool, unexpected[0].message)
    elif is_short and not response.errors:
        yield pool_backoff(scope.pool, "EC2 launched nothing and gave no reason")


def _exhausted_keys(code: str, overrides: list[Override], scope: LaunchScope) -> set[BackOffKey]:
    """Returns the keys of what this error code says has run out, or none if it is not about a shortage."""
    if code == "InsufficientFreeAddressesInSubnet":
        return {backoffs.subnet_key(override.subnet) for override in overrides}
    if code == "AuthFailure.ServiceLinkedRoleCreationNotPermitted":
        return {backoffs.capacity_type_key(SPOT)}
    if code in VCPU_QUOTA_ERRORS and not scope.reservation:
        types = scope.catalog.types
        names = {override.instance_type for override in overrides} & types.keys()
        return {backoffs.quota_key(name, scope.capacity_type, types[name].vcpu) for name in names}
    if code in _NO_CAPACITY or code in VCPU_QUOTA_ERRORS:
        return _offering_keys(overrides, scope)
    return set()


def _offering_keys(overrides: Iterable[Override], scope: LaunchScope) -> set[BackOffKey]:
    if scope.reservation:
        return {backoffs.reservation_key(scope.reservation)}
    return {backoffs.offering_key(override.instance_type, override.zone, scope.capacity_type) for override in overrides}
