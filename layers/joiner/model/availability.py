"""What EC2 has lately refused, and so is not asked for again."""

from collections import Counter
from collections.abc import Mapping
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from joiner.model.ec2.catalog import Offering
from joiner.model.ec2.create_fleet import VCPU_QUOTA_ERRORS
from joiner.model.k8s import labels
from joiner.model.node_template import NodeTemplate
from joiner.model.records import backoffs
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.snapshot import Snapshot

# A launch can take this long to show in its reservation's count.
_COUNT_LAG_SECONDS = 10
ON_PROBATION = "its last nodes never joined, so it launches one at a time until one does"


class Cause(Enum):
    """The kinds of unavailability that call for different advice to the user."""

    ZONE_BEING_LEFT = auto()
    VCPU_QUOTA = auto()
    SHORTAGE = auto()


class Unavailable(NamedTuple):
    """Why one offering cannot be launched now."""

    cause: Cause
    message: str


class OfferingAvailability:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._active_backoffs = snapshot, snapshot.active_backoffs
        self._refused_vcpus = backoffs.refused_vcpus(self._active_backoffs)

    def pool_refusal(self, node_template: NodeTemplate) -> str | None:
        """Why the pool launches nothing at all."""
        name = node_template.pool.name
        if blocker := self._snapshot.pool_statuses[name].launch_blocker:
            return blocker.message
        if reason := self._active_backoffs.get(backoffs.pool_key(name)) or self._active_backoffs.get(
            node_template.join_failure_key
        ):
            return reason
        booting = (each for each in self._snapshot.state.claims if each.phase is not NodeClaimPhase.READY)
        is_probing = any(each.pool == name and each.instance_id not in self._snapshot.leaving for each in booting)
        return ON_PROBATION if is_probing and self.is_on_probation(node_template) else None

    def is_on_probation(self, node_template: NodeTemplate) -> bool:
        """Until one of its nodes joins again."""
        records = self._snapshot.state.backoffs
        return any(
            node_template.join_failure_key in each.keys and self._snapshot.now < each.forgotten_at for each in records
        )

    def refusal(self, node_template: NodeTemplate, offering: Offering) -> Unavailable | None:
        """Why the pool cannot launch this offering now, or None if it can."""
        if offering.zone in self._snapshot.zones_to_leave:
            return Unavailable(Cause.ZONE_BEING_LEFT, self._snapshot.zones_to_leave[offering.zone])
        if offering.zone in node_template.full_zones:
            return Unavailable(Cause.SHORTAGE, f"no subnet in {offering.zone} has a free address")
        if offering.reservation and self.free_slots.get(offering.reservation, 0) < 1:
            return Unavailable(Cause.SHORTAGE, f"the reservation {offering.reservation} has no free slot")
        if not self._active_backoffs:
            return None
        where = (offering.instance_type, offering.zone, offering.capacity_type)
        keys = [
            backoffs.reservation_key(offering.reservation) if offering.reservation else backoffs.offering_key(*where),
            backoffs.capacity_type_key(offering.capacity_type),
            backoffs.capacity_type_key(offering.capacity_type, node_template.pool.name),
        ]
        if self._refused_vcpus:
            quota = backoffs.VcpuQuota.of(offering.instance_type, offering.capacity_type)
            refused = self._refused_vcpus.get(quota)
            if refused is not None and self._snapshot.catalog.types[offering.instance_type].vcpu >= refused:
                keys.append(quota.key(refused))
        for key in keys:
            if key in self._active_backoffs:
                reason = self._active_backoffs[key]  # after a shortage, this is EC2's error code
                return Unavailable(Cause.VCPU_QUOTA if reason in VCPU_QUOTA_ERRORS else Cause.SHORTAGE, reason)
        return None

    @cached_property
    def free_slots(self) -> Mapping[str, int]:
        """By reservation: what EC2 last said, less what has been claimed since."""
        snapshot, free = self._snapshot, dict[str, int]()
        for resolved in (each for each in snapshot.resolved.values() if each.reservations):
            taken = Counter(
                claim.offering.reservation if claim.offering else claim.labels.get(labels.RESERVATION)
                for claim in snapshot.state.claims
                if claim.launched_at is None or claim.launched_at >= resolved.read_at - _COUNT_LAG_SECONDS
            )
            usable = (each for each in resolved.reservations if not each.is_ending(snapshot.now))
            free |= {each.id: each.free - taken[each.id] for each in usable}
        return free
