"""What not to buy, or not to disrupt, for a while, and the keys that say which."""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple, NewType

import msgspec

from joiner.model.k8s.pods import PodShape
from joiner.model.records.base import Record

SHORTAGE_SECONDS = 180
# What a back-off applies to. Keys are stored, so the functions below must keep giving the same text.
BackOffKey = NewType("BackOffKey", str)

THROTTLE_ID = BackOffKey("throttle")
_STRIKE_SECONDS = 6 * 3600
_OWN_QUOTA = {"g": "g", "gr": "g", "vt": "g", "p": "p", "x": "x", "f": "f", "u": "u"} | {
    name: name for name in ("inf", "trn", "dl", "hpc", "mac")
}


class BackOff(Record, frozen=True, kw_only=True):
    keys: tuple[BackOffKey, ...]
    reason: str
    until: float
    strikes: int = 0  # failures in a row, where each doubles the wait

    @property
    def forgotten_at(self) -> float:
        return self.until + (_STRIKE_SECONDS if self.strikes else 0)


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
        letters = re.split(r"[^a-z]", instance_type)[0]
        return cls(capacity_type, _OWN_QUOTA.get(letters, "standard"))

    def key(self, vcpu: int | str) -> BackOffKey:
        """The key for types of this many vCPUs or more. A smaller type may still fit under the quota."""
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
    return BackOffKey(f"{instance_type}/{zone}/{capacity_type}")


def capacity_type_key(capacity_type: str, pool: str = "*") -> BackOffKey:
    return BackOffKey(f"market/{pool}/{capacity_type}")


def quota_key(instance_type: str, capacity_type: str, vcpu: int | str = "") -> BackOffKey:
    return VcpuQuota.of(instance_type, capacity_type).key(vcpu)


def subnet_key(subnet: str) -> BackOffKey:
    return BackOffKey(f"subnet/{subnet}")


def reservation_key(reservation: str) -> BackOffKey:
    return BackOffKey(f"reservation/{reservation}")


def pool_key(pool: str) -> BackOffKey:
    return BackOffKey(f"pool/{pool}")


def join_failure_key(pool: str, recipe: object) -> BackOffKey:
    """It names what the pool's nodes were built from, so that deploying a fix lifts the back-off."""
    return BackOffKey(f"joining/{pool}/{_digest(recipe)}")


def shape_key(pool: str, shape: PodShape) -> BackOffKey:
    return BackOffKey(f"shape/{pool}/{_digest(shape)}")


def node_key(instance_id: str) -> BackOffKey:
    return BackOffKey(f"node/{instance_id}")


def daemon_set_room_key(instance_id: str) -> BackOffKey:
    """A node from which pods have been evicted for a DaemonSet."""
    return BackOffKey(f"room/{instance_id}")


def hand_back_key(pool: str) -> BackOffKey:
    return BackOffKey(f"hand-back/{pool}")


def rebalance_key(instance_id: str) -> BackOffKey:
    """A spot instance that EC2 has advised replacing."""
    return BackOffKey(f"at-risk/{instance_id}")


def workload_key(workload: str) -> BackOffKey:
    return BackOffKey(f"workload/{workload}")


def _digest(content: object) -> str:
    return hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:16]
