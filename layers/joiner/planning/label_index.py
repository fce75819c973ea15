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
        values, codes = self.column(requirement.key)
        if requirement.operator in ("In", "NotIn"):  # which can list thousands of nodes
            listed = set(requirement.values)
            return np.array([(value in listed) == (requirement.operator == "In") for value in values], dtype=bool)[
                codes
            ]
        return np.array([requirement.allows(value) for value in values], dtype=bool)[codes]

    def values(self, key: str, rows: Mask) -> set[str | None]:
        return {value for (value,) in self.combinations((key,), rows)}

    def combinations(
        self, keys: Sequence[str], rows: Mask, weights: Ints | None = None
    ) -> dict[tuple[str | None, ...], int]:
        """The values that the keys take together in some rows, in order of first use, with their summed weights."""
        columns = [self.column(key) for key in keys]
        codes = np.array([codes[rows] for _, codes in columns]).T
        distinct, first, which = np.unique(codes, axis=0, return_index=True, return_inverse=True)
        sums = np.bincount(which.ravel(), None if weights is None else weights[rows], len(distinct))
        return {
            tuple(values[code] for (values, _), code in zip(columns, distinct[index], strict=True)): int(sums[index])
            for index in np.argsort(first)
        }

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

    def column(self, key: str) -> tuple[list[str | None], Ints]:
        """The distinct values of a label, and which of them each row has."""
        if key not in self._columns:
            self._columns[key] = [None], np.zeros(self._rows, dtype=np.int64)
            for label_sets, which in self._facets:
                if any(key in labels for labels in label_sets):
                    distinct: dict[str | None, int] = {}
                    codes = [distinct.setdefault(labels.get(key), len(distinct)) for labels in label_sets]
                    self._columns[key] = list(distinct), np.array(codes, dtype=np.int64)[which]
                    break
        return self._columns[key]
