"""The provision Lambda, which launches and registers nodes. It also plans replayed decisions again."""

from joiner.model import events
from joiner.workflows import provision
from joiner.workflows.reporting import decisions
from joiner_functions.invocation import invocation, live_event
from joiner_functions.wiring import Context


def handler(payload: object, context: Context) -> None:
    with invocation("provision", context) as runtime:
        event = events.parse(payload)
        if event.replay_name is not None and event.kind == events.DECISION:
            decisions.replay(runtime, event)
        elif live_event(runtime, "provision", payload):
            provision.run(runtime)
