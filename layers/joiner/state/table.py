"""The DynamoDB table: consistent reads, and writes that fail if the record has changed since it was read.

Each item has the keys `kind` and `id`, a `format` number, a `revision` for conditional writes, and a JSON `body`.
A NodeClaim with many pod shapes has them compressed, in an attribute of their own.
"""

import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from joiner.aws.clients import Aws, AwsError, Json
from joiner.model.clock import Clock
from joiner.model.k8s import stored_shapes
from joiner.model.records.backoffs import BackOff
from joiner.model.records.base import ClaimsRebuiltMarker, Record
from joiner.model.records.disruptions import Disruption, RemovedNode
from joiner.model.records.history import HistoryEntry
from joiner.model.records.node_claims import (
    Launch,
    LaunchTemplateUse,
    NodeClaim,
    ObservedDevices,
    ObservedLabels,
    ObservedMemory,
    ObservedResources,
)
from joiner.model.records.pauses import Pauses
from joiner.model.records.state import State
from joiner.state import history_table
from joiner.state.record_limits import within_limits
from joiner.state.record_store import RecordStore, Stored

FORMAT = 1
PARTITION_KEY = "kind"
SORT_KEY = "id"
LEASE_KIND = "lease"  # the one item that is not a record: it has plain attributes in place of a body
MAX_WRITES = 98  # a transaction takes 100 actions; one is the lease's fence, and one the history's item
_MAX_TRANSACTION_BYTES = 3_900_000 - history_table.MAX_BODY_BYTES  # of DynamoDB's 4 MB, with room for the conditions

# The partition key of each type of record. These strings are stored, so they must not follow a class's name.
_KINDS: dict[type[Record], str] = {
    NodeClaim: "claim",
    Launch: "launch",
    Disruption: "disruption",
    BackOff: "unavailable",
    ObservedMemory: "memory",
    ObservedLabels: "labels",
    ObservedResources: "resources",
    ObservedDevices: "devices",
    LaunchTemplateUse: "template",
    RemovedNode: "departure",
    Pauses: "brake",
    ClaimsRebuiltMarker: "census",
}
_RECORD_TYPES = {kind: record_type for record_type, kind in _KINDS.items()}

_COMPRESSED_SHAPES = "shapes"  # the name of the attribute
_ATTEMPTS = 6
_FIRST_RETRY_SECONDS = 0.02
_CONDITION_FAILED = "ConditionalCheckFailed"
_TRANSIENT_CODES = {"TransactionConflictException", "TransactionConflict", "ThrottlingError"}


class StaleError(Exception):
    """Another writer changed a record first. Nothing was written."""


class FencedError(Exception):
    """The lease has passed to another writer. Nothing was written."""


class Table(RecordStore):
    """The cluster's DynamoDB table. A write raises StaleError if any of its records has changed since it was read."""

    def __init__(self, aws: Aws, name: str, clock: Clock, history_name: str = "") -> None:
        self._aws = aws
        self.name = name
        self._history_name = history_name  # only a writer of history needs it
        self._clock = clock
        self._last_read: State | None = None  # until the next write

    def read(self) -> State:
        records: dict[type[Record], list[Any]] = defaultdict(list)
        unreadable = []
        for item in self._aws.collect("dynamodb", "scan", "Items", TableName=self.name, ConsistentRead=True):
            kind = item[PARTITION_KEY]["S"]
            is_lease = kind == LEASE_KIND and _has_known_format(item)
            if record := _decode(item):
                records[type(record)].append(record)
            elif not is_lease:
                unreadable.append(f"{kind}/{item[SORT_KEY]['S']}")

        def sorted_by_id(record_type: type[Stored]) -> tuple[Stored, ...]:
            return tuple(sorted(records[record_type], key=lambda record: record.id))

        claims = sorted_by_id(NodeClaim)
        self._last_read = state = State(
            claims=tuple(claim for claim in claims if not claim.is_standby),
            standby_claims=tuple(claim for claim in claims if claim.is_standby),
            launches=sorted_by_id(Launch),
            disruptions=sorted_by_id(Disruption),
            backoffs=sorted_by_id(BackOff),
            seen_memory=sorted_by_id(ObservedMemory),
            seen_labels=sorted_by_id(ObservedLabels),
            seen_resources=sorted_by_id(ObservedResources),
            seen_devices=sorted_by_id(ObservedDevices),
            templates=sorted_by_id(LaunchTemplateUse),
            removed_nodes=sorted_by_id(RemovedNode),
            pause_records=sorted_by_id(Pauses),
            rebuilt_markers=sorted_by_id(ClaimsRebuiltMarker),
            unreadable=tuple(sorted(unreadable)),
        )
        return state

    def read_if_written(self) -> State:
        """Returns the last read, unless this object has tried a write since. It may lack others' recent writes."""
        return self._last_read or self.read()

    def get(self, record_type: type[Stored], record_id: str) -> Stored | None:
        item = self.call("get_item", Key=key(_KINDS[record_type], record_id), ConsistentRead=True).get("Item")
        record = _decode(item) if item else None
        return record if isinstance(record, record_type) else None

    def find(self, record_type: type[Stored], prefix: str = "") -> list[Stored]:
        condition = "#kind = :kind"
        values = {":kind": {"S": _KINDS[record_type]}}
        if prefix:
            condition += f" AND begins_with({SORT_KEY}, :prefix)"
            values[":prefix"] = {"S": prefix}
        items = self._aws.collect(
            "dynamodb",
            "query",
            "Items",
            TableName=self.name,
            KeyConditionExpression=condition,
            ExpressionAttributeNames={"#kind": PARTITION_KEY},
            ExpressionAttributeValues=values,
            ConsistentRead=True,
        )
        return [record for record in map(_decode, items) if isinstance(record, record_type)]

    def write(
        self,
        put: Sequence[Stored] = (),
        delete: Sequence[Record] = (),
        history: Sequence[HistoryEntry] = (),
        fence: Json | None = None,
    ) -> list[Stored]:
        """Puts and deletes records and adds to the history in one transaction, and returns the `put` records.

        `fence` is a lease's condition check, which joins the transaction. If that check fails, this raises FencedError.
        """
        self._last_read = None
        stored = [replace(within_limits(record), revision=uuid.uuid4().hex) for record in put]
        actions = [fence] if fence else []
        for old, new in zip(put, stored, strict=True):
            actions.append({"Put": {"Item": _encode(new), **_if_unchanged(old)}})
        for deleted in delete:
            actions.append({"Delete": {"Key": key(_KINDS[type(deleted)], deleted.id), **_if_unchanged(deleted)}})
        items = [{verb: {"TableName": self.name, **body}} for action in actions for verb, body in action.items()]
        if history:
            item = history_table.encode(history, self._clock.now())
            items.append({"Put": {"TableName": self._history_name, "Item": item}})
        try:
            # botocore adds a ClientRequestToken, which makes botocore's retry after a lost response safe.
            self._call_with_retries("transact_write_items", TransactItems=items)
        except AwsError as error:
            codes = _cancellation_codes(error)
            if fence and codes[:1] == [_CONDITION_FAILED]:  # the fence is the first action
                raise FencedError from None
            if _CONDITION_FAILED in codes:
                raise StaleError from None
            raise
        return stored

    def call(self, operation: str, **parameters: Any) -> Json:
        """Makes any DynamoDB call on this table."""
        return self._call_with_retries(operation, TableName=self.name, **parameters)

    def _call_with_retries(self, operation: str, **parameters: Any) -> Json:
        """Retries throttles and conflicts. Writes that merely overlap cancel each other, though no condition fails."""
        for attempt in range(_ATTEMPTS - 1):
            try:
                return self._aws.call("dynamodb", operation, **parameters)
            except AwsError as error:
                codes = {error.code, *_cancellation_codes(error)}
                if _CONDITION_FAILED in codes or codes.isdisjoint(_TRANSIENT_CODES):
                    raise
            self._clock.sleep(_FIRST_RETRY_SECONDS * 2**attempt)
        return self._aws.call("dynamodb", operation, **parameters)


def in_transactions(records: Sequence[Stored]) -> Iterator[list[Stored]]:
    """Splits records, in order, into groups that are few and small enough for one write each."""
    group: list[Stored] = []
    group_bytes = 0
    for record in records:
        item_bytes = len(msgspec.json.encode(_encode(within_limits(record))))
        if len(group) == MAX_WRITES or group_bytes + item_bytes > _MAX_TRANSACTION_BYTES:
            yield group
            group, group_bytes = [], 0
        group.append(record)
        group_bytes += item_bytes
    if group:
        yield group


def key(kind: str, item_id: str) -> Json:
    """Returns an item's primary key, in DynamoDB's format."""
    return {PARTITION_KEY: {"S": kind}, SORT_KEY: {"S": item_id}}


def _cancellation_codes(error: AwsError) -> list[str]:
    """Returns a code for each action of a cancelled transaction, in the actions' order."""
    return [reason.get("Code", "") for reason in error.response.get("CancellationReasons", ())]


def _if_unchanged(record: Record) -> Json:
    """Returns the condition that the item is at the revision that was read, or is absent if the record is new."""
    if not record.revision:
        return {"ConditionExpression": "attribute_not_exists(revision)"}
    return {"ConditionExpression": "revision = :read", "ExpressionAttributeValues": {":read": {"S": record.revision}}}


def _encode(record: Record) -> Json:
    attributes: Json = {}
    if isinstance(record, NodeClaim) and not stored_shapes.fit_uncompressed(record.shapes):
        attributes[_COMPRESSED_SHAPES] = {"S": stored_shapes.compress(record.shapes)}
        record = replace(record, shapes=())
    body = msgspec.json.encode(replace(record, revision="")).decode()
    attributes |= {"format": {"N": str(FORMAT)}, "revision": {"S": record.revision}, "body": {"S": body}}
    return key(_KINDS[type(record)], record.id) | attributes


def _has_known_format(item: Json) -> bool:
    return bool(item.get("format") == {"N": str(FORMAT)})


def _decode(item: Json) -> Record | None:
    """Returns the item's record, or None if this version does not know the item's format, kind or body."""
    if not _has_known_format(item):
        return None
    try:
        record = msgspec.json.decode(item["body"]["S"], type=_RECORD_TYPES[item[PARTITION_KEY]["S"]])
        if isinstance(record, NodeClaim) and _COMPRESSED_SHAPES in item:
            record = replace(record, shapes=stored_shapes.decompress(item[_COMPRESSED_SHAPES]["S"]))
        return replace(record, revision=item["revision"]["S"])
    except (KeyError, ValueError, msgspec.DecodeError, zlib.error):
        return None
