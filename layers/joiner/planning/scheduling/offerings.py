"""All that one pool could launch, as arrays."""

from functools import cached_property

import numpy as np

from joiner.model import allocatable
from joiner.model.availability import OfferingAvailability
from joiner.model.config.pricing import LEAST_SHARE
from joiner.model.ec2.catalog import ON_DEMAND, RESERVED, SPOT, InstanceType, Offering
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import (
    COMMITMENT_PREFIX,
    CPU,
    GIB,
    HOURLY_COST,
    MICRODOLLARS,
    NODES,
    SPOT_CPU,
    Resources,
    default_allocatable,
)
from joiner.model.k8s.requirements import satisfied
from joiner.model.node_template import NodeTemplate
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.problem import Floats, Ints, Mask
from joiner.planning.scheduling.label_index import Facet, LabelIndex
from joiner.planning.scheduling.pod_matrix import as_matrix

_GP3_DOLLARS_PER_GIB_HOUR = 0.08 / 730
_CAPACITY_TYPES = (SPOT, ON_DEMAND)


def node_cost(node_template: NodeTemplate) -> float:
    """What a node costs beyond its instance. It also keeps plans from splintering into many small nodes."""
    disks = sum(device.size for device in allocatable.block_devices(node_template.node_class))
    return max(disks / GIB, 1) * _GP3_DOLLARS_PER_GIB_HOUR + node_template.cluster.node_fee


class Offerings:
    """In order of effective price. At equal prices spot comes first, and then the type with more room.

    An offering that a commitment covers is listed once more, at the lower price.
    """

    def __init__(self, snapshot: Snapshot, node_template: NodeTemplate) -> None:
        self.node_template, self._snapshot, self.availability = node_template, snapshot, OfferingAvailability(snapshot)
        self.zones = list(node_template.subnets)
        self._types = self._types_allowed()
        rows = [
            (price, capacity, -kind.memory_mib, -kind.max_enis, index, zone)
            for index, kind in enumerate(self._types)
            for zone, zone_name in enumerate(self.zones)
            for capacity, capacity_type in enumerate(_CAPACITY_TYPES)
            if (price := snapshot.catalog.price(kind.name, zone_name, capacity_type))
        ]
        self._markets = [(name, "") for name in _CAPACITY_TYPES]
        for each in node_template.resolved.reservations:
            index = next((index for index, kind in enumerate(self._types) if kind.name == each.instance_type), None)
            if index is not None and each.zone in self.zones:
                price = snapshot.catalog.price(each.instance_type, each.zone, RESERVED) or 0
                rows.append((price, len(self._markets), 0, 0, index, self.zones.index(each.zone)))
                self._markets.append((RESERVED, each.id))
        table = np.array(sorted(rows), dtype=float).reshape(-1, 6)
        table = np.column_stack([table, table[:, 0], np.full(len(table), -1)])  # the list price, and the commitment
        self._select(table)
        own = [each for each in node_template.requirements if each.key in labels.DERIVED]
        self._select(table := table[self.labelled(node_template.shared_labels()).satisfying(own)])
        if snapshot.commitments or snapshot.cluster.overlays:
            self._select(self._repriced(table))

    def __len__(self) -> int:
        return len(self.price)

    def labelled(self, shared: dict[str, str]) -> LabelIndex:
        return LabelIndex(len(self), *self._facets, ([shared], np.zeros(len(self), dtype=np.int64)))

    def allocatable(self, resource: str) -> Ints:
        default = default_allocatable(resource)
        return np.array([room.get(resource, default) for room in self._rooms], dtype=np.int64)[self.type_of]

    def charges(self, names: tuple[str, ...]) -> Ints:
        """offerings x names: what each offering counts against limits of these names."""
        charges = as_matrix(self._capacities, names)[self.type_of]
        charges[:, [name == HOURLY_COST for name in names]] = np.round(self.list_price * MICRODOLLARS)[:, None]
        if SPOT_CPU in names:
            charges[:, names.index(SPOT_CPU)] = self.charges((CPU,))[:, 0] * self.is_spot
        for index, each in enumerate(self._snapshot.commitments):
            if COMMITMENT_PREFIX + each.name in names:
                rows = np.flatnonzero(self._commitment_of == index)
                uses = [each.use_by(self.listed[row], self._snapshot.catalog) for row in rows]
                charges[rows, names.index(COMMITMENT_PREFIX + each.name)] = uses
        return charges

    @cached_property
    def listed(self) -> list[Offering]:
        return self._list()

    @cached_property
    def available(self) -> Mask:
        node_template, availability = self.node_template, self.availability
        if availability.pool_refusal(node_template):
            return np.zeros(len(self), dtype=bool)
        if not (
            self._snapshot.active_backoffs
            or self._snapshot.zones_to_leave
            or node_template.full_zones
            or self.is_reserved.any()
        ):
            return np.ones(len(self), dtype=bool)
        return np.array([availability.refusal(node_template, each) is None for each in self.listed], dtype=bool)

    @cached_property
    def is_accelerated_or_metal(self) -> Mask:
        return np.array([kind.is_accelerated_or_metal for kind in self._types], dtype=bool)[self.type_of]

    @cached_property
    def _rooms(self) -> list[Resources]:
        return list(map(self.node_template.schedulable_resources, self._types))

    @cached_property
    def _capacities(self) -> list[Resources]:
        return [self.node_template.capacity(kind) | {NODES: 1} for kind in self._types]

    def _types_allowed(self) -> list[InstanceType]:
        """A first cut on the labels that a type has, which saves pricing the whole catalogue."""
        allowed, requirements = [], self.node_template.requirements
        for _, kind in sorted(self._snapshot.catalog.types.items()):
            own = kind.labels()
            if satisfied((each for each in requirements if each.key in own), own):
                allowed.append(kind)
        return [kind for kind in allowed if self.node_template.can_boot(kind)]

    def _repriced(self, table: Floats) -> Floats:
        table, index = table.copy(), self.labelled(self.node_template.shared_labels())
        for overlay in (each for each in reversed(self._snapshot.cluster.overlays) if each.factor is not None):
            rows = index.satisfying(overlay.requirements) & ~self.is_reserved
            table[rows, 0] = list(map(overlay.applied_to, table[rows, 6].tolist()))
        parts, listed = [table], self._list()
        for number, commitment in enumerate(self._snapshot.commitments):
            twins = table[np.array(list(map(commitment.covers, listed)), dtype=bool)]
            twins[:, 0] = np.maximum(twins[:, 0] - twins[:, 6] * commitment.discount, twins[:, 6] * LEAST_SHARE)
            twins[:, 7] = number
            parts.append(twins)
        whole = np.vstack(parts)
        return whole[np.argsort(whole[:, 0], kind="stable")]

    def _list(self) -> list[Offering]:
        names = [*(each.name for each in self._snapshot.commitments), ""]
        columns = (self.type_of, self._zone_of, self._market_of, self.list_price, self.price, self._commitment_of)
        return [
            Offering(
                self._types[kind].name,
                self.zones[zone],
                self._markets[market][0],
                price,
                self._markets[market][1],
                None if effective == price else effective,
                names[commitment],
            )
            for kind, zone, market, price, effective, commitment in zip(*(c.tolist() for c in columns), strict=True)
        ]

    def _select(self, table: Floats) -> None:
        self.price: Floats = table[:, 0]
        self.list_price: Floats = table[:, 6]
        self._commitment_of = table[:, 7].astype(np.int64)
        self.is_committed: Mask = self._commitment_of >= 0
        self._market_of, self.type_of, self._zone_of = (table[:, column].astype(np.int64) for column in (1, 4, 5))
        self.is_spot: Mask = self._market_of == _CAPACITY_TYPES.index(SPOT)
        self.is_reserved: Mask = self._market_of >= len(_CAPACITY_TYPES)
        markets = [self.node_template.market_labels(Offering("", "", name, 0, slot)) for name, slot in self._markets]
        self._facets: list[Facet] = [
            ([kind.labels() for kind in self._types], self.type_of),
            ([self.node_template.zone_labels(zone) for zone in self.zones], self._zone_of),
            (markets, self._market_of),
        ]
