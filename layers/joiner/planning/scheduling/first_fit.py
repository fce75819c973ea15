"""Placing pods on capacity that is already paid for."""

from collections import defaultdict

import numpy as np

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.requirements import any_satisfied
from joiner.model.k8s.topology import PodTerm
from joiner.planning.packing.problem import Ints, Mask, copies
from joiner.planning.scheduling.existing_nodes import ExistingNodes
from joiner.planning.scheduling.pod_groups import PodGroup, PodsByGroup
from joiner.planning.scheduling.pod_matrix import PodMatrix

Arrivals = dict[int, list[Pod]]  # by the host's position in the fleet


def subtract_claims(existing: ExistingNodes, groups: PodsByGroup) -> tuple[Arrivals, PodsByGroup]:
    """Gives each host the shapes that it was bought for, up to its unused room. Returns the pods that are left too."""
    if not any(state_node.held for state_node in existing.state_nodes):
        return {}, groups
    matrix = PodMatrix(groups)
    arrivals: Arrivals = defaultdict(list)
    free = existing.free(matrix.resources)
    by_shape: dict[PodShape, list[int]] = defaultdict(list)
    for index, pod_group in sorted(enumerate(matrix.pod_groups), key=lambda item: -len(item[1].places)):
        by_shape[pod_group.shape].append(index)
    for position, state_node in enumerate(existing.state_nodes):
        for shape, count in state_node.held.items():
            for index in by_shape.get(shape, ()):
                # Pods of one shape can have their volumes in different zones.
                if all(
                    any_satisfied(terms, state_node.labels) or not state_node.is_open
                    for terms in matrix.pod_groups[index].places
                ):
                    taken = int(min(count, matrix.count[index], copies(free[position], matrix.size[index])))
                    free[position] -= taken * matrix.size[index]
                    arrivals[position] += matrix.take(index, taken)
                    count -= taken
    return arrivals, left_in(matrix)


def left_in(matrix: PodMatrix) -> PodsByGroup:
    return {
        pod_group: matrix.waiting(index) for index, pod_group in enumerate(matrix.pod_groups) if matrix.count[index]
    }


class FirstFit:
    """First fit, largest pods first."""

    def __init__(self, existing: ExistingNodes, matrix: PodMatrix) -> None:
        self._existing, self._matrix = existing, matrix
        caps = (skew - existing.running(selector, terminating=False) for selector, skew in matrix.shared_caps)
        self._free = np.column_stack([existing.free(matrix.resources), *caps])
        self._added: dict[int, Ints] = {}  # by want: how many each host has been given
        self.arrivals: Arrivals = defaultdict(list)

    def fill(self, among: Mask) -> None:
        for index in map(int, np.flatnonzero(~self._matrix.is_colocated)) if among.any() else ():
            self._place(index, among)

    def follow(self, index: int) -> None:
        """Places a want beside the pods that it is drawn to."""
        among = self._existing.is_open.copy()
        for group in hostname_affinities(self._matrix.pod_groups[index]):
            targets = [
                added for other, added in self._added.items() if self._matrix.pod_groups[other].is_target_of(group)
            ]
            among &= sum(targets, self._existing.running(*(term.selector for term in group))) > 0
        self._place(index, among)

    def _place(self, index: int, among: Mask) -> None:
        matrix, pod_group = self._matrix, self._matrix.pod_groups[index]
        space = np.minimum(copies(self._free, matrix.size[index]), matrix.most[index])
        if not (space := space * among).any():
            return
        space *= self._existing.accepting(pod_group)
        for other in () if matrix.conflicts is None else np.flatnonzero(matrix.conflicts[index]):
            space *= self._added.get(int(other), 0) == 0
        for spread in (each for each in pod_group.spreads if each.key == labels.HOSTNAME):
            counted = [
                added for other, added in self._added.items() if spread.selector in matrix.pod_groups[other].matched_by
            ]
            slack = spread.max_skew - sum(counted, self._existing.running(spread.selector, terminating=False))
            space = (
                np.minimum(space, slack.clip(0)) if spread.selector in pod_group.matched_by else space * (slack >= 0)
            )
        taken = np.diff(np.minimum(space.cumsum(), matrix.count[index]), prepend=0)
        if taken.any():
            self._added[index] = taken
            self._free -= taken[:, None] * matrix.size[index]
        for state_node in map(int, np.flatnonzero(taken)):
            self.arrivals[state_node] += matrix.take(index, int(taken[state_node]))


def hostname_affinities(pod_group: PodGroup) -> list[tuple[PodTerm, ...]]:
    return [group for group in pod_group.affinities if any(term.key == labels.HOSTNAME for term in group)]
