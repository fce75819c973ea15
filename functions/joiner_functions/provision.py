"""The provision Lambda."""

from joiner.model import events
from joiner.workflows import provision
from joiner.workflows.reporting import decisions
from joiner_functions.invocation import invocation, live_event
from joiner_functions.wiring import Context


def handler(payload: object, context: Context) -> None:
    with invocation("provision", context) as runtime:
        if (received := events.parse(payload)).replay_name is not None and received.kind == events.DECISION:
            decisions.replay(runtime, received)
        elif live_event(runtime, "provision", payload):
            provision.run(runtime)
