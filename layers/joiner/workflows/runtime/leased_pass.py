"""Running a workflow's pass under the lease, without losing any wake-up that arrives meanwhile."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from joiner.model import events
from joiner.state.lease import Lease
from joiner.state.table import FencedError
from joiner.workflows.runtime.runtime import Runtime

PROVISION = "provision"
CONSOLIDATE = "consolidate"
WAKE_UPS = {PROVISION: events.PROVISION_REQUESTED, CONSOLIDATE: events.CONSOLIDATE_REQUESTED}

Result = TypeVar("Result")


def run_under_lease(
    runtime: Runtime, workflow: str, one_pass: Callable[[Runtime, Lease], Result], repeats: int = 2
) -> Result | None:
    """The last pass's result, or None where another writer has the lease or every write is paused."""
    lease = Lease.take_or_flag_rerun(runtime.table, runtime.clock, workflow)
    if lease is None:
        runtime.telemetry.info("Lease held; left a mark")
        return None
    try:
        # Read under the lease, which `joiner pause` revokes after it has written: no pass can miss both.
        if runtime.table.pauses().stops_every_write(runtime.clock.now()):
            return None
        result = one_pass(runtime, lease)
        for _ in range(repeats):
            if not lease.take_rerun_flag(workflow):
                break
            result = one_pass(runtime, lease)
    except FencedError:
        runtime.telemetry.info("Lease lost", why="another writer or joiner pause took it; nothing more was recorded")
        runtime.publish({WAKE_UPS[workflow]: {}})  # its new holder may be running the other workflow
        return None
    finally:
        with contextlib.suppress(FencedError):
            runtime.publish({WAKE_UPS[mark]: {} for mark in lease.release() if mark in WAKE_UPS})
    return result
