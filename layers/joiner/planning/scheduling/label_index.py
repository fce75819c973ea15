"""Label selectors as masks over many nodes or offerings."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from joiner.model.k8s.requirements import Requirement, Term
from joiner.planning.packing.problem import Ints, Mask

# Distinct sets of labels, and which of them each row has. Offerings have one facet for types, one for zones, and so on.
Facet = tuple[Sequence[Mapping[str, str]], Ints]


class LabelIndex:
    def __init__(self, rows: int, *facets: Facet) -> None:
        self._rows, self._facets = rows, facets
        self._columns: dict[str, tuple[list[str | None], Ints]] = {}
        self._code_of: dict[str, dict[str | None, int]] = {}

    def allowing(self, requirement: Requirement) -> Mask:
        values, codes = self.column(requirement.key)
        if requirement.operator in ("In", "NotIn"):  # which can list thousands of nodes
            if requirement.key not in self._code_of:
                self._code_of[requirement.key] = {value: code for code, value in enumerate(values)}
            code_of, is_listed = self._code_of[requirement.key], np.zeros(len(values), dtype=bool)
            is_listed[[code_of[value] for value in requirement.values if value in code_of]] = True
            return np.asarray(is_listed[codes] == (requirement.operator == "In"))
        return np.array([requirement.allows(value) for value in values], dtype=bool)[codes]

    def values(self, key: str, rows: Mask) -> set[str | None]:
        values, codes = self.column(key)
        return {values[code] for code in set(codes[rows].tolist())}

    def combinations(
        self, keys: Sequence[str], rows: Mask, weights: Ints | None = None
    ) -> dict[tuple[str | None, ...], int]:
        """The values that the keys take together in some rows, in order of first use, with their summed weights."""
        if not rows.any():
            return {}
        columns = [self.column(key) for key in keys]
        joint = np.zeros(np.count_nonzero(rows), dtype=np.int64)
        for values, codes in columns:
            joint = np.unique(joint * len(values) + codes[rows], return_inverse=True)[1]
        first, chosen = np.unique(joint, return_index=True)[1], np.flatnonzero(rows)
        sums, order = np.bincount(joint, None if weights is None else weights[rows]).astype(np.int64), np.argsort(first)
        cells = zip(
            *([values[code] for code in codes[chosen[first[order]]].tolist()] for values, codes in columns), strict=True
        )
        return dict(zip(cells, sums[order].tolist(), strict=True))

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
