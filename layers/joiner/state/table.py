"""The DynamoDB table: consistent reads, and writes that fail if the record has changed since it was read."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from joiner.aws.clients import Aws, AwsError, Json
from joiner.model.clock import Clock
from joiner.model.ec2.instances import Instance
from joiner.model.records.backoffs import BackOff
from joiner.model.records.base import ClaimsRebuiltMarker, Record
from joiner.model.records.disruptions import Disruption, RemovedNode
from joiner.model.records.node_claims import Launch, NodeClaim, SeenMemory, TemplateUse
from joiner.model.records.pauses import PAUSES_ID, Pauses
from joiner.model.records.state import State

FORMAT = 1
PARTITION_KEY = "kind"
SORT_KEY = "id"
LEASE_KIND = "lease"
MAX_WRITES = 99  # a transaction takes 100 actions, and one is the fence

_KINDS: dict[type[Record], str] = {
    NodeClaim: "claim",
    Launch: "launch",
    Disruption: "disruption",
    BackOff: "unavailable",
    SeenMemory: "memory",
    TemplateUse: "template",
    RemovedNode: "departure",
    Pauses: "brake",
    ClaimsRebuiltMarker: "census",
}
_TYPES = {kind: record_type for record_type, kind in _KINDS.items()}
_ATTEMPTS = 6

Stored = TypeVar("Stored", bound=Record)


class StaleError(Exception):
    """Someone else changed a record first. Nothing was written."""


class FencedError(Exception):
    """The lease has passed to someone else. Nothing was written."""


class Table:
    def __init__(self, aws: Aws, name: str, clock: Clock) -> None:
        self._aws, self.name, self._clock = aws, name, clock

    def read(self) -> State:
        records: dict[type[Record], list[Any]] = defaultdict(list)
        unreadable = []
        for item in self._aws.collect("dynamodb", "scan", "Items", TableName=self.name, ConsistentRead=True):
            kind = item[PARTITION_KEY]["S"]
            if record := _decode(item):
                records[type(record)].append(record)
            elif kind != LEASE_KIND or not _has_known_format(item):
                unreadable.append(f"{kind}/{item[SORT_KEY]['S']}")
        by_id = {kind: tuple(sorted(records[kind], key=lambda record: record.id)) for kind in _KINDS}
        return State(
            claims=by_id[NodeClaim],
            launches=by_id[Launch],
            disruptions=by_id[Disruption],
            backoffs=by_id[BackOff],
            seen_memory=by_id[SeenMemory],
            templates=by_id[TemplateUse],
            removed_nodes=by_id[RemovedNode],
            pause_records=by_id[Pauses],
            rebuilt_markers=by_id[ClaimsRebuiltMarker],
            unreadable=tuple(sorted(unreadable)),
        )

    def get(self, record_type: type[Stored], record_id: str) -> Stored | None:
        item = self.call("get_item", Key=key(_KINDS[record_type], record_id), ConsistentRead=True).get("Item")
        record = _decode(item) if item else None
        return record if isinstance(record, record_type) else None

    def find(self, record_type: type[Stored], prefix: str = "") -> list[Stored]:
        """Those whose id starts so. Unlike `read`, it is cheap in a large cluster, and skips what is unreadable."""
        values = {":kind": {"S": _KINDS[record_type]}} | ({":prefix": {"S": prefix}} if prefix else {})
        items = self._aws.collect(
            "dynamodb",
            "query",
            "Items",
            TableName=self.name,
            KeyConditionExpression="#kind = :kind" + (f" AND begins_with({SORT_KEY}, :prefix)" if prefix else ""),
            ExpressionAttributeNames={"#kind": PARTITION_KEY},
            ExpressionAttributeValues=values,
            ConsistentRead=True,
        )
        return [record for record in map(_decode, items) if isinstance(record, record_type)]

    def disruptions_of(self, instance_id: str) -> list[Disruption]:
        return self.find(Disruption, f"{instance_id}/")

    def claim_of(self, instance: Instance) -> NodeClaim | None:
        """A claim's id starts with its launch's token, or is its instance's id if it was rebuilt."""
        launched = self.find(NodeClaim, instance.ownership.launch) if instance.ownership else []
        return next((each for each in launched if each.instance_id == instance.id), None) or self.get(
            NodeClaim, instance.id
        )

    def pauses(self) -> Pauses:
        return self.get(Pauses, PAUSES_ID) or Pauses(id=PAUSES_ID)

    def save(self, record: Stored) -> Stored:
        """Returns the record as stored, ready for the next write."""
        return self.write([record])[0]

    def write(
        self, put: Sequence[Stored] = (), delete: Sequence[Record] = (), fence: Json | None = None
    ) -> list[Stored]:
        """All or nothing. `fence` is a lease's own action, which joins the transaction."""
        stored = [replace(record, revision=uuid.uuid4().hex) for record in put]
        actions = [{"Put": {"Item": _encode(new), **_unchanged(old)}} for old, new in zip(put, stored, strict=True)]
        actions += [{"Delete": {"Key": key(_KINDS[type(old)], old.id), **_unchanged(old)}} for old in delete]
        actions = [*([fence] if fence else []), *actions]
        items = [{verb: {"TableName": self.name, **body}} for action in actions for verb, body in action.items()]
        try:
            # botocore adds a ClientRequestToken, which makes its own retry after a lost answer safe.
            self._patiently("transact_write_items", TransactItems=items)
        except AwsError as error:
            failed = [code == "ConditionalCheckFailed" for code in _cancellations(error)]
            if fence and failed and failed[0]:
                raise FencedError from None
            if any(failed):
                raise StaleError from None
            raise
        return stored

    def call(self, operation: str, **parameters: Any) -> Json:
        return self._patiently(operation, TableName=self.name, **parameters)

    def _patiently(self, operation: str, **parameters: Any) -> Json:
        """Writes that merely overlap cancel each other. That is no failed condition, so try again."""
        for attempt in range(_ATTEMPTS - 1):
            try:
                return self._aws.call("dynamodb", operation, **parameters)
            except AwsError as error:
                causes = {error.code, *_cancellations(error)}
                passing = {"TransactionConflictException", "TransactionConflict", "ThrottlingError"}
                if "ConditionalCheckFailed" in causes or not causes & passing:
                    raise
            self._clock.sleep(0.02 * 2**attempt)
        return self._aws.call("dynamodb", operation, **parameters)


def key(kind: str, item_id: str) -> Json:
    return {PARTITION_KEY: {"S": kind}, SORT_KEY: {"S": item_id}}


def _cancellations(error: AwsError) -> list[str]:
    return [reason.get("Code", "") for reason in error.response.get("CancellationReasons", ())]


def _unchanged(record: Record) -> Json:
    if not record.revision:
        return {"ConditionExpression": "attribute_not_exists(revision)"}
    return {"ConditionExpression": "revision = :read", "ExpressionAttributeValues": {":read": {"S": record.revision}}}


def _encode(record: Record) -> Json:
    body = msgspec.json.encode(replace(record, revision="")).decode()
    fields = {"format": {"N": str(FORMAT)}, "revision": {"S": record.revision}, "body": {"S": body}}
    return key(_KINDS[type(record)], record.id) | fields


def _has_known_format(item: Json) -> bool:
    return bool(item.get("format") == {"N": str(FORMAT)})


def _decode(item: Json) -> Record | None:
    if not _has_known_format(item):
        return None
    try:
        record = msgspec.json.decode(item["body"]["S"], type=_TYPES[item[PARTITION_KEY]["S"]])
        return replace(record, revision=item["revision"]["S"])
    except (KeyError, msgspec.DecodeError):
        return None
