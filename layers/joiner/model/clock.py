"""Time, as seconds since the epoch."""

from datetime import UTC, datetime
from typing import Protocol

_LAST_MOMENT = 253_402_300_799  # the end of the year 9999


class Clock(Protocol):
    """The source of time for workflows, so that tests and the sandbox can replace it."""

    def now(self) -> float: ...

    def sleep(self, seconds: float) -> None: ...


def rfc3339(moment: float) -> str:
    """Returns a time in UTC as Kubernetes writes it, such as 2027-01-15T22:00:00Z. Clamps it to 1970 to 9999."""
    return datetime.fromtimestamp(min(max(moment, 0), _LAST_MOMENT), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
