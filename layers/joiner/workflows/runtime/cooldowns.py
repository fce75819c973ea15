"""Doing something at most once in a while, such as repeating a warning or retrying a failed fetch."""

from collections.abc import Callable, Hashable

from joiner.model.clock import Clock


class Cooldowns:
    """Remembers which actions were taken recently. A warm Lambda keeps these, and a cold one may repeat an action."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._ends_at: dict[Hashable, float] = {}
        self._prune_above = 0

    def once(self, key: Hashable, seconds: float, action: Callable[[], object]) -> None:
        """Calls `action`, unless it was called under this key less than `seconds` ago.

        An action that raises starts no cooldown, so the next call tries it again.
        """
        if not self.is_active(key):
            started_at = self._clock.now()
            action()
            self._start_at(key, started_at, seconds)

    def is_active(self, key: Hashable) -> bool:
        """Whether this key's cooldown has started and has not yet ended."""
        return self._ends_at.get(key, 0) > self._clock.now()

    def start(self, key: Hashable, seconds: float) -> None:
        self._start_at(key, self._clock.now(), seconds)

    def clear(self, key: Hashable) -> None:
        self._ends_at.pop(key, None)

    def _start_at(self, key: Hashable, now: float, seconds: float) -> None:
        self._ends_at[key] = now + seconds
        if len(self._ends_at) > self._prune_above:  # keys name pods, so ended cooldowns would otherwise pile up
            cooldowns = list(self._ends_at.items())
            self._ends_at = {other: ends_at for other, ends_at in cooldowns if ends_at > now}
            self._prune_above = 2 * len(self._ends_at)
