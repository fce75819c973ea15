"""A clock that runs with real time, and can also jump ahead or be held."""

import contextlib
import threading
import time
from collections.abc import Iterator

_REAL_PAUSE_SECONDS = 0.03


class SandboxClock:
    """With `skips_sleep`, a sleep is a jump and a short real pause, in which the control plane can catch up."""

    def __init__(self, skips_sleep: bool) -> None:
        self.skips_sleep = skips_sleep
        self._ahead = 0.0
        self._holds, self._held_at = 0, 0.0
        self._lock = threading.RLock()

    def now(self) -> float:
        with self._lock:
            return self._held_at if self._holds else time.time() + self._ahead

    def sleep(self, seconds: float) -> None:
        wake_at = self.now() + seconds
        real = min(seconds, _REAL_PAUSE_SECONDS) if self.skips_sleep else seconds
        time.sleep(real)
        with self._lock:
            skipped = max(wake_at - self.now(), 0)  # sleeps that overlap do not add up
            self._ahead += max(skipped - real, 0) if self._holds else skipped
            self._held_at += skipped

    def advance_to(self, moment: float) -> None:
        with self._lock:
            self.jump(max(moment - self.now(), 0))

    def jump(self, seconds: float) -> None:
        with self._lock:
            self._ahead += seconds
            self._held_at += seconds

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A block in which only sleeps and jumps move the clock, so that a slow machine reads the same times.

        When the last hold ends the clock makes up the real time, as the control plane stamps its objects by that.
        """
        with self._lock:
            self._held_at = self.now()
            self._holds += 1
        try:
            yield
        finally:
            with self._lock:
                self._holds -= 1
                if not self._holds:  # it must not go back
                    self._ahead = max(self._ahead, self._held_at - time.time())

    def reset(self) -> None:
        with self._lock:
            self._ahead, self._held_at = 0, time.time()
