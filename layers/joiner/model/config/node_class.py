"""An EC2NodeClass, and what its selectors resolve to in an account."""

from typing import Any

from msgspec import Struct, field

from joiner.model.k8s.labels import OF_RESERVATION
from joiner.model.k8s.quantities import GIB
from joiner.model.k8s.requirements import Term

AL2 = "AL2"
AL2023 = "AL2023"
BOTTLEROCKET = "Bottlerocket"
CUSTOM = "Custom"
WINDOWS_BUILDS = {"Windows2019": "10.0.17763", "Windows2022": "10.0.20348", "Windows2025": "10.0.26100"}
CAPACITY_BLOCK = "capacity-block"
_BLOCK_DRAIN_SECONDS = 600
LAST_AL2_VERSION = (1, 32)

STACK_ROLE = "JoinerNodeRole"  # as a class's role, this stands for the node role that the stack creates


class Selector(Struct, frozen=True, omit_defaults=True):
    """One selector term: every field that is set must match."""

    id: str = ""
    name: str = ""
    tags: dict[str, str] = {}
    owner: str = ""
    ssm_parameter: str = ""
    match_criteria: str = ""


class BlockDevice(Struct, frozen=True, omit_defaults=True):
    name: str
    ebs: dict[str, Any]  # in EC2's own field names
    root: bool = False

    @property
    def size(self) -> int:
        """Bytes, or 0 where the snapshot decides."""
        return int(self.ebs.get("VolumeSize", 0)) * GIB


class Interface(Struct, frozen=True):
    card: int
    device: int
    kind: str  # "interface" or "efa-only"


class Kubelet(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Encodes to the field names of Kubernetes' KubeletConfiguration."""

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
    name: str
    family: str = AL2023
    alias: tuple[str, str] | None = (AL2023, "latest")  # a family and a release; None where `images` selects them
    images: tuple[Selector, ...] = ()
    subnets: tuple[Selector, ...] = ()
    security_groups: tuple[Selector, ...] = ()
    role: str = STACK_ROLE
    instance_profile: str = ""  # takes the place of the role
    tags: dict[str, str] = {}
    kubelet: Kubelet = Kubelet()
    user_data_hash: str = ""
    block_devices: tuple[BlockDevice, ...] = ()
    instance_store_raid: bool = False
    metadata_options: dict[str, Any] = {}  # this and the next two are in EC2's own field names
    connection_tracking: dict[str, int] = {}
    cpu_options: dict[str, str] = {}
    detailed_monitoring: bool = False
    public_address: bool | None = None
    prefix_count: int | None = None
    interfaces: tuple[Interface, ...] = ()
    placement_group: Selector | None = None
    context: str = ""
    reservations: tuple[Selector, ...] = ()

    @property
    def is_windows(self) -> bool:
        return self.family in WINDOWS_BUILDS


class Subnet(Struct, frozen=True):
    id: str
    zone: str
    zone_id: str
    free_addresses: int


class Image(Struct, frozen=True):
    id: str
    suits: Term  # over the labels of an instance type


class PlacementGroup(Struct, frozen=True):
    id: str
    strategy: str
    partitions: int = 0


class Reservation(Struct, frozen=True, omit_defaults=True):
    id: str
    instance_type: str
    zone: str
    free: int
    kind: str = "default"  # or CAPACITY_BLOCK
    interruptible: bool = False
    ends_at: float | None = None

    @property
    def reclaimed_at(self) -> float | None:
        """When EC2 starts to end a Capacity Block's instances. Those of other reservations run on."""
        lead = 3600 if "-gb" in self.instance_type else 1800  # UltraServers go earlier
        return self.ends_at - lead if self.ends_at and self.kind == CAPACITY_BLOCK else None

    def is_ending(self, now: float) -> bool:
        return self.reclaimed_at is not None and now >= self.reclaimed_at - _BLOCK_DRAIN_SECONDS

    def labels(self) -> dict[str, str]:
        return dict(zip(OF_RESERVATION, (self.id, self.kind, str(self.interruptible).lower()), strict=True))


class ResolvedClass(Struct, frozen=True, omit_defaults=True):
    subnets: tuple[Subnet, ...] = ()
    security_groups: tuple[str, ...] = ()
    images: tuple[Image, ...] = ()  # the first that suits a type is used
    placement_group: PlacementGroup | None = None
    problem: str = ""  # why no node can be launched from this class
    reservations: tuple[Reservation, ...] = ()
    read_at: float = 0  # a node bought later may follow a newer reading; 0 where there was no account to ask
    young_images: dict[str, float] = {}  # passed over for their age, with the time at which each is old enough
