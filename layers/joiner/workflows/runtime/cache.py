"""A cache whose entries expire, kept by a warm Lambda between invocations."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from joiner.aws.clients import AwsError
from joiner.model.clock import Clock

Value = TypeVar("Value")


class _Entry(NamedTuple):
    expires_at: float
    value: Any


class TtlCache:
    """Remembers values for a while. Losing the cache costs calls, never correctness."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._entries: dict[Hashable, _Entry] = {}
        self._last_loaded: dict[Hashable, Any] = {}  # for `get_or_last`; these never expire
        self._prune_above = 0

    def get(self, key: Hashable, seconds: float, load: Callable[[], Value]) -> Value:
        """Returns the cached value, or calls `load` and caches its result for `seconds`. An error is not cached."""
        now = self._clock.now()
        entry = self._entries.get(key)
        if entry is None or entry.expires_at <= now:
            entry = _Entry(now + seconds, load())
            self._entries[key] = entry
            self._prune(now)
        value: Value = entry.value
        return value

    def get_or_last(self, key: Hashable, seconds: float, load: Callable[[], Value]) -> Value:
        """Like `get`, but falls back to the last value loaded when `load` raises AwsError.

        The old value is then cached for `seconds` again, so that a throttled API is not called all the more often.
        """

        def load_or_last() -> Value:
            try:
                self._last_loaded[key] = load()
            except AwsError:
                if key not in self._last_loaded:
                    raise
            value: Value = self._last_loaded[key]
            return value

        return self.get(key, seconds, load_or_last)

    def forget(self, key: Hashable) -> None:
        """Makes the next read of this key load its value again."""
        self._entries.pop(key, None)

    def _prune(self, now: float) -> None:
        """Drops expired entries each time that the cache has doubled in size, so that an insert stays cheap."""
        if len(self._entries) > self._prune_above:
            entries = list(self._entries.items())  # a copy, as overlapping invocations may share a cache
            self._entries = {key: entry for key, entry in entries if entry.expires_at > now}
            self._prune_above = 2 * len(self._entries)
