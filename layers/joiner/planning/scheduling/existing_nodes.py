"""The hosts as arrays: which accept a want, how much room each has, and which pods each runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from joiner.model.k8s.pods import Pod, Shape
from joiner.model.k8s.quantities import unstated_room
from joiner.model.k8s.taints import Taint
from joiner.model.k8s.topology import PodSelector, PodTerm
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import Host
from joiner.planning.packing.problem import Ints, Mask
from joiner.planning.scheduling.label_index import LabelIndex
from joiner.planning.scheduling.pod_groups import Want


class Fleet:
    def __init__(self, snapshot: Snapshot, hosts: list[Host], minds_preferences: bool = False) -> None:
        self._snapshot, self.hosts, self._minds_preferences = snapshot, hosts, minds_preferences
        self.labels = LabelIndex(len(hosts), ([host.labels for host in hosts], np.arange(len(hosts))))
        self.is_open = np.array([host.is_open for host in hosts], dtype=bool)
        self.is_ready = np.array([host.is_ready for host in hosts], dtype=bool)
        self._taint_sets: dict[tuple[Taint, ...], int] = {}
        codes = [self._taint_sets.setdefault(host.taints, len(self._taint_sets)) for host in hosts]
        self._taint_codes = np.array(codes, dtype=np.int64)
        self._free: dict[str, Ints] = {}
        self._counts: dict[tuple[tuple[PodSelector, ...], bool], Ints] = {}

    def with_pods(self, arrivals: Mapping[int, list[Pod]]) -> "Fleet":
        hosts = [
            host.with_pods((*host.pods, *arrivals[index]), self._snapshot.storage) if arrivals.get(index) else host
            for index, host in enumerate(self.hosts)
        ]
        return Fleet(self._snapshot, hosts, self._minds_preferences) if any(arrivals.values()) else self

    def tolerated(self, shape: Shape) -> Mask:
        return np.array([shape.tolerates(taints) for taints in self._taint_sets], dtype=bool)[self._taint_codes]

    def accepting(self, want: Want) -> Mask:
        """By labels and taints. Preferred node affinity counts only for a move: a pending pod takes any node."""
        accepted = self.is_open & self.tolerated(want.shape) & self.labels.satisfying((*want.pins, *want.host_pins))
        for terms in (want.shape.terms, *want.places):
            accepted &= self.labels.satisfying_any(terms)
        if self._minds_preferences and want.preferred_terms:
            accepted &= self.labels.satisfying(want.preferred_terms[0])
        return np.asarray(accepted)

    def free(self, resources: Iterable[str]) -> Ints:
        """hosts x resources."""
        columns = []
        for name in resources:
            if name not in self._free:
                default = unstated_room(name)
                amounts = [h.allocatable.get(name, default) - min(h.load.get(name, 0), 2**62) for h in self.hosts]
                self._free[name] = np.array(amounts, dtype=np.int64)
            columns.append(self._free[name])
        return np.column_stack(columns)

    def running(self, *selectors: PodSelector, terminating: bool = True) -> Ints:
        """For each host, how many of its pods match all the selectors. A spread does not count terminating ones."""
        if (key := (selectors, terminating)) not in self._counts:
            counts = self._counts[key] = np.zeros(len(self.hosts), dtype=np.int64)
            namespaces = self._snapshot.namespaces
            for name in (name for name in self._residents if selectors[0].looks_in(name, namespaces)):
                for pod, hosts in self._residents[name]:
                    is_counted = terminating or pod.deleted_by is None
                    if is_counted and all(each.matches(name, pod.labels, namespaces) for each in selectors):
                        np.add.at(counts, hosts, 1)
        return self._counts[key]

    @cached_property
    def repelling(self) -> dict[PodTerm, Mask]:
        """The required anti-affinity terms of running pods, and the hosts that have each."""
        hosts: dict[PodTerm, Mask] = defaultdict(lambda: np.zeros(len(self.hosts), dtype=bool))
        for index, host in enumerate(self.hosts):
            for term in host.repelling:
                hosts[term][index] = True
        return dict(hosts)

    @cached_property
    def _residents(self) -> dict[str, list[tuple[Pod, list[int]]]]:
        """By namespace: one pod for each set of labels, with the host of every pod like it."""
        alike: dict[tuple[object, ...], tuple[Pod, list[int]]] = {}
        by_identity: dict[tuple[object, ...], list[int]] = {}  # quicker, and replicas mostly share one dict
        for index, host in enumerate(self.hosts):
            for pod in host.pods:
                if (hosts := by_identity.get(key := (pod.namespace, pod.deleted_by is None, id(pod.labels)))) is None:
                    hosts = by_identity[key] = alike.setdefault((*key[:2], *pod.labels.items()), (pod, []))[1]
                hosts.append(index)
        found = defaultdict(list)
        for pod, hosts in alike.values():
            found[pod.namespace].append((pod, hosts))
        return found
