"""Topology spread and pod anti-affinity by hostname, as caps and conflicts among the pods of one node.

topology.py cannot assign pods to hostnames as it does to zones, because new nodes have no names yet. But a new node
starts empty, so a spread by hostname comes down to a cap of maxSkew pods on each node.
"""

from collections import defaultdict
from itertools import combinations
from typing import NamedTuple

import numpy as np

from joiner.model.device_resources import driver_resource
from joiner.model.ec2.dra_devices import PLUGIN_RESOURCES
from joiner.model.k8s import labels
from joiner.model.k8s.topology import PodAffinityTerm, PodSelector, TopologySpread
from joiner.planning.packing.problem import UNLIMITED, Ints, Mask
from joiner.planning.scheduling.pod_groups import PodGroup

_MAX_SHARED_CAPS = 16  # each is one more resource, which slows every step of the packer


class HostnameCap(NamedTuple):
    """The most pods of a selector that one node may have."""

    selector: PodSelector
    max_pods: int


class HostnameRules:
    """The caps and conflicts of a list of pod groups. Arrays are indexed as that list is.

    `ordered` are the groups that bind in a set order. The other groups bind last, so no cap has to count them.
    `count` is the number of pods in each group.
    """

    def __init__(self, groups: list[PodGroup], count: Ints, ordered: set[PodGroup]) -> None:
        self.max_per_node = np.full(len(groups), UNLIMITED, dtype=np.int64)  # by group
        self.conflicts: Mask | None = None  # groups x groups: the pairs that may not share a node
        self.shared_caps: list[HostnameCap] = []  # the caps that several groups share; each is packed as a resource

        self._groups = groups
        self._is_ordered = np.zeros(len(groups), dtype=bool)
        if ordered:
            self._is_ordered[:] = [group.without_topology in ordered for group in groups]
        self._selected: dict[PodSelector, list[int]] = defaultdict(list)
        for index, group in enumerate(groups):
            for selector in group.matched_by:
                self._selected[selector].append(index)

        caps = self._spread_caps()
        for term, owners in self._anti_affinity_owners().items():
            if self._is_one_per_node(term, owners):
                caps.append(HostnameCap(term.selector, 1))  # the packer can put a price on a cap, but not on a conflict
            else:
                self._add_conflicts(owners, self._anti_affine_to(term))
        for driver, resource in PLUGIN_RESOURCES.items():  # two names for the same devices, of which a node has one
            if claiming := self._requesting(driver_resource(driver)):
                self._add_conflicts(claiming, [index for index in self._requesting(resource) if index not in claiming])
        for cap in dict.fromkeys(caps):
            self._add_cap(cap)
        if len(self.shared_caps) > _MAX_SHARED_CAPS:
            self._turn_small_caps_into_conflicts(count)

    def counted_by(self, selector: PodSelector) -> Mask:
        """Returns, by group, whether a cap with this selector counts the group's pods."""
        is_selected = np.zeros(len(self._groups), dtype=bool)
        is_selected[self._selected[selector]] = True
        return is_selected & self._is_ordered

    def _requesting(self, resource: str) -> list[int]:
        return [index for index, group in enumerate(self._groups) if resource in group.shape.requests]

    def _spread_caps(self) -> list[HostnameCap]:
        spreads = (spread for group in self._groups for spread in group.spreads)
        return [HostnameCap(spread.selector, spread.max_skew) for spread in spreads if spread.key == labels.HOSTNAME]

    def _anti_affinity_owners(self) -> dict[PodAffinityTerm, list[int]]:
        """Returns each anti-affinity term by hostname, with the groups that have the term."""
        owners = defaultdict(list)
        for index, group in enumerate(self._groups):
            for term in group.anti_affinities:
                if term.key == labels.HOSTNAME:
                    owners[term].append(index)
        return owners

    def _anti_affine_to(self, term: PodAffinityTerm) -> list[int]:
        return [index for index in self._selected[term.selector] if self._groups[index].is_anti_affine_to(term)]

    def _is_one_per_node(self, term: PodAffinityTerm, owners: list[int]) -> bool:
        """Whether the term selects exactly the groups that have it, and so amounts to a cap of one pod."""
        selects_its_owners = owners == self._selected[term.selector] and owners == self._anti_affine_to(term)
        return selects_its_owners and bool(self._is_ordered[owners].all())

    def _add_conflicts(self, owners: list[int], anti_affine: list[int]) -> None:
        if not anti_affine:
            return
        if self.conflicts is None:
            self.conflicts = np.zeros((len(self._groups), len(self._groups)), dtype=bool)
        self.conflicts[np.ix_(owners, anti_affine)] = True
        self.conflicts[np.ix_(anti_affine, owners)] = True
        # A group in conflict with itself has one pod on each node.
        self_conflicting = np.intersect1d(owners, anti_affine)
        self.conflicts[self_conflicting, self_conflicting] = False
        self.max_per_node[self_conflicting] = 1

    def _add_cap(self, cap: HostnameCap) -> None:
        counted = np.flatnonzero(self.counted_by(cap.selector))
        if self._may_share_a_node(counted):
            self.shared_caps.append(cap)
        else:
            self.max_per_node[counted] = np.minimum(self.max_per_node[counted], cap.max_pods)

    def _turn_small_caps_into_conflicts(self, count: Ints) -> None:
        """Keeps the shared caps that count most pods. Each other cap becomes conflicts, if those say the same."""
        counted = {cap: np.flatnonzero(self.counted_by(cap.selector)).tolist() for cap in self.shared_caps}
        most_pods_first = sorted(self.shared_caps, key=lambda cap: -count[counted[cap]].sum())
        self.shared_caps = most_pods_first[:_MAX_SHARED_CAPS]
        for cap in most_pods_first[_MAX_SHARED_CAPS:]:
            if cap.max_pods == 1 and all(_has_cap(self._groups[index], cap) for index in counted[cap]):
                self._add_conflicts(counted[cap], counted[cap])
            else:
                self.shared_caps.append(cap)

    def _may_share_a_node(self, indexes: Ints) -> bool:
        """Whether two of these groups could meet on a node. Groups in different domains never do."""
        groups = [self._groups[index] for index in indexes]
        if len({(group.shape, group.relaxed_preferences) for group in groups}) > 1:
            return True  # their rules differ, so only a shared cap would allow for the pods that run
        return not all(_in_different_domains(first, second) for first, second in combinations(groups, 2))


def _has_cap(group: PodGroup, cap: HostnameCap) -> bool:
    """Whether a rule of the group's own sets this cap of one pod. First fit then allows for the pods that run."""
    rules: list[PodAffinityTerm | TopologySpread] = [spread for spread in group.spreads if spread.max_skew == 1]
    rules += group.anti_affinities
    return any(rule.key == labels.HOSTNAME and rule.selector == cap.selector for rule in rules)


def _in_different_domains(first: PodGroup, second: PodGroup) -> bool:
    for left in first.topology_requirements:
        for right in second.topology_requirements:
            list_the_same_key = left.key == right.key and left.operator == "In" and right.operator == "In"
            if list_the_same_key and set(left.values).isdisjoint(right.values):
                return True
    return False
