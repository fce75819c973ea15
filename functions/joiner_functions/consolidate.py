"""The consolidate Lambda, which removes and replaces nodes, and does the housekeeping."""

from joiner.model import events
from joiner.workflows import consolidate
from joiner_functions.invocation import invocation, live_event
from joiner_functions.wiring import Context


def handler(payload: object, context: Context) -> None:
    with invocation("consolidate", context) as runtime:
        if event := live_event(runtime, "consolidate", payload):
            consolidate.run(runtime, on_tick=event.kind == events.TICK)
