"""The launch options that a CreateFleet call offers EC2, and EC2's response."""

from msgspec import Struct

# EC2's error codes for too many requests, and for an exhausted on-demand or spot vCPU quota.
THROTTLING_ERRORS = ("RequestLimitExceeded", "Throttling", "ThrottlingException")

VCPU_QUOTA_ERRORS = ("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded")


class Override(Struct, frozen=True):
    """A launch template override: one combination of instance type, subnet and AMI that EC2 may choose."""

    template: str  # the name of the launch template
    instance_type: str
    zone: str
    subnet: str
    image: str


class LaunchedInstance(Struct, frozen=True):
    """An instance that CreateFleet launched, with the override that EC2 chose for it."""

    instance_id: str
    override: Override


class FleetError(Struct, frozen=True):
    """An error in a CreateFleet response. It names the overrides that failed, and no number of instances."""

    code: str
    message: str
    overrides: tuple[Override, ...]


class FleetResponse(Struct, frozen=True):
    """The result of a CreateFleet call, which can launch some instances and fail to launch the rest."""

    overrides: tuple[Override, ...]  # every override in the request
    instances: tuple[LaunchedInstance, ...]
    errors: tuple[FleetError, ...]
