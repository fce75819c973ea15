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
from joiner.model.plan import UnschedulableCode
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.problem import UNLIMITED, Mask, copies
from joiner.planning.scheduling.domain_counts import DomainCounts, Keys
from joiner.planning.scheduling.existing_nodes import ExistingNodes
from joiner.planning.scheduling.first_fit import hostname_affinities
from joiner.planning.scheduling.pod_groups import PodGroup, PodsByGroup
from joiner.planning.scheduling.pool_options import RankedPoolOptions
from joiner.planning.scheduling.topology_spread import Domain, Skew, distribute

# How many pods of a want an earlier attempt found room for: in one cell, or with an empty term, in all.
Caps = Mapping[tuple[PodGroup, Term], int]


@dataclass
class DomainAssignment:
    groups: PodsByGroup = field(default_factory=lambda: defaultdict(list))
    cells: dict[PodGroup, Term] = field(default_factory=dict)  # for each of `groups` that was dealt to one
    order: list[tuple[PodGroup, Pod]] = field(default_factory=list)
    unplaced: PodsByGroup = field(default_factory=dict)  # for which no domain would do
    why: dict[PodGroup, tuple[UnschedulableCode, str]] = field(default_factory=dict)  # should a want be left over


class Topology:
    def __init__(
        self,
        snapshot: Snapshot,
        existing: ExistingNodes,
        ranked_options: RankedPoolOptions,
        groups: PodsByGroup,
        caps: Caps,
    ) -> None:
        self._snapshot, self._existing, self._ranked_options, self._caps = snapshot, existing, ranked_options, caps
        self._waiting, self._result = dict(groups), DomainAssignment()
        self._matching: dict[PodSelector, list[PodGroup]] = defaultdict(list)
        for pod_group in groups:
            for selector in pod_group.matched_by:
                self._matching[selector].append(pod_group)
        self._keys: dict[PodGroup, set[str]] = {
            pod_group: {labels.ZONE} if pod_group.shared_volumes else set()
            for pod_group in groups
            if pod_group.has_rules or pod_group.shared_volumes
        }
        self._volume_zones: dict[str, str | None] = {}
        self._known_targets: dict[tuple[PodTerm, ...], list[PodGroup]] = {}
        self._known_counts: dict[Hashable, dict[str | None, int]] = {}
        self._known_cells: dict[Hashable, dict[Domain, int]] = {}
        self._dependents: dict[PodGroup, list[PodGroup]] = defaultdict(list)
        self._relate()
        self._dealt = DomainCounts(self._keys)

    def pin(self) -> DomainAssignment:
        """Wants with little choice go first, each after those that it is drawn to. All get further turns."""
        queue = sorted(
            self._keys,
            key=lambda pod_group: (
                -self._waiting[pod_group][0].priority,
                self._choice(pod_group),
                not pod_group.has_rules,
            ),
        )
        started: set[PodGroup] = set()
        while queue:
            before, fresh = len(self._result.order), queue
            while True:
                fresh = [pod_group for pod_group in fresh if pod_group not in started]
                groups = {group for pod_group in fresh for group in pod_group.affinities}
                awaited = {group: [t for t in self._targets(group) if t not in started] for group in groups}
                due = [w for w in fresh if all(awaited[group] in ([], [w]) for group in w.affinities)]
                for pod_group in due or fresh[:1] or queue:
                    started.add(pod_group)
                    self._deal(pod_group)
                if not fresh:
                    break
            queue = [pod_group for pod_group in queue if self._waiting[pod_group] and len(self._result.order) > before]
        for pod_group, pods in self._waiting.items():
            if pod_group not in self._keys:
                self._result.groups[self._fenced(pod_group)] += pods
            elif pods:
                self._result.unplaced[pod_group] = pods
        return self._result

    def _relate(self) -> None:
        """Finds the wants that bind in order, and the keys on which each must be pinned."""
        owners = list(self._keys)
        for pod_group in owners:
            for group in pod_group.affinities:
                for target in self._targets(group):
                    self._dependents[target] += [] if target == pod_group else [pod_group]
                    for each in (pod_group, target):
                        self._keys.setdefault(each, set()).update(term.key for term in group)
            for term in (term for term in pod_group.anti_affinities if term.key != labels.HOSTNAME):
                repelled = [other for other in self._matching[term.selector] if other.is_anti_affine_to(term)]
                for each in (pod_group, *repelled) if repelled else ():
                    self._keys.setdefault(each, set()).add(term.key)
        for pod_group in owners:
            self._keys[pod_group].update(spread.key for spread in pod_group.spreads)
        for selector, key in {(spread.selector, spread.key) for pod_group in owners for spread in pod_group.spreads}:
            for each in self._matching[selector]:
                self._keys.get(each, set()).add(key)

    def _targets(self, group: tuple[PodTerm, ...]) -> list[PodGroup]:
        if group not in self._known_targets:
            self._known_targets[group] = [w for w in self._matching[group[0].selector] if w.is_target_of(group)]
        return self._known_targets[group]

    def _choice(self, pod_group: PodGroup) -> int:
        """In how many domains the want could go, of the key where it has fewest."""
        return min(
            (len(self._cells(pod_group, pod_group, (key,))[0]) for key in self._keys[pod_group] - {labels.HOSTNAME}),
            default=UNLIMITED,
        )

    def _deal(self, pod_group: PodGroup) -> None:
        pods, keys = self._waiting[pod_group], tuple(sorted(self._keys[pod_group] - {labels.HOSTNAME}))
        fenced, seeds = self._drawn(self._fenced(pod_group))
        room, paid = self._cells(pod_group, fenced, keys)
        for claim in pod_group.shared_volumes:  # which will be made in one zone
            zone = self._volume_zones.setdefault(claim, next(iter(room))[keys.index(labels.ZONE)] if room else None)
            room = {cell: space for cell, space in room.items() if cell[keys.index(labels.ZONE)] == zone}
        spreads = [each for each in pod_group.spreads if each.key != labels.HOSTNAME]
        skews = [self._skew(pod_group, each, keys, room) for each in spreads]
        apart = [
            keys.index(t.key) for t in pod_group.anti_affinities if t.selector in pod_group.matched_by and t.key in keys
        ]
        most = self._caps.get((pod_group, ()), UNLIMITED) - self._dealt.of(pod_group).total()
        cells = distribute(
            min(len(pods), most), room, paid, skews, apart, [keys.index(key) for key in seeds if key in keys]
        )
        self._waiting[pod_group] = pods[len(cells) :]
        for spread, skew in zip(spreads, skews, strict=True) if self._waiting[pod_group] else ():
            if why := _held_back(spread, skew, room):
                self._result.why.setdefault(pod_group, (UnschedulableCode.TOPOLOGY_SPREAD, why))
        parts = {}
        for cell, count in Counter(cells).items():
            parts[cell] = part = replace(
                fenced, topology_requirements=(*fenced.topology_requirements, *(term := _as_term(keys, cell)))
            )
            self._result.cells[part] = term
            self._dealt.add(pod_group, keys, cell, count)
        for position, (cell, pod) in enumerate(zip(cells, pods, strict=False)):
            part = parts[cell]
            if position and labels.HOSTNAME in seeds:  # the first pod may go anywhere, and the others must join it
                part = replace(part, is_colocated=True)
                self._result.cells[part] = _as_term(keys, cell)
            self._result.groups[part].append(pod)
            self._result.order.append((part, pod))

    def _fenced(self, pod_group: PodGroup) -> PodGroup:
        """Kept out of the domains that anti-affinity rules out, whether its own or another pod's."""
        if not (pod_group.matched_by or pod_group.has_rules):
            return pod_group
        own = pod_group.anti_affinities
        state_nodes = [(term.key, self._existing.running(term.selector) > 0) for term in own]
        state_nodes += [
            (term.key, mask) for term, mask in self._existing.repelling.items() if term.selector in pod_group.matched_by
        ]
        barred: dict[str, set[str | None]] = defaultdict(set)
        for key, mask in state_nodes:
            barred[key] |= self._existing.labels.values(key, mask)
        for key, values in self._dealt.barred_to(pod_group):
            barred[key] |= values
        topology_requirements = [
            Requirement(key, "NotIn", _named(values)) for key, values in sorted(barred.items()) if _named(values)
        ]
        topology_requirements += [Requirement(each.key, "Exists") for each in pod_group.spreads]
        avoids = [
            each.shape
            for each in self._snapshot.daemon_sets
            if any(self._selects(term.selector, each) for term in own)
            or any(term.selector in pod_group.matched_by and not term.weight for term in each.shape.anti_affinity)
        ]
        return replace(pod_group, topology_requirements=tuple(topology_requirements), avoids=tuple(avoids))

    def _drawn(self, pod_group: PodGroup) -> tuple[PodGroup, set[str]]:
        """Kept to the domains of the pods that it is drawn to. Also returns the keys on which it starts a new group."""
        seeds: set[str] = set()
        for group in pod_group.affinities:
            state_nodes = self._existing.running(*(term.selector for term in group)) > 0
            dealt = self._dealt.targets_of(group)
            daemons = [d.shape for d in self._snapshot.daemon_sets if all(self._selects(t.selector, d) for t in group)]
            found = {
                t.key: self._existing.labels.values(t.key, state_nodes) | {cell.get(t.key) for cell in dealt}
                for t in group
            }
            topology_requirements = tuple(Requirement(key, "In", _named(values)) for key, values in found.items())
            present = tuple(Requirement(key, "Exists") for key in found)
            if not (daemons or state_nodes.any() or self._targets(group)):
                self._result.why[pod_group.without_topology] = (
                    UnschedulableCode.POD_AFFINITY,
                    "no pod matches its affinity's selector",
                )
            if daemons:
                pod_group = replace(
                    pod_group,
                    topology_requirements=(*pod_group.topology_requirements, *present),
                    existing_node_requirements=(*pod_group.existing_node_requirements, *topology_requirements),
                    beside=tuple(daemons),
                )
            elif pod_group.is_target_of(group) and not dealt and not any(each.values for each in topology_requirements):
                pod_group = replace(pod_group, topology_requirements=(*pod_group.topology_requirements, *present))
                seeds |= found.keys()
            elif dealt and group in hostname_affinities(pod_group):
                pod_group = replace(
                    pod_group,
                    topology_requirements=(
                        *pod_group.topology_requirements,
                        *(p for p in topology_requirements if p.key != labels.HOSTNAME),
                    ),
                    is_colocated=True,
                )
            else:
                pod_group = replace(
                    pod_group, topology_requirements=(*pod_group.topology_requirements, *topology_requirements)
                )
        return pod_group, seeds

    def _cells(self, pod_group: PodGroup, fenced: PodGroup, keys: Keys) -> tuple[dict[Domain, int], dict[Domain, int]]:
        """The room in each cell, best first, and how much of it is on existing nodes."""
        if not keys:
            return {(): UNLIMITED}, {}
        paid = {}
        if self._existing.state_nodes:
            space = copies(self._existing.free(needs := pod_group.requests), np.array(list(needs.values())))
            paid = self._existing.labels.combinations(keys, self._existing.accepting(fenced) & (space > 0), space)
        room = dict(paid) | dict.fromkeys(self._for_sale(fenced, keys), UNLIMITED)
        for cell in room if self._caps else ():
            room[cell] = min(room[cell], self._caps.get((pod_group, _as_term(keys, cell)), UNLIMITED))
        for cell, count in self._dealt.of(pod_group).items():
            if cell in room:
                room[cell], paid[cell] = max(room[cell] - count, 0), paid.get(cell, 0) - count
        # A cell is better the more of the wants that are drawn to this one can use it too.
        if usable := [self._unpinned_cells(each, keys) for each in self._dependents.get(pod_group, ())]:
            room = dict(sorted(room.items(), key=lambda item: sum(item[0] not in each for each in usable)))
        return room, paid

    def _unpinned_cells(self, pod_group: PodGroup, keys: Keys) -> dict[Domain, int]:
        if (pod_group, keys) not in self._known_cells:
            self._known_cells[pod_group, keys] = self._for_sale(pod_group, keys)
        return self._known_cells[pod_group, keys]

    def _for_sale(self, pod_group: PodGroup, keys: Keys) -> dict[Domain, int]:
        """Heaviest pool first, and cheapest first within it."""
        cells: dict[Domain, int] = {}
        for options in self._ranked_options.all:
            cells |= options.cells(keys, self._ranked_options.usable(options, pod_group))
        return cells

    def _skew(self, pod_group: PodGroup, spread: Spread, keys: Keys, room: dict[Domain, int]) -> Skew:
        """The domains are those that the scheduler sees now, and those where this want can get a node."""
        position, counts = keys.index(spread.key), self._running(pod_group, spread).copy()
        for cell, space in room.items():
            if space:
                counts.setdefault(cell[position], 0)
        for place, count in self._dealt.selected_by(spread.selector).items():
            if (domain := (own := dict(place))[spread.key]) is not None and _may_count(pod_group, spread, own):
                counts[domain] = counts.get(domain, 0) + count
        return Skew(
            position,
            counts,
            spread.max_skew,
            len(counts) >= spread.min_domains,
            spread.selector in pod_group.matched_by,
        )

    def _running(self, pod_group: PodGroup, spread: Spread) -> dict[str | None, int]:
        if (
            key := (spread, pod_group.spreads, pod_group.shape.terms, pod_group.shape.tolerations)
        ) not in self._known_counts:
            running = self._existing.running(spread.selector, terminating=False)
            found = self._existing.labels.combinations([spread.key], self._counted_hosts(pod_group, spread), running)
            self._known_counts[key] = {domain: count for (domain,), count in found.items()}
        return self._known_counts[key]

    def _counted_hosts(self, pod_group: PodGroup, spread: Spread) -> Mask:
        together = [each for each in pod_group.spreads if each.required == spread.required]
        counted = self._existing.labels.satisfying(Requirement(each.key, "Exists") for each in together)
        if spread.honors_affinity:
            counted &= self._existing.labels.satisfying_any(pod_group.shape.terms)
        return counted & self._existing.tolerated(pod_group.shape) if spread.honors_taints else counted

    def _selects(self, selector: PodSelector, daemon_set: DaemonSet) -> bool:
        return selector.matches(daemon_set.namespace, daemon_set.labels, self._snapshot.namespaces)


def _held_back(spread: Spread, skew: Skew, room: dict[Domain, int]) -> str | None:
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


def _may_count(pod_group: PodGroup, spread: Spread, cell: dict[str, str | None]) -> bool:
    """Whether a node in this cell could be one that the want's spread looks at."""
    if pod_group.shape.terms == ANYWHERE:
        return True
    known = ([each for each in term if each.key in cell] for term in pod_group.shape.terms)
    return not spread.honors_affinity or any(all(each.allows(cell[each.key]) for each in term) for term in known)


@lru_cache(maxsize=4096)
def _as_term(keys: Keys, cell: Domain) -> Term:
    pairs = zip(keys, cell, strict=True)
    return tuple(
        Requirement(key, "DoesNotExist") if value is None else Requirement(key, "In", (value,)) for key, value in pairs
    )


def _named(values: set[str | None]) -> tuple[str, ...]:
    return tuple(sorted(value for value in values if value is not None))
