"""The time limit on a plan's searches. They normally stop after counted work, so only a slow machine reaches it."""

from collections.abc import Callable


def never() -> bool:
    """The `is_expired` of a plan that has no time limit."""
    return False


class Deadline:
    """Asks the caller's clock whether time is up, and remembers if it was. The planner itself reads no clock."""

    def __init__(self, is_expired: Callable[[], bool] = never) -> None:
        self._has_time_passed = is_expired
        self.ran_out = False

    def is_expired(self) -> bool:
        """Whether time is up. Ask only where there is more to try, because a yes marks the plan as cut short."""
        self.ran_out = self.ran_out or self._has_time_passed()
        return self.ran_out
