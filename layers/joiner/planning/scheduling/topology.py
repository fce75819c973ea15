"""Assigning pods to topology domains: so many pods of each group in each zone, or other domain.

A group is split into a subgroup for each domain, whose node requirements select that domain. First fit and the packer
then need to know nothing of zones. The parts of this step are:

    group_relations.py    which groups need a domain, and by which topology keys
    pod_affinity.py       which domains pod affinity and anti-affinity allow
    domain_capacity.py    how much room each of those domains has
    topology_spread.py    how topology spread constraints distribute the pods over them

Pods cannot be assigned to hostnames, because new nodes have no names yet. hostname_rules.py deals with those rules.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod
from joiner.model.k8s.requirements import Requirement, Term
from joiner.model.plan import UnschedulableCode, UnschedulableReason
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.problem import UNLIMITED
from joiner.planning.scheduling.domain_capacity import Caps, DomainCapacity, domain_term
from joiner.planning.scheduling.domain_counts import Domain, DomainCounts, TopologyKeys
from joiner.planning.scheduling.existing_nodes import ExistingNodes
from joiner.planning.scheduling.group_relations import GroupRelations
from joiner.planning.scheduling.pod_affinity import AffinityResult, PodAffinity
from joiner.planning.scheduling.pod_groups import PodGroup, PodsByGroup
from joiner.planning.scheduling.pool_options import RankedPoolOptions
from joiner.planning.scheduling.topology_spread import SpreadCounter, distribute, explain_spread

_NO_AFFINITY_TARGET = UnschedulableReason(UnschedulableCode.POD_AFFINITY, "no pod matches its affinity's selector")


@dataclass
class DomainAssignment:
    """The pods of one attempt, with their topology rules turned into node requirements."""

    groups: PodsByGroup = field(default_factory=lambda: defaultdict(list))  # the pods to place, by subgroup
    domain_of: dict[PodGroup, Term] = field(default_factory=dict)  # for each subgroup of a constrained group
    # The constrained groups' pods with their subgroups, in an order in which kube-scheduler could bind them.
    binding_order: list[tuple[PodGroup, Pod]] = field(default_factory=list)
    unassigned: PodsByGroup = field(default_factory=dict)  # the pods for which no domain would do
    reasons: dict[PodGroup, UnschedulableReason] = field(default_factory=dict)  # to report if a group has pods left

    def ordered_groups(self) -> list[PodGroup]:
        """Returns the subgroups in `binding_order`, each at its first pod."""
        return list(dict.fromkeys(group for group, _ in self.binding_order))


class Topology:
    """Assigns the pods of one attempt to domains. `caps` holds what earlier attempts found out about their room."""

    def __init__(
        self,
        snapshot: Snapshot,
        existing: ExistingNodes,
        ranked_options: RankedPoolOptions,
        groups: PodsByGroup,
        caps: Caps,
    ) -> None:
        self._waiting = dict(groups)
        self._result = DomainAssignment()
        self._volume_zones: dict[str, str | None] = {}  # by shared PersistentVolumeClaim
        self._relations = GroupRelations(groups)
        self._assigned = DomainCounts(self._relations.constrained)
        self._affinity = PodAffinity(snapshot, existing, self._relations, self._assigned)
        self._capacity = DomainCapacity(existing, ranked_options, self._relations, self._assigned, caps)
        self._spread_counter = SpreadCounter(existing, self._assigned)

    def assign(self) -> DomainAssignment:
        """Assigns as many pods as the rules allow, and returns the result. Call this once."""
        self._assign_constrained_groups()
        for group, pods in self._waiting.items():
            if group not in self._relations.constrained:
                self._result.groups[self._affinity.apply_anti_affinity(group)] += pods
            elif pods:
                self._result.unassigned[group] = pods
        return self._result

    def _assign_constrained_groups(self) -> None:
        queue = sorted(self._relations.constrained, key=self._rank)
        for group in self._relations.targets_first(queue):
            self._assign_group(group)

        # One group's pods can even out a skew or be a target for another's, so repeat while any pod is assigned.
        assigned_count = 0
        while queue := [group for group in queue if self._waiting[group]]:
            for group in queue:
                self._assign_group(group)
            if len(self._result.binding_order) == assigned_count:
                break
            assigned_count = len(self._result.binding_order)

    def _rank(self, group: PodGroup) -> tuple[int, int, bool]:
        """Returns a sort key: highest priority first, then fewest domains to choose from, then groups with rules."""
        domain_counts = [len(self._capacity.room(group, group, (key,)).total) for key in self._relations.keys_of(group)]
        highest_priority = self._waiting[group][0].priority
        return -highest_priority, min(domain_counts, default=UNLIMITED), not group.has_topology_rules

    def _assign_group(self, group: PodGroup) -> None:
        """Assigns as many of the group's waiting pods as its rules allow now."""
        pods = self._waiting[group]
        keys = self._relations.keys_of(group)
        affinity = self._restrict(group)
        room, existing_room = self._capacity.room(group, affinity.group, keys)
        room = self._in_zone_of_shared_volumes(group, keys, room)

        spreads = [spread for spread in group.spreads if spread.key != labels.HOSTNAME]
        counted = self._room_without_preferences(group, keys) | room if spreads else room
        skews = [
            self._spread_counter.skew(group, spread, keys, counted if spread.required else room) for spread in spreads
        ]
        self_anti_affine_keys = [term.key for term in group.anti_affinities if term.selector in group.matched_by]
        domains = distribute(
            min(len(pods), self._capacity.pods_left(group)),
            room,
            existing_room,
            skews,
            apart=[keys.index(key) for key in self_anti_affine_keys if key in keys],
            together=[keys.index(key) for key in affinity.bootstrap_keys if key in keys],
        )
        self._record(group, affinity, keys, domains)

        if self._waiting[group]:
            for spread, skew in zip(spreads, skews, strict=True):
                if reason := explain_spread(spread, skew, room):
                    self._result.reasons.setdefault(group, reason)

    def _room_without_preferences(self, group: PodGroup, keys: TopologyKeys) -> dict[Domain, int]:
        """Returns the room that the group would have if it preferred nothing, or none if it has no preference left.

        A required spread counts these domains too. Otherwise, a preferred zone would be the only one that it sees.
        """
        if group.relaxed_preferences >= group.preference_count:
            return {}
        relaxed = group.ignoring_preferences()
        room = self._capacity.room(relaxed, self._restrict(relaxed).group, keys).total
        return self._in_zone_of_shared_volumes(group, keys, room)

    def _restrict(self, group: PodGroup) -> AffinityResult:
        """Returns the group with the node requirements that hold for all of its domains."""
        if self._affinity.lacks_target(group):
            self._result.reasons[group] = _NO_AFFINITY_TARGET
        restricted = self._affinity.apply_anti_affinity(group)
        # kube-scheduler refuses a node that lacks a spread's topology key.
        restricted = restricted.with_requirements(Requirement(spread.key, "Exists") for spread in group.spreads)
        return self._affinity.apply_affinity(restricted)

    def _in_zone_of_shared_volumes(
        self, group: PodGroup, keys: TopologyKeys, room: dict[Domain, int]
    ) -> dict[Domain, int]:
        """Returns the room in the zone where the group's shared volumes will be made. A volume's first user chooses."""
        for volume_claim in group.shared_volumes:
            position = keys.index(labels.ZONE)
            best_zone = next((domain[position] for domain in room), None)
            zone = self._volume_zones.setdefault(volume_claim, best_zone)
            room = {domain: count for domain, count in room.items() if domain[position] == zone}
        return room

    def _record(self, group: PodGroup, affinity: AffinityResult, keys: TopologyKeys, domains: list[Domain]) -> None:
        """Moves the group's next waiting pods into subgroups, one pod for each entry of `domains`."""
        result = self._result
        subgroups = {}
        for domain, count in Counter(domains).items():
            term = domain_term(keys, domain)
            subgroups[domain] = affinity.group.with_requirements(term)
            result.domain_of[subgroups[domain]] = term
            self._assigned.add(group, keys, domain, count)

        pods = self._waiting[group]
        self._waiting[group] = pods[len(domains) :]
        must_join_first_pod = labels.HOSTNAME in affinity.bootstrap_keys
        for position, (domain, pod) in enumerate(zip(domains, pods, strict=False)):
            subgroup = subgroups[domain]
            if must_join_first_pod and position > 0:
                subgroup = replace(subgroup, is_colocated=True)
                result.domain_of[subgroup] = domain_term(keys, domain)
            result.groups[subgroup].append(pod)
            result.binding_order.append((subgroup, pod))
