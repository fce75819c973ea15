"""What a workflow needs of the place where records are kept: the DynamoDB table, or its in-memory fallback."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeVar

from joiner.model.ec2.instances import Instance
from joiner.model.records.base import Record
from joiner.model.records.disruptions import Disruption
from joiner.model.records.history import HistoryEntry
from joiner.model.records.node_claims import NodeClaim
from joiner.model.records.pauses import PAUSES_ID, Pauses
from joiner.model.records.state import State

Stored = TypeVar("Stored", bound=Record)


class RecordStore(ABC):
    """Reads and writes records. A store implements the four abstract methods, and the rest are built on them."""

    @abstractmethod
    def read(self) -> State:
        """Returns every record, and the keys of the items that this version cannot read."""

    @abstractmethod
    def get(self, record_type: type[Stored], record_id: str) -> Stored | None:
        """Returns one record, or None if the record is missing or unreadable."""

    @abstractmethod
    def find(self, record_type: type[Stored], prefix: str = "") -> list[Stored]:
        """Returns the readable records of one type whose ids start with `prefix`.

        Unlike `read`, this is cheap in a large cluster.
        """

    @abstractmethod
    def write(
        self, put: Sequence[Stored] = (), delete: Sequence[Record] = (), history: Sequence[HistoryEntry] = ()
    ) -> list[Stored]:
        """Puts and deletes records, and adds to the history, all or nothing.

        Returns the `put` records as stored, ready for the next write.
        """

    def save(self, record: Stored) -> Stored:
        """Writes one record, and returns the record as stored."""
        (stored,) = self.write([record])
        return stored

    def pauses(self) -> Pauses:
        """Returns what `joiner pause` has stopped. The record is empty if nothing was ever paused."""
        return self.get(Pauses, PAUSES_ID) or Pauses(id=PAUSES_ID)

    def disruptions_of(self, instance_id: str) -> list[Disruption]:
        """Returns an instance's disruptions, in any phase. An instance has at most one for each reason."""
        return self.find(Disruption, f"{instance_id}/")

    def claim_of(self, instance: Instance) -> NodeClaim | None:
        """Returns the instance's NodeClaim, without reading every NodeClaim.

        A NodeClaim's id starts with the token of its launch, or is the instance's id if it was rebuilt from tags.
        """
        if instance.ownership:
            for claim in self.find(NodeClaim, instance.ownership.launch):
                if claim.instance_id == instance.id:
                    return claim
        return self.get(NodeClaim, instance.id)
