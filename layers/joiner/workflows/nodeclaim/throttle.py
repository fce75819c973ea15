"""Keeping launches within EC2's rate limit, and backing off when EC2 throttles them all the same.

The back-off is stored, or each new invocation would start afresh.
"""

from joiner.model.records.backoffs import THROTTLE_ID, BackOff, doubled_seconds
from joiner.state.lease import Lease
from joiner.workflows.runtime.runtime import Runtime

_FIRST_SECONDS = 2
_LONGEST_SECONDS = 120
# EC2 allows an account a burst of 50 CreateFleet calls in a region, and then 5 a second.
_BURST_CALLS = 30  # which leaves some of the burst to the account's other clusters
_CALLS_PER_SECOND = 5


def seconds_for(call_count: int) -> float:
    """Returns the shortest time in which this many CreateFleet calls may be sent."""
    return max(call_count - _BURST_CALLS, 0) / _CALLS_PER_SECOND


def seconds_left(runtime: Runtime) -> float:
    """Returns how long launches still have to wait, or 0 if they may go ahead."""
    backoff = runtime.table.get(BackOff, THROTTLE_ID)
    return max(backoff.until - runtime.clock.now(), 0) if backoff else 0


def back_off(runtime: Runtime, lease: Lease) -> None:
    """Records that EC2 has throttled a launch. Each throttle in a row doubles the wait."""
    previous = runtime.table.get(BackOff, THROTTLE_ID)
    strikes = previous.strikes + 1 if previous else 1
    seconds = doubled_seconds(_FIRST_SECONDS, strikes, _LONGEST_SECONDS)
    backoff = BackOff(
        id=THROTTLE_ID,
        revision=previous.revision if previous else "",
        keys=(THROTTLE_ID,),
        reason="EC2 is throttling launches",
        until=runtime.clock.now() + seconds,
        strikes=strikes,
    )
    lease.commit([backoff])
    runtime.telemetry.warning("Launches throttled", seconds=seconds)


def clear(runtime: Runtime, lease: Lease) -> None:
    """Records that EC2 has answered a launch without throttling it."""
    if backoff := runtime.table.get(BackOff, THROTTLE_ID):
        lease.commit(delete=[backoff])
