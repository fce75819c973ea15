"""The interrupt Lambda, which handles the notices that EC2 and AWS Health send about instances."""

from joiner.workflows import interrupt
from joiner_functions.invocation import invocation, live_event
from joiner_functions.routes import KEEP_ACTIVE
from joiner_functions.wiring import Context


def handler(payload: object, context: Context) -> None:
    if payload == KEEP_ACTIVE:
        return
    with invocation("interrupt", context) as runtime:
        if event := live_event(runtime, "interrupt", payload):
            interrupt.run(runtime, event)
