"""Back-offs: what not to launch, or not to disrupt, for a while. A back-off's keys say what it applies to."""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple, NewType

import msgspec

from joiner.model.k8s.gangs import GangRef
from joiner.model.k8s.pods import PodShape
from joiner.model.records.base import Record

SHORTAGE_SECONDS = 180  # how long an offering is backed off after EC2 has run short of it, as in Karpenter
AVOID_INTERRUPTED_SECONDS = 6 * 3600  # how long launches prefer other offerings to one that EC2 has reclaimed
# What a back-off applies to. Keys are stored, so the functions below must keep giving the same text.
BackOffKey = NewType("BackOffKey", str)

THROTTLE_ID = BackOffKey("throttle")  # the id of the back-off that delays launches while EC2 throttles them
BINDING_KEY = BackOffKey("binding")  # backs off `placement: bind`, after the API server has forbidden a binding
INTERRUPTED_PREFIX = "interrupted/"  # starts the id of each record whose keys are `interrupted_key`s
_STRIKE_SECONDS = 6 * 3600  # how long after a back-off ends a further failure still doubles the next one
# The instance categories that do not count against EC2's standard vCPU quota, each with the quota that covers it.
_QUOTA_BY_CATEGORY = {
    "g": "g",
    "gr": "g",
    "vt": "g",
    "p": "p",
    "x": "x",
    "f": "f",
    "u": "u",
    "inf": "inf",
    "trn": "trn",
    "dl": "dl",
    "hpc": "hpc",
    "mac": "mac",
}


class BackOff(Record, frozen=True, kw_only=True):
    """A period in which Joiner avoids the offerings, pools, nodes or workloads that the keys name."""

    keys: tuple[BackOffKey, ...]
    reason: str  # a message for people, or EC2's error code after a shortage
    until: float
    strikes: int = 0  # the number of failures in a row, for a back-off that doubles with each; otherwise 0
    avoid_until: float = 0  # after a spot interruption: until when launches prefer other offerings, if they can
    demand: dict[str, float] = {}  # after a pool's growth: the CPU and the memory that its pods then requested
    gang: GangRef | None = None  # set if only this gang backs off, as EC2 may have fewer instances for others

    @property
    def forgotten_at(self) -> float:
        """When the record stops mattering. One with strikes outlives `until`, so that the next back-off can double."""
        return max(self.until + (_STRIKE_SECONDS if self.strikes else 0), self.avoid_until)


def doubled_seconds(first: float, strikes: int, longest: float) -> float:
    """Returns the length of a back-off that doubles with each failure in a row, from `first` up to `longest`."""
    doublings = min(strikes - 1, 20)  # keeps the factor small after a long run of failures
    return min(first * (1 << doublings), longest)


class VcpuQuota(NamedTuple):
    """One of EC2's vCPU quotas. Each covers one capacity type of a group of instance families."""

    capacity_type: str
    families: str

    @classmethod
    def of(cls, instance_type: str, capacity_type: str) -> "VcpuQuota":
        """Returns the quota that an instance of this type and capacity type counts against."""
        category = re.split(r"[^a-z]", instance_type)[0]
        return cls(capacity_type, _QUOTA_BY_CATEGORY.get(category, "standard"))

    def key(self, vcpu: int | str) -> BackOffKey:
        """Returns the key that backs off types of this many vCPUs or more. A smaller type may still fit the quota."""
        return BackOffKey(f"quota/{self.capacity_type}/{self.families}/{vcpu}")


def refused_vcpus(keys: Iterable[BackOffKey]) -> dict[VcpuQuota, int]:
    """Returns, for each quota that these keys name, the fewest vCPUs that EC2 has refused under it."""
    fewest: dict[VcpuQuota, int] = {}
    for key in keys:
        match key.split("/"):
            case ["quota", capacity_type, families, vcpu]:
                quota = VcpuQuota(capacity_type, families)
                fewest[quota] = min(int(vcpu), fewest.get(quota, int(vcpu)))
    return fewest


def offering_key(instance_type: str, zone: str, capacity_type: str) -> BackOffKey:
    """Returns the key that backs off one instance type in one zone and capacity type."""
    return BackOffKey(f"{instance_type}/{zone}/{capacity_type}")


def capacity_type_key(capacity_type: str, pool: str = "*") -> BackOffKey:
    """Returns the key that backs off a whole capacity type, in one pool or by default in all."""
    return BackOffKey(f"market/{pool}/{capacity_type}")


def quota_key(instance_type: str, capacity_type: str, vcpu: int | str = "") -> BackOffKey:
    """Returns the key that backs off the types of at least `vcpu` vCPUs that share this type's vCPU quota."""
    return VcpuQuota.of(instance_type, capacity_type).key(vcpu)


def subnet_key(subnet: str) -> BackOffKey:
    """Returns the key that makes a subnet count as having no free address."""
    return BackOffKey(f"subnet/{subnet}")


def reservation_key(reservation: str) -> BackOffKey:
    """Returns the key that backs off launches into a capacity reservation."""
    return BackOffKey(f"reservation/{reservation}")


def pool_key(pool: str) -> BackOffKey:
    """Returns the key that backs off all of a pool's launches. It is also the scope of a pause of that pool."""
    return BackOffKey(f"pool/{pool}")


def join_failure_key(pool: str, recipe: object) -> BackOffKey:
    """Returns the key that backs off a pool whose nodes fail to join the cluster.

    The key includes a digest of what the nodes were built from, so deploying a fix lifts the back-off.
    """
    return BackOffKey(f"joining/{pool}/{_digest(recipe)}")


def class_failure_key(node_class: str, recipe: object) -> BackOffKey:
    """Returns the key that backs off every pool of a node class whose instances EC2 cannot build. A fix lifts it."""
    return BackOffKey(f"class/{node_class}/{_digest(recipe)}")


def failed_offering_key(join_key: BackOffKey, offering: BackOffKey) -> BackOffKey:
    """Returns the key that backs off an offering after a failed launch, in the pool with this `join_failure_key`."""
    return BackOffKey(f"{join_key}/{offering}")


def is_failed_offering_key(key: BackOffKey, join_key: BackOffKey) -> bool:
    """Whether this is a `failed_offering_key` of the pool that has this `join_failure_key`."""
    return key.startswith(f"{join_key}/")


def failed_instance_type(key: BackOffKey) -> str:
    """Returns the instance type that a `failed_offering_key` names."""
    instance_type, _zone, _capacity_type = key.split("/")[-3:]
    return instance_type


def shape_key(pool: str, shape: PodShape) -> BackOffKey:
    """Returns the key that backs off a pool's launches for a pod shape that could not use its last new node."""
    return BackOffKey(f"shape/{pool}/{_digest(shape)}")


def node_key(instance_id: str) -> BackOffKey:
    """Returns the key that backs off the voluntary disruption of a node."""
    return BackOffKey(f"node/{instance_id}")


def daemon_set_room_key(instance_id: str) -> BackOffKey:
    """Returns the key that backs off evicting more pods from a node to make room for a DaemonSet."""
    return BackOffKey(f"room/{instance_id}")


def hand_back_key(pool: str) -> BackOffKey:
    """Returns the key that backs off handing a pool's nodes back to another autoscaler."""
    return BackOffKey(f"hand-back/{pool}")


def rebalance_key(instance_id: str) -> BackOffKey:
    """Returns the key that marks a spot instance for which EC2 has sent a rebalance recommendation."""
    return BackOffKey(f"at-risk/{instance_id}")


def interrupted_key(workload: str) -> BackOffKey:
    """Returns the key that marks a workload which has just lost pods to an interruption, so that they go first."""
    return BackOffKey(f"{INTERRUPTED_PREFIX}{_digest(workload)}")


def workload_key(workload: str) -> BackOffKey:
    """Returns the key that backs off the consolidation of the nodes that run a workload's pods."""
    return BackOffKey(f"workload/{workload}")


def growth_key(pool: str) -> BackOffKey:
    """Returns the key that marks a pool which has grown, and in which a consolidation therefore has to save more."""
    return BackOffKey(f"growth/{pool}")


def _digest(content: object) -> str:
    return hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:16]


def gang_key(gang: GangRef) -> BackOffKey:
    """Returns the key that backs off every launch for a gang."""
    return BackOffKey(f"gang/{gang.api_group}/{gang.key}")
