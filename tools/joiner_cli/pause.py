"""`joiner pause` and `joiner resume`: edit the pauses in the table, and wake the functions to act on the change."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from joiner.aws import bus
from joiner.aws.clients import AwsError
from joiner.model import events
from joiner.model.clock import rfc3339
from joiner.model.records.backoffs import pool_key
from joiner.model.records.pauses import EVERY_POOL, EVERY_WRITE, Pauses
from joiner.state import lease
from joiner.state.table import StaleError
from joiner_cli.deployed import Deployed

Scopes = dict[str, float | None]  # by paused scope: when the pause ends by itself, or None if it does not
Warn = Callable[[str], None]


class PauseChange(NamedTuple):
    """The pauses in force before and after an edit."""

    before: Pauses
    after: Pauses


def pause(
    joiner: Deployed, pool: str | None, everything: bool, seconds: float | None, reason: str, warn: Warn
) -> Pauses:
    """Pauses every write, or voluntary disruption in one pool or all of them. Returns the pauses now in force.

    Without a `reason`, a pause that is already in force keeps its own.
    """
    if pool is not None:
        joiner.check_pool_exists(pool, warn)
    if everything:
        scope = EVERY_WRITE
    elif pool is None:
        scope = EVERY_POOL
    else:
        scope = pool_key(pool)
    until = None if seconds is None else joiner.clock.now() + seconds
    before, after = _edit_pauses(joiner, lambda scopes: scopes | {scope: until}, {scope: reason} if reason else {})
    if until and scope in before.scopes and until < (before.scopes[scope] or math.inf):
        warn(f"this shortens an earlier pause, by which {before.describe(scope)}")
    lease.revoke(joiner.table)  # a pass that began before the pause must not go on to record anything
    wake(joiner, warn)
    return after


def resume(joiner: Deployed, pool: str | None, warn: Warn) -> PauseChange:
    """Lifts the pause of one pool or, if no pool is given, every pause."""
    if pool is not None and pool_key(pool) not in joiner.table.pauses().scopes:
        joiner.check_pool_exists(pool, warn)

    def remaining(scopes: Scopes) -> Scopes:
        if not pool:
            return {}
        return {scope: until for scope, until in scopes.items() if scope != pool_key(pool)}

    change = _edit_pauses(joiner, remaining, {})
    wake(joiner, warn)
    return change


def replace_pauses(joiner: Deployed, scope: str, warn: Warn) -> None:
    """Makes `scope` the only pause, with no end. An uninstall does this so that no other pause delays it."""
    _edit_pauses(joiner, lambda _: {scope: None}, {})
    lease.revoke(joiner.table)
    wake(joiner, warn)


def wake(joiner: Deployed, warn: Warn) -> None:
    """Asks provision and consolidate for a pass now. A failure is only a warning, since the next tick wakes them."""
    try:
        bus.publish(joiner.aws, joiner.settings.bus, {events.CONSOLIDATE_REQUESTED: {}, events.PROVISION_REQUESTED: {}})
    except AwsError as error:
        warn(f"this is saved, but the functions were not woken, so it can take a minute to show: {error}")


def _edit_pauses(joiner: Deployed, edit: Callable[[Scopes], Scopes], new_reasons: dict[str, str]) -> PauseChange:
    """Saves `edit` of the pauses in force. Starts again if someone else saves the record first."""
    while True:
        record = joiner.table.pauses()
        before = _with_scopes(record, record.active(joiner.clock.now()))
        after = _with_scopes(replace(before, reasons=before.reasons | new_reasons), edit(before.scopes))
        with contextlib.suppress(StaleError):
            return PauseChange(before, joiner.table.save(after))


def _with_scopes(record: Pauses, scopes: Scopes) -> Pauses:
    reasons = {scope: reason for scope, reason in record.reasons.items() if scope in scopes}
    return replace(record, scopes=scopes, reasons=reasons)


def pauses_json(record: Pauses, now: float) -> list[dict[str, str | None]]:
    """Returns the pauses in force, as `pause`, `resume` and `status` give them."""
    return [
        {"scope": scope, "until": rfc3339(until) if until else None, "reason": record.reasons.get(scope)}
        for scope, until in record.active(now).items()
    ]
