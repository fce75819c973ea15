"""Publishing events on the cluster's EventBridge bus."""

import json
from collections.abc import Mapping

from joiner.aws.clients import Aws, AwsError, Json
from joiner.model.events import SOURCE

_ATTEMPTS = 3


def publish(aws: Aws, bus: str, details: Mapping[str, Json]) -> None:
    """Publishes one event for each item of `details`, which maps a detail-type to its detail.

    A successful PutEvents call can still fail single entries. Those entries are sent again, and AwsError is raised if
    any fails on the last attempt.
    """
    entries = [
        {"EventBusName": bus, "Source": SOURCE, "DetailType": detail_type, "Detail": json.dumps(detail)}
        for detail_type, detail in details.items()
    ]
    failures: list[Json] = []
    for _ in range(_ATTEMPTS):
        if not entries:
            return
        results = aws.call("events", "put_events", Entries=entries)["Entries"]
        failures = [result for result in results if result.get("ErrorCode")]
        entries = [entry for entry, result in zip(entries, results, strict=True) if result.get("ErrorCode")]
    if failures:
        first = failures[0]
        raise AwsError("events", "put_events", first["ErrorCode"], first.get("ErrorMessage", ""), refused=False)
