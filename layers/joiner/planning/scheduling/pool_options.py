"""A pool's offerings under one choice of its open labels, and which of them suit each want."""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property

import numpy as np

from joiner.model.ec2.catalog import SPOT
from joiner.model.k8s import labels
from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.requirements import Term
from joiner.model.node_template import ONCE_READY
from joiner.model.records.backoffs import shape_key
from joiner.model.snapshot import Snapshot
from joiner.planning.deadline import Deadline
from joiner.planning.packing.problem import Ints, Mask
from joiner.planning.scheduling.custom_labels import label_choices
from joiner.planning.scheduling.offerings import Offerings
from joiner.planning.scheduling.pod_groups import PodGroup
from joiner.planning.scheduling.pod_matrix import BASIC_RESOURCES, PodMatrix

_STATIC_LEEWAY = 1.2
_UNNAMED = {labels.HOSTNAME: "(new node)", labels.NODE_NAME_FIELD: "(new node)"}


class PoolOptions:
    """`selected`, `suitable` and `usable` are masks over the offerings, each narrower than the last."""

    def __init__(self, snapshot: Snapshot, offerings: Offerings, chosen: dict[str, str]) -> None:
        self.snapshot, self.offerings, self.chosen = snapshot, offerings, chosen
        self.node_template, self.pool = offerings.node_template, offerings.node_template.pool
        self.labels = offerings.labelled(self.node_template.shared_labels() | chosen | ONCE_READY | _UNNAMED)
        self.pool_status = snapshot.pool_statuses[self.pool.name]
        self._soft_taints = [taint for taint in self.pool.taints if taint.effect == "PreferNoSchedule"]
        self._room: dict[str, Ints] = {}
        self._suitable: dict[Hashable, Mask] = {}
        self._usable: dict[Hashable, Mask] = {}
        self._cells: dict[Hashable, dict[tuple[str | None, ...], int]] = {}

    def room(self, resources: Iterable[str]) -> Ints:
        """offerings x resources: allocatable, less the DaemonSets that would run there."""
        return np.column_stack([self._left_by_daemons(name) * self._holds_daemons for name in resources]).clip(0)

    def room_for(self, matrix: PodMatrix) -> Ints:
        caps = (np.full(len(self.offerings), skew) for _, skew in matrix.shared_caps)
        return np.column_stack([self.room(matrix.resources), *caps])

    def runs(self, shape: PodShape) -> Mask:
        return self.labels.satisfying_any(shape.terms) & shape.tolerates(self.pool.taints)

    def selected(self, pod_group: PodGroup) -> Mask:
        """By labels and taints."""
        mask = self.runs(pod_group.shape) & self._in_pool
        for terms in pod_group.places:
            mask &= self.labels.satisfying_any(terms)
        return mask

    def suitable(self, pod_group: PodGroup) -> Mask:
        """With room for one such pod."""
        if (key := _outline(pod_group)) not in self._suitable:
            needs = pod_group.requests
            self._suitable[key] = self.selected(pod_group) & (self.room(needs) >= list(needs.values())).all(1)
        return self._suitable[key]

    def usable(self, pod_group: PodGroup, preferred: Term = ()) -> Mask:
        """On sale now, and in keeping with the want's pins and preferences. The result is shared, and read-only."""
        is_discouraged = self._soft_taints and pod_group.minds_soft_taints and self.discourages(pod_group.shape)
        is_open = not (is_discouraged or self.refusal(pod_group.shape))
        if (
            mask := self._usable.get(
                key := (
                    _outline(pod_group),
                    pod_group.topology_requirements,
                    preferred,
                    pod_group.beside,
                    pod_group.avoids,
                    is_open,
                )
            )
        ) is None:
            mask = (
                self.suitable(pod_group)
                & self._on_sale
                & self.labels.satisfying((*pod_group.topology_requirements, *preferred))
            )
            if pod_group.beside:
                mask &= np.any([self.runs(shape) for shape in pod_group.beside], axis=0)
            for shape in pod_group.avoids:
                mask &= ~self.runs(shape)
            mask = self._usable[key] = mask & (is_open and self.spanning(mask) is not None)
            mask.flags.writeable = False
        return mask

    def cells(self, keys: tuple[str, ...], rows: Mask) -> dict[tuple[str | None, ...], int]:
        """The values that these labels take together in some offerings, cheapest first."""
        if (key := (keys, rows.tobytes())) not in self._cells:
            self._cells[key] = self.labels.combinations(keys, rows)
        return self._cells[key]

    def discourages(self, shape: PodShape) -> bool:
        return any(not any(each.tolerates(taint) for each in shape.tolerations) for taint in self._soft_taints)

    def refusal(self, shape: PodShape) -> str | None:
        """Why this pool buys nothing for the shape for a while."""
        return (
            self.snapshot.active_backoffs.get(shape_key(self.pool.name, shape))
            if self.snapshot.active_backoffs
            else None
        )

    def spanning(self, rows: Mask) -> list[int] | None:
        """The cheapest of these offerings that one launch needs to meet the pool's minValues. None if none do."""
        if not self.pool.min_values or (rows & self.offerings.is_reserved).any():  # a reservation is no gamble
            return np.flatnonzero(rows)[:1].tolist() or None
        is_spot = self.offerings.is_spot
        for same_kind in sorted((rows & is_spot, rows & ~is_spot), key=lambda mask: mask.argmax()):
            found, needed = np.flatnonzero(same_kind), set[int]()
            for key, wanted in self.pool.min_values_per_launch.items():
                firsts = np.sort(np.unique(self.labels.column(key)[1][found], return_index=True)[1])[:wanted]
                if len(firsts) < wanted:
                    break
                needed.update(found[firsts].tolist())
            else:
                return sorted(needed)
        return None

    @cached_property
    def _on_sale(self) -> Mask:
        """Nothing consolidates a static pool, so pending pods must not make its nodes any larger."""
        available, price = self.offerings.available, self.offerings.list_price
        if not self.pool_status.is_static:
            return available
        plain = available & self._in_pool & self.room(BASIC_RESOURCES).all(1) & ~self.offerings.is_reserved
        own = [c.offering for c in self.snapshot.state.claims if c.pool == self.pool.name and c.offering]
        ceiling = np.zeros(len(price))
        for is_spot in (False, True):
            rows = self.offerings.is_spot == is_spot
            running = (each.price for each in own if (each.capacity_type == SPOT) == is_spot)
            ceiling[rows] = _STATIC_LEEWAY * max([price[plain & rows].min(initial=np.inf), *running])
        return np.asarray(available & (price <= ceiling))

    @cached_property
    def _in_pool(self) -> Mask:
        is_dedicated = self.chosen.get(labels.TENANCY) == "dedicated"  # which no reservation that Joiner uses is
        return self.labels.satisfying(self.node_template.requirements) & ~(self.offerings.is_reserved & is_dedicated)

    @cached_property
    def _holds_daemons(self) -> Mask:
        return np.asarray(np.all([self._left_by_daemons(name) >= 0 for name in BASIC_RESOURCES], axis=0))

    @cached_property
    def _daemons(self) -> list[tuple[dict[str, int], Mask]]:
        return [(each.shape.requests, self.runs(each.shape)) for each in self.snapshot.daemon_sets]

    def _left_by_daemons(self, resource: str) -> Ints:
        if resource not in self._room:
            taken = sum(min(needs.get(resource, 0), 2**55) * runs for needs, runs in self._daemons)
            self._room[resource] = self.offerings.allocatable(resource) - taken
        return self._room[resource]


def _outline(pod_group: PodGroup) -> Hashable:
    """All that decides which offerings could hold one such pod."""
    return (
        pod_group.shape.request_items,
        pod_group.shape.terms,
        pod_group.shape.tolerations,
        pod_group.places,
        pod_group.attachments,
    )


class RankedPoolOptions:
    """Every pool's, heaviest pool first."""

    def __init__(self, ranked_options: list[PoolOptions], deadline: Deadline) -> None:
        self.all, self.deadline = ranked_options, deadline
        self._preferred: dict[PodGroup, Term] = {}

    def usable(self, options: PoolOptions, pod_group: PodGroup) -> Mask:
        return options.usable(
            pod_group, self._kept_preferences(pod_group.without_topology) if pod_group.preferred_terms else ()
        )

    def _kept_preferences(self, pod_group: PodGroup) -> Term:
        """The heaviest preferred term that it still holds, and each lighter one that some offering meets as well."""
        if pod_group not in self._preferred:
            kept, *lighter = pod_group.preferred_terms
            for term in lighter:
                if any(options.usable(pod_group, (*kept, *term)).any() for options in self.all):
                    kept = (*kept, *term)
            self._preferred[pod_group] = kept
        return self._preferred[pod_group]


class OptionsCache:
    """Keeps the menus of one snapshot, as a consolidation search makes many plans from them."""

    def __init__(self, snapshot: Snapshot, is_expired: Callable[[], bool] = bool) -> None:
        self._snapshot, self.deadline = snapshot, Deadline(is_expired)
        self._offerings: dict[str, Offerings] = {}
        self._ranked_options: dict[tuple[object, ...], PoolOptions] = {}

    def ranked_options(self, shapes: list[PodShape], domains: set[str]) -> RankedPoolOptions:
        node_templates = [
            own
            for name, own in self._snapshot.node_templates.items()
            if shapes and self._snapshot.pool_statuses[name].is_managed
        ]
        return RankedPoolOptions(
            [
                self.options(each.pool.name, chosen)
                for each in node_templates
                for chosen in label_choices(each, shapes, domains)
            ],
            self.deadline,
        )

    def options(self, pool: str, chosen: dict[str, str]) -> PoolOptions:
        if pool not in self._offerings:
            self._offerings[pool] = Offerings(self._snapshot, self._snapshot.node_templates[pool])
        if (key := (pool, *chosen.items())) not in self._ranked_options:
            self._ranked_options[key] = PoolOptions(self._snapshot, self._offerings[pool], chosen)
        return self._ranked_options[key]
