"""The backstop on a plan's searches. They stop after counted work, and only a slow machine gets this far."""

from collections.abc import Callable


class Deadline:
    def __init__(self, is_expired: Callable[[], bool] = bool) -> None:
        self._is_expired = is_expired
        self.ran_out = False

    def is_over(self) -> bool:
        """Ask only where there is more to try: a yes marks the plan as cut short."""
        self.ran_out = self.ran_out or self._is_expired()
        return self.ran_out
