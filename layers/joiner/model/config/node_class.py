"""An EC2NodeClass, and what its selectors resolve to in an AWS account."""

from typing import Any

from msgspec import Struct, field

from joiner.model.k8s.labels import RESERVATION_LABELS
from joiner.model.k8s.quantities import GIB
from joiner.model.k8s.requirements import Term

# The values of amiFamily.
AL2 = "AL2"
AL2023 = "AL2023"
BOTTLEROCKET = "Bottlerocket"
CUSTOM = "Custom"
# The Windows families, each with its value of the label node.kubernetes.io/windows-build.
WINDOWS_BUILDS = {"Windows2019": "10.0.17763", "Windows2022": "10.0.20348", "Windows2025": "10.0.26100"}
LAST_AL2_VERSION = (1, 32)  # the last Kubernetes version for which AWS publishes AL2 AMIs

CAPACITY_BLOCK = "capacity-block"
# EC2 starts to terminate a Capacity Block's instances this long before the block ends.
_RECLAIM_LEAD_SECONDS = 1800
_ULTRASERVER_RECLAIM_LEAD_SECONDS = 3600
_BLOCK_DRAIN_SECONDS = 600  # Joiner stops using the block this much earlier again, which leaves time to drain

STACK_ROLE = "JoinerNodeRole"  # as a node class's role, this name stands for the node role that the stack creates


class Selector(Struct, frozen=True, omit_defaults=True):
    """One selector term for AMIs, subnets, security groups, a placement group or capacity reservations.

    Every field that is set must match.
    """

    id: str = ""
    name: str = ""
    tags: dict[str, str] = {}
    owner: str = ""
    ssm_parameter: str = ""  # the SSM parameter that holds an AMI's id
    match_criteria: str = ""  # a capacity reservation's instanceMatchCriteria


class BlockDevice(Struct, frozen=True, omit_defaults=True):
    """One entry of blockDeviceMappings."""

    name: str  # deviceName, such as /dev/xvda
    ebs: dict[str, Any]  # the volume's settings, under the EC2 API's field names
    root: bool = False  # rootVolume: whether the kubelet keeps its data on this volume

    @property
    def size(self) -> int:
        """The volume's size in bytes, or 0 if it takes the size of its EBS snapshot."""
        return int(self.ebs.get("VolumeSize", 0)) * GIB


class Interface(Struct, frozen=True):
    """One entry of networkInterfaces."""

    card: int  # networkCardIndex
    device: int  # deviceIndex
    kind: str  # interfaceType: "interface" or "efa-only"


class Kubelet(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A node class's kubelet settings. They encode to the field names of Kubernetes' KubeletConfiguration."""

    max_pods: int | None = None
    pods_per_core: int | None = None
    system_reserved: dict[str, str] = {}
    kube_reserved: dict[str, str] = {}
    eviction_hard: dict[str, str] = {}
    eviction_soft: dict[str, str] = {}
    eviction_soft_grace_period: dict[str, str] = {}
    eviction_max_pod_grace_period: int | None = None
    cluster_dns: tuple[str, ...] = field(default=(), name="clusterDNS")
    image_gc_high: int | None = field(default=None, name="imageGCHighThresholdPercent")
    image_gc_low: int | None = field(default=None, name="imageGCLowThresholdPercent")
    cpu_cfs_quota: bool | None = field(default=None, name="cpuCFSQuota")
    other: dict[str, Any] = {}  # further KubeletConfiguration fields, which only AL2023 takes


class NodeClass(Struct, frozen=True, omit_defaults=True):
    """An EC2NodeClass: the AWS settings of a pool's nodes."""

    name: str
    family: str = AL2023  # amiFamily
    alias: tuple[str, str] | None = (AL2023, "latest")  # an AMI family and release; None if `images` selects the AMIs
    images: tuple[Selector, ...] = ()  # amiSelectorTerms
    subnets: tuple[Selector, ...] = ()  # subnetSelectorTerms
    security_groups: tuple[Selector, ...] = ()  # securityGroupSelectorTerms
    role: str = STACK_ROLE
    instance_profile: str = ""  # takes the place of the role
    tags: dict[str, str] = {}
    kubelet: Kubelet = Kubelet()
    user_data_hash: str = ""  # the user data itself can hold secrets, so it stays out of snapshots
    block_devices: tuple[BlockDevice, ...] = ()
    instance_store_raid: bool = False  # whether instanceStorePolicy is RAID0
    metadata_options: dict[str, Any] = {}  # this and the next two use the EC2 API's field names
    connection_tracking: dict[str, int] = {}
    cpu_options: dict[str, str] = {}
    detailed_monitoring: bool = False
    public_address: bool | None = None  # associatePublicIPAddress; None leaves it to the subnet
    prefix_count: int | None = None  # ipPrefixCount
    interfaces: tuple[Interface, ...] = ()
    placement_group: Selector | None = None
    context: str = ""  # passed on as CreateFleet's Context
    reservations: tuple[Selector, ...] = ()  # capacityReservationSelectorTerms

    @property
    def is_windows(self) -> bool:
        return self.family in WINDOWS_BUILDS

    @property
    def efa_interface_count(self) -> int:
        """The number of EFA-only network interfaces that its nodes are launched with."""
        return sum(interface.kind == "efa-only" for interface in self.interfaces)


class Subnet(Struct, frozen=True):
    """A VPC subnet that a node class selects."""

    id: str
    zone: str
    zone_id: str
    free_addresses: int


class Image(Struct, frozen=True):
    """An AMI that a node class selects."""

    id: str
    # The requirements that an instance type's labels must meet for it to boot this AMI.
    requirements: Term = field(name="suits")


class PlacementGroup(Struct, frozen=True):
    """The EC2 placement group that a node class selects."""

    id: str
    strategy: str  # "cluster", "partition" or "spread"
    partitions: int = 0


class Reservation(Struct, frozen=True, omit_defaults=True):
    """An On-Demand Capacity Reservation or a Capacity Block that a node class selects."""

    id: str
    instance_type: str
    zone: str
    free: int  # the number of further instances that it had room for when it was read
    kind: str = "default"  # or CAPACITY_BLOCK
    interruptible: bool = False  # whether its owner can reclaim the capacity
    ends_at: float | None = None

    @property
    def reclaimed_at(self) -> float | None:
        """When EC2 starts to terminate a Capacity Block's instances.

        None for any other reservation, whose instances keep running when it ends.
        """
        if not self.ends_at or self.kind != CAPACITY_BLOCK:
            return None
        is_ultraserver = "-gb" in self.instance_type
        return self.ends_at - (_ULTRASERVER_RECLAIM_LEAD_SECONDS if is_ultraserver else _RECLAIM_LEAD_SECONDS)

    def is_ending(self, now: float) -> bool:
        """Whether this is a Capacity Block that EC2 is about to reclaim, so that its nodes have to be drained."""
        return self.reclaimed_at is not None and now >= self.reclaimed_at - _BLOCK_DRAIN_SECONDS

    def labels(self) -> dict[str, str]:
        """Returns the labels of a node that runs in this reservation."""
        return dict(zip(RESERVATION_LABELS, (self.id, self.kind, str(self.interruptible).lower()), strict=True))


class ResolvedClass(Struct, frozen=True, omit_defaults=True):
    """The AWS resources that a node class's selectors match. Karpenter keeps these in the EC2NodeClass's status."""

    subnets: tuple[Subnet, ...] = ()
    security_groups: tuple[str, ...] = ()
    images: tuple[Image, ...] = ()  # an instance type gets the first AMI that suits it
    placement_group: PlacementGroup | None = None
    problem: str = ""  # why no node can be launched from this class
    reservations: tuple[Reservation, ...] = ()
    # When the selectors were resolved; 0 if there was no account to ask. A node that was launched later may follow a
    # newer resolution, so it is not checked for drift against this one.
    read_at: float = 0
    # The AMIs that are younger than minImageAge, each with the time at which it is old enough.
    young_images: dict[str, float] = {}
