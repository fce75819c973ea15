"""Backing off while EC2 throttles launches. It is stored, as each new invocation would otherwise start afresh."""

from joiner.model.records.backoffs import THROTTLE_ID, BackOff, doubled_seconds
from joiner.state.lease import Lease
from joiner.workflows.runtime.runtime import Runtime

_FIRST_SECONDS = 2
_LONGEST_SECONDS = 120


def wait_left(runtime: Runtime) -> float:
    record = runtime.table.get(BackOff, THROTTLE_ID)
    return max(record.until - runtime.clock.now(), 0) if record else 0


def strike(runtime: Runtime, lease: Lease) -> None:
    last = runtime.table.get(BackOff, THROTTLE_ID)
    strikes = last.strikes + 1 if last else 1
    seconds = doubled_seconds(_FIRST_SECONDS, strikes, _LONGEST_SECONDS)
    record = BackOff(
        id=THROTTLE_ID,
        revision=last.revision if last else "",
        keys=(THROTTLE_ID,),
        reason="EC2 is throttling launches",
        until=runtime.clock.now() + seconds,
        strikes=strikes,
    )
    lease.commit([record])
    runtime.telemetry.warning("Launches throttled", seconds=seconds)


def clear(runtime: Runtime, lease: Lease) -> None:
    if record := runtime.table.get(BackOff, THROTTLE_ID):
        lease.commit(delete=[record])
