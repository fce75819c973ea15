"""A clock that runs with real time, and can also jump ahead."""

import threading
import time

_REAL_PAUSE_SECONDS = 0.03


class SandboxClock:
    """With `skips_sleep`, a sleep is a jump and a short real pause, in which the control plane can catch up."""

    def __init__(self, skips_sleep: bool) -> None:
        self.skips_sleep = skips_sleep
        self._ahead = 0.0
        self._lock = threading.Lock()

    def now(self) -> float:
        return time.time() + self._ahead

    def sleep(self, seconds: float) -> None:
        real = min(seconds, _REAL_PAUSE_SECONDS) if self.skips_sleep else seconds
        time.sleep(real)
        self.jump(seconds - real)

    def jump(self, seconds: float) -> None:
        with self._lock:
            self._ahead += seconds

    def reset(self) -> None:
        self._ahead = 0
