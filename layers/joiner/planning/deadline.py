"""The backstop on a plan's searches. They stop after counted work, and only a slow machine gets this far."""

from collections.abc import Callable


class Patience:
    def __init__(self, is_late: Callable[[], bool] = bool) -> None:
        self._is_late = is_late
        self.ran_out = False

    def is_over(self) -> bool:
        """Ask only where there is more to try: a yes marks the plan as cut short."""
        self.ran_out = self.ran_out or self._is_late()
        return self.ran_out
