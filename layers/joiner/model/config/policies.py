"""The Cluster's optional policies: sleep, spot share, surge, roll-outs and standby nodes. See docs/policies.md."""

import hashlib
import math
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from cronsim import CronSim
from msgspec import Struct


class Window(Struct, frozen=True):
    """A recurring period, from each firing of one cron schedule to the next firing of another."""

    opens: str
    closes: str
    time_zone: str

    def is_open(self, now: float) -> bool:
        opened_at = _cron_firing(self.opens, self.time_zone, now // 60, ahead=False)
        return opened_at > self.closed_at(now)

    def closed_at(self, now: float) -> float:
        """Returns when the window last closed."""
        return _cron_firing(self.closes, self.time_zone, now // 60, ahead=False)

    def next_change(self, now: float) -> float:
        """Returns when the window next closes if it is open, and otherwise when it next opens."""
        schedule = self.closes if self.is_open(now) else self.opens
        return _cron_firing(schedule, self.time_zone, now // 60, ahead=True)


@lru_cache(maxsize=256)
def _cron_firing(schedule: str, time_zone: str, minute: float, ahead: bool) -> float:
    """Returns the schedule's first firing after a minute if `ahead`, and otherwise its last up to that minute.

    Time is given in minutes since the epoch, so that all calls within one minute share a cache entry. A schedule that
    has no such firing gives infinity, in the direction of the search.
    """
    mid_minute = datetime.fromtimestamp(minute * 60 + 30, ZoneInfo(time_zone))
    firing = next(CronSim(schedule, mid_minute, reverse=not ahead), None)
    if firing:
        return firing.timestamp()
    return math.inf if ahead else -math.inf


class Sleep(Struct, frozen=True):
    """A window in which some pools launch nothing and all their nodes are drained."""

    window: Window
    pools: tuple[str, ...]  # empty means all
    drain_seconds: float  # drainTimeout: how long PodDisruptionBudgets may delay each node's drain

    def covers(self, pool: str) -> bool:
        return not self.pools or pool in self.pools


def last_wake_time(sleeps: Iterable[Sleep], now: float) -> float:
    """Returns when a sleep window last closed, or minus infinity if none ever has."""
    return max((sleep.window.closed_at(now) for sleep in sleeps), default=-math.inf)


class SpotShare(Struct, frozen=True):
    """A limit on how much of a pool's CPU may be spot."""

    spot_percent: int | None  # the highest percentage of its CPU that may be spot; None means no limit
    floor: int  # onDemandFloor: this many millicores must not be spot

    def max_spot(self, total: int) -> int:
        """Returns how many millicores may be spot in a pool of `total` millicores."""
        share = total if self.spot_percent is None else total * self.spot_percent // 100
        return max(min(share, total - self.floor), 0)


class Surge(Struct, frozen=True):
    """Where a drain may start a pod's successor before it evicts the pod."""

    namespaces: tuple[str, ...] = ()  # the namespaces whose pods may opt in
    timeout: float = 600  # how many seconds the successor has to become Ready


class Rollout(Struct, frozen=True, omit_defaults=True):
    """How new AMIs, changed pools and new DaemonSets reach the nodes."""

    min_image_age: float = 0  # how many seconds old an AMI must be before it is used
    canary_seconds: float | None = None  # how long one new node must be healthy before other drifted nodes go
    makes_room: bool = False  # whether pods are evicted to make room for a DaemonSet's pending pod


class Standby(Struct, frozen=True):
    """How many stopped instances a pool keeps, of which type, and with which images on their disks."""

    nodes: int
    instance_type: str
    images: tuple[str, ...] = ()

    @property
    def images_digest(self) -> str:
        """Identifies the set of images. NodeClaims store it, so its form must not change."""
        return hashlib.sha256(" ".join(sorted(set(self.images))).encode()).hexdigest()[:16]
