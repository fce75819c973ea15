"""What not to buy, or not to disrupt, for a while, and the keys that say which."""

import hashlib
import re

import msgspec

from joiner.model.k8s.pods import PodShape
from joiner.model.records.base import Record

SHORTAGE_SECONDS = 180
THROTTLE_ID = "throttle"
_STRIKE_SECONDS = 6 * 3600
_OWN_QUOTA = {"g": "g", "gr": "g", "vt": "g", "p": "p", "x": "x", "f": "f", "u": "u"} | {
    name: name for name in ("inf", "trn", "dl", "hpc", "mac")
}


class BackOff(Record, frozen=True, kw_only=True):
    keys: tuple[str, ...]  # each from one of the functions below
    reason: str
    until: float
    strikes: int = 0  # failures in a row, where each doubles the wait

    @property
    def forgotten_at(self) -> float:
        return self.until + (_STRIKE_SECONDS if self.strikes else 0)


def offering_key(instance_type: str, zone: str, capacity_type: str) -> str:
    return f"{instance_type}/{zone}/{capacity_type}"


def capacity_type_key(capacity_type: str, pool: str = "*") -> str:
    return f"market/{pool}/{capacity_type}"


def quota_key(instance_type: str, capacity_type: str, vcpu: int | str = "") -> str:
    """EC2 has a vCPU quota for each group of families. A smaller type than one it refused may still fit under it."""
    letters = re.split(r"[^a-z]", instance_type)[0]
    return f"quota/{capacity_type}/{_OWN_QUOTA.get(letters, 'standard')}/{vcpu}"


def subnet_key(subnet: str) -> str:
    return f"subnet/{subnet}"


def reservation_key(reservation: str) -> str:
    return f"reservation/{reservation}"


def pool_key(pool: str) -> str:
    return f"pool/{pool}"


def join_failure_key(pool: str, recipe: object) -> str:
    """It names what the pool's nodes were built from, so that deploying a fix lifts the back-off."""
    return f"joining/{pool}/{_digest(recipe)}"


def shape_key(pool: str, shape: PodShape) -> str:
    return f"shape/{pool}/{_digest(shape)}"


def node_key(instance_id: str) -> str:
    return f"node/{instance_id}"


def daemon_set_room_key(instance_id: str) -> str:
    """A node from which pods have been evicted for a DaemonSet."""
    return f"room/{instance_id}"


def hand_back_key(pool: str) -> str:
    return f"hand-back/{pool}"


def rebalance_key(instance_id: str) -> str:
    """A spot instance that EC2 has advised replacing."""
    return f"at-risk/{instance_id}"


def workload_key(workload: str) -> str:
    return f"workload/{workload}"


def _digest(content: object) -> str:
    return hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:16]
