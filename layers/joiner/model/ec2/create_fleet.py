"""A CreateFleet call's choices, and its answer."""

from msgspec import Struct

THROTTLED = ("RequestLimitExceeded", "Throttling", "ThrottlingException")


VCPU_QUOTA_ERRORS = ("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded")


class Override(Struct, frozen=True):
    template: str
    instance_type: str
    zone: str
    subnet: str
    image: str


class LaunchedInstance(Struct, frozen=True):
    instance_id: str
    override: Override


class FleetError(Struct, frozen=True):
    code: str
    message: str
    overrides: tuple[Override, ...]


class FleetResponse(Struct, frozen=True):
    """A call can start some instances and refuse the rest."""

    asked: tuple[Override, ...]
    started: tuple[LaunchedInstance, ...]
    refusals: tuple[FleetError, ...]
