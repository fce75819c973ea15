"""The lease under which one writer plans at a time.

The lease is one item in the table, with these attributes:

- `holder` and `expires`: who has the lease, and until when.
- `fence`: a counter that rises whenever the lease is taken or revoked.
- `marks`: the rerun flags, which name the workflows that were woken while the lease was held.
"""

import contextlib
import threading
import uuid
from collections.abc import Iterator, Sequence
from typing import Self

from joiner.aws.clients import AwsError, Json
from joiner.model.clock import Clock
from joiner.model.records.base import Record
from joiner.model.records.history import HistoryEntry
from joiner.state.record_store import Stored
from joiner.state.table import FORMAT, LEASE_KIND, FencedError, Table, key

LEASE_SECONDS = 15
_RENEW_AFTER_SECONDS = LEASE_SECONDS / 3
_HEARTBEAT_SECONDS = 0.5
_KEY = key(LEASE_KIND, "planner")
# The holder's id is checked as well as the fence, because an emptied table starts counting again.
_STILL_MINE = "fence = :fence AND holder = :me"


class Lease:
    """A lease that this invocation has taken. Once the lease is lost, its writes raise FencedError.

    Expiry only lets another writer take over. What stops the old holder is the fence in each of its commits.
    """

    def __init__(self, table: Table, clock: Clock, holder: str, fence: str, renewed_at: float) -> None:
        self._table = table
        self._clock = clock
        self._renewed_at = renewed_at
        self._identity: Json = {":fence": {"N": fence}, ":me": {"S": holder}}

    @classmethod
    def take_or_flag_rerun(cls, table: Table, clock: Clock, workflow: str) -> Self | None:
        """Takes the lease, or returns None if another writer holds it. That holder then has `workflow` run again."""
        holder = uuid.uuid4().hex
        rerun_flag = _rerun_flag(workflow)
        while True:
            now = clock.now()
            taken = _update_item(
                table,
                "SET holder = :me, expires = :until, #format = :format ADD fence :one DELETE marks :mark",
                "attribute_not_exists(expires) OR expires <= :now OR holder = :me",  # `holder` is for a resent call
                {
                    ":me": {"S": holder},
                    ":now": _number(now),
                    ":until": _number(now + LEASE_SECONDS),
                    ":format": _number(FORMAT),
                    ":one": _number(1),
                    **rerun_flag,
                },
                returning="ALL_NEW",
                ExpressionAttributeNames={"#format": "format"},
            )
            if taken is not None:
                return cls(table, clock, holder, taken["fence"]["N"], now)
            # If the lease was released between the two writes, nobody would read the flag, so try to take it again.
            flagged = _update_item(table, "ADD marks :mark", "expires > :now", {":now": _number(now), **rerun_flag})
            if flagged is not None:
                return None

    def renew_if_due(self) -> None:
        """Extends the lease once a third of its time has passed. It makes no call before then, so call it often."""
        now = self._clock.now()
        if now >= self._renewed_at + _RENEW_AFTER_SECONDS:
            self._update("SET expires = :until", {":until": _number(now + LEASE_SECONDS)})
            self._renewed_at = now

    @contextlib.contextmanager
    def kept_alive(self) -> Iterator[None]:
        """Renews the lease from a thread, during work that cannot stop to do so, such as planning or a slow call.

        Otherwise each long plan would be overtaken by the next, and no plan would be committed.
        """
        done = threading.Event()

        def renew() -> None:
            while not done.wait(_HEARTBEAT_SECONDS):
                with contextlib.suppress(AwsError, FencedError):  # the next commit will find out
                    self.renew_if_due()

        heartbeat = threading.Thread(target=renew, daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            done.set()
            heartbeat.join()

    def commit(
        self, put: Sequence[Stored] = (), delete: Sequence[Record] = (), history: Sequence[HistoryEntry] = ()
    ) -> list[Stored]:
        """Writes records as `Table.write` does, but only if this holder still has the lease."""
        self.renew_if_due()
        check = {"Key": _KEY, "ConditionExpression": _STILL_MINE, "ExpressionAttributeValues": self._identity}
        return self._table.write(put, delete, history, fence={"ConditionCheck": check})

    def take_rerun_flag(self, workflow: str) -> bool:
        """Clears the workflow's rerun flag, and returns whether the flag was set."""
        return workflow in self._update("DELETE marks :mark", _rerun_flag(workflow))

    def release(self) -> list[str]:
        """Gives the lease up, and returns the workflows whose rerun flags were set. The caller must wake them."""
        return self._update("SET expires = :past REMOVE marks", {":past": _number(0)})

    def _update(self, expression: str, values: Json) -> list[str]:
        """Updates the lease's item as its holder, and returns the rerun flags from before the update."""
        before = _update_item(self._table, expression, _STILL_MINE, self._identity | values)
        if before is None:
            raise FencedError
        return sorted(before.get("marks", {}).get("SS", ()))


def revoke(table: Table) -> None:
    """Ends the current lease. Its holder can commit nothing more, and the next wake-up takes the lease at once."""
    _update_item(
        table,
        "SET expires = :past ADD fence :one",
        "attribute_exists(fence)",
        {":past": _number(0), ":one": _number(1)},
    )


def _update_item(
    table: Table, expression: str, condition: str, values: Json, returning: str = "ALL_OLD", **parameters: object
) -> Json | None:
    """Updates the lease's item and returns its attributes, or returns None if the condition failed."""
    try:
        response = table.call(
            "update_item",
            Key=_KEY,
            UpdateExpression=expression,
            ConditionExpression=condition,
            ExpressionAttributeValues=values,
            ReturnValues=returning,
            **parameters,
        )
    except AwsError as error:
        if error.code == "ConditionalCheckFailedException":
            return None
        raise
    return dict(response.get("Attributes", {}))


def _rerun_flag(workflow: str) -> Json:
    return {":mark": {"SS": [workflow]}}


def _number(value: float) -> Json:
    return {"N": str(round(value, 3))}
