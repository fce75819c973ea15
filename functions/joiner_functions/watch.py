"""The watch Lambda, which turns changes to pods and nodes into wake-up events."""

from joiner.workflows.triggers import watch
from joiner_functions.invocation import invocation, live_event
from joiner_functions.wiring import Context


def handler(payload: object, context: Context) -> None:
    with invocation("watch", context) as runtime:
        if live_event(runtime, "watch", payload):
            watch.run(runtime)
