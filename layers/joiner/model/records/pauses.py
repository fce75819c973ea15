"""What `joiner pause` has stopped."""

import math

from msgspec import field

from joiner.model.clock import rfc3339
from joiner.model.records.backoffs import pool_key
from joiner.model.records.base import Record

PAUSES_ID = "brake"
EVERY_WRITE = "all"
EVERY_POOL = "cluster"
DRAIN_ALL = "drain"  # `joiner uninstall --drain`: every pool counts as removed
UNINSTALL = "uninstall"  # as EVERY_WRITE, once the nodes are rid of Joiner's marks


class Pauses(Record, frozen=True, kw_only=True):
    """One item for every pause, so that each step of a drain can afford to read it."""

    # By EVERY_WRITE, EVERY_POOL or a pool_id: when the pause ends by itself, if it does.
    scopes: dict[str, float | None] = field(default={}, name="pauses")

    def active(self, now: float) -> dict[str, float | None]:
        return {scope: until for scope, until in self.scopes.items() if now < (until or math.inf)}

    def stops_every_write(self, now: float) -> bool:
        return not self.active(now).keys().isdisjoint((EVERY_WRITE, UNINSTALL))

    def stops_launches(self, now: float) -> bool:
        return self.stops_every_write(now) or DRAIN_ALL in self.scopes

    def holding(self, pool: str, now: float) -> str | None:
        """In words, the pause that stops the pool's voluntary disruption."""
        active = self.active(now)
        scopes = (scope for scope in (EVERY_WRITE, UNINSTALL, EVERY_POOL, pool_key(pool)) if scope in active)
        return next((describe(scope, active[scope]) for scope in scopes), None)


def subject(scope: str) -> str:
    named = {EVERY_WRITE: "every write", EVERY_POOL: "voluntary disruption"}
    named |= {DRAIN_ALL: "launching (for an uninstall)", UNINSTALL: "every write (for an uninstall)"}
    return named.get(scope) or f"voluntary disruption in pool {scope.partition('/')[2]}"


def describe(scope: str, until: float | None) -> str:
    return f"{subject(scope)} is paused until {rfc3339(until) if until else 'joiner resume'}"
