"""Publishing on the cluster's event bus."""

import json
from collections.abc import Mapping

from joiner.aws.clients import Aws, AwsError, Json
from joiner.model.events import SOURCE

_ATTEMPTS = 3


def publish(aws: Aws, bus: str, details: Mapping[str, Json]) -> None:
    """One event for each detail-type in `details`. Entries fail one by one inside a successful call."""
    entries = [
        {"EventBusName": bus, "Source": SOURCE, "DetailType": kind, "Detail": json.dumps(detail)}
        for kind, detail in details.items()
    ]
    failures: list[tuple[Json, Json]] = []
    for _ in range(_ATTEMPTS):
        if not entries:
            return
        results = aws.call("events", "put_events", Entries=entries)["Entries"]
        failures = [(entry, result) for entry, result in zip(entries, results, strict=True) if result.get("ErrorCode")]
        entries = [entry for entry, _ in failures]
    if failures:
        raise AwsError(
            "events", "put_events", failures[0][1]["ErrorCode"], failures[0][1].get("ErrorMessage", ""), refused=False
        )
