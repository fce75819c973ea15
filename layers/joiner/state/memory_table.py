"""A stand-in for the table, so that an interrupted node is drained even while DynamoDB does not answer."""

from collections.abc import Sequence

from joiner.aws.clients import Json
from joiner.model.records.base import Record
from joiner.model.records.state import State
from joiner.state.table import Stored, Table


class MemoryTable(Table):
    """Its records last for one invocation. It reads as unreadable, so the gate ends no instance on its word."""

    def __init__(self, *records: Record) -> None:
        self._records = {record.id: record for record in records}

    def read(self) -> State:
        return State(unreadable=("(DynamoDB does not answer)",))

    def get(self, record_type: type[Stored], record_id: str) -> Stored | None:
        record = self._records.get(record_id)
        return record if isinstance(record, record_type) else None

    def write(
        self, put: Sequence[Stored] = (), delete: Sequence[Record] = (), fence: Json | None = None
    ) -> list[Stored]:
        self._records |= {record.id: record for record in put}
        return list(put)
