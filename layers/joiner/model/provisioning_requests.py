"""ProvisioningRequests: requests for the room that a set of pods will need, made before the pods exist."""

from enum import StrEnum

from msgspec import Struct

from joiner.model.k8s.gangs import GangRef
from joiner.model.k8s.pods import Pod

BOOKING_SECONDS = 600  # for how long a request's room is held once it is Provisioned
DEFAULT_VALID_SECONDS = 7 * 86400  # as in Cluster Autoscaler
MAX_REQUESTED_PODS = 10_000  # in one request


class ConditionType(StrEnum):
    """The conditions of a ProvisioningRequest, in the order in which they can become true."""

    ACCEPTED = "Accepted"
    PROVISIONED = "Provisioned"
    FAILED = "Failed"
    BOOKING_EXPIRED = "BookingExpired"
    CAPACITY_REVOKED = "CapacityRevoked"


_FINAL = (ConditionType.FAILED, ConditionType.BOOKING_EXPIRED, ConditionType.CAPACITY_REVOKED)


class Condition(Struct, frozen=True):
    """A condition in a ProvisioningRequest's status."""

    type: str
    is_true: bool
    reason: str
    message: str
    since: float = 0  # its lastTransitionTime


class PodSet(Struct, frozen=True):
    """One of a request's podSets."""

    template: str  # the name of its PodTemplate
    count: int
    pod: Pod | None = None  # the pod that the template describes; None if it has not been read


class ProvisioningRequest(Struct, frozen=True, omit_defaults=True):
    """A ProvisioningRequest of the class check-capacity or best-effort-atomic-scale-up."""

    ref: GangRef
    pod_sets: tuple[PodSet, ...]
    may_launch: bool  # False for check-capacity
    created_at: float
    valid_seconds: float = DEFAULT_VALID_SECONDS  # for how long it is tried
    retries: bool = True  # False if the parameter noRetry is "true"
    needs_one_zone: bool = False  # whether a template has Kueue's annotation for that
    is_from_kueue: bool = False
    invalid: str = ""  # why it can never be provisioned
    conditions: tuple[Condition, ...] = ()
    resource_version: str = ""

    @property
    def pod_count(self) -> int:
        return sum(pod_set.count for pod_set in self.pod_sets)

    def condition(self, condition_type: ConditionType) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == condition_type), None)

    @property
    def final_condition(self) -> Condition | None:
        """The condition that has ended the request, if any has."""
        return next((each for each in self.conditions if each.type in _FINAL and each.is_true), None)

    @property
    def provisioned_at(self) -> float | None:
        provisioned = self.condition(ConditionType.PROVISIONED)
        return provisioned.since if provisioned and provisioned.is_true else None

    @property
    def ends_at(self) -> float:
        """When its booking expires, or, until it is provisioned, when it lapses."""
        if self.provisioned_at is None:
            return self.created_at + self.valid_seconds
        return self.provisioned_at + BOOKING_SECONDS

    def is_open(self, now: float) -> bool:
        """Whether Joiner is still to find or to hold room for it."""
        return not (self.final_condition or self.invalid) and now < self.ends_at
