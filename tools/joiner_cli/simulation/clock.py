"""The simulation's clock, which jumps from one event to the next, and how long things take."""

import heapq
import itertools
import math
from collections.abc import Callable
from enum import IntEnum, auto
from typing import NamedTuple

WAKE_SECONDS = 1  # from a change in the cluster until the Lambda that it wakes has observed it
TICK_SECONDS = 60

Event = Callable[[], None]


class Timings(NamedTuple):
    """How long the steps outside Joiner take, in seconds. The defaults are assumptions for EKS."""

    boot: tuple[float, float, float] = (30, 75, 45)  # from launch to a Ready node: the least, the most and the mode
    shutdown: int = 45  # from TerminateInstances until the instance has gone; this is not billed
    pod_start: int = 10  # from binding until the pod is Ready
    pod_stop: int = 5  # from deletion until the pod has gone, unless its grace period is shorter
    first_tick: int = 30  # from the start of the trace; mid-minute, as many traces change on the minute


class Turn(IntEnum):
    """The order of the events within one second."""

    CLUSTER = auto()  # the trace, the controllers and the kubelets
    SCHEDULER = auto()
    PROVISION = auto()
    CONSOLIDATE = auto()
    DRAIN = auto()


class VirtualClock:
    """A queue of events, each at a whole second of Unix time."""

    def __init__(self, start: int) -> None:
        self._now = start
        self._queue: list[tuple[int, Turn, int, Event]] = []
        self._queued: set[tuple[int, Event]] = set()
        self._sequence = itertools.count()

    def now(self) -> float:
        return self._now

    def after(self, seconds: float, event: Event, turn: Turn = Turn.CLUSTER) -> None:
        """Queues an event, unless the same event is already queued for that second."""
        time = self._now + math.ceil(seconds)
        if (time, event) not in self._queued:
            self._queued.add((time, event))
            heapq.heappush(self._queue, (time, turn, next(self._sequence), event))

    def run_until(self, end: int) -> None:
        """Runs the events that come before `end`."""
        while self._queue and self._queue[0][0] < end:
            self._now, _, _, event = heapq.heappop(self._queue)
            self._queued.remove((self._now, event))
            event()
        self._now = end
