"""Where the pods dealt so far have gone, indexed by the rules that ask."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from joiner.model.k8s import labels
from joiner.model.k8s.topology import PodSelector, PodTerm
from joiner.planning.scheduling.pod_groups import Want
from joiner.planning.scheduling.topology_spread import Cell

Keys = tuple[str, ...]
Place = tuple[tuple[str, str | None], ...]  # a cell with its keys


class Dealt:
    def __init__(self, wants: Iterable[Want]) -> None:
        self._repelling: dict[PodSelector, set[PodTerm]] = defaultdict(set)
        self._groups: dict[PodSelector, set[tuple[PodTerm, ...]]] = defaultdict(set)
        for want in wants:
            for term in _by_domain(want):
                self._repelling[term.selector].add(term)
            for group in want.affinities:
                self._groups[group[0].selector].add(group)
        self._of: dict[Want, Counter[Cell]] = defaultdict(Counter)
        self._selected: dict[PodSelector, Counter[Place]] = defaultdict(Counter)
        self._targets: dict[tuple[PodTerm, ...], set[Place]] = defaultdict(set)
        self._with_owner: dict[PodTerm, set[str | None]] = defaultdict(set)
        self._with_repelled: dict[PodTerm, set[str | None]] = defaultdict(set)

    def add(self, want: Want, keys: Keys, cell: Cell, count: int) -> None:
        place = tuple(zip(keys, cell, strict=True))
        self._of[want][cell] += count
        for selector in want.matched_by:
            self._selected[selector][place] += count
            for group in self._groups.get(selector, ()):
                if want.is_target_of(group):
                    self._targets[group].add(place)
        for term in self._repelled_by(want):
            self._with_repelled[term].add(dict(place).get(term.key))
        for term in _by_domain(want):
            self._with_owner[term].add(dict(place).get(term.key))

    def of(self, want: Want) -> Counter[Cell]:
        return self._of.get(want) or _NOWHERE

    def selected_by(self, selector: PodSelector) -> Counter[Place]:
        return self._selected[selector]

    def targets_of(self, group: tuple[PodTerm, ...]) -> list[dict[str, str | None]]:
        return list(map(dict, self._targets[group]))

    def barred_to(self, want: Want) -> Iterator[tuple[str, set[str | None]]]:
        """Keys, and the values of each that anti-affinity rules out: the want's own, or another's."""
        yield from ((term.key, self._with_repelled[term]) for term in _by_domain(want))
        yield from ((term.key, self._with_owner[term]) for term in self._repelled_by(want))

    def _repelled_by(self, want: Want) -> list[PodTerm]:
        return [t for selector in want.matched_by for t in self._repelling.get(selector, ()) if want.is_repelled_by(t)]


_NOWHERE = Counter[Cell]()


def _by_domain(want: Want) -> list[PodTerm]:
    return [term for term in want.anti_affinities if term.key != labels.HOSTNAME]
