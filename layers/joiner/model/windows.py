"""A stretch of time that recurs: it opens on one cron schedule and closes on another."""

import math
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from cronsim import CronSim
from msgspec import Struct


class Window(Struct, frozen=True):
    opens: str
    closes: str
    time_zone: str

    def is_open(self, now: float) -> bool:
        return _firing(self.opens, self.time_zone, now // 60, ahead=False) > self.closed_at(now)

    def closed_at(self, now: float) -> float:
        return _firing(self.closes, self.time_zone, now // 60, ahead=False)

    def next_change(self, now: float) -> float:
        return _firing(self.closes if self.is_open(now) else self.opens, self.time_zone, now // 60, ahead=True)


@lru_cache(maxsize=256)
def _firing(schedule: str, time_zone: str, minute: float, ahead: bool) -> float:
    """The last one up to that minute, or the first after it."""
    found = next(CronSim(schedule, datetime.fromtimestamp(minute * 60 + 30, ZoneInfo(time_zone)), not ahead), None)
    return found.timestamp() if found else math.inf if ahead else -math.inf
