"""What `joiner pause` has stopped."""

import math

from joiner.model.bars import pool_id
from joiner.model.clock import rfc3339
from joiner.model.records import Record

BRAKE_ID = "brake"
EVERY_WRITE = "all"
EVERY_POOL = "cluster"


class Brake(Record, frozen=True, kw_only=True):
    """One item for every pause, so that each step of a drain can afford to read it."""

    # By EVERY_WRITE, EVERY_POOL or a pool_id: when the pause ends by itself, if it does.
    pauses: dict[str, float | None] = {}

    def active(self, now: float) -> dict[str, float | None]:
        return {scope: until for scope, until in self.pauses.items() if now < (until or math.inf)}

    def stops_every_write(self, now: float) -> bool:
        return EVERY_WRITE in self.active(now)

    def holding(self, pool: str, now: float) -> str | None:
        """In words, the pause that stops the pool's voluntary disruption."""
        active = self.active(now)
        scopes = (scope for scope in (EVERY_WRITE, EVERY_POOL, pool_id(pool)) if scope in active)
        return next((describe(scope, active[scope]) for scope in scopes), None)


def subject(scope: str) -> str:
    named = {EVERY_WRITE: "every write", EVERY_POOL: "voluntary disruption"}
    return named.get(scope) or f"voluntary disruption in pool {scope.partition('/')[2]}"


def describe(scope: str, until: float | None) -> str:
    return f"{subject(scope)} is paused until {rfc3339(until) if until else 'joiner resume'}"
