"""Label requirements, as NodePools, node affinity and label selectors state them."""

import operator
import re
from collections.abc import Iterable, Mapping

from msgspec import Struct

COMPARISONS = {"Gt": operator.gt, "Lt": operator.lt, "Gte": operator.ge, "Lte": operator.le}
INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


class Requirement(Struct, frozen=True, order=True, cache_hash=True):
    """A condition on one label: a NodeSelectorRequirement or a LabelSelectorRequirement."""

    key: str
    operator: str  # In, NotIn, Exists, DoesNotExist, or a key of COMPARISONS
    values: tuple[str, ...] = ()

    def allows(self, value: str | None) -> bool:
        """Whether the label may have this value. `value` is None where the label is absent."""
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        # The other operators compare two integers, and fail on anything else.
        if value is None or len(self.values) != 1:
            return False
        (bound,) = self.values
        if not (INTEGER.fullmatch(value) and INTEGER.fullmatch(bound)):
            return False
        return bool(COMPARISONS[self.operator](int(value), int(bound)))

    def __str__(self) -> str:
        values = f" [{', '.join(self.values)}]" if self.values else ""
        return f"{self.key} {self.operator}{values}"


Term = tuple[Requirement, ...]  # a nodeSelectorTerm or a label selector: every requirement must hold
Terms = tuple[Term, ...]  # nodeSelectorTerms: any one term must hold
ANYWHERE: Terms = ((),)  # one empty term, which every node satisfies


def equal_to(labels: Mapping[str, str]) -> Term:
    """Returns the term that requires each of these labels to have its value, as a nodeSelector does."""
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


def satisfied(term: Iterable[Requirement], labels: Mapping[str, str]) -> bool:
    """Whether the labels meet every requirement of the term."""
    return all(requirement.allows(labels.get(requirement.key)) for requirement in term)


def any_satisfied(terms: Terms, labels: Mapping[str, str]) -> bool:
    """Whether the labels satisfy at least one of the terms."""
    return any(satisfied(term, labels) for term in terms)
