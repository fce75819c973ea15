"""Pauses: what `joiner pause` and `joiner uninstall` have told Joiner to stop doing."""

import math

from msgspec import field

from joiner.model.clock import rfc3339
from joiner.model.records.backoffs import pool_key
from joiner.model.records.base import Record

PAUSES_ID = "brake"  # the id of the only Pauses record

# The scopes of a pause. A pool's `pool_key` is a scope too, and stops voluntary disruption in that pool.
EVERY_WRITE = "all"  # stops launches too, and every other write
EVERY_POOL = "cluster"  # stops voluntary disruption in all pools
DRAIN_ALL = "drain"  # `joiner uninstall --drain`: nothing is launched, and every pool counts as removed
UNINSTALL = "uninstall"  # like EVERY_WRITE, once Joiner has released its nodes

_SUBJECTS = {
    EVERY_WRITE: "every write",
    EVERY_POOL: "voluntary disruption",
    DRAIN_ALL: "launching (for an uninstall)",
    UNINSTALL: "every write (for an uninstall)",
}


class Pauses(Record, frozen=True, kw_only=True):
    """All of the cluster's pauses. They share one item, so that each step of a drain can afford to read them."""

    # When the pause of each scope expires. None means that it lasts until `joiner resume`.
    scopes: dict[str, float | None] = field(default={}, name="pauses")
    reasons: dict[str, str] = {}  # by scope: what was given as `--reason`

    def active(self, now: float) -> dict[str, float | None]:
        """Returns the scopes whose pause has not expired, each with its expiry."""
        return {scope: until for scope, until in self.scopes.items() if now < (until or math.inf)}

    def stops_every_write(self, now: float) -> bool:
        return not self.active(now).keys().isdisjoint((EVERY_WRITE, UNINSTALL))

    def stops_launches(self, now: float) -> bool:
        return self.stops_every_write(now) or DRAIN_ALL in self.scopes

    def reason_for_pool(self, pool: str, now: float) -> str | None:
        """Returns a description of the pause that stops the pool's voluntary disruption, or None if none does."""
        active = self.active(now)
        for scope in (EVERY_WRITE, UNINSTALL, EVERY_POOL, pool_key(pool)):
            if scope in active:
                return self.describe(scope)
        return None

    def describe(self, scope: str) -> str:
        """Returns a sentence that says what a pause stops, until when, and why."""
        until = self.scopes[scope]
        sentence = f"{describe_scope(scope)} is paused until {rfc3339(until) if until else 'joiner resume'}"
        return f"{sentence} ({self.reasons[scope]})" if scope in self.reasons else sentence


def describe_scope(scope: str) -> str:
    """Returns what a pause of this scope stops, in words."""
    if scope in _SUBJECTS:
        return _SUBJECTS[scope]
    _, _, pool = scope.partition("/")
    return f"voluntary disruption in pool {pool}"
