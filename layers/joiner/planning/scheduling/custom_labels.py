"""Choosing values for the labels that a pool leaves open, such as `team In [a, b]`.

No instance type or zone decides such a custom label, so the pending pods decide which value a new node gets.
"""

import itertools
from collections.abc import Iterator, Sequence

from joiner.model.k8s import labels
from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.requirements import COMPARISONS, INTEGER, Requirement, Term
from joiner.model.node_template import NodeTemplate

_MAX_DOMAINS = 64  # combinations of custom topology labels; each is packed separately


def label_choices(template: NodeTemplate, shapes: Sequence[PodShape], topology_keys: set[str]) -> list[dict[str, str]]:
    """Returns at least one choice of values for the pool's custom labels, and enough to suit every shape that any can.

    A custom label that is among the pods' `topology_keys` gets a choice for each of its values.
    """
    custom = _CustomLabels(template)
    domains = custom.domains(topology_keys)
    choices = {}
    for term in (*custom.merged_terms(shapes), ()):
        for domain in (*domains, ()):
            choice = custom.choose((*term, *domain))
            if choice is not None:
                choices[tuple(choice.items())] = choice
    return list(choices.values()) or [{}]


class _CustomLabels:
    """One pool's custom labels. The partition of a placement group counts as one of them."""

    def __init__(self, template: NodeTemplate) -> None:
        self._pool_requirements = template.requirements
        required_keys = {requirement.key for requirement in template.requirements}
        self._keys = required_keys - labels.DERIVED - template.shared_labels().keys()
        placement_group = template.resolved.placement_group
        partition_count = placement_group.partitions if placement_group else 0
        self._partitions = [str(number) for number in range(1, partition_count + 1)]
        if self._partitions:
            self._keys.add(labels.PLACEMENT_PARTITION)

    def merged_terms(self, shapes: Sequence[PodShape]) -> list[Term]:
        """Returns what the shapes ask of the custom labels. Terms that agree are merged, so their pods share nodes."""
        if not self._keys:
            return []
        asked = (
            tuple(requirement for requirement in term if requirement.key in self._keys)
            for shape in shapes
            for term in _node_affinity_terms(shape)
        )
        merged: list[Term] = []
        for term in dict.fromkeys(filter(None, asked)):
            for index, earlier in enumerate(merged):
                if self.choose((*earlier, *term)) is not None:
                    merged[index] = (*earlier, *term)
                    break
            else:
                merged.append(term)
        return merged

    def domains(self, topology_keys: set[str]) -> list[Term]:
        """Returns a term for each combination of values of the custom labels that are topology keys."""
        requirements_by_key = [
            [Requirement(key, "In", (value,)) for value in self._listed_values(key)]
            for key in sorted(self._keys & topology_keys)
        ]
        return list(itertools.islice(itertools.product(*filter(None, requirements_by_key)), _MAX_DOMAINS))

    def choose(self, term: Term) -> dict[str, str] | None:
        """Returns values that meet both the pool's requirements and the term, or None if there are none."""
        choice = {}
        for key in sorted(self._keys):
            requirements = [requirement for requirement in (*self._pool_requirements, *term) if requirement.key == key]
            is_partition = key == labels.PLACEMENT_PARTITION
            if is_partition and not requirements:
                continue  # EC2 spreads the nodes over the partitions
            candidates = self._partitions if is_partition else _candidate_values(requirements)
            for value in candidates:
                if all(requirement.allows(value) for requirement in requirements):
                    break
            else:
                return None
            if value is not None:
                choice[key] = value
        return choice

    def _listed_values(self, key: str) -> list[str]:
        if key == labels.PLACEMENT_PARTITION:
            return self._partitions
        values: list[str] = []
        for requirement in self._pool_requirements:
            if requirement.key == key and requirement.operator == "In":
                values += requirement.values
        return values


def _node_affinity_terms(shape: PodShape) -> Iterator[Term]:
    """Yields each required term joined with each preferred term, and then the required terms alone."""
    for preferred in shape.preferred_node_affinity:
        for term in shape.node_affinity:
            yield (*term, *preferred)
    yield from shape.node_affinity


def _candidate_values(requirements: list[Requirement]) -> Iterator[str | None]:
    """Yields the values to try for one label, best first. None leaves the label off.

    Each is a valid label value. The chosen one is written into user data, and the API server does not check every
    value that a pod lists.
    """
    yield None
    if any(requirement.key == labels.TENANCY for requirement in requirements):
        yield "default"  # before any value that a pod lists first, because dedicated tenancy costs more
    starts = [0]
    for requirement in requirements:
        if requirement.operator == "In":
            yield from filter(labels.is_valid_value, requirement.values)
        elif requirement.operator in COMPARISONS:
            starts += [int(bound) for bound in requirement.values if INTEGER.fullmatch(bound)]

    # For Exists, NotIn and comparisons, count up from 0 and from each bound, far enough to pass every excluded value.
    most_excluded = sum(len(requirement.values) for requirement in requirements)
    for start in starts:  # a negative number is no label value
        for step in range(most_excluded + 2):
            yield str(max(start, 0) + step)
