"""The export Lambda, which pushes metrics to an OTLP receiver. It is deployed only if the Cluster names one."""

from joiner.workflows import export
from joiner_functions.invocation import invocation, live_event
from joiner_functions.wiring import Context


def handler(payload: object, context: Context) -> None:
    with invocation("export", context) as runtime:
        if live_event(runtime, "export", payload):
            export.run(runtime)
