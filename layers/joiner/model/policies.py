"""The Cluster's settings that are off unless set. docs/policies.md says what each does."""

from msgspec import Struct

from joiner.model.windows import Window


class Sleep(Struct, frozen=True):
    window: Window
    pools: tuple[str, ...]  # empty means all
    drain_seconds: float

    def covers(self, pool: str) -> bool:
        return not self.pools or pool in self.pools


class Mix(Struct, frozen=True):
    """Of a pool's spot and other capacity."""

    spot_percent: int | None
    floor: int  # millicores

    def most_spot(self, total: int) -> int:
        share = total if self.spot_percent is None else total * self.spot_percent // 100
        return max(min(share, total - self.floor), 0)


class Surge(Struct, frozen=True):
    namespaces: tuple[str, ...] = ()
    timeout: float = 600


class Rollout(Struct, frozen=True, omit_defaults=True):
    min_image_age: float = 0
    canary_seconds: float | None = None
    makes_room: bool = False  # for DaemonSets
