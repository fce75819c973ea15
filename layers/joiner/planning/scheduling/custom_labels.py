"""Labels that a pool leaves open, such as `team In [a, b]`. The pods decide which value a node gets."""

import itertools
from collections.abc import Iterator, Sequence

from joiner.model.k8s import labels
from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.requirements import COMPARISONS, INTEGER, Requirement, Term
from joiner.model.node_template import NodeTemplate

_MAX_DOMAINS = 64


def label_choices(node_template: NodeTemplate, shapes: Sequence[PodShape], domains: set[str]) -> list[dict[str, str]]:
    """Assignments of the open labels that between them suit every shape that can be suited. Never empty.

    `domains` are the keys that pods are spread over or related by. Each of their values gets an assignment.
    """
    own = node_template.requirements
    keys = {each.key for each in own} - labels.DERIVED - node_template.shared_labels().keys()
    partitions = node_template.resolved.placement_group.partitions if node_template.resolved.placement_group else 0
    if partitions:
        keys.add(labels.PLACEMENT_PARTITION)
    groups: list[Term] = []
    asked = (tuple(each for each in term if each.key in keys) for shape in shapes for term in _terms(shape))
    for term in dict.fromkeys(filter(None, asked)):
        # Terms that agree share one assignment, so that their pods can share nodes.
        for index, group in enumerate(groups):
            if _assign(keys, (*own, *group, *term), partitions) is not None:
                groups[index] = (*group, *term)
                break
        else:
            groups.append(term)
    values = [
        [Requirement(key, "In", (value,)) for value in _listed(key, own, partitions)] for key in sorted(keys & domains)
    ]
    cells = [*itertools.islice(itertools.product(*filter(None, values)), _MAX_DOMAINS), ()]
    choices = [_assign(keys, (*own, *group, *cell), partitions) for group in (*groups, ()) for cell in cells]
    distinct = {tuple(choice.items()): choice for choice in choices if choice is not None}
    return list(distinct.values()) or [{}]


def _terms(shape: PodShape) -> Iterator[Term]:
    yield from ((*term, *preferred) for preferred in shape.preferred_terms for term in shape.terms)
    yield from shape.terms


def _listed(key: str, requirements: Term, partitions: int) -> list[str]:
    if key == labels.PLACEMENT_PARTITION:
        return list(map(str, range(1, partitions + 1)))
    return [value for each in requirements if (each.key, each.operator) == (key, "In") for value in each.values]


def _assign(keys: set[str], requirements: Term, partitions: int) -> dict[str, str] | None:
    assignment: dict[str, str] = {}
    for key in sorted(keys):
        about = [each for each in requirements if each.key == key]
        if key == labels.PLACEMENT_PARTITION:
            if not about:
                continue  # EC2 spreads the nodes over the partitions
            candidates: Iterator[str | None] = map(str, range(1, partitions + 1))
        else:
            candidates = _candidates(about)
        for value in candidates:
            if all(each.allows(value) for each in about):
                assignment |= {} if value is None else {key: value}
                break
        else:
            return None
    return assignment


def _candidates(requirements: list[Requirement]) -> Iterator[str | None]:
    yield None
    if any(each.key == labels.TENANCY for each in requirements):
        yield "default"  # before any that a pod lists first, as dedicated tenancy costs more
    yield from (value for each in requirements if each.operator == "In" for value in each.values)
    bounds = [value for each in requirements if each.operator in COMPARISONS for value in each.values]
    starts = [0, *(int(bound) for bound in bounds if INTEGER.fullmatch(bound))]
    excluded = sum(len(each.values) for each in requirements)
    yield from (str(start + step) for start, step in itertools.product(starts, range(excluded + 2)))
