"""Which pools and offerings can be launched now, given back-offs, full subnets and reservations, and zones to leave."""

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
# Why a pool launches nothing while it is on probation and already has a node on the way.
PROBATION_MESSAGE = "its last nodes never joined, so it launches one at a time until one does"


class UnavailableCause(Enum):
    """The kinds of unavailability that call for different advice to the user."""

    ZONE_BEING_LEFT = auto()  # by the Cluster's setting, or by a zonal shift
    VCPU_QUOTA = auto()  # the account's quota is used up
    SHORTAGE = auto()  # of instances, addresses or reservation slots; or any other back-off


class Unavailable(NamedTuple):
    """Why one offering cannot be launched now."""

    cause: UnavailableCause
    message: str


class OfferingAvailability:
    """Says why a pool or one of its offerings cannot be launched, as of one snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._active_backoffs = snapshot.active_backoffs
        self._refused_vcpus = backoffs.refused_vcpus(self._active_backoffs)

    def why_pool_unavailable(self, node_template: NodeTemplate) -> str | None:
        """Returns why the pool can launch nothing at all now, or None if it can launch."""
        pool = node_template.pool.name
        if blocker := self._snapshot.pool_statuses[pool].launch_blocker:
            return blocker.message
        if reason := self._active_backoffs.get(backoffs.pool_key(pool)):
            return reason
        if reason := self._active_backoffs.get(node_template.join_failure_key):
            return reason
        if self._active_backoffs and (reason := self._active_backoffs.get(node_template.class_failure_key)):
            return reason
        if self._has_node_on_the_way(pool) and self.is_on_probation(node_template):
            return PROBATION_MESSAGE
        return None

    def is_on_probation(self, node_template: NodeTemplate) -> bool:
        """Whether the pool's last nodes failed to join, so that it launches one at a time until a node does join."""
        return any(
            node_template.join_failure_key in backoff.keys and self._snapshot.now < backoff.forgotten_at
            for backoff in self._snapshot.state.backoffs
        )

    def why_unavailable(self, node_template: NodeTemplate, offering: Offering) -> Unavailable | None:
        """Returns why the pool cannot launch this offering now, or None if it can."""
        if offering.zone in self._snapshot.zones_to_leave:
            return Unavailable(UnavailableCause.ZONE_BEING_LEFT, self._snapshot.zones_to_leave[offering.zone])
        if offering.zone in node_template.full_zones:
            return Unavailable(UnavailableCause.SHORTAGE, f"no subnet in {offering.zone} has a free address")
        if offering.reservation and self.free_reservation_slots.get(offering.reservation, 0) < 1:
            return Unavailable(UnavailableCause.SHORTAGE, f"the reservation {offering.reservation} has no free slot")
        if not self._active_backoffs:  # the usual case, which saves building the keys of thousands of offerings
            return None
        for key in self._backoff_keys(node_template, offering):
            if key in self._active_backoffs:
                reason = self._active_backoffs[key]  # after a shortage, this is EC2's error code
                return Unavailable(
                    UnavailableCause.VCPU_QUOTA if reason in VCPU_QUOTA_ERRORS else UnavailableCause.SHORTAGE, reason
                )
        return None

    @cached_property
    def free_reservation_slots(self) -> Mapping[str, int]:
        """How many more instances each capacity reservation has room for, by its id.

        This is the count that EC2 last gave, less the NodeClaims that the count may not include yet. A Capacity Block
        that is ending is left out.
        """
        snapshot = self._snapshot
        free_slots = {}
        for resolved in snapshot.resolved.values():
            if not resolved.reservations:
                continue
            uncounted = Counter(
                claim.offering.reservation if claim.offering else claim.labels.get(labels.RESERVATION)
                for claim in snapshot.state.claims
                if claim.launched_at is None or claim.launched_at >= resolved.read_at - _COUNT_LAG_SECONDS
            )
            for reservation in resolved.reservations:
                if not reservation.is_ending(snapshot.now):
                    free_slots[reservation.id] = reservation.free - uncounted[reservation.id]
        return free_slots

    def _has_node_on_the_way(self, pool: str) -> bool:
        return any(
            claim.phase is not NodeClaimPhase.READY
            and claim.pool == pool
            and claim.instance_id not in self._snapshot.leaving
            for claim in self._snapshot.state.claims
        )

    def _backoff_keys(self, node_template: NodeTemplate, offering: Offering) -> list[backoffs.BackOffKey]:
        """Returns the keys under which a back-off would apply to this offering in this pool."""
        if offering.reservation:
            offering_key = backoffs.reservation_key(offering.reservation)
        else:
            offering_key = backoffs.offering_key(offering.instance_type, offering.zone, offering.capacity_type)
        keys = [
            offering_key,
            backoffs.capacity_type_key(offering.capacity_type),
            backoffs.capacity_type_key(offering.capacity_type, node_template.pool.name),
            node_template.offering_failure_key(offering),
        ]
        if self._refused_vcpus:
            quota = backoffs.VcpuQuota.of(offering.instance_type, offering.capacity_type)
            refused = self._refused_vcpus.get(quota)
            if refused is not None and self._snapshot.catalog.types[offering.instance_type].vcpu >= refused:
                keys.append(quota.key(refused))
        return keys
