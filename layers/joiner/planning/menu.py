"""All that one pool could launch, as arrays over offerings."""

from functools import cached_property

import numpy as np

from joiner.model import labels, sizing
from joiner.model.blueprint import ONCE_READY, Blueprint
from joiner.model.catalog import ON_DEMAND, SPOT, InstanceType, Offering
from joiner.model.claims import offering_id, pool_id
from joiner.model.quantities import GIB, HOURLY_COST, MICRODOLLARS, NODES
from joiner.model.requirements import satisfied
from joiner.model.snapshot import Snapshot
from joiner.planning.demand import BASIC_RESOURCES, Demand, as_matrix
from joiner.planning.label_index import LabelIndex
from joiner.planning.packing.problem import Floats, Ints, Mask, fits

_GP3_DOLLARS_PER_GIB_HOUR = 0.08 / 730
_CAPACITY_TYPES = (SPOT, ON_DEMAND)
_UNNAMED = {labels.HOSTNAME: "(new node)", labels.NODE_NAME_FIELD: "(new node)"}


class Menu:
    """Offerings are in order of price; at equal prices spot comes first, then the type with more room."""

    def __init__(self, snapshot: Snapshot, blueprint: Blueprint, chosen: dict[str, str], demand: Demand) -> None:
        self.blueprint, self.chosen, self._snapshot, self._demand = blueprint, chosen, snapshot, demand
        self._shared = blueprint.shared_labels() | chosen | ONCE_READY | _UNNAMED
        self.zones = sorted(subnet.zone for subnet in blueprint.resolved.subnets)
        self.types = self._types_allowed()
        rows = [
            (price, capacity, -kind.memory_mib, -kind.max_enis, index, zone)
            for index, kind in enumerate(self.types)
            for zone, zone_name in enumerate(self.zones)
            for capacity, capacity_type in enumerate(_CAPACITY_TYPES)
            if (price := snapshot.catalog.price(kind.name, zone_name, capacity_type))
        ]
        table = np.array(sorted(rows), dtype=float).reshape(-1, 6)
        self._select(table)
        self._select(table[self.labels.satisfying(blueprint.requirements)])

    def __len__(self) -> int:
        return len(self.price)

    def offering(self, row: int) -> Offering:
        name, zone = self.types[self.type_of[row]].name, self.zones[self._zone_of[row]]
        return Offering(name, zone, SPOT if self.is_spot[row] else ON_DEMAND, float(self.price[row]))

    @cached_property
    def node_cost(self) -> float:
        """What a node costs beyond its instance. It also keeps plans from splintering into many small nodes."""
        disks = sum(device.size for device in sizing.block_devices(self.blueprint.node_class))
        return max(disks / GIB, 1) * _GP3_DOLLARS_PER_GIB_HOUR

    @cached_property
    def room(self) -> Ints:
        """offerings x resources: allocatable, less the DaemonSets that would run there."""
        demand = self._demand
        room = demand.matrix(map(self.blueprint.allocatable, self.types))[self.type_of] + demand.ports
        for daemon_set in self._snapshot.daemon_sets:
            if daemon_set.shape.tolerates(self.blueprint.pool.taints):
                room[self.labels.satisfying_any(daemon_set.shape.terms)] -= demand.matrix([daemon_set.shape.needs])[0]
        room[(room[:, : len(BASIC_RESOURCES)] < 0).any(1)] = 0
        return np.asarray(np.maximum(room, 0))

    @cached_property
    def selected(self) -> Mask:
        """shapes x offerings: where labels and taints let each shape in."""
        masks = {terms: self.labels.satisfying_any(terms) for terms in {shape.terms for shape in self._demand.shapes}}
        rows = [masks[shape.terms] & shape.tolerates(self.blueprint.pool.taints) for shape in self._demand.shapes]
        return np.array(rows, dtype=bool).reshape(len(rows), len(self))

    @cached_property
    def suitable(self) -> Mask:
        """shapes x offerings: where one pod of each shape could run."""
        return self.selected & fits(self._demand.size, self.room)

    @cached_property
    def available(self) -> Mask:
        barred = self._snapshot.barred
        if not barred or pool_id(self.blueprint.pool.name) in barred:
            return np.full(len(self), not barred)
        offerings = map(self.offering, range(len(self)))
        return np.array([offering_id(o.instance_type, o.zone, o.capacity_type) not in barred for o in offerings], bool)

    @cached_property
    def is_exotic(self) -> Mask:
        return np.array([kind.is_exotic for kind in self.types], dtype=bool)[self.type_of]

    @cached_property
    def capacities(self) -> list[dict[str, int]]:
        return [self.blueprint.capacity(kind) | {NODES: 1} for kind in self.types]

    def charges(self, names: tuple[str, ...]) -> Ints:
        """offerings x names: what each offering counts against limits of these names."""
        charges = as_matrix(self.capacities if names else [{}] * len(self.types), names)[self.type_of]
        charges[:, [name == HOURLY_COST for name in names]] = np.round(self.price * MICRODOLLARS)[:, None]
        return charges

    def _types_allowed(self) -> list[InstanceType]:
        """A first cut on the labels that a type has, which saves pricing the whole catalogue."""
        allowed = []
        for _, kind in sorted(self._snapshot.catalog.types.items()):
            own = kind.labels()
            if satisfied((each for each in self.blueprint.requirements if each.key in own), own):
                allowed.append(kind)
        return [kind for kind in allowed if self.blueprint.can_boot(kind)]

    def _select(self, table: Floats) -> None:
        self.price: Floats = table[:, 0]
        capacity_of, self.type_of, self._zone_of = (table[:, column].astype(np.int64) for column in (1, 4, 5))
        self.is_spot: Mask = capacity_of == _CAPACITY_TYPES.index(SPOT)
        self.labels = LabelIndex(
            len(table),
            ([kind.labels() for kind in self.types], self.type_of),
            ([self.blueprint.zone_labels(zone) for zone in self.zones], self._zone_of),
            ([{labels.CAPACITY_TYPE: name} for name in _CAPACITY_TYPES], capacity_of),
            ([self._shared], np.zeros(len(table), dtype=np.int64)),
        )
