"""`joiner pause` and `joiner resume`: edit the pauses in the table, and wake the functions to act on the change."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from joiner.aws import bus
from joiner.aws.clients import AwsError
from joiner.manifests.findings import did_you_mean
from joiner.model import events
from joiner.model.records.backoffs import pool_key
from joiner.model.records.pauses import EVERY_POOL, EVERY_WRITE, describe
from joiner.state import bucket, lease
from joiner.state.table import StaleError
from joiner_cli.deployed import CommandError, Deployed

Scopes = dict[str, float | None]  # by paused scope: when the pause ends by itself, or None if it does not
Warn = Callable[[str], None]


class PauseChange(NamedTuple):
    """The pauses in force before and after an edit."""

    before: Scopes
    after: Scopes


def pause(joiner: Deployed, pool: str | None, everything: bool, seconds: float | None, warn: Warn) -> Scopes:
    """Pauses every write, or voluntary disruption in one pool or all of them. Returns the pauses now in force."""
    if pool is not None:
        _check_pool_exists(joiner, pool, warn)
    if everything:
        scope = EVERY_WRITE
    elif pool is None:
        scope = EVERY_POOL
    else:
        scope = pool_key(pool)
    until = None if seconds is None else joiner.clock.now() + seconds
    before, after = _edit_pauses(joiner, lambda scopes: scopes | {scope: until})
    if until and scope in before and until < (before[scope] or math.inf):
        warn(f"this shortens an earlier pause, by which {describe(scope, before[scope])}")
    lease.revoke(joiner.table)  # a pass that began before the pause must not go on to record anything
    wake(joiner, warn)
    return after


def resume(joiner: Deployed, pool: str | None, warn: Warn) -> PauseChange:
    """Lifts the pause of one pool or, if no pool is given, every pause."""
    if pool is not None and pool_key(pool) not in joiner.table.pauses().scopes:
        _check_pool_exists(joiner, pool, warn)

    def remaining(scopes: Scopes) -> Scopes:
        if not pool:
            return {}
        return {scope: until for scope, until in scopes.items() if scope != pool_key(pool)}

    change = _edit_pauses(joiner, remaining)
    wake(joiner, warn)
    return change


def replace_pauses(joiner: Deployed, scope: str, warn: Warn) -> None:
    """Makes `scope` the only pause, with no end. An uninstall does this so that no other pause delays it."""
    _edit_pauses(joiner, lambda _: {scope: None})
    lease.revoke(joiner.table)
    wake(joiner, warn)


def wake(joiner: Deployed, warn: Warn) -> None:
    """Asks provision and consolidate for a pass now. A failure is only a warning, since the next tick wakes them."""
    try:
        bus.publish(joiner.aws, joiner.settings.bus, {events.CONSOLIDATE_REQUESTED: {}, events.PROVISION_REQUESTED: {}})
    except AwsError as error:
        warn(f"this is saved, but the functions were not woken, so it can take a minute to show: {error}")


def _edit_pauses(joiner: Deployed, edit: Callable[[Scopes], Scopes]) -> PauseChange:
    """Saves `edit` of the pauses in force. Starts again if someone else saves the record first."""
    while True:
        record = joiner.table.pauses()
        before = record.active(joiner.clock.now())
        with contextlib.suppress(StaleError):
            saved = joiner.table.save(replace(record, scopes=edit(before)))
            return PauseChange(before, saved.scopes)


def _check_pool_exists(joiner: Deployed, pool: str, warn: Warn) -> None:
    """Raises CommandError for an unknown pool, because a misspelt name would pause nothing.

    A pool that has been removed from the configuration counts as known while it still has nodes.
    """
    try:
        config = joiner.config
    except bucket.ConfigError as error:
        warn(f"the pool's name is not checked: {error}")
        return
    names = {configured.name for configured in config.pools}
    if pool not in names and pool not in (claim.pool for claim in joiner.table.read().claims):
        hint = did_you_mean(pool, names) or f"; its pools are {', '.join(sorted(names)) or 'none'}"
        raise CommandError(f"the cluster {joiner.settings.cluster} has no pool {pool}{hint}")
