"""The history table: one item for each transaction that had something to report.

An item has the keys `day` and `id`, which both sort by time, a `format` number, a JSON list of entries as its `body`,
and the time at which DynamoDB may delete it. It is a table of its own, as every pass scans the other one whole.
"""

import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from joiner.aws.clients import Aws, Json
from joiner.model.clock import rfc3339
from joiner.model.records.history import HISTORY_DAYS, HistoryEntry
from joiner.state.record_limits import first_that_fit

FORMAT = 1
PARTITION_KEY = "day"
SORT_KEY = "id"
EXPIRY_ATTRIBUTE = "expires"
MAX_BODY_BYTES = 390_000  # of an item's 400 KB

_MAX_DETAIL_LENGTH = 500
_DAY_SECONDS = 86400


class HistoryItem(NamedTuple):
    """The entries that one transaction wrote."""

    id: str
    entries: list[HistoryEntry] | None  # None if this version cannot read them


def encode(entries: Sequence[HistoryEntry], now: float) -> Json:
    """Returns the item for these entries. Each gets an equal share of its size, and loses the pods beyond that."""
    within_limits = []
    for entry in entries:
        without_pods = replace(entry, detail=entry.detail[:_MAX_DETAIL_LENGTH], pods=("",))
        bytes_left = MAX_BODY_BYTES // len(entries) - len(msgspec.json.encode(without_pods))
        within_limits.append(replace(without_pods, pods=first_that_fit(entry.pods, bytes_left)))
    return {
        PARTITION_KEY: {"S": _day_of(now)},
        SORT_KEY: {"S": f"{rfc3339(now)}-{int(now % 1 * 1000):03}{uuid.uuid4().hex[:12]}"},
        "format": {"N": str(FORMAT)},
        "body": {"S": msgspec.json.encode(within_limits).decode()},
        EXPIRY_ATTRIBUTE: {"N": str(int(now) + HISTORY_DAYS * _DAY_SECONDS)},
    }


def read(aws: Aws, table: str, since: float, now: float) -> Iterator[HistoryItem]:
    """Yields the items that were written since a given time, oldest first.

    DynamoDB deletes an expired item only within some days, so expiry is compared here too.
    """
    since = max(since, now - HISTORY_DAYS * _DAY_SECONDS)
    for day in range(int(since // _DAY_SECONDS), int(now // _DAY_SECONDS) + 1):
        items = aws.collect(
            "dynamodb",
            "query",
            "Items",
            TableName=table,
            KeyConditionExpression=f"#day = :day AND {SORT_KEY} >= :since",
            ExpressionAttributeNames={"#day": PARTITION_KEY},
            ExpressionAttributeValues={":day": {"S": _day_of(day * _DAY_SECONDS)}, ":since": {"S": rfc3339(since)}},
            ConsistentRead=True,
        )
        for item in items:
            yield HistoryItem(item[SORT_KEY]["S"], _decode(item))


def _day_of(moment: float) -> str:
    return rfc3339(moment).partition("T")[0]


def _decode(item: Json) -> list[HistoryEntry] | None:
    if item.get("format") != {"N": str(FORMAT)}:
        return None
    try:
        return msgspec.json.decode(item["body"]["S"], type=list[HistoryEntry])
    except (KeyError, msgspec.DecodeError):
        return None
