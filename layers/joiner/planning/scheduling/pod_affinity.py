"""Pod affinity and anti-affinity, turned into node requirements for a pod group.

The requirements allow for running pods, for DaemonSets, and for the pods that the attempt has assigned to domains.
Anti-affinity by hostname among the pods being planned is left to hostname_rules.py.
"""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from joiner.model.k8s import labels
from joiner.model.k8s.pods import DaemonSet, PodShape
from joiner.model.k8s.requirements import Requirement, Term
from joiner.model.k8s.topology import PodAffinityTerm
from joiner.model.snapshot import Snapshot
from joiner.planning.packing.problem import Mask
from joiner.planning.scheduling.domain_counts import DomainCounts, sorted_values
from joiner.planning.scheduling.existing_nodes import ExistingNodes
from joiner.planning.scheduling.group_relations import GroupRelations
from joiner.planning.scheduling.pod_groups import Affinity, PodGroup


class AffinityResult(NamedTuple):
    """A pod group, restricted to the domains of its affinities' targets."""

    group: PodGroup
    # The keys of the affinities that the group has to itself, and that no pod has met yet. The group's first pod may
    # go anywhere, and its other pods must get the same values.
    bootstrap_keys: set[str]


class PodAffinity:
    """Restricts groups by their pod affinity and anti-affinity, given the pods that are assigned when it is asked."""

    def __init__(
        self, snapshot: Snapshot, existing: ExistingNodes, relations: GroupRelations, assigned: DomainCounts
    ) -> None:
        self._snapshot = snapshot
        self._existing = existing
        self._relations = relations
        self._assigned = assigned

    def apply_anti_affinity(self, group: PodGroup) -> PodGroup:
        """Returns the group, kept out of the domains that its anti-affinity or another pod's rules out."""
        if not (group.matched_by or group.has_topology_rules):
            return group
        requirements = []
        for key, values in sorted(self._excluded_values(group).items()):
            if excluded := sorted_values(values):
                requirements.append(Requirement(key, "NotIn", excluded))
        anti_affine_daemon_sets = tuple(
            daemon_set.shape for daemon_set in self._snapshot.daemon_sets if self._are_anti_affine(group, daemon_set)
        )
        return replace(
            group, topology_requirements=tuple(requirements), anti_affine_daemon_sets=anti_affine_daemon_sets
        )

    def apply_affinity(self, group: PodGroup) -> AffinityResult:
        """Returns the group, kept to the domains that have a target of each of its affinities."""
        bootstrap_keys: set[str] = set()
        for affinity in group.affinities:
            assigned_domains = self._assigned.target_domains(affinity)
            near_target = self._near_target(affinity, assigned_domains)
            has_keys = [Requirement(requirement.key, "Exists") for requirement in near_target]
            has_target = bool(assigned_domains) or any(requirement.values for requirement in near_target)

            if daemon_sets := self._target_daemon_sets(affinity):
                # A new node brings a target with it, if it runs one of the DaemonSets.
                group = replace(
                    group.with_requirements(has_keys),
                    existing_node_requirements=(*group.existing_node_requirements, *near_target),
                    affine_daemon_sets=daemon_sets,
                )
            elif group.is_target_of(affinity) and not has_target:
                # kube-scheduler lets the first pod with an affinity to itself go anywhere.
                group = group.with_requirements(has_keys)
                bootstrap_keys |= {term.key for term in affinity}
            elif assigned_domains and affinity in group.hostname_affinities:
                # Some targets have no node yet, so the hostname is settled after they have been placed.
                wider = [requirement for requirement in near_target if requirement.key != labels.HOSTNAME]
                group = replace(group.with_requirements(wider), is_colocated=True)
            else:
                group = group.with_requirements(near_target)
        return AffinityResult(group, bootstrap_keys)

    def lacks_target(self, group: PodGroup) -> bool:
        """Whether the group has an affinity that no DaemonSet, running pod or pod being planned matches."""
        for affinity in group.affinities:
            is_matched = (
                self._target_daemon_sets(affinity)
                or self._nodes_with_target(affinity).any()
                or self._relations.targets_of(affinity)
            )
            if not is_matched:
                return True
        return False

    def _excluded_values(self, group: PodGroup) -> dict[str, set[str | None]]:
        """Returns, by topology key, the values that anti-affinity with a running or assigned pod rules out."""
        existing = self._existing
        excluded: dict[str, set[str | None]] = defaultdict(set)
        for term in group.anti_affinities:
            excluded[term.key] |= existing.labels.values(term.key, existing.count_pods(term.selector) > 0)
        for selector in group.matched_by:
            for term in existing.anti_affinity_terms_by_selector.get(selector, ()):
                excluded[term.key] |= existing.labels.values(term.key, existing.anti_affinity_terms[term])
        for key, values in self._assigned.excluded_values(group):
            excluded[key] |= values
        return excluded

    def _near_target(self, affinity: Affinity, assigned_domains: list[dict[str, str | None]]) -> Term:
        """Returns a requirement for each of the affinity's keys, with the values where a target runs or is assigned."""
        nodes = self._nodes_with_target(affinity)
        requirements = []
        for key in dict.fromkeys(term.key for term in affinity):
            values = self._existing.labels.values(key, nodes) | {domain.get(key) for domain in assigned_domains}
            requirements.append(Requirement(key, "In", sorted_values(values)))
        return tuple(requirements)

    def _nodes_with_target(self, affinity: Affinity) -> Mask:
        return self._existing.count_pods(*(term.selector for term in affinity)) > 0

    def _target_daemon_sets(self, affinity: Affinity) -> tuple[PodShape, ...]:
        return tuple(
            daemon_set.shape
            for daemon_set in self._snapshot.daemon_sets
            if all(self._selects(term, daemon_set) for term in affinity)
        )

    def _are_anti_affine(self, group: PodGroup, daemon_set: DaemonSet) -> bool:
        """Whether the group has anti-affinity to the DaemonSet, or the DaemonSet requires it against the group."""
        if any(self._selects(term, daemon_set) for term in group.anti_affinities):
            return True
        return any(term.selector in group.matched_by and not term.weight for term in daemon_set.shape.anti_affinity)

    def _selects(self, term: PodAffinityTerm, daemon_set: DaemonSet) -> bool:
        return term.selector.matches(daemon_set.namespace, daemon_set.labels, self._snapshot.namespaces)
