"""All that a workflow may use of the outside world."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct

from joiner.aws import bus, eks
from joiner.aws.clients import Aws, AwsError, Json
from joiner.kube.api import KubeApi
from joiner.kube.transport import HttpTransport, Transport
from joiner.model.clock import Clock
from joiner.model.config.cluster import Config, ControlPlane
from joiner.state import objects
from joiner.state.table import Table
from joiner.workflows.telemetry import Telemetry

SETTINGS_PATH = "/joiner/settings"  # in Parameter Store, with one parameter per cluster, for the command line
CONTROL_PLANE = "control plane"  # its key in the memo
_CONTROL_PLANE_SECONDS = 300

Value = TypeVar("Value")


class Settings(Struct, frozen=True, rename=lambda name: f"JOINER_{name.upper()}"):
    """From the function's environment variables."""

    cluster: str
    table: str
    bucket: str
    bus: str
    config_bucket: str
    config_key: str
    profile_prefix: str  # of the instance profiles that the stack makes
    shadow: bool = False
    # For `joiner replay`, and in the parameter alone: a function cannot name the rule that targets it.
    bus_arn: str = ""
    archive_arn: str = ""
    replay_rule_arn: str = ""


class Memo:
    """What a warm function remembers for a while. Losing it costs calls, never correctness."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._entries: dict[Hashable, tuple[float, Any]] = {}
        self._last: dict[Hashable, Any] = {}
        self._prune_at = 0

    def get(self, key: Hashable, seconds: float, load: Callable[[], Value]) -> Value:
        now = self._clock.now()
        entry = self._entries.get(key)
        if entry is None or entry[0] <= now:
            entry = self._entries[key] = (now + seconds, load())
            if len(self._entries) > self._prune_at:
                self._entries = {old: kept for old, kept in list(self._entries.items()) if kept[0] > now}
                self._prune_at = 2 * len(self._entries)
        value: Value = entry[1]
        return value

    def get_or_last(self, key: Hashable, seconds: float, load: Callable[[], Value]) -> Value:
        """Where AWS does not answer, the last value serves for as long again, so that a throttle is not fed."""

        def load_or_last() -> Value:
            try:
                self._last[key] = load()
            except AwsError:
                if key not in self._last:
                    raise
            value: Value = self._last[key]
            return value

        return self.get(key, seconds, load_or_last)

    def __contains__(self, key: Hashable) -> bool:
        return self._entries.get(key, (0, None))[0] > self._clock.now()

    def forget(self, key: Hashable) -> None:
        self._entries.pop(key, None)


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    clock: Clock
    aws: Aws
    transport: Transport
    memo: Memo
    telemetry: Telemetry
    ends_at: float  # when Lambda will stop this invocation
    stand_in: Table | None = None  # for the table

    @property
    def kube(self) -> KubeApi:
        return KubeApi(self.transport)

    @property
    def table(self) -> Table:
        return self.stand_in or Table(self.aws, self.settings.table, self.clock)

    @property
    def config(self) -> Config:
        """Its key is its content hash, so it never goes stale."""
        where = (self.settings.config_bucket, self.settings.config_key)
        return self.memo.get(where, math.inf, lambda: objects.read_config(self.aws, *where))

    @property
    def control_plane(self) -> ControlPlane:
        return _control_plane(self.settings, self.aws, self.memo)

    def alarm(self, seconds: float) -> Callable[[], bool]:
        """Says whether that long has passed."""
        due = self.clock.now() + seconds
        return lambda: self.clock.now() >= due

    def publish(self, details: dict[str, Json]) -> None:
        bus.publish(self.aws, self.settings.bus, details)


def eks_transport(settings: Settings, aws: Aws, memo: Memo) -> Transport:
    return HttpTransport(lambda: _control_plane(settings, aws, memo), lambda: eks.token(aws, settings.cluster))


def _control_plane(settings: Settings, aws: Aws, memo: Memo) -> ControlPlane:
    return memo.get_or_last(CONTROL_PLANE, _CONTROL_PLANE_SECONDS, lambda: eks.describe(aws, settings.cluster))
