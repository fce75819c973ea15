"""Label selectors as masks over many nodes or offerings."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from joiner.model.requirements import Requirement, Term
from joiner.planning.packing.problem import Ints, Mask

# Distinct sets of labels, and which of them each row has. Offerings have one facet for types, one for zones, and so on.
Facet = tuple[Sequence[Mapping[str, str]], Ints]


class LabelIndex:
    def __init__(self, rows: int, *facets: Facet) -> None:
        self._rows, self._facets = rows, facets
        self._columns: dict[str, tuple[list[str | None], Ints]] = {}

    def allowing(self, requirement: Requirement) -> Mask:
        values, codes = self._column(requirement.key)
        return np.array([requirement.allows(value) for value in values], dtype=bool)[codes]

    def satisfying(self, term: Iterable[Requirement]) -> Mask:
        mask = np.ones(self._rows, dtype=bool)
        for requirement in term:
            mask &= self.allowing(requirement)
        return mask

    def satisfying_any(self, terms: Iterable[Term]) -> Mask:
        mask = np.zeros(self._rows, dtype=bool)
        for term in terms:
            mask |= self.satisfying(term)
        return mask

    def _column(self, key: str) -> tuple[list[str | None], Ints]:
        if key not in self._columns:
            self._columns[key] = [None], np.zeros(self._rows, dtype=np.int64)
            for label_sets, which in self._facets:
                if any(key in labels for labels in label_sets):
                    distinct: dict[str | None, int] = {}
                    codes = [distinct.setdefault(labels.get(key), len(distinct)) for labels in label_sets]
                    self._columns[key] = list(distinct), np.array(codes, dtype=np.int64)[which]
                    break
        return self._columns[key]
