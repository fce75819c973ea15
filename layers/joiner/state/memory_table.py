"""A fallback for the table, so that an interrupted node is drained even while DynamoDB does not answer."""

from collections.abc import Sequence

from joiner.model.records.base import Record
from joiner.model.records.history import HistoryEntry
from joiner.model.records.state import State
from joiner.state.record_store import RecordStore, Stored


class MemoryTable(RecordStore):
    """Keeps records in memory, for one invocation."""

    def __init__(self, *records: Record) -> None:
        self._records = {record.id: record for record in records}

    def read(self) -> State:
        """Returns a state with an unreadable item, so that no instance is terminated on this store's evidence."""
        return State(unreadable=("(DynamoDB does not answer)",))

    def get(self, record_type: type[Stored], record_id: str) -> Stored | None:
        record = self._records.get(record_id)
        return record if isinstance(record, record_type) else None

    def find(self, record_type: type[Stored], prefix: str = "") -> list[Stored]:
        records = self._records.values()
        return [record for record in records if isinstance(record, record_type) and record.id.startswith(prefix)]

    def write(
        self, put: Sequence[Stored] = (), delete: Sequence[Record] = (), history: Sequence[HistoryEntry] = ()
    ) -> list[Stored]:
        for record in put:
            self._records[record.id] = record
        for deleted in delete:
            self._records.pop(deleted.id, None)
        return list(put)
