"""Placing pods on capacity that is already paid for."""

from collections import defaultdict

import numpy as np

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod, Shape
from joiner.model.k8s.requirements import any_satisfied
from joiner.model.k8s.topology import PodTerm
from joiner.planning.packing.problem import Ints, Mask, copies
from joiner.planning.scheduling.existing_nodes import Fleet
from joiner.planning.scheduling.pod_groups import Groups, Want
from joiner.planning.scheduling.pod_matrix import Demand

Arrivals = dict[int, list[Pod]]  # by the host's position in the fleet


def subtract_claims(fleet: Fleet, groups: Groups) -> tuple[Arrivals, Groups]:
    """Gives each host the shapes that it was bought for, up to its unused room. Returns the pods that are left too."""
    if not any(host.held for host in fleet.hosts):
        return {}, groups
    demand = Demand(groups)
    arrivals: Arrivals = defaultdict(list)
    free = fleet.free(demand.resources)
    by_shape: dict[Shape, list[int]] = defaultdict(list)
    for index, want in sorted(enumerate(demand.wants), key=lambda item: -len(item[1].places)):
        by_shape[want.shape].append(index)
    for position, host in enumerate(fleet.hosts):
        for shape, count in host.held.items():
            for index in by_shape.get(shape, ()):
                # Pods of one shape can have their volumes in different zones.
                if all(any_satisfied(terms, host.labels) or not host.is_open for terms in demand.wants[index].places):
                    taken = int(min(count, demand.count[index], copies(free[position], demand.size[index])))
                    free[position] -= taken * demand.size[index]
                    arrivals[position] += demand.take(index, taken)
                    count -= taken
    return arrivals, left_in(demand)


def left_in(demand: Demand) -> Groups:
    return {want: demand.waiting(index) for index, want in enumerate(demand.wants) if demand.count[index]}


class Filling:
    """First fit, largest pods first."""

    def __init__(self, fleet: Fleet, demand: Demand) -> None:
        self._fleet, self._demand = fleet, demand
        caps = (skew - fleet.running(selector, terminating=False) for selector, skew in demand.shared_caps)
        self._free = np.column_stack([fleet.free(demand.resources), *caps])
        self._added: dict[int, Ints] = {}  # by want: how many each host has been given
        self.arrivals: Arrivals = defaultdict(list)

    def fill(self, among: Mask) -> None:
        for index in map(int, np.flatnonzero(~self._demand.follows)) if among.any() else ():
            self._place(index, among)

    def follow(self, index: int) -> None:
        """Places a want beside the pods that it is drawn to."""
        among = self._fleet.is_open.copy()
        for group in hostname_affinities(self._demand.wants[index]):
            targets = [added for other, added in self._added.items() if self._demand.wants[other].is_target_of(group)]
            among &= sum(targets, self._fleet.running(*(term.selector for term in group))) > 0
        self._place(index, among)

    def _place(self, index: int, among: Mask) -> None:
        demand, want = self._demand, self._demand.wants[index]
        space = np.minimum(copies(self._free, demand.size[index]), demand.most[index])
        if not (space := space * among).any():
            return
        space *= self._fleet.accepting(want)
        for other in () if demand.conflicts is None else np.flatnonzero(demand.conflicts[index]):
            space *= self._added.get(int(other), 0) == 0
        for spread in (each for each in want.spreads if each.key == labels.HOSTNAME):
            counted = [
                added for other, added in self._added.items() if spread.selector in demand.wants[other].matched_by
            ]
            slack = spread.max_skew - sum(counted, self._fleet.running(spread.selector, terminating=False))
            space = np.minimum(space, slack.clip(0)) if spread.selector in want.matched_by else space * (slack >= 0)
        taken = np.diff(np.minimum(space.cumsum(), demand.count[index]), prepend=0)
        if taken.any():
            self._added[index] = taken
            self._free -= taken[:, None] * demand.size[index]
        for host in map(int, np.flatnonzero(taken)):
            self.arrivals[host] += demand.take(index, int(taken[host]))


def hostname_affinities(want: Want) -> list[tuple[PodTerm, ...]]:
    return [group for group in want.affinities if any(term.key == labels.HOSTNAME for term in group)]
