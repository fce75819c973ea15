"""Everything that one pool could launch, as arrays with a row for each offering."""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from joiner.model.availability import OfferingAvailability
from joiner.model.config.node_class import Reservation
from joiner.model.config.pricing import MIN_PRICE_SHARE
from joiner.model.ec2.catalog import RESERVED, SPOT, Offering
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import (
    COMMITMENT_PREFIX,
    CPU,
    HOURLY_COST,
    MICRODOLLARS,
    SPOT_CPU,
    Resources,
    default_allocatable,
)
from joiner.model.node_template import NodeTemplate
from joiner.model.records.backoffs import offering_key
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.problem import Floats, Ints, Mask
from joiner.planning.scheduling.instance_types import UNRESERVED, InstanceTypeCache
from joiner.planning.scheduling.label_index import Facet, LabelIndex
from joiner.planning.scheduling.pod_matrix import as_matrix

_NO_COMMITMENT = -1


def node_cost(node_template: NodeTemplate) -> float:
    """Returns what a node costs an hour beyond its instance: its disks and the Cluster's node fee.

    Counting this cost also keeps a plan from splintering into many small nodes.
    """
    return node_template.disk_cost + node_template.cluster.node_fee


class _CapacitySource(NamedTuple):
    """Spot, on-demand, or one capacity reservation."""

    capacity_type: str
    reservation: str = ""


class _Columns(NamedTuple):
    """The offerings, as one array for each of their attributes."""

    price: Floats  # after overlays, commitments and optimizeFor
    list_price: Floats
    instance_type: Ints  # an index into `Offerings._types`
    zone: Ints  # an index into `Offerings.zones`
    source: Ints  # an index into `Offerings._sources`
    commitment: Ints  # an index into the snapshot's commitments, or _NO_COMMITMENT

    def take(self, rows: Mask | Ints) -> "_Columns":
        return _Columns._make(column[rows] for column in self)


class Offerings:
    """A pool's offerings, in order of effective price. At equal prices spot comes first, and then the larger type.

    An offering that a commitment covers is listed once more, at the lower price.
    """

    def __init__(self, snapshot: Snapshot, node_template: NodeTemplate, type_cache: InstanceTypeCache) -> None:
        self.node_template = node_template
        self.availability = OfferingAvailability(snapshot)
        self.zones = list(node_template.subnets)
        self._snapshot = snapshot
        self._type_cache = type_cache
        self._types = type_cache.allowed_by(node_template)
        self.type_names = [instance_type.name for instance_type in self._types]  # `type_of` indexes these
        self._limit_usage: dict[tuple[str, ...], Ints] = {}
        self._sources = [_CapacitySource(capacity_type) for capacity_type in UNRESERVED]
        self._sources += [_CapacitySource(RESERVED, reservation.id) for reservation in self._reservations]

        # Each step needs the labels of the rows that the step before has left.
        self._set_columns(self._priced_columns())
        self._set_columns(self._columns.take(self._meeting_pool_requirements()))
        if snapshot.commitments or snapshot.cluster.overlays or node_template.optimizes_for_performance:
            columns = self._for_equal_work(self._with_commitments(self._with_overlays()))
            self._set_columns(columns.take(np.argsort(columns.price, kind="stable")))

    def __len__(self) -> int:
        return len(self.price)

    def without_min_cpu_speed(self) -> "Offerings":
        """Returns the offerings that the pool would have if it set no minCpuSpeed."""
        cluster = replace(self.node_template.cluster, min_cpu_speeds={})
        return Offerings(self._snapshot, dataclasses.replace(self.node_template, cluster=cluster), self._type_cache)

    def label_index(self, shared_labels: dict[str, str]) -> LabelIndex:
        """Returns each offering's node labels: those of its type, zone and capacity type, and `shared_labels`."""
        return LabelIndex(
            len(self),
            Facet(self._type_labels, self._columns.instance_type),
            Facet([self.node_template.zone_labels(zone) for zone in self.zones], self._columns.zone),
            Facet([self._source_labels(source) for source in self._sources], self._columns.source),
            Facet([shared_labels], np.zeros(len(self), dtype=np.int64)),
        )

    def allocatable(self, resource: str) -> Ints:
        """Returns how much of the resource each offering has for pods, DaemonSets' pods included."""
        default = default_allocatable(resource)
        amounts = [resources.get(resource, default) for resources in self._allocatable_by_type]
        return np.array(amounts, dtype=np.int64)[self.type_of]

    def limit_usage(self, names: tuple[str, ...]) -> Ints:
        """Returns offerings x names: what one node counts against the limits of these names. It is read-only."""
        if names not in self._limit_usage:
            self._limit_usage[names] = self._build_limit_usage(names)
            self._limit_usage[names].flags.writeable = False
        return self._limit_usage[names]

    def _build_limit_usage(self, names: tuple[str, ...]) -> Ints:
        if not names:
            return np.zeros((len(self), 0), dtype=np.int64)
        usage = as_matrix(self._type_cache.capacity(self.node_template, self._types), names)[self.type_of]
        if HOURLY_COST in names:
            usage[:, names.index(HOURLY_COST)] = np.round(self.list_price * MICRODOLLARS)
        if SPOT_CPU in names:
            usage[:, names.index(SPOT_CPU)] = self.limit_usage((CPU,)).ravel() * self.is_spot
        for index, commitment in enumerate(self._snapshot.commitments):
            name = COMMITMENT_PREFIX + commitment.name
            if name in names:
                rows = np.flatnonzero(self._columns.commitment == index)
                amounts = [commitment.usage_of(self.listed[row], self._snapshot.catalog) for row in rows]
                usage[rows, names.index(name)] = amounts
        return usage

    @cached_property
    def listed(self) -> list[Offering]:
        """Each row as an `Offering`."""
        return self._build_offerings()

    @cached_property
    def available(self) -> Mask:
        """The offerings that may be launched now."""
        snapshot = self._snapshot
        template = self.node_template
        if self.availability.why_pool_unavailable(template):
            return np.zeros(len(self), dtype=bool)
        # Asking about each offering is slow, and usually nothing can be unavailable.
        if not (snapshot.active_backoffs or snapshot.zones_to_leave or template.full_zones or self.is_reserved.any()):
            return np.ones(len(self), dtype=bool)
        return np.array(
            [self.availability.why_unavailable(template, offering) is None for offering in self.listed], dtype=bool
        )

    @cached_property
    def recently_interrupted(self) -> Mask:
        """The spot offerings of which EC2 has reclaimed an instance in the last few hours."""
        snapshot = self._snapshot
        keys = {
            key for backoff in snapshot.state.backoffs if snapshot.now < backoff.avoid_until for key in backoff.keys
        }
        if not (keys and len(self)):
            return np.zeros(len(self), dtype=bool)
        by_type = [[offering_key(name, zone, SPOT) in keys for zone in self.zones] for name in self.type_names]
        return np.asarray(np.array(by_type)[self.type_of, self._columns.zone] & self.is_spot)

    @cached_property
    def is_accelerated_or_metal(self) -> Mask:
        by_type = [instance_type.is_accelerated_or_metal for instance_type in self._types]
        return np.array(by_type, dtype=bool)[self.type_of]

    def _set_columns(self, columns: _Columns) -> None:
        self._columns = columns
        self.price: Floats = columns.price
        self.list_price: Floats = columns.list_price
        self.type_of: Ints = columns.instance_type  # equal for the offerings of one instance type
        self.is_spot: Mask = columns.source == UNRESERVED.index(SPOT)
        self.is_reserved: Mask = columns.source >= len(UNRESERVED)
        self.is_committed: Mask = columns.commitment != _NO_COMMITMENT

    def _priced_columns(self) -> _Columns:
        """Returns a row for each allowed type, zone and capacity source that has a price, in order."""
        catalog = self._snapshot.catalog
        price_table = self._type_cache.prices(self._types, self.zones)
        types, zones, sources = np.nonzero(price_table)
        memory = np.array([instance_type.memory_mib for instance_type in self._types])[types]
        enis = np.array([instance_type.max_enis for instance_type in self._types])[types]
        # Each row is its own sort key.
        parts = [np.column_stack([price_table[types, zones, sources], sources, -memory, -enis, types, zones])]
        for source, reservation in enumerate(self._reservations, start=len(UNRESERVED)):
            price = catalog.price(reservation.instance_type, reservation.zone, RESERVED) or 0
            type_index = self.type_names.index(reservation.instance_type)
            parts.append(np.array([[price, source, 0, 0, type_index, self.zones.index(reservation.zone)]]))

        rows = np.vstack(parts)
        prices, sources, _memory, _enis, types, zones = rows[np.lexsort(rows.T[::-1])].T
        return _Columns(
            price=prices,
            list_price=prices,
            instance_type=types.astype(np.int64),
            zone=zones.astype(np.int64),
            source=sources.astype(np.int64),
            commitment=np.full(len(rows), _NO_COMMITMENT),
        )

    def _meeting_pool_requirements(self) -> Mask:
        """Returns the rows that meet the pool's requirements on the labels that follow from an offering."""
        template = self.node_template
        requirements = [requirement for requirement in template.requirements if requirement.key in labels.DERIVED]
        return self.label_index(template.shared_labels()).satisfying(requirements)

    def _with_overlays(self) -> _Columns:
        """Returns the columns with the price overlays applied. Of the overlays that match a row, the first wins."""
        price = self.price.copy()
        label_index = self.label_index(self.node_template.shared_labels())
        for overlay in reversed(self._snapshot.cluster.overlays):
            if overlay.factor is not None:
                rows = label_index.satisfying(overlay.requirements) & ~self.is_reserved
                price[rows] = [overlay.applied_to(list_price) for list_price in self.list_price[rows].tolist()]
        return self._columns._replace(price=price)

    def _with_commitments(self, columns: _Columns) -> _Columns:
        """Returns the columns with a discounted copy of each row that a commitment covers."""
        offerings = self._build_offerings() if self._snapshot.commitments else []
        parts = [columns]
        for index, commitment in enumerate(self._snapshot.commitments):
            covered = columns.take(np.array([commitment.covers(offering) for offering in offerings], dtype=bool))
            discounted = covered.price - covered.list_price * commitment.discount
            price = np.maximum(discounted, covered.list_price * MIN_PRICE_SHARE)
            parts.append(covered._replace(price=price, commitment=np.full(len(price), index)))
        return _Columns._make(np.concatenate(column_parts) for column_parts in zip(*parts, strict=True))

    def _for_equal_work(self, columns: _Columns) -> _Columns:
        """Returns the columns with each price divided by its type's CPU speed, if the pool optimizes for that."""
        divisors = np.array([self.node_template.price_divisor(instance_type) for instance_type in self._types])
        return columns._replace(price=columns.price / divisors[columns.instance_type])

    def _build_offerings(self) -> list[Offering]:
        commitments = self._snapshot.commitments
        rows = zip(*(column.tolist() for column in self._columns), strict=True)
        return [
            Offering(
                instance_type=self._types[instance_type].name,
                zone=self.zones[zone],
                capacity_type=self._sources[source].capacity_type,
                price=list_price,
                reservation=self._sources[source].reservation,
                effective=None if price == list_price else price,
                commitment="" if commitment == _NO_COMMITMENT else commitments[commitment].name,
            )
            for price, list_price, instance_type, zone, source, commitment in rows
        ]

    def _source_labels(self, source: _CapacitySource) -> dict[str, str]:
        return self.node_template.capacity_type_labels(Offering("", "", source.capacity_type, 0, source.reservation))

    @cached_property
    def _reservations(self) -> list[Reservation]:
        """The node class's capacity reservations that are of an allowed type, and in a zone with a subnet."""
        return [
            reservation
            for reservation in self.node_template.resolved.reservations
            if reservation.instance_type in self.type_names and reservation.zone in self.zones
        ]

    @cached_property
    def _type_labels(self) -> list[dict[str, str]]:
        return [self._type_cache.labels[instance_type.name] for instance_type in self._types]

    @cached_property
    def _allocatable_by_type(self) -> list[Resources]:
        return self._type_cache.schedulable_resources(self.node_template, self._types)
