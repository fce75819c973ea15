"""Running a workflow's pass under the lease, without losing any wake-up that arrives meanwhile.

A wake-up that finds the lease held sets a rerun flag. The holder repeats its pass for its own workflow's flag, and
publishes an event for each flag that is still set when it releases the lease.
"""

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
    """Runs a pass, and up to `repeats` more while the workflow keeps being woken. Returns the last pass's result.

    Returns None if another writer has the lease or takes it, or if every write is paused.
    """
    lease = Lease.take_or_flag_rerun(runtime.dynamodb_table, runtime.clock, workflow)
    if lease is None:
        runtime.telemetry.info("Lease held; left a mark")
        return None
    try:
        # `joiner pause` writes its record and then revokes the lease. A pass that reads the record under the lease
        # therefore either sees the pause or is fenced.
        if runtime.is_every_write_paused():
            return None
        result = one_pass(runtime, lease)
        for _ in range(repeats):
            if not lease.take_rerun_flag(workflow):
                break
            result = one_pass(runtime, lease)
    except FencedError:
        runtime.telemetry.info("Lease lost", why="another writer or joiner pause took it; nothing more was recorded")
        runtime.publish({WAKE_UPS[workflow]: {}})  # the new holder may be running the other workflow
        return None
    finally:
        with contextlib.suppress(FencedError):
            flagged_workflows = lease.release()
            runtime.publish({WAKE_UPS[flagged]: {} for flagged in flagged_workflows if flagged in WAKE_UPS})
    return result
