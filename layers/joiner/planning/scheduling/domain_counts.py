"""Topology domains, and a tally of the pods that one attempt has assigned to each."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from joiner.model.k8s.topology import PodAffinityTerm, PodSelector
from joiner.planning.scheduling.pod_groups import Affinity, PodGroup

TopologyKeys = tuple[str, ...]  # the node labels by which a pod group is assigned, such as the zone; never the hostname
Domain = tuple[str | None, ...]  # a value for each of a group's topology keys, or None for nodes that lack the label
DomainLabels = tuple[tuple[str, str | None], ...]  # a domain with its keys, which can be compared between groups


def sorted_values(values: set[str | None]) -> tuple[str, ...]:
    """Returns the label values in order, without the None that stands for a missing label."""
    return tuple(sorted(value for value in values if value is not None))


class DomainCounts:
    """The pods assigned so far, indexed for the spreads, affinities and anti-affinities of the given groups."""

    def __init__(self, groups: Iterable[PodGroup]) -> None:
        # The groups' rules by selector, so that adding pods touches only the rules that select those pods.
        self._anti_affinities: dict[PodSelector, set[PodAffinityTerm]] = defaultdict(set)
        self._affinities: dict[PodSelector, set[Affinity]] = defaultdict(set)
        for group in groups:
            for term in group.domain_anti_affinities:
                self._anti_affinities[term.selector].add(term)
            for affinity in group.affinities:
                self._affinities[affinity[0].selector].add(affinity)

        self._by_group: dict[PodGroup, Counter[Domain]] = defaultdict(Counter)
        self._by_selector: dict[PodSelector, Counter[DomainLabels]] = defaultdict(Counter)
        self._target_domains: dict[Affinity, set[DomainLabels]] = defaultdict(set)
        # By anti-affinity term: the values of its key where pods have the term, and where the term selects pods.
        self._owner_values: dict[PodAffinityTerm, set[str | None]] = defaultdict(set)
        self._selected_values: dict[PodAffinityTerm, set[str | None]] = defaultdict(set)

    def add(self, group: PodGroup, keys: TopologyKeys, domain: Domain, count: int) -> None:
        """Records that `count` pods of the group have been assigned to the domain."""
        domain_labels = tuple(zip(keys, domain, strict=True))
        self._by_group[group][domain] += count
        for selector in group.matched_by:
            self._by_selector[selector][domain_labels] += count
            for affinity in self._affinities.get(selector, ()):
                if group.is_target_of(affinity):
                    self._target_domains[affinity].add(domain_labels)
        value_of = dict(domain_labels)
        for term in self._anti_affinities_against(group):
            self._selected_values[term].add(value_of.get(term.key))
        for term in group.domain_anti_affinities:
            self._owner_values[term].add(value_of.get(term.key))

    def of_group(self, group: PodGroup) -> Counter[Domain]:
        """Returns how many of the group's pods each domain has been assigned."""
        return self._by_group[group]

    def selected_by(self, selector: PodSelector) -> Counter[DomainLabels]:
        """Returns how many pods that match the selector each domain has been assigned."""
        return self._by_selector[selector]

    def target_domains(self, affinity: Affinity) -> list[dict[str, str | None]]:
        """Returns the labels of each domain that has been assigned a target of the affinity."""
        return [dict(domain_labels) for domain_labels in self._target_domains[affinity]]

    def excluded_values(self, group: PodGroup) -> Iterator[tuple[str, set[str | None]]]:
        """Yields topology keys, each with values that the group's or an assigned pod's anti-affinity rules out."""
        for term in group.domain_anti_affinities:
            yield term.key, self._selected_values[term]
        for term in self._anti_affinities_against(group):
            yield term.key, self._owner_values[term]

    def _anti_affinities_against(self, group: PodGroup) -> list[PodAffinityTerm]:
        terms = (term for selector in group.matched_by for term in self._anti_affinities.get(selector, ()))
        return [term for term in terms if group.is_anti_affine_to(term)]
