"""A cache whose entries expire, kept by a warm Lambda between invocations."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from joiner.aws.clients import AwsError
from joiner.model.clock import Clock

Value = TypeVar("Value")


class TtlCache:
    """What a warm function remembers for a while. Losing it costs calls, never correctness."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._entries: dict[Hashable, tuple[float, Any]] = {}
        self._last: dict[Hashable, Any] = {}
        self._prune_at = 0

    def get(self, key: Hashable, seconds: float, load: Callable[[], Value]) -> Value:
        now = self._clock.now()
        entry = self._entries.get(key)
        if entry is None or entry[0] <= now:
            entry = self._entries[key] = (now + seconds, load())
            if len(self._entries) > self._prune_at:
                self._entries = {old: kept for old, kept in list(self._entries.items()) if kept[0] > now}
                self._prune_at = 2 * len(self._entries)
        value: Value = entry[1]
        return value

    def get_or_last(self, key: Hashable, seconds: float, load: Callable[[], Value]) -> Value:
        """Where AWS does not answer, the last value serves for as long again, so that a throttle is not fed."""

        def load_or_last() -> Value:
            try:
                self._last[key] = load()
            except AwsError:
                if key not in self._last:
                    raise
            value: Value = self._last[key]
            return value

        return self.get(key, seconds, load_or_last)

    def __contains__(self, key: Hashable) -> bool:
        return self._entries.get(key, (0, None))[0] > self._clock.now()

    def forget(self, key: Hashable) -> None:
        self._entries.pop(key, None)
