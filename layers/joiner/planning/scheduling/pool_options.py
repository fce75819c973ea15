"""A pool's offerings under one choice of its open labels, and which of them suit each want."""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property

import numpy as np

from joiner.model.ec2.catalog import SPOT
from joiner.model.k8s import labels
from joiner.model.k8s.pods import Shape
from joiner.model.k8s.requirements import Term
from joiner.model.node_template import ONCE_READY
from joiner.model.records.backoffs import shape_id
from joiner.model.snapshot import Snapshot
from joiner.planning.deadline import Patience
from joiner.planning.packing.problem import Ints, Mask
from joiner.planning.scheduling.custom_labels import label_choices
from joiner.planning.scheduling.offerings import Offerings
from joiner.planning.scheduling.pod_groups import Want
from joiner.planning.scheduling.pod_matrix import BASIC_RESOURCES, Demand

_STATIC_LEEWAY = 1.2
_UNNAMED = {labels.HOSTNAME: "(new node)", labels.NODE_NAME_FIELD: "(new node)"}


class Menu:
    """`selected`, `suitable` and `usable` are masks over the offerings, each narrower than the last."""

    def __init__(self, snapshot: Snapshot, offerings: Offerings, chosen: dict[str, str]) -> None:
        self.snapshot, self.offerings, self.chosen = snapshot, offerings, chosen
        self.blueprint, self.pool = offerings.blueprint, offerings.blueprint.pool
        self.labels = offerings.labelled(self.blueprint.shared_labels() | chosen | ONCE_READY | _UNNAMED)
        self._soft_taints = [taint for taint in self.pool.taints if taint.effect == "PreferNoSchedule"]
        self._room: dict[str, Ints] = {}
        self._suitable: dict[Hashable, Mask] = {}
        self._usable: dict[Hashable, Mask] = {}
        self._cells: dict[Hashable, dict[tuple[str | None, ...], int]] = {}

    def room(self, resources: Iterable[str]) -> Ints:
        """offerings x resources: allocatable, less the DaemonSets that would run there."""
        return np.column_stack([self._left_by_daemons(name) * self._holds_daemons for name in resources]).clip(0)

    def room_for(self, demand: Demand) -> Ints:
        caps = (np.full(len(self.offerings), skew) for _, skew in demand.shared_caps)
        return np.column_stack([self.room(demand.resources), *caps])

    def runs(self, shape: Shape) -> Mask:
        return self.labels.satisfying_any(shape.terms) & shape.tolerates(self.pool.taints)

    def selected(self, want: Want) -> Mask:
        """By labels and taints."""
        mask = self.runs(want.shape) & self._in_pool
        for terms in want.places:
            mask &= self.labels.satisfying_any(terms)
        return mask

    def suitable(self, want: Want) -> Mask:
        """With room for one such pod."""
        if (key := _outline(want)) not in self._suitable:
            needs = want.needs
            self._suitable[key] = self.selected(want) & (self.room(needs) >= list(needs.values())).all(1)
        return self._suitable[key]

    def usable(self, want: Want, preferred: Term = ()) -> Mask:
        """On sale now, and in keeping with the want's pins and preferences. The result is shared, and read-only."""
        is_discouraged = self._soft_taints and want.minds_soft_taints and self.discourages(want.shape)
        is_open = not (is_discouraged or self.refusal(want.shape))
        if (
            mask := self._usable.get(key := (_outline(want), want.pins, preferred, want.beside, want.avoids, is_open))
        ) is None:
            mask = self.suitable(want) & self._on_sale & self.labels.satisfying((*want.pins, *preferred))
            if want.beside:
                mask &= np.any([self.runs(shape) for shape in want.beside], axis=0)
            for shape in want.avoids:
                mask &= ~self.runs(shape)
            mask = self._usable[key] = mask & (is_open and self.spanning(mask) is not None)
            mask.flags.writeable = False
        return mask

    def cells(self, keys: tuple[str, ...], rows: Mask) -> dict[tuple[str | None, ...], int]:
        """The values that these labels take together in some offerings, cheapest first."""
        if (key := (keys, rows.tobytes())) not in self._cells:
            self._cells[key] = self.labels.combinations(keys, rows)
        return self._cells[key]

    def discourages(self, shape: Shape) -> bool:
        return any(not any(each.tolerates(taint) for each in shape.tolerations) for taint in self._soft_taints)

    def refusal(self, shape: Shape) -> str | None:
        """Why this pool buys nothing for the shape for a while."""
        return self.snapshot.barred.get(shape_id(self.pool.name, shape)) if self.snapshot.barred else None

    def spanning(self, rows: Mask) -> list[int] | None:
        """The cheapest of these offerings that one launch needs to meet the pool's minValues. None if none do."""
        if not self.pool.min_values or (rows & self.offerings.is_reserved).any():  # a reservation is no gamble
            return np.flatnonzero(rows)[:1].tolist() or None
        is_spot = self.offerings.is_spot
        for same_kind in sorted((rows & is_spot, rows & ~is_spot), key=lambda mask: mask.argmax()):
            found, needed = np.flatnonzero(same_kind), set[int]()
            for key, least in self.pool.min_values.items():
                # A launch is of one capacity type and has one value of an open label, so there is no choice to keep.
                wanted = least if key in labels.DERIVED and key != labels.CAPACITY_TYPE else 1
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
        if self.pool.replicas is None:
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
        return self.labels.satisfying(self.blueprint.requirements) & ~(self.offerings.is_reserved & is_dedicated)

    @cached_property
    def _holds_daemons(self) -> Mask:
        return np.asarray(np.all([self._left_by_daemons(name) >= 0 for name in BASIC_RESOURCES], axis=0))

    @cached_property
    def _daemons(self) -> list[tuple[dict[str, int], Mask]]:
        return [(each.shape.needs, self.runs(each.shape)) for each in self.snapshot.daemon_sets]

    def _left_by_daemons(self, resource: str) -> Ints:
        if resource not in self._room:
            taken = sum(min(needs.get(resource, 0), 2**55) * runs for needs, runs in self._daemons)
            self._room[resource] = self.offerings.allocatable(resource) - taken
        return self._room[resource]


def _outline(want: Want) -> Hashable:
    """All that decides which offerings could hold one such pod."""
    return want.shape.requests, want.shape.terms, want.shape.tolerations, want.places, want.attachments


class Menus:
    """Every pool's, heaviest pool first."""

    def __init__(self, menus: list[Menu], patience: Patience) -> None:
        self.all, self.patience = menus, patience
        self._preferred: dict[Want, Term] = {}

    def usable(self, menu: Menu, want: Want) -> Mask:
        return menu.usable(want, self._kept_preferences(want.unpinned) if want.preferred_terms else ())

    def _kept_preferences(self, want: Want) -> Term:
        """The heaviest preferred term that it still holds, and each lighter one that some offering meets as well."""
        if want not in self._preferred:
            kept, *lighter = want.preferred_terms
            for term in lighter:
                if any(menu.usable(want, (*kept, *term)).any() for menu in self.all):
                    kept = (*kept, *term)
            self._preferred[want] = kept
        return self._preferred[want]


class Shop:
    """Keeps the menus of one snapshot, as a consolidation search makes many plans from them."""

    def __init__(self, snapshot: Snapshot, is_late: Callable[[], bool] = bool) -> None:
        self._snapshot, self.patience = snapshot, Patience(is_late)
        self._offerings: dict[str, Offerings] = {}
        self._menus: dict[tuple[object, ...], Menu] = {}

    def menus(self, shapes: list[Shape], domains: set[str]) -> Menus:
        blueprints = [
            own for name, own in self._snapshot.blueprints.items() if shapes and self._snapshot.buys_from(name)
        ]
        return Menus(
            [
                self.menu(each.pool.name, chosen)
                for each in blueprints
                for chosen in label_choices(each, shapes, domains)
            ],
            self.patience,
        )

    def menu(self, pool: str, chosen: dict[str, str]) -> Menu:
        if pool not in self._offerings:
            self._offerings[pool] = Offerings(self._snapshot, self._snapshot.blueprints[pool])
        if (key := (pool, *chosen.items())) not in self._menus:
            self._menus[key] = Menu(self._snapshot, self._offerings[pool], chosen)
        return self._menus[key]
