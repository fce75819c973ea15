"""Label requirements, evaluated as masks over many rows at once. A row is a node or an offering."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from joiner.model.k8s.requirements import Requirement, Term
from joiner.planning.packing.problem import Ints, Mask


class Facet(NamedTuple):
    """One source of the rows' labels. Offerings have a facet for instance types, another for zones, and so on."""

    label_sets: Sequence[Mapping[str, str]]
    set_of_row: Ints  # by row: an index into `label_sets`


class LabelColumn(NamedTuple):
    """The value of one label in every row."""

    values: list[str | None]  # the distinct values, with None for a row that lacks the label
    codes: Ints  # by row: an index into `values`


class LabelIndex:
    """The labels of many rows. A requirement is evaluated once for each distinct value, and not for each row."""

    def __init__(self, row_count: int, *facets: Facet) -> None:
        self._row_count = row_count
        self._facets = facets
        self._columns: dict[str, LabelColumn] = {}
        self._code_by_value: dict[str, dict[str | None, int]] = {}  # by label key
        self._values_in_use: dict[str, set[str | None]] = {}  # by label key

    def allowing(self, requirement: Requirement) -> Mask:
        """Returns the rows that meet the requirement."""
        if requirement.operator == "In":
            return self._having_any(requirement.key, requirement.values)
        if requirement.operator == "NotIn":
            return ~self._having_any(requirement.key, requirement.values)
        column = self.column(requirement.key)
        return np.array([requirement.allows(value) for value in column.values], dtype=bool)[column.codes]

    def allows_any(self, requirement: Requirement) -> bool:
        """Whether some row meets the requirement. It is much quicker than `allowing`, as it builds no mask."""
        if requirement.key not in self._values_in_use:
            self._values_in_use[requirement.key] = self.values(requirement.key, np.ones(self._row_count, dtype=bool))
        values = self._values_in_use[requirement.key]
        if requirement.operator == "In":
            return not values.isdisjoint(requirement.values)
        return any(map(requirement.allows, values))

    def satisfying(self, term: Iterable[Requirement]) -> Mask:
        """Returns the rows that meet every requirement of the term."""
        mask = np.ones(self._row_count, dtype=bool)
        for requirement in term:
            mask &= self.allowing(requirement)
        return mask

    def satisfying_any(self, terms: Iterable[Term]) -> Mask:
        """Returns the rows that satisfy at least one of the terms."""
        mask = np.zeros(self._row_count, dtype=bool)
        for term in terms:
            mask |= self.satisfying(term)
        return mask

    def values(self, key: str, rows: Mask) -> set[str | None]:
        """Returns the values that the label has in these rows."""
        column = self.column(key)
        return {column.values[code] for code in np.flatnonzero(np.bincount(column.codes[rows])).tolist()}

    def combinations(
        self, keys: Sequence[str], rows: Mask, weights: Ints | None = None
    ) -> dict[tuple[str | None, ...], int]:
        """Returns the combinations of values that the keys have in these rows, in order of first appearance.

        Each combination maps to the summed `weights` of its rows, or without weights to their number.
        """
        if not rows.any():
            return {}
        columns = [self.column(key) for key in keys]
        # Number each row's combination. Renumbering from 0 after each key keeps the numbers from overflowing.
        numbers = np.zeros(np.count_nonzero(rows), dtype=np.int64)
        for column in columns:
            _, numbers = np.unique(numbers * len(column.values) + column.codes[rows], return_inverse=True)
        totals = np.bincount(numbers, None if weights is None else weights[rows]).astype(np.int64)

        # Read each combination's values from the first row that has it.
        _, first_positions = np.unique(numbers, return_index=True)
        order = np.argsort(first_positions)
        first_rows = np.flatnonzero(rows)[first_positions[order]]
        values_by_key = [[column.values[code] for code in column.codes[first_rows].tolist()] for column in columns]
        return dict(zip(zip(*values_by_key, strict=True), totals[order].tolist(), strict=True))

    def column(self, key: str) -> LabelColumn:
        """Returns the label's value in every row, from the first facet that has the label."""
        if key not in self._columns:
            self._columns[key] = self._build_column(key)
        return self._columns[key]

    def _build_column(self, key: str) -> LabelColumn:
        for facet in self._facets:
            if any(key in labels for labels in facet.label_sets):
                code_by_value: dict[str | None, int] = {}
                codes = [code_by_value.setdefault(labels.get(key), len(code_by_value)) for labels in facet.label_sets]
                return LabelColumn(list(code_by_value), np.array(codes, dtype=np.int64)[facet.set_of_row])
        return LabelColumn([None], np.zeros(self._row_count, dtype=np.int64))

    def _having_any(self, key: str, values: Iterable[str]) -> Mask:
        """Returns the rows whose label has one of the values. They are looked up, as they can be thousands of nodes."""
        column = self.column(key)
        if key not in self._code_by_value:
            self._code_by_value[key] = {value: code for code, value in enumerate(column.values)}
        code_by_value = self._code_by_value[key]
        is_listed = np.zeros(len(column.values), dtype=bool)
        is_listed[[code_by_value[value] for value in values if value in code_by_value]] = True
        return is_listed[column.codes]
