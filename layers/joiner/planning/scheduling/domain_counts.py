"""Where the pods dealt so far have gone, indexed by the rules that ask."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from joiner.model.k8s import labels
from joiner.model.k8s.topology import PodSelector, PodTerm
from joiner.planning.scheduling.pod_groups import PodGroup
from joiner.planning.scheduling.topology_spread import Domain

Keys = tuple[str, ...]
Place = tuple[tuple[str, str | None], ...]  # a cell with its keys


class DomainCounts:
    def __init__(self, pod_groups: Iterable[PodGroup]) -> None:
        self._repelling: dict[PodSelector, set[PodTerm]] = defaultdict(set)
        self._groups: dict[PodSelector, set[tuple[PodTerm, ...]]] = defaultdict(set)
        for pod_group in pod_groups:
            for term in _by_domain(pod_group):
                self._repelling[term.selector].add(term)
            for group in pod_group.affinities:
                self._groups[group[0].selector].add(group)
        self._of: dict[PodGroup, Counter[Domain]] = defaultdict(Counter)
        self._selected: dict[PodSelector, Counter[Place]] = defaultdict(Counter)
        self._targets: dict[tuple[PodTerm, ...], set[Place]] = defaultdict(set)
        self._with_owner: dict[PodTerm, set[str | None]] = defaultdict(set)
        self._with_repelled: dict[PodTerm, set[str | None]] = defaultdict(set)

    def add(self, pod_group: PodGroup, keys: Keys, cell: Domain, count: int) -> None:
        place = tuple(zip(keys, cell, strict=True))
        self._of[pod_group][cell] += count
        for selector in pod_group.matched_by:
            self._selected[selector][place] += count
            for group in self._groups.get(selector, ()):
                if pod_group.is_target_of(group):
                    self._targets[group].add(place)
        for term in self._repelled_by(pod_group):
            self._with_repelled[term].add(dict(place).get(term.key))
        for term in _by_domain(pod_group):
            self._with_owner[term].add(dict(place).get(term.key))

    def of(self, pod_group: PodGroup) -> Counter[Domain]:
        return self._of.get(pod_group) or _NOWHERE

    def selected_by(self, selector: PodSelector) -> Counter[Place]:
        return self._selected[selector]

    def targets_of(self, group: tuple[PodTerm, ...]) -> list[dict[str, str | None]]:
        return list(map(dict, self._targets[group]))

    def barred_to(self, pod_group: PodGroup) -> Iterator[tuple[str, set[str | None]]]:
        """Keys, and the values of each that anti-affinity rules out: the want's own, or another's."""
        yield from ((term.key, self._with_repelled[term]) for term in _by_domain(pod_group))
        yield from ((term.key, self._with_owner[term]) for term in self._repelled_by(pod_group))

    def _repelled_by(self, pod_group: PodGroup) -> list[PodTerm]:
        return [
            t
            for selector in pod_group.matched_by
            for t in self._repelling.get(selector, ())
            if pod_group.is_anti_affine_to(t)
        ]


_NOWHERE = Counter[Domain]()


def _by_domain(pod_group: PodGroup) -> list[PodTerm]:
    return [term for term in pod_group.anti_affinities if term.key != labels.HOSTNAME]
