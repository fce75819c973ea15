"""All that a workflow may use of the outside world."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from joiner.aws import bus, eks
from joiner.aws.clients import Aws, Json
from joiner.kube.api import KubeApi
from joiner.kube.transport import HttpTransport, Transport
from joiner.model.clock import Clock
from joiner.model.config.cluster import Config, ControlPlane
from joiner.state import bucket
from joiner.state.table import Table
from joiner.workflows.runtime.cache import TtlCache
from joiner.workflows.runtime.telemetry import Telemetry

SETTINGS_PATH = "/joiner/settings"  # in Parameter Store, with one parameter per cluster, for the command line
CONTROL_PLANE = "control plane"  # its key in the memo
_CONTROL_PLANE_SECONDS = 300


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


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    clock: Clock
    aws: Aws
    transport: Transport
    cache: TtlCache
    telemetry: Telemetry
    ends_at: float  # when Lambda will stop this invocation
    table_override: Table | None = None  # for the table

    @property
    def kube(self) -> KubeApi:
        return KubeApi(self.transport)

    @property
    def table(self) -> Table:
        return self.table_override or Table(self.aws, self.settings.table, self.clock)

    @property
    def config(self) -> Config:
        """Its key is its content hash, so it never goes stale."""
        where = (self.settings.config_bucket, self.settings.config_key)
        return self.cache.get(where, math.inf, lambda: bucket.read_config(self.aws, *where))

    @property
    def control_plane(self) -> ControlPlane:
        return _control_plane(self.settings, self.aws, self.cache)

    def deadline_in(self, seconds: float) -> Callable[[], bool]:
        """Says whether that long has passed."""
        due = self.clock.now() + seconds
        return lambda: self.clock.now() >= due

    def publish(self, details: dict[str, Json]) -> None:
        bus.publish(self.aws, self.settings.bus, details)


def eks_transport(settings: Settings, aws: Aws, cache: TtlCache) -> Transport:
    return HttpTransport(lambda: _control_plane(settings, aws, cache), lambda: eks.token(aws, settings.cluster))


def _control_plane(settings: Settings, aws: Aws, cache: TtlCache) -> ControlPlane:
    return cache.get_or_last(CONTROL_PLANE, _CONTROL_PLANE_SECONDS, lambda: eks.describe(aws, settings.cluster))
