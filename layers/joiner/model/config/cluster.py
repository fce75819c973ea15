"""A cluster's configuration, and what EKS reports about its control plane."""

import base64
import hashlib
from enum import StrEnum

from msgspec import Struct, field

from joiner.model.config.deployment import Deployment
from joiner.model.config.headroom import CapacityBuffer
from joiner.model.config.node_class import STACK_ROLE, NodeClass
from joiner.model.config.node_pool import NodePool
from joiner.model.config.policies import Rollout, Sleep, SpotShare, Standby, Surge
from joiner.model.config.pricing import Commitment, Overlay
from joiner.model.k8s.quantities import CPU, MEMORY, Resources

DEFAULT_REGION = "us-east-1"
JOIN_WAIT_SECONDS = 20
VM_MEMORY_OVERHEAD = 0.075  # Karpenter's default


class Mode(StrEnum):
    """How far Joiner is in charge of a pool."""

    ACTIVE = "active"  # Joiner launches and disrupts the pool's nodes
    SHADOW = "shadow"  # Joiner only reports what it would do
    HAND_BACK = "handBack"  # Joiner drains its nodes of the pool, for another autoscaler to replace


class Thresholds(Struct, frozen=True, omit_defaults=True):
    """The thresholds that a consolidation in one pool has to meet."""

    saving_per_pod: float = 0.0005  # the least saving for each evicted pod, in dollars an hour
    utilization: int | None = None  # only nodes with less than this percentage requested are candidates
    is_saving_fixed: bool = False  # whether the Cluster sets the saving, so that growth does not raise it


class Scoring(Struct, frozen=True, omit_defaults=True):
    """The scoring strategy of kube-scheduler's NodeResourcesFit plugin, which EKS lets a cluster choose."""

    most_allocated: bool = False  # whether it prefers full nodes; the default, LeastAllocated, prefers empty ones
    weights: tuple[tuple[str, int], ...] = ((CPU, 1), (MEMORY, 1))  # the resources that it scores


class Cluster(Struct, frozen=True, omit_defaults=True):
    """The Cluster manifest: Joiner's settings for one EKS cluster. docs/manifests.md describes them."""

    name: str
    region: str | None = None
    account: str | None = None
    version: str | None = None  # the Kubernetes version, for checks that run without an AWS account
    shadow: bool = False  # whether every pool is in shadow mode, so that nothing at all is changed
    mode: Mode = Mode.ACTIVE  # the mode of the pools that `pool_modes` does not list
    pool_modes: dict[str, Mode] = {}
    live_pools: bool = False  # whether NodePools and EC2NodeClasses are also read from the API server
    triggers: tuple[str, ...] = ("watch",)  # the Lambdas that wake Joiner between ticks: "watch" and "audit"
    limits: Resources = {}  # on all pools together
    pool_limits: dict[str, Resources] = {}  # by pool; these apply as well as the NodePool's limits
    prefix_delegation: bool = False  # whether the VPC CNI assigns address prefixes, which raises maxPods
    ipv6: bool = False
    time_zone: str = "UTC"  # of the schedules of disruption budgets
    forceful_expiry: bool = False  # whether an expired node is drained without waiting for a replacement
    repair: bool = True  # whether unhealthy nodes are replaced
    node_fee: float = 0  # what the planner adds to the cost of each node, in dollars an hour
    join_wait: float = JOIN_WAIT_SECONDS  # the longest that the join barrier keeps a registered node tainted
    rebalanced: tuple[str, ...] = ()  # the pools that act on EC2's rebalance recommendations
    deployment: Deployment = Deployment()
    thresholds: dict[str, Thresholds] = {}  # by pool
    sleeps: tuple[Sleep, ...] = ()
    spot_shares: dict[str, SpotShare] = field(default={}, name="mixes")  # by pool
    commitments: tuple[Commitment, ...] = ()  # in the order in which AWS applies them
    overlays: tuple[Overlay, ...] = ()  # in order of precedence
    buffers: tuple[CapacityBuffer, ...] = ()  # headroom
    surge: Surge = Surge()
    rollout: Rollout = Rollout()
    zones_to_leave: tuple[str, ...] = field(default=(), name="left_zones")  # zone names or zone ids
    follows_zonal_shift: bool = False  # whether Joiner also leaves a zone that a zonal shift has moved traffic from
    binds_pods: bool = False  # `placement: bind`: whether Joiner binds a plan's pods to the nodes that it launches
    scoring: Scoring = Scoring()
    performance_pools: tuple[str, ...] = ()  # the pools that compare prices for equal CPU work
    min_cpu_speeds: dict[str, float] = {}  # by pool; a vCPU of c7i has a speed of 1
    steered_namespaces: tuple[str, ...] = ()  # those in which Joiner steers scale-in, by pod deletion costs
    reserved_enis: int = 0  # the network interfaces of each node that give pods no address
    has_overlay_network: bool = False  # `podNetwork: overlay`: whether pods' addresses come from outside the VPC
    ignores_preferences: bool = False  # `preferencePolicy: Ignore`
    relaxes_min_values: bool = False  # `minValuesPolicy: BestEffort`
    vm_memory_overhead: float = VM_MEMORY_OVERHEAD  # the share of an instance's memory that never reaches the kubelet
    certificates: tuple[str, ...] = ()  # in a snapshot, `ControlPlane.certificates`
    standby: dict[str, Standby] = {}  # by pool

    def mode_of(self, pool: str) -> Mode:
        """Returns a pool's mode. The Cluster's `shadow` overrides every other setting."""
        return Mode.SHADOW if self.shadow else self.pool_modes.get(pool, self.mode)


class Config(Struct, frozen=True):
    """Every manifest of one cluster, validated. This is what a deploy uploads and the Lambdas read."""

    cluster: Cluster
    pools: tuple[NodePool, ...]
    classes: dict[str, NodeClass]
    # By node class name. User data can hold secrets, so it is kept apart from the classes, which snapshots include.
    user_data: dict[str, str] = {}
    format: int = 1

    @property
    def identity_classes(self) -> list[NodeClass]:
        """Node classes that between them name every IAM role and instance profile that a node may have.

        Live node classes are represented by stand-ins for the roles that the Cluster allows them, because editing a
        live class must not be able to add a role.
        """
        node_classes = list(self.classes.values())
        if self.cluster.live_pools:
            deployment = self.cluster.deployment
            allowed_roles = (STACK_ROLE, *deployment.live_roles, *deployment.instance_profiles)
            node_classes += [NodeClass("", role=role) for role in allowed_roles]
        return node_classes


class ControlPlane(Struct, frozen=True):
    """An EKS cluster as DescribeCluster reports it: what a client or a new node needs, and how it schedules."""

    name: str
    endpoint: str
    certificate_authority: str  # base64
    service_cidr: str
    version: str  # the Kubernetes version
    vpc: str = ""
    arn: str = ""
    scoring: Scoring = Scoring()

    @property
    def ipv6(self) -> bool:
        return ":" in self.service_cidr

    @property
    def certificates(self) -> tuple[str, ...]:
        """A digest of each certificate in the certificate authority's bundle, which has two during a rotation."""
        bundle = b"".join(base64.b64decode(self.certificate_authority).split())
        *certificates, _ = bundle.split(b"-----ENDCERTIFICATE-----")
        return tuple(sorted(hashlib.sha256(certificate).hexdigest()[:8] for certificate in certificates))


def minor_version(version: str) -> tuple[int, ...]:
    """Returns a Kubernetes version's major and minor numbers for comparison, such as (1, 32) for "1.32.4"."""
    return tuple(int(part) for part in version.split(".")[:2])
