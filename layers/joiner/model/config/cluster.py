"""A cluster's configuration, and what EKS says about the cluster."""

from enum import StrEnum

from msgspec import Struct, field

from joiner.model.config.deployment import Deployment
from joiner.model.config.headroom import CapacityBuffer
from joiner.model.config.node_class import STACK_ROLE, NodeClass
from joiner.model.config.node_pool import NodePool
from joiner.model.config.policies import Rollout, Sleep, SpotShare, Surge
from joiner.model.config.pricing import Commitment, Overlay
from joiner.model.k8s.quantities import Resources

DEFAULT_REGION = "us-east-1"
JOIN_WAIT_SECONDS = 20


class Mode(StrEnum):
    ACTIVE = "active"
    SHADOW = "shadow"
    HAND_BACK = "handBack"


class Thresholds(Struct, frozen=True, omit_defaults=True):
    """What a pool's consolidation has to clear."""

    saving_per_pod: float = 0.0005  # dollars an hour, for each pod evicted
    utilization: int | None = None  # percent; only nodes below it are candidates


class Cluster(Struct, frozen=True, omit_defaults=True):
    """The Cluster document."""

    name: str
    region: str | None = None
    account: str | None = None
    version: str | None = None  # of Kubernetes, for checks made without an account
    shadow: bool = False  # whether every pool is in shadow mode, so that nothing at all is changed
    mode: Mode = Mode.ACTIVE  # of the pools that have none of their own
    pool_modes: dict[str, Mode] = {}
    live_pools: bool = False
    triggers: tuple[str, ...] = ("watch",)
    limits: Resources = {}
    pool_limits: dict[str, Resources] = {}
    prefix_delegation: bool = False
    ipv6: bool = False
    time_zone: str = "UTC"  # of budget schedules
    forceful_expiry: bool = False
    repair: bool = True
    node_fee: float = 0  # dollars an hour
    join_wait: float = JOIN_WAIT_SECONDS
    rebalanced: tuple[str, ...] = ()  # the pools that act on rebalance recommendations
    deployment: Deployment = Deployment()
    thresholds: dict[str, Thresholds] = {}  # by pool
    sleeps: tuple[Sleep, ...] = ()
    spot_shares: dict[str, SpotShare] = field(default={}, name="mixes")  # by pool
    commitments: tuple[Commitment, ...] = ()  # in the order in which AWS applies them
    overlays: tuple[Overlay, ...] = ()  # the one that prevails first
    buffers: tuple[CapacityBuffer, ...] = ()
    surge: Surge = Surge()
    rollout: Rollout = Rollout()
    zones_to_leave: tuple[str, ...] = field(default=(), name="left_zones")  # names or ids
    follows_zonal_shift: bool = False

    def mode_of(self, pool: str) -> Mode:
        return Mode.SHADOW if self.shadow else self.pool_modes.get(pool, self.mode)


class Config(Struct, frozen=True):
    """Every manifest of one cluster, validated. This is what a deploy uploads and the Lambdas read."""

    cluster: Cluster
    pools: tuple[NodePool, ...]
    classes: dict[str, NodeClass]
    user_data: dict[str, str] = {}  # by class name; apart from the classes, so that no snapshot holds it
    format: int = 1

    @property
    def identities(self) -> list[NodeClass]:
        """A class for each role and instance profile that nodes may have: editing a live class must not add one."""
        own = self.cluster.deployment
        live = [NodeClass("", role=role) for role in (STACK_ROLE, *own.live_roles, *own.instance_profiles)]
        return [*self.classes.values(), *(live if self.cluster.live_pools else ())]


class ControlPlane(Struct, frozen=True):
    name: str
    endpoint: str
    certificate_authority: str  # base64
    service_cidr: str
    version: str
    vpc: str = ""
    arn: str = ""

    @property
    def ipv6(self) -> bool:
        return ":" in self.service_cidr


def minor_version(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])
