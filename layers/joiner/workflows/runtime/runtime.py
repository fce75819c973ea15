"""The Runtime: a workflow's only source of time, settings and clients."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct

from joiner.aws import bus, eks
from joiner.aws.clients import Aws, Json
from joiner.kube.api import KubeApi
from joiner.kube.transport import HttpTransport, Transport
from joiner.model.clock import Clock
from joiner.model.config.cluster import Config, ControlPlane
from joiner.state import bucket
from joiner.state.record_store import RecordStore
from joiner.state.table import Table
from joiner.workflows.runtime.cache import TtlCache
from joiner.workflows.runtime.cooldowns import Cooldowns
from joiner.workflows.runtime.telemetry import Telemetry

SETTINGS_PATH = "/joiner/settings"  # in Parameter Store, where the command line finds each cluster's Settings
_CONTROL_PLANE_KEY = "control plane"
_CONTROL_PLANE_SECONDS = 300


class Settings(Struct, frozen=True, rename=lambda name: f"JOINER_{name.upper()}"):
    """The names of the stack's resources, read from the Lambda's JOINER_* environment variables."""

    cluster: str
    table: str
    bucket: str
    bus: str
    config_bucket: str
    config_key: str
    profile_prefix: str  # starts the names of the instance profiles that the stack makes
    shadow: bool = False  # whether every pool is in shadow mode, so that nothing in EC2 or the cluster is changed
    # For `joiner replay`. These are only in Parameter Store, as a Lambda cannot refer to the rule that targets it.
    bus_arn: str = ""
    archive_arn: str = ""
    replay_rule_arn: str = ""
    history_table: str = ""  # empty in the parameter of a deployment that is older than the history


@dataclass(frozen=True)
class Runtime:
    """Everything outside the process that one invocation may use."""

    settings: Settings
    clock: Clock
    aws: Aws
    transport: Transport  # to the Kubernetes API server
    cache: TtlCache
    cooldowns: Cooldowns
    telemetry: Telemetry
    ends_at: float  # when Lambda will stop this invocation
    table_override: RecordStore | None = None  # replaces the table while DynamoDB does not answer

    @property
    def kube(self) -> KubeApi:
        return KubeApi(self.transport)

    @property
    def table(self) -> RecordStore:
        """Where records are read and written: the DynamoDB table, unless that is overridden."""
        return self.table_override or self.dynamodb_table

    @cached_property
    def dynamodb_table(self) -> Table:
        """The DynamoDB table itself, for the lease, which has no fallback."""
        return Table(self.aws, self.settings.table, self.clock, self.settings.history_table)

    @property
    def config(self) -> Config:
        """The deployed configuration, without live pools. Its S3 key is its hash, so the cached copy never expires."""
        location = (self.settings.config_bucket, self.settings.config_key)
        return self.cache.get(location, math.inf, lambda: bucket.read_config(self.aws, *location))

    @property
    def control_plane(self) -> ControlPlane:
        """What EKS says about the cluster, cached for a few minutes."""
        return _control_plane(self.settings, self.aws, self.cache)

    def forget_control_plane(self) -> None:
        """Makes the next read of `control_plane` ask EKS again."""
        self.cache.forget(_CONTROL_PLANE_KEY)

    def is_every_write_paused(self) -> bool:
        """Whether `joiner pause` or an uninstall has stopped every write. Reads the table each time."""
        return self.table.pauses().stops_every_write(self.clock.now())

    def deadline_in(self, seconds: float) -> Callable[[], bool]:
        """Returns a function that says whether `seconds` have passed since this call."""
        deadline = self.clock.now() + seconds
        return lambda: self.clock.now() >= deadline

    def publish(self, details: dict[str, Json]) -> None:
        """Publishes one event on the cluster's bus for each detail-type in `details`."""
        bus.publish(self.aws, self.settings.bus, details)


def eks_transport(settings: Settings, aws: Aws, cache: TtlCache) -> Transport:
    """Returns a transport to the cluster's API server, which looks up the endpoint and a token when it needs them."""
    return HttpTransport(lambda: _control_plane(settings, aws, cache), lambda: eks.token(aws, settings.cluster))


def _control_plane(settings: Settings, aws: Aws, cache: TtlCache) -> ControlPlane:
    return cache.get_or_last(_CONTROL_PLANE_KEY, _CONTROL_PLANE_SECONDS, lambda: eks.describe(aws, settings.cluster))
