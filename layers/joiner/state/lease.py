"""The lease under which one writer plans at a time."""

import contextlib
import threading
import uuid
from collections.abc import Iterator, Sequence
from typing import Self

from joiner.aws.clients import AwsError, Json
from joiner.model.clock import Clock
from joiner.model.records.base import Record
from joiner.state.table import FORMAT, LEASE_KIND, FencedError, Stored, Table, key

LEASE_SECONDS = 15
_HEARTBEAT_SECONDS = 0.5
_KEY = key(LEASE_KIND, "planner")
# The holder's id is checked as well, because an emptied table starts counting again.
_STILL_MINE = "fence = :fence AND holder = :me"


class Lease:
    """Expiry only lets another writer take over. What stops the old holder is the fence in each of its commits."""

    def __init__(self, table: Table, clock: Clock, holder: str, fence: str, renewed_at: float) -> None:
        self._table, self._clock, self._renewed_at = table, clock, renewed_at
        self._identity: Json = {":fence": {"N": fence}, ":me": {"S": holder}}

    @classmethod
    def take_or_flag_rerun(cls, table: Table, clock: Clock, workflow: str) -> Self | None:
        """None where another holds it. That holder will then see to it that `workflow` runs again."""
        holder, mark = uuid.uuid4().hex, {":mark": {"SS": [workflow]}}
        while True:
            now = clock.now()
            taken = _update(
                table,
                "SET holder = :me, expires = :until, #format = :format ADD fence :one DELETE marks :mark",
                "attribute_not_exists(expires) OR expires <= :now OR holder = :me",  # the last for a resent call
                {":me": {"S": holder}, ":now": _number(now), ":until": _number(now + LEASE_SECONDS)}
                | {":format": _number(FORMAT), ":one": _number(1), **mark},
                "ALL_NEW",
                ExpressionAttributeNames={"#format": "format"},
            )
            if taken is not None:
                return cls(table, clock, holder, taken["fence"]["N"], now)
            # If the lease was released between the two writes, nobody would read the mark.
            if _update(table, "ADD marks :mark", "expires > :now", {":now": _number(now), **mark}) is not None:
                return None

    def renew_if_due(self) -> None:
        if (now := self._clock.now()) >= self._renewed_at + LEASE_SECONDS / 3:
            self._update("SET expires = :until", {":until": _number(now + LEASE_SECONDS)})
            self._renewed_at = now

    @contextlib.contextmanager
    def kept_alive(self) -> Iterator[None]:
        """For work that makes no call. Otherwise each long plan would be overtaken by the next, and none committed."""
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

    def commit(self, put: Sequence[Stored] = (), delete: Sequence[Record] = ()) -> list[Stored]:
        self.renew_if_due()
        check = {"Key": _KEY, "ConditionExpression": _STILL_MINE, "ExpressionAttributeValues": self._identity}
        return self._table.write(put, delete, fence={"ConditionCheck": check})

    def take_rerun_flag(self, workflow: str) -> bool:
        return workflow in self._update("DELETE marks :mark", {":mark": {"SS": [workflow]}})

    def release(self) -> list[str]:
        """Returns the workflows that left a mark."""
        return self._update("SET expires = :past REMOVE marks", {":past": _number(0)})

    def _update(self, change: str, values: Json) -> list[str]:
        """Returns the marks as they were."""
        before = _update(self._table, change, _STILL_MINE, self._identity | values)
        if before is None:
            raise FencedError
        return sorted(before.get("marks", {}).get("SS", ()))


def revoke(table: Table) -> None:
    """Whoever holds the lease can commit nothing more, and the next wake-up takes it at once."""
    _update(
        table,
        "SET expires = :past ADD fence :one",
        "attribute_exists(fence)",
        {":past": _number(0), ":one": _number(1)},
    )


def _update(
    table: Table, change: str, condition: str, values: Json, returning: str = "ALL_OLD", **more: object
) -> Json | None:
    """None if the condition failed."""
    try:
        response = table.call(
            "update_item",
            Key=_KEY,
            UpdateExpression=change,
            ConditionExpression=condition,
            ExpressionAttributeValues=values,
            ReturnValues=returning,
            **more,
        )
    except AwsError as error:
        if error.code == "ConditionalCheckFailedException":
            return None
        raise
    return dict(response.get("Attributes", {}))


def _number(value: float) -> Json:
    return {"N": str(round(value, 3))}
