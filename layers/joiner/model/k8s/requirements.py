"""Conditions on one node label, as pools and node affinity state them."""

import operator
import re
from collections.abc import Iterable, Mapping

from msgspec import Struct

COMPARISONS = {"Gt": operator.gt, "Lt": operator.lt, "Gte": operator.ge, "Lte": operator.le}
INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


class Requirement(Struct, frozen=True, order=True, cache_hash=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def allows(self, value: str | None) -> bool:
        """`value` is None where the node lacks the label."""
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        if value is None or len(self.values) != 1 or not all(map(INTEGER.fullmatch, (value, *self.values))):
            return False
        return bool(COMPARISONS[self.operator](int(value), int(self.values[0])))

    def __str__(self) -> str:
        values = f" [{', '.join(self.values)}]" if self.values else ""
        return f"{self.key} {self.operator}{values}"


Term = tuple[Requirement, ...]  # all must hold
Terms = tuple[Term, ...]  # any one must hold
ANYWHERE: Terms = ((),)


def equal_to(labels: Mapping[str, str]) -> Term:
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


def satisfied(term: Iterable[Requirement], labels: Mapping[str, str]) -> bool:
    return all(requirement.allows(labels.get(requirement.key)) for requirement in term)


def any_satisfied(terms: Terms, labels: Mapping[str, str]) -> bool:
    return any(satisfied(term, labels) for term in terms)
