"""How many pods of a group each topology domain is taken to have room for.

A domain in which a node can be launched is taken to have unlimited room, until an attempt runs out there and caps it.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from joiner.model.k8s.requirements import Requirement, Term
from joiner.planning.packing.problem import UNLIMITED, copies
from joiner.planning.scheduling.domain_counts import Domain, DomainCounts, TopologyKeys
from joiner.planning.scheduling.existing_nodes import ExistingNodes
from joiner.planning.scheduling.group_relations import GroupRelations
from joiner.planning.scheduling.pod_groups import PodGroup
from joiner.planning.scheduling.pool_options import RankedPoolOptions

ALL_DOMAINS: Term = ()


class CapScope(NamedTuple):
    """What a cap applies to: a group's pods in one domain, or in ALL_DOMAINS together."""

    group: PodGroup
    domain: Term


Caps = Mapping[CapScope, int]  # how many pods an earlier attempt found room for


class DomainRoom(NamedTuple):
    """A group's room in each domain, in pods."""

    total: dict[Domain, int]  # the best domain first
    on_existing_nodes: dict[Domain, int]


@lru_cache(maxsize=4096)
def domain_term(keys: TopologyKeys, domain: Domain) -> Term:
    """Returns the node requirements that select exactly this domain."""
    return tuple(
        Requirement(key, "DoesNotExist") if value is None else Requirement(key, "In", (value,))
        for key, value in zip(keys, domain, strict=True)
    )


class DomainCapacity:
    """The room that is left for each group in one attempt, as its pods are assigned."""

    def __init__(
        self,
        existing: ExistingNodes,
        ranked_options: RankedPoolOptions,
        relations: GroupRelations,
        assigned: DomainCounts,
        caps: Caps,
    ) -> None:
        self._existing = existing
        self._ranked_options = ranked_options
        self._relations = relations
        self._assigned = assigned
        self._caps = caps
        self._dependent_domains: dict[tuple[PodGroup, TopologyKeys], set[Domain]] = {}

    def pods_left(self, group: PodGroup) -> int:
        """Returns how many more of the group's pods may be assigned, in all domains together."""
        return self._caps.get(CapScope(group, ALL_DOMAINS), UNLIMITED) - self._assigned.of_group(group).total()

    def room(self, group: PodGroup, restricted: PodGroup, keys: TopologyKeys) -> DomainRoom:
        """Returns the group's room in each domain. `restricted` is the group with its affinity's requirements added."""
        if not keys:
            return DomainRoom({(): UNLIMITED}, {})
        on_existing_nodes = self._room_on_existing_nodes(restricted, keys)
        total = on_existing_nodes | dict.fromkeys(self._launchable_domains(restricted, keys), UNLIMITED)
        if self._caps:
            for domain in total:
                cap = self._caps.get(CapScope(group, domain_term(keys, domain)), UNLIMITED)
                total[domain] = min(total[domain], cap)
        for domain, count in self._assigned.of_group(group).items():
            if domain in total:
                total[domain] = max(total[domain] - count, 0)
                on_existing_nodes[domain] = on_existing_nodes.get(domain, 0) - count
        return DomainRoom(self._best_for_dependents_first(group, keys, total), on_existing_nodes)

    def _room_on_existing_nodes(self, group: PodGroup, keys: TopologyKeys) -> dict[Domain, int]:
        existing = self._existing
        if not existing.state_nodes:
            return {}
        requests = group.requests
        room_by_node = copies(existing.free(requests), np.array(list(requests.values())))
        return existing.labels.combinations(keys, existing.accepting(group) & (room_by_node > 0), room_by_node)

    def _launchable_domains(self, group: PodGroup, keys: TopologyKeys) -> list[Domain]:
        """Returns each pool's domains in which it can launch a node for the group: by weight, and then by price."""
        domains = []
        for options, usable in self._ranked_options.usable(group).items():
            domains += options.domains(keys, usable)
        return domains

    def _best_for_dependents_first(
        self, group: PodGroup, keys: TopologyKeys, room: dict[Domain, int]
    ) -> dict[Domain, int]:
        """Returns `room` reordered: a domain is better if more of the groups with affinity to this one can use it."""
        usable_sets = []
        for dependent in self._relations.dependents_of(group):
            if (dependent, keys) not in self._dependent_domains:
                self._dependent_domains[dependent, keys] = set(self._launchable_domains(dependent, keys))
            usable_sets.append(self._dependent_domains[dependent, keys])
        if not usable_sets:
            return room
        order = sorted(room, key=lambda domain: sum(domain not in usable for usable in usable_sets))
        return {domain: room[domain] for domain in order}
