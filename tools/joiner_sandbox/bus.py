"""EventBridge: routes events to functions by the stack's own patterns."""

import contextlib
import json
import queue
import uuid
from collections.abc import Callable
from datetime import datetime

from moto.events.models import EventPattern

from joiner.aws.clients import Json
from joiner.model import events
from joiner.model.clock import rfc3339
from joiner_functions import routes
from joiner_sandbox.clock import SandboxClock
from joiner_sandbox.environment import ACCOUNT

NAME = "joiner-sandbox"

Delivery = tuple[str, Json]  # a function, and its payload


class Bus:
    def __init__(self, region: str, clock: SandboxClock) -> None:
        self._region, self._clock = region, clock
        self.archive: list[Json] = []
        self.deliveries: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
        self.tamper: Callable[[list[Delivery]], list[Delivery]] = list
        self.on_event: Callable[[Json], None] = lambda _: None

    def take(self) -> list[Delivery]:
        waiting = []
        with contextlib.suppress(queue.Empty):
            while True:
                waiting.append(self.deliveries.get_nowait())
        return self.tamper(waiting)

    def put_events(self, request: Json) -> Json:
        """Answers PutEvents. Like AWS, it reports success for a bus that does not exist."""
        sent = [
            self.envelope(each["Source"], each["DetailType"], json.loads(each["Detail"])) for each in request["Entries"]
        ]
        for entry, event in zip(request["Entries"], sent, strict=True):
            if entry.get("EventBusName") == NAME:
                self.route(event)
        return {"FailedEntryCount": 0, "Entries": [{"EventId": event["id"]} for event in sent]}

    def start_replay(self, request: Json) -> Json:
        """Answers StartReplay. The replay is immediate, the archive has no lag, and only the named rules get events."""
        rules = [routes.RULES[arn.rpartition("/")[2]] for arn in request["Destination"]["FilterArns"]]
        for event in list(self.archive):
            if (
                request["EventStartTime"] - 1
                <= datetime.fromisoformat(event["time"]).timestamp()
                <= request["EventEndTime"]
            ):
                replayed = event | {"replay-name": request["ReplayName"]}
                for function in (function for pattern, function in rules if _matches(pattern, replayed)):
                    self.deliveries.put((function, replayed))
        return {"State": "STARTING"}

    def notify(self, kind: str, detail: Json) -> Json:
        """Sends an event from EC2 or AWS Health, which arrives on the default bus."""
        event = self.envelope(routes.source_of(kind), kind, detail)
        if any(_matches(pattern, event) for pattern in routes.FORWARDED.values()):
            self.route(event)
        return event

    def route(self, event: Json) -> None:
        if "replay-name" not in event:
            self.archive.append(event)
        self.on_event(event)
        for pattern, function in routes.RULES.values():
            if _matches(pattern, event):
                self.deliveries.put((function, event))

    def tick(self) -> Json:
        """Returns a tick event. A schedule calls its functions directly, so no tick is archived."""
        return self.envelope("aws.events", events.TICK, {})

    def envelope(self, source: str, kind: str, detail: Json) -> Json:
        return {
            "version": "0",
            "id": str(uuid.uuid4()),
            "detail-type": kind,
            "source": source,
            "account": ACCOUNT,
            "time": rfc3339(self._clock.now()),
            "region": self._region,
            "resources": [],
            "detail": detail,
        }


def _matches(pattern: Json, event: Json) -> bool:
    return bool(EventPattern.load(json.dumps(pattern)).matches_event(event))
