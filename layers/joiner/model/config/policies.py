"""The Cluster's settings that are off unless set. docs/policies.md says what each does."""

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


class Sleep(Struct, frozen=True):
    window: Window
    pools: tuple[str, ...]  # empty means all
    drain_seconds: float

    def covers(self, pool: str) -> bool:
        return not self.pools or pool in self.pools


class SpotShare(Struct, frozen=True):
    """Of a pool's spot and other capacity."""

    spot_percent: int | None
    floor: int  # millicores

    def max_spot(self, total: int) -> int:
        share = total if self.spot_percent is None else total * self.spot_percent // 100
        return max(min(share, total - self.floor), 0)


class Surge(Struct, frozen=True):
    namespaces: tuple[str, ...] = ()
    timeout: float = 600


class Rollout(Struct, frozen=True, omit_defaults=True):
    min_image_age: float = 0
    canary_seconds: float | None = None
    makes_room: bool = False  # for DaemonSets
