"""Waking consolidate when the schedule of a live NodePool's disruption budget opens or closes.

The stack has schedules for the budgets in the files, but cannot know the budgets that are read from the cluster.
"""

from joiner.model import events
from joiner.planning.disruption.budgets import is_open
from joiner.workflows.observe import live_pools
from joiner.workflows.runtime.runtime import Runtime

_RESERVE_SECONDS = 2  # the time that the invocation must have left to publish the event


def wake_at_next_change(runtime: Runtime) -> None:
    """If a live budget's window opens or closes at the next full minute, sleeps until then and publishes an event.

    Windows change on the minute, and a tick may come at any second.
    """
    cluster = runtime.config.cluster
    if not cluster.live_pools:
        return
    now = runtime.clock.now()
    next_minute = now - now % 60 + 60
    pools = [entry.last_valid for entry in live_pools.stored(runtime).pools.values() if entry.last_valid]
    will_change = any(
        is_open(budget, now, cluster.time_zone) != is_open(budget, next_minute, cluster.time_zone)
        for pool in pools
        for budget in pool.budgets
    )
    if will_change and next_minute < runtime.ends_at - _RESERVE_SECONDS:
        runtime.clock.sleep(next_minute - now)
        runtime.publish({events.BUDGET_WINDOW: {}})
