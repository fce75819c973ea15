"""What pools have in common about the catalogue's instance types: their labels, prices and resources."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from joiner.model.ec2.catalog import ON_DEMAND, SPOT, Catalog, InstanceType
from joiner.model.k8s.quantities import NODES, Resources
from joiner.model.node_template import NodeTemplate
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.problem import Floats
from joiner.planning.scheduling.label_index import Facet, LabelIndex

UNRESERVED = (SPOT, ON_DEMAND)  # in order of preference at equal prices


class InstanceTypeCache:
    """Facts about instance types, each worked out once for the catalogue or for a node class.

    A wide pool allows a thousand types, and a cluster can have dozens of such pools.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._prices: dict[tuple[str, ...], list[list[float]]] = {}
        self._can_boot: dict[tuple[str, str], bool] = {}
        self._capacity: dict[tuple[str, str], Resources] = {}
        self._schedulable: dict[tuple[str, str], Resources] = {}

    @cached_property
    def labels(self) -> dict[str, dict[str, str]]:
        """The labels of each type, in order of the types' names."""
        return {name: instance_type.labels() for name, instance_type in sorted(self._catalog.types.items())}

    def allowed_by(self, template: NodeTemplate) -> list[InstanceType]:
        """Returns the types that can boot, are fast enough, and have no label that the pool's requirements forbid."""
        is_allowed = np.ones(len(self.labels), dtype=bool)
        for requirement in template.requirements:
            column = self._label_index.column(requirement.key)
            allows = [value is None or requirement.allows(value) for value in column.values]
            is_allowed &= np.array(allows, dtype=bool)[column.codes]
        types = [self._catalog.types[name] for name, allowed in zip(self.labels, is_allowed, strict=True) if allowed]
        types = [instance_type for instance_type in types if not template.is_too_slow(instance_type)]
        return [instance_type for instance_type in types if self._boots(template, instance_type)]

    def prices(self, types: list[InstanceType], zones: list[str]) -> Floats:
        """Returns types x zones x UNRESERVED: each offering's price, or 0 where there is no such offering."""
        prices = []
        for instance_type in types:
            key = (instance_type.name, *zones)
            if key not in self._prices:
                self._prices[key] = [
                    [self._catalog.price(instance_type.name, zone, capacity_type) or 0 for capacity_type in UNRESERVED]
                    for zone in zones
                ]
            prices.append(self._prices[key])
        return np.array(prices, dtype=float).reshape(len(types), len(zones), len(UNRESERVED))

    def capacity(self, template: NodeTemplate, types: list[InstanceType]) -> list[Resources]:
        """Returns the capacity of a node of each type, in which the node itself counts as one of NODES."""
        scope = _resource_scope(template)
        for instance_type in types:
            if (scope, instance_type.name) not in self._capacity:
                self._capacity[scope, instance_type.name] = template.capacity(instance_type) | {NODES: 1}
        return [self._capacity[scope, instance_type.name] for instance_type in types]

    def schedulable_resources(self, template: NodeTemplate, types: list[InstanceType]) -> list[Resources]:
        """Returns everything that pods can use up on a node of each type."""
        scope = _resource_scope(template)
        for instance_type in types:
            if (scope, instance_type.name) not in self._schedulable:
                self._schedulable[scope, instance_type.name] = template.schedulable_resources(instance_type)
        return [self._schedulable[scope, instance_type.name] for instance_type in types]

    def _boots(self, template: NodeTemplate, instance_type: InstanceType) -> bool:
        key = (template.node_class.name, instance_type.name)
        if key not in self._can_boot:
            self._can_boot[key] = template.can_boot(instance_type)
        return self._can_boot[key]

    @cached_property
    def _label_index(self) -> LabelIndex:
        return LabelIndex(len(self.labels), Facet(list(self.labels.values()), np.arange(len(self.labels))))


_last_cache: tuple[Catalog, list[NodeTemplate], InstanceTypeCache] | None = None  # with what its facts follow from


def type_cache_for(snapshot: Snapshot) -> InstanceTypeCache:
    """Returns the last snapshot's cache if the catalogue and the node templates are the same, or else a new one.

    For a wide pool and a few pods, filling the cache takes longer than the rest of a plan.
    """
    global _last_cache
    templates = [replace(template, active_backoffs={}) for template in snapshot.node_templates.values()]
    if _last_cache:
        last_catalog, last_templates, cache = _last_cache
        if last_catalog is snapshot.catalog and last_templates == templates:
            return cache
    cache = InstanceTypeCache(snapshot.catalog)
    _last_cache = (snapshot.catalog, templates, cache)
    return cache


def _resource_scope(template: NodeTemplate) -> str:
    """Returns what decides a type's resources: the node class, or the pool if its nodes or a NodeOverlay add any."""
    has_overlaid_capacity = any(overlay.capacity for overlay in template.cluster.overlays)
    if has_overlaid_capacity or template.observed or template.devices:
        return f"NodePool {template.pool.name}"
    return f"EC2NodeClass {template.node_class.name}"
