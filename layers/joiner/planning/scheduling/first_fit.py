"""Placing pods on existing nodes: first the pods that NodeClaims were launched for, then any other pods that fit."""

from collections import defaultdict

import numpy as np

from joiner.model.k8s import labels
from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.requirements import any_satisfied
from joiner.model.k8s.topology import TopologySpread
from joiner.model.state_nodes import StateNode
from joiner.planning.packing.problem import Ints, Mask, copies
from joiner.planning.scheduling.existing_nodes import ExistingNodes, PodsByNode
from joiner.planning.scheduling.pod_groups import PodGroup, PodsByGroup
from joiner.planning.scheduling.pod_matrix import PodMatrix, take_in_order


def subtract_node_claims(existing: ExistingNodes, groups: PodsByGroup) -> tuple[PodsByNode, PodsByGroup]:
    """Gives each node pods of the shapes that its NodeClaim was launched for, as far as the node has room.

    Returns the pods placed, and the pods that are left. Packing such pods afresh could launch more nodes for them,
    because first fit does not find a tight plan again.
    """
    if not any(node.outstanding_shapes for node in existing.state_nodes):
        return {}, groups
    matrix = PodMatrix(groups)
    free = existing.free(matrix.resources)
    # Pods of one shape can have their volumes in different zones. The groups with the least choice go first.
    indexes_by_shape: dict[PodShape, list[int]] = defaultdict(list)
    for index in sorted(range(len(groups)), key=lambda index: -len(matrix.pod_groups[index].volume_terms)):
        indexes_by_shape[matrix.pod_groups[index].shape].append(index)

    placed: PodsByNode = defaultdict(list)
    for node_index, node in enumerate(existing.state_nodes):
        for shape, outstanding in node.outstanding_shapes.items():
            for index in indexes_by_shape.get(shape, ()):
                if not _may_attach_volumes(node, matrix.pod_groups[index]):
                    continue
                count = int(min(outstanding, matrix.count[index], copies(free[node_index], matrix.size[index])))
                free[node_index] -= count * matrix.size[index]
                placed[node_index] += matrix.take(index, count)
                outstanding -= count
    return placed, matrix.unplaced()


def _may_attach_volumes(node: StateNode, group: PodGroup) -> bool:
    """Whether the group's volumes allow the node. A node that is not open passes: its zone may not be known yet."""
    return not node.accepts_other_pods or all(any_satisfied(terms, node.labels) for terms in group.volume_terms)


class FirstFit:
    """Moves pods from a matrix onto existing nodes: the largest pods first, each on the first node that has room."""

    def __init__(self, existing: ExistingNodes, matrix: PodMatrix) -> None:
        self.placed: PodsByNode = defaultdict(list)
        self._existing = existing
        self._matrix = matrix
        self._added: dict[int, Ints] = {}  # by group: how many pods each node has been given
        cap_columns = [
            cap.max_pods - existing.count_pods(cap.selector, include_terminating=False)
            for cap in matrix.hostname_rules.shared_caps
        ]
        self._free = np.column_stack([existing.free(matrix.resources), *cap_columns])  # nodes x the matrix's columns

    def fill(self, nodes: Mask) -> None:
        """Places as many pods as fit on these nodes, apart from the colocated pods."""
        if not nodes.any():
            return
        for index in np.flatnonzero(~self._matrix.is_colocated).tolist():
            self._place(index, nodes)

    def place_colocated(self, index: int) -> None:
        """Places a group on the nodes that run, or have been given, a target of each of its affinities by hostname."""
        groups = self._matrix.pod_groups
        nodes = self._existing.is_open.copy()
        for affinity in groups[index].hostname_affinities:
            running = self._existing.count_pods(*(term.selector for term in affinity))
            added = [counts for other, counts in self._added.items() if groups[other].is_target_of(affinity)]
            nodes &= sum(added, running) > 0
        self._place(index, nodes)

    def _place(self, index: int, nodes: Mask) -> None:
        matrix = self._matrix
        # By node: how many of the group's pods it has room for.
        room = np.minimum(copies(self._free, matrix.size[index]), matrix.hostname_rules.max_per_node[index]) * nodes
        if not room.any():
            return
        room *= self._existing.accepting(matrix.pod_groups[index])
        room = self._within_hostname_rules(index, room)

        counts = take_in_order(room, matrix.count[index])
        if not counts.any():
            return
        self._added[index] = counts
        self._free -= counts[:, None] * matrix.size[index]
        for node_index in np.flatnonzero(counts).tolist():
            self.placed[node_index] += matrix.take(index, int(counts[node_index]))

    def _within_hostname_rules(self, index: int, room: Ints) -> Ints:
        """Returns each node's room for the group, cut to what anti-affinity and topology spread by hostname allow."""
        group = self._matrix.pod_groups[index]
        conflicts = self._matrix.hostname_rules.conflicts
        if conflicts is not None:
            for other in np.flatnonzero(conflicts[index]).tolist():
                if other in self._added:
                    room = room * (self._added[other] == 0)
        for spread in group.spreads:
            if spread.key != labels.HOSTNAME:
                continue
            slack = spread.max_skew - self._counted_pods(spread)
            room = room * (slack >= 0)  # even a pod that the spread does not count cannot go where the skew is too high
            if spread.selector in group.matched_by:
                room = np.minimum(room, slack.clip(0))
        return room

    def _counted_pods(self, spread: TopologySpread) -> Ints:
        """Returns how many pods that the spread selects each node runs or has been given."""
        groups = self._matrix.pod_groups
        added = [counts for index, counts in self._added.items() if spread.selector in groups[index].matched_by]
        return sum(added, self._existing.count_pods(spread.selector, include_terminating=False))
