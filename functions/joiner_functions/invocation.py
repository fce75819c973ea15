"""What every handler does around its workflow."""

import contextlib
from collections.abc import Iterator

from joiner.model import events
from joiner.model.events import Event, MalformedEventError
from joiner.workflows.runtime.runtime import Runtime
from joiner.workflows.runtime.telemetry import Metric
from joiner_functions import routes, wiring


@contextlib.contextmanager
def invocation(function: str, context: wiring.Context) -> Iterator[Runtime]:
    """Yields the invocation's Runtime, and flushes its metrics however the invocation ends."""
    runtime = wiring.runtime_for(function, context)
    try:
        yield runtime
    except MalformedEventError as error:  # not raised, as no retry would make the event well-formed
        runtime.telemetry.warning("Malformed event", error=str(error))
        runtime.telemetry.count(Metric.MALFORMED_EVENTS)
    finally:
        runtime.telemetry.flush()


def live_event(runtime: Runtime, function: str, payload: object) -> Event | None:
    """Returns the parsed event, or None for a replayed event. Raises for an event that the Lambda does not handle.

    The bus's rules keep replayed events away too, but a rule can be edited by hand.
    """
    event = events.parse(payload)
    if event.replay_name is not None:
        runtime.telemetry.info("Replayed event", replay=event.replay_name[:64], kind=event.kind[:128])
        return None
    if (event.source, event.kind) not in routes.accepted_by(function):
        raise MalformedEventError(f"{function} does not handle this source and detail-type")
    return event
