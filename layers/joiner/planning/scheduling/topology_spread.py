"""Topology spread constraints: counting the pods in each domain, and distributing a group's pods within maxSkew.

This module covers every topology key but the hostname, for which see hostname_rules.py.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from joiner.model.k8s.requirements import ANYWHERE, Requirement
from joiner.model.k8s.topology import TopologySpread
from joiner.model.plan import UnschedulableCode, UnschedulableReason
from joiner.planning.packing.problem import Mask
from joiner.planning.scheduling.domain_counts import Domain, DomainCounts, TopologyKeys, sorted_values
from joiner.planning.scheduling.existing_nodes import ExistingNodes
from joiner.planning.scheduling.pod_groups import PodGroup

CountsByValue = dict[str | None, int]  # pods, by the value of a spread's topology key


@dataclass
class Skew:
    """The state of one spread constraint while a group's pods are distributed."""

    position: int  # of the spread's topology key in each `Domain`
    counts: CountsByValue  # the pods that the spread selects, with an entry for every eligible value
    max_skew: int
    has_floor: bool  # whether minDomains is met; if not, skew is measured from zero and not from the lowest count
    counts_itself: bool  # whether the spread selects the pods that are being distributed

    def excess(self) -> CountsByValue:
        """Returns the skew of each value: how far its count is above the global minimum."""
        global_minimum = min(self.counts.values(), default=0) if self.has_floor else 0
        return {value: count - global_minimum for value, count in self.counts.items()}

    def allows_pod(self, excess: int) -> bool:
        """Whether a value with this excess may take another pod."""
        return (excess + 1 if self.counts_itself else excess) <= self.max_skew

    def add(self, domain: Domain, count: int) -> None:
        if self.counts_itself:
            self.counts[domain[self.position]] += count


class SpreadCounter:
    """Counts the pods that a spread selects: those that run, and those that the attempt has assigned so far."""

    def __init__(self, existing: ExistingNodes, assigned: DomainCounts) -> None:
        self._existing = existing
        self._assigned = assigned
        self._running_counts: dict[Hashable, CountsByValue] = {}

    def skew(self, group: PodGroup, spread: TopologySpread, keys: TopologyKeys, room: dict[Domain, int]) -> Skew:
        """Returns the spread's state, over the domains that kube-scheduler sees now or that are in `room`."""
        position = keys.index(spread.key)
        counts = self._running(group, spread).copy()
        for domain, pod_count in room.items():
            if pod_count:
                counts.setdefault(domain[position], 0)
        for label_items, pod_count in self._assigned.selected_by(spread.selector).items():
            domain_labels = dict(label_items)
            value = domain_labels[spread.key]
            if value is not None and _may_be_eligible(group, spread, domain_labels):
                counts[value] = counts.get(value, 0) + pod_count
        return Skew(
            position,
            counts,
            spread.max_skew,
            has_floor=len(counts) >= spread.min_domains,
            counts_itself=spread.selector in group.matched_by,
        )

    def _running(self, group: PodGroup, spread: TopologySpread) -> CountsByValue:
        key = (spread, group.spreads, group.shape.node_affinity, group.shape.tolerations)
        if key not in self._running_counts:
            by_node = self._existing.count_pods(spread.selector, include_terminating=False)
            by_domain = self._existing.labels.combinations([spread.key], self._eligible_nodes(group, spread), by_node)
            self._running_counts[key] = {value: count for (value,), count in by_domain.items()}
        return self._running_counts[key]

    def _eligible_nodes(self, group: PodGroup, spread: TopologySpread) -> Mask:
        """Returns the existing nodes that the spread counts, under its nodeAffinityPolicy and nodeTaintsPolicy.

        As in kube-scheduler, a node must have the keys of all the pod's required spreads, or of all its preferred ones.
        """
        keys = [other.key for other in group.spreads if other.required == spread.required]
        eligible = self._existing.labels.satisfying(Requirement(key, "Exists") for key in keys)
        if spread.honors_affinity:
            eligible &= self._existing.labels.satisfying_any(group.shape.node_affinity)
        if spread.honors_taints:
            eligible &= self._existing.tolerated_by(group.shape)
        return eligible


def _may_be_eligible(group: PodGroup, spread: TopologySpread, domain_labels: dict[str, str | None]) -> bool:
    """Whether the group's spread could count a node in this domain, as far as the domain's labels tell."""
    if group.shape.node_affinity == ANYWHERE or not spread.honors_affinity:
        return True
    for term in group.shape.node_affinity:
        decidable = [requirement for requirement in term if requirement.key in domain_labels]
        if all(requirement.allows(domain_labels[requirement.key]) for requirement in decidable):
            return True
    return False


def distribute(
    pod_count: int,
    room: dict[Domain, int],
    existing_room: dict[Domain, int],
    skews: Sequence[Skew],
    apart: Sequence[int] = (),
    together: Sequence[int] = (),
) -> list[Domain]:
    """Returns a domain for as many pods as can have one, in an order that kube-scheduler would accept.

    `room` is in order of preference, and `existing_room` is the part of it on existing nodes. `apart` and `together`
    are positions in a domain: no two pods get the same value at the first, and all pods do at the second. The pods
    are added to `skews`.
    """
    chosen: list[Domain] = []
    room = {domain: count for domain, count in room.items() if count}
    existing = Counter(existing_room)
    chosen_count_at: dict[Hashable, int] = {}  # by state: how many pods had a domain when the state was last reached
    while len(chosen) < pod_count:
        excesses = [skew.excess() for skew in skews]
        # Once a state recurs, so will the choices made since. Repeating them in bulk makes a large group as quick as a
        # small one.
        domains_with_existing_room = sum(count > 0 for count in existing.values())
        state = (len(room), domains_with_existing_room, *(tuple(excess.values()) for excess in excesses))
        batch: list[Domain] = []
        if state in chosen_count_at:
            batch = _repeat_cycle(chosen[chosen_count_at[state] :], pod_count - len(chosen), room, existing)
            chosen_count_at.clear()
        else:
            chosen_count_at[state] = len(chosen)
        if not batch:
            best = _best_domain(room, existing, skews, excesses)
            if best is None:
                break
            batch = [best]

        chosen += batch
        for domain, count in Counter(batch).items():
            room[domain] -= count
            existing[domain] -= count
            for skew in skews:
                skew.add(domain, count)
        room = {
            domain: count for domain, count in room.items() if count and _may_follow(domain, batch[-1], apart, together)
        }
    return chosen


def _repeat_cycle(
    cycle: list[Domain], pods_left: int, room: dict[Domain, int], existing_room: Counter[Domain]
) -> list[Domain]:
    """Returns the cycle repeated until the pods, or a domain's room or room on existing nodes, would run out."""
    repeats = pods_left // len(cycle)
    for domain, count in Counter(cycle).items():
        repeats = min(repeats, room[domain] // count)
        if existing_room[domain] > 0:
            repeats = min(repeats, existing_room[domain] // count)
    return cycle * repeats


def _best_domain(
    room: dict[Domain, int], existing_room: Counter[Domain], skews: Sequence[Skew], excesses: list[CountsByValue]
) -> Domain | None:
    """Returns the next pod's domain, of those within every maxSkew: with room on an existing node, then least skew."""
    total_excess = {}
    for domain in room:
        domain_excesses = [excess[domain[skew.position]] for skew, excess in zip(skews, excesses, strict=True)]
        if all(skew.allows_pod(excess) for skew, excess in zip(skews, domain_excesses, strict=True)):
            total_excess[domain] = sum(domain_excesses)
    return min(total_excess, key=lambda domain: (existing_room[domain] <= 0, total_excess[domain]), default=None)


def _may_follow(domain: Domain, previous: Domain, apart: Sequence[int], together: Sequence[int]) -> bool:
    """Whether a pod may go to `domain` once another has gone to `previous`. Missing labels never conflict."""
    is_apart = all(domain[position] is None or domain[position] != previous[position] for position in apart)
    return is_apart and all(domain[position] == previous[position] for position in together)


def explain_spread(spread: TopologySpread, skew: Skew, room: dict[Domain, int]) -> UnschedulableReason | None:
    """Returns why the spread has left pods without a domain, if minDomains or a domain without room is the cause."""
    if not skew.has_floor and skew.counts:
        return UnschedulableReason(
            UnschedulableCode.TOPOLOGY_SPREAD,
            f"{spread.key} has {len(skew.counts)} domains, and minDomains is {spread.min_domains}, "
            "so each takes only maxSkew pods",
        )
    with_room = {domain[skew.position] for domain, count in room.items() if count}
    emptiest = {value for value, excess in skew.excess().items() if not excess}
    lagging = sorted_values(emptiest - with_room)
    if lagging and with_room:
        return UnschedulableReason(
            UnschedulableCode.TOPOLOGY_SPREAD,
            f"its spread over {spread.key} counts {', '.join(lagging)}, which has a node but where it can get no room",
        )
    return None
