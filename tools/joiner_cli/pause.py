"""`joiner pause` and `joiner resume`."""

import contextlib
import math
from collections.abc import Callable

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

Pauses = dict[str, float | None]
Warn = Callable[[str], None]


def pause(joiner: Deployed, pool: str | None, everything: bool, seconds: float | None, warn: Warn) -> Pauses:
    """Returns the pauses now in force."""
    if pool is not None:
        _check_pool(joiner, pool, warn)
    scope = EVERY_WRITE if everything else EVERY_POOL if pool is None else pool_key(pool)
    until = None if seconds is None else joiner.clock.now() + seconds
    before, after = _change(joiner, lambda pauses: pauses | {scope: until})
    if until and scope in before and until < (before[scope] or math.inf):
        warn(f"this shortens an earlier pause, by which {describe(scope, before[scope])}")
    lease.revoke(joiner.table)  # a pass that began before the pause must not go on to record anything
    wake(joiner, warn)
    return after


def resume(joiner: Deployed, pool: str | None, warn: Warn) -> tuple[Pauses, Pauses]:
    """Lifts one pool's pause, or else every pause. Returns those that were in force, and those that still are."""
    if pool is not None and pool_key(pool) not in joiner.table.pauses().scopes:
        _check_pool(joiner, pool, warn)
    result = _change(joiner, lambda pauses: {s: end for s, end in pauses.items() if pool and s != pool_key(pool)})
    wake(joiner, warn)
    return result


def replace_pauses(joiner: Deployed, scope: str, warn: Warn) -> None:
    """For an uninstall, which no other pause is to hold up."""
    _change(joiner, lambda _: {scope: None})
    lease.revoke(joiner.table)
    wake(joiner, warn)


def _change(joiner: Deployed, edit: Callable[[Pauses], Pauses]) -> tuple[Pauses, Pauses]:
    while True:
        pauses = joiner.table.pauses()
        before = pauses.active(joiner.clock.now())
        with contextlib.suppress(StaleError):  # someone else is pausing too
            return before, joiner.table.save(replace(pauses, scopes=edit(before))).scopes


def _check_pool(joiner: Deployed, pool: str, warn: Warn) -> None:
    """A misspelt name would pause nothing. A pool that has been removed can still have nodes."""
    try:
        config = joiner.config
    except bucket.ConfigError as error:
        warn(f"the pool's name is not checked: {error}")
        return
    known = {each.name for each in config.pools}
    if pool not in known and pool not in (claim.pool for claim in joiner.table.read().claims):
        hint = did_you_mean(pool, known) or f"; its pools are {', '.join(sorted(known)) or 'none'}"
        raise CommandError(f"the cluster {joiner.settings.cluster} has no pool {pool}{hint}")


def wake(joiner: Deployed, warn: Warn) -> None:
    try:
        bus.publish(joiner.aws, joiner.settings.bus, {events.CONSOLIDATE_REQUESTED: {}, events.PROVISION_REQUESTED: {}})
    except AwsError as error:
        warn(f"this is saved, but the functions were not woken, so it can take a minute to show: {error}")
