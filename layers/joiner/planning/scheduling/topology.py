"""Turning spread and pod affinity into pins: so many of a want's pods in each zone, or other domain.

Rules by hostname cannot be pinned, as new nodes have no names. `Demand` turns those into caps and conflicts.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from joiner.model.k8s import labels
from joiner.model.k8s.pods import DaemonSet, Pod
from joiner.model.k8s.requirements import ANYWHERE, Requirement, Term
from joiner.model.k8s.topology import PodSelector, PodTerm, Spread
from joiner.model.plan import Obstacle
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.problem import UNLIMITED, Mask, copies
from joiner.planning.scheduling.domain_counts import Dealt, Keys
from joiner.planning.scheduling.existing_nodes import Fleet
from joiner.planning.scheduling.first_fit import hostname_affinities
from joiner.planning.scheduling.pod_groups import Groups, Want
from joiner.planning.scheduling.pool_options import Menus
from joiner.planning.scheduling.topology_spread import Cell, Skew, deal

# How many pods of a want an earlier attempt found room for: in one cell, or with an empty term, in all.
Caps = Mapping[tuple[Want, Term], int]


@dataclass
class Pinned:
    groups: Groups = field(default_factory=lambda: defaultdict(list))
    cells: dict[Want, Term] = field(default_factory=dict)  # for each of `groups` that was dealt to one
    order: list[tuple[Want, Pod]] = field(default_factory=list)
    unplaced: Groups = field(default_factory=dict)  # for which no domain would do
    why: dict[Want, tuple[Obstacle, str]] = field(default_factory=dict)  # should a want be left over


class Pinner:
    def __init__(self, snapshot: Snapshot, fleet: Fleet, menus: Menus, groups: Groups, caps: Caps) -> None:
        self._snapshot, self._fleet, self._menus, self._caps = snapshot, fleet, menus, caps
        self._waiting, self._result = dict(groups), Pinned()
        self._matching: dict[PodSelector, list[Want]] = defaultdict(list)
        for want in groups:
            for selector in want.matched_by:
                self._matching[selector].append(want)
        self._keys: dict[Want, set[str]] = {
            want: {labels.ZONE} if want.shared_volumes else set()
            for want in groups
            if want.has_rules or want.shared_volumes
        }
        self._volume_zones: dict[str, str | None] = {}
        self._known_targets: dict[tuple[PodTerm, ...], list[Want]] = {}
        self._known_counts: dict[Hashable, dict[str | None, int]] = {}
        self._known_cells: dict[Hashable, dict[Cell, int]] = {}
        self._dependents: dict[Want, list[Want]] = defaultdict(list)
        self._relate()
        self._dealt = Dealt(self._keys)

    def pin(self) -> Pinned:
        """Wants with little choice go first, each after those that it is drawn to. All get further turns."""
        queue = sorted(
            self._keys, key=lambda want: (-self._waiting[want][0].priority, self._choice(want), not want.has_rules)
        )
        started: set[Want] = set()
        while queue:
            before, fresh = len(self._result.order), queue
            while True:
                fresh = [want for want in fresh if want not in started]
                groups = {group for want in fresh for group in want.affinities}
                awaited = {group: [t for t in self._targets(group) if t not in started] for group in groups}
                due = [w for w in fresh if all(awaited[group] in ([], [w]) for group in w.affinities)]
                for want in due or fresh[:1] or queue:
                    started.add(want)
                    self._deal(want)
                if not fresh:
                    break
            queue = [want for want in queue if self._waiting[want] and len(self._result.order) > before]
        for want, pods in self._waiting.items():
            if want not in self._keys:
                self._result.groups[self._fenced(want)] += pods
            elif pods:
                self._result.unplaced[want] = pods
        return self._result

    def _relate(self) -> None:
        """Finds the wants that bind in order, and the keys on which each must be pinned."""
        owners = list(self._keys)
        for want in owners:
            for group in want.affinities:
                for target in self._targets(group):
                    self._dependents[target] += [] if target == want else [want]
                    for each in (want, target):
                        self._keys.setdefault(each, set()).update(term.key for term in group)
            for term in (term for term in want.anti_affinities if term.key != labels.HOSTNAME):
                repelled = [other for other in self._matching[term.selector] if other.is_repelled_by(term)]
                for each in (want, *repelled) if repelled else ():
                    self._keys.setdefault(each, set()).add(term.key)
        for want in owners:
            self._keys[want].update(spread.key for spread in want.spreads)
        for selector, key in {(spread.selector, spread.key) for want in owners for spread in want.spreads}:
            for each in self._matching[selector]:
                self._keys.get(each, set()).add(key)

    def _targets(self, group: tuple[PodTerm, ...]) -> list[Want]:
        if group not in self._known_targets:
            self._known_targets[group] = [w for w in self._matching[group[0].selector] if w.is_target_of(group)]
        return self._known_targets[group]

    def _choice(self, want: Want) -> int:
        """In how many domains the want could go, of the key where it has fewest."""
        return min(
            (len(self._cells(want, want, (key,))[0]) for key in self._keys[want] - {labels.HOSTNAME}), default=UNLIMITED
        )

    def _deal(self, want: Want) -> None:
        pods, keys = self._waiting[want], tuple(sorted(self._keys[want] - {labels.HOSTNAME}))
        fenced, seeds = self._drawn(self._fenced(want))
        room, paid = self._cells(want, fenced, keys)
        for claim in want.shared_volumes:  # which will be made in one zone
            zone = self._volume_zones.setdefault(claim, next(iter(room))[keys.index(labels.ZONE)] if room else None)
            room = {cell: space for cell, space in room.items() if cell[keys.index(labels.ZONE)] == zone}
        spreads = [each for each in want.spreads if each.key != labels.HOSTNAME]
        skews = [self._skew(want, each, keys, room) for each in spreads]
        apart = [keys.index(t.key) for t in want.anti_affinities if t.selector in want.matched_by and t.key in keys]
        most = self._caps.get((want, ()), UNLIMITED) - self._dealt.of(want).total()
        cells = deal(min(len(pods), most), room, paid, skews, apart, [keys.index(key) for key in seeds if key in keys])
        self._waiting[want] = pods[len(cells) :]
        for spread, skew in zip(spreads, skews, strict=True) if self._waiting[want] else ():
            if why := _held_back(spread, skew, room):
                self._result.why.setdefault(want, (Obstacle.TOPOLOGY_SPREAD, why))
        parts = {}
        for cell, count in Counter(cells).items():
            parts[cell] = part = replace(fenced, pins=(*fenced.pins, *(term := _as_term(keys, cell))))
            self._result.cells[part] = term
            self._dealt.add(want, keys, cell, count)
        for position, (cell, pod) in enumerate(zip(cells, pods, strict=False)):
            part = parts[cell]
            if position and labels.HOSTNAME in seeds:  # the first pod may go anywhere, and the others must join it
                part = replace(part, follows=True)
                self._result.cells[part] = _as_term(keys, cell)
            self._result.groups[part].append(pod)
            self._result.order.append((part, pod))

    def _fenced(self, want: Want) -> Want:
        """Kept out of the domains that anti-affinity rules out, whether its own or another pod's."""
        if not (want.matched_by or want.has_rules):
            return want
        own = want.anti_affinities
        hosts = [(term.key, self._fleet.running(term.selector) > 0) for term in own]
        hosts += [(term.key, mask) for term, mask in self._fleet.repelling.items() if term.selector in want.matched_by]
        barred: dict[str, set[str | None]] = defaultdict(set)
        for key, mask in hosts:
            barred[key] |= self._fleet.labels.values(key, mask)
        for key, values in self._dealt.barred_to(want):
            barred[key] |= values
        pins = [Requirement(key, "NotIn", _named(values)) for key, values in sorted(barred.items()) if _named(values)]
        pins += [Requirement(each.key, "Exists") for each in want.spreads]
        avoids = [
            each.shape
            for each in self._snapshot.daemon_sets
            if any(self._selects(term.selector, each) for term in own)
            or any(term.selector in want.matched_by and not term.weight for term in each.shape.anti_affinity)
        ]
        return replace(want, pins=tuple(pins), avoids=tuple(avoids))

    def _drawn(self, want: Want) -> tuple[Want, set[str]]:
        """Kept to the domains of the pods that it is drawn to. Also returns the keys on which it starts a new group."""
        seeds: set[str] = set()
        for group in want.affinities:
            hosts = self._fleet.running(*(term.selector for term in group)) > 0
            dealt = self._dealt.targets_of(group)
            daemons = [d.shape for d in self._snapshot.daemon_sets if all(self._selects(t.selector, d) for t in group)]
            found = {
                t.key: self._fleet.labels.values(t.key, hosts) | {cell.get(t.key) for cell in dealt} for t in group
            }
            pins = tuple(Requirement(key, "In", _named(values)) for key, values in found.items())
            present = tuple(Requirement(key, "Exists") for key in found)
            if not (daemons or hosts.any() or self._targets(group)):
                self._result.why[want.unpinned] = Obstacle.POD_AFFINITY, "no pod matches its affinity's selector"
            if daemons:
                want = replace(
                    want, pins=(*want.pins, *present), host_pins=(*want.host_pins, *pins), beside=tuple(daemons)
                )
            elif want.is_target_of(group) and not dealt and not any(each.values for each in pins):
                want = replace(want, pins=(*want.pins, *present))
                seeds |= found.keys()
            elif dealt and group in hostname_affinities(want):
                want = replace(want, pins=(*want.pins, *(p for p in pins if p.key != labels.HOSTNAME)), follows=True)
            else:
                want = replace(want, pins=(*want.pins, *pins))
        return want, seeds

    def _cells(self, want: Want, fenced: Want, keys: Keys) -> tuple[dict[Cell, int], dict[Cell, int]]:
        """The room in each cell, best first, and how much of it is on existing nodes."""
        if not keys:
            return {(): UNLIMITED}, {}
        paid = {}
        if self._fleet.hosts:
            space = copies(self._fleet.free(needs := want.needs), np.array(list(needs.values())))
            paid = self._fleet.labels.combinations(keys, self._fleet.accepting(fenced) & (space > 0), space)
        room = dict(paid) | dict.fromkeys(self._for_sale(fenced, keys), UNLIMITED)
        for cell in room if self._caps else ():
            room[cell] = min(room[cell], self._caps.get((want, _as_term(keys, cell)), UNLIMITED))
        for cell, count in self._dealt.of(want).items():
            if cell in room:
                room[cell], paid[cell] = max(room[cell] - count, 0), paid.get(cell, 0) - count
        # A cell is better the more of the wants that are drawn to this one can use it too.
        if usable := [self._unpinned_cells(each, keys) for each in self._dependents.get(want, ())]:
            room = dict(sorted(room.items(), key=lambda item: sum(item[0] not in each for each in usable)))
        return room, paid

    def _unpinned_cells(self, want: Want, keys: Keys) -> dict[Cell, int]:
        if (want, keys) not in self._known_cells:
            self._known_cells[want, keys] = self._for_sale(want, keys)
        return self._known_cells[want, keys]

    def _for_sale(self, want: Want, keys: Keys) -> dict[Cell, int]:
        """Heaviest pool first, and cheapest first within it."""
        cells: dict[Cell, int] = {}
        for menu in self._menus.all:
            cells |= menu.cells(keys, self._menus.usable(menu, want))
        return cells

    def _skew(self, want: Want, spread: Spread, keys: Keys, room: dict[Cell, int]) -> Skew:
        """The domains are those that the scheduler sees now, and those where this want can get a node."""
        position, counts = keys.index(spread.key), self._running(want, spread).copy()
        for cell, space in room.items():
            if space:
                counts.setdefault(cell[position], 0)
        for place, count in self._dealt.selected_by(spread.selector).items():
            if (domain := (own := dict(place))[spread.key]) is not None and _may_count(want, spread, own):
                counts[domain] = counts.get(domain, 0) + count
        return Skew(
            position,
            counts,
            spread.max_skew,
            len(counts) >= spread.min_domains,
            spread.selector in want.matched_by,
        )

    def _running(self, want: Want, spread: Spread) -> dict[str | None, int]:
        if (key := (spread, want.spreads, want.shape.terms, want.shape.tolerations)) not in self._known_counts:
            running = self._fleet.running(spread.selector, terminating=False)
            found = self._fleet.labels.combinations([spread.key], self._counted_hosts(want, spread), running)
            self._known_counts[key] = {domain: count for (domain,), count in found.items()}
        return self._known_counts[key]

    def _counted_hosts(self, want: Want, spread: Spread) -> Mask:
        together = [each for each in want.spreads if each.required == spread.required]
        counted = self._fleet.labels.satisfying(Requirement(each.key, "Exists") for each in together)
        if spread.honors_affinity:
            counted &= self._fleet.labels.satisfying_any(want.shape.terms)
        return counted & self._fleet.tolerated(want.shape) if spread.honors_taints else counted

    def _selects(self, selector: PodSelector, daemon_set: DaemonSet) -> bool:
        return selector.matches(daemon_set.namespace, daemon_set.labels, self._snapshot.namespaces)


def _held_back(spread: Spread, skew: Skew, room: dict[Cell, int]) -> str | None:
    if not skew.has_floor and skew.counts:
        return (
            f"{spread.key} has {len(skew.counts)} domains, and minDomains is {spread.min_domains}, "
            "so each takes only maxSkew pods"
        )
    reachable = {cell[skew.position] for cell, space in room.items() if space}
    lagging = _named({domain for domain, excess in skew.excess().items() if not excess} - reachable)
    if lagging and reachable:
        return (
            f"its spread over {spread.key} counts {', '.join(lagging)}, which has a node but where it can get no room"
        )
    return None


def _may_count(want: Want, spread: Spread, cell: dict[str, str | None]) -> bool:
    """Whether a node in this cell could be one that the want's spread looks at."""
    if want.shape.terms == ANYWHERE:
        return True
    known = ([each for each in term if each.key in cell] for term in want.shape.terms)
    return not spread.honors_affinity or any(all(each.allows(cell[each.key]) for each in term) for term in known)


@lru_cache(maxsize=4096)
def _as_term(keys: Keys, cell: Cell) -> Term:
    pairs = zip(keys, cell, strict=True)
    return tuple(
        Requirement(key, "DoesNotExist") if value is None else Requirement(key, "In", (value,)) for key, value in pairs
    )


def _named(values: set[str | None]) -> tuple[str, ...]:
    return tuple(sorted(value for value in values if value is not None))
