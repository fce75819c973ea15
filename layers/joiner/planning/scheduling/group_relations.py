"""Which pod groups are tied to each other by topology rules, and by which topology keys."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from joiner.model.k8s import labels
from joiner.model.k8s.topology import PodSelector
from joiner.planning.scheduling.domain_counts import TopologyKeys
from joiner.planning.scheduling.pod_groups import Affinity, PodGroup


class GroupRelations:
    """Finds the constrained groups, which are assigned to domains and bind in a set order.

    A group is constrained if it has a topology rule or a shared volume, if it is the target of an affinity, or if an
    anti-affinity wider than a node selects it. The other groups bind last, wherever they fit.
    """

    def __init__(self, groups: Collection[PodGroup]) -> None:
        self._selected: dict[PodSelector, list[PodGroup]] = defaultdict(list)
        for group in groups:
            for selector in group.matched_by:
                self._selected[selector].append(group)
        self._targets: dict[Affinity, list[PodGroup]] = {}
        self._dependents: dict[PodGroup, list[PodGroup]] = defaultdict(list)

        owners = [group for group in groups if group.has_topology_rules or group.shared_volumes]
        self._keys = {group: {labels.ZONE} if group.shared_volumes else set() for group in owners}
        for group in owners:
            self._relate_by_affinity(group)
            self._relate_by_anti_affinity(group)
        self._relate_by_spread(owners)

    @property
    def constrained(self) -> Collection[PodGroup]:
        return self._keys.keys()

    def keys_of(self, group: PodGroup) -> TopologyKeys:
        """Returns the keys for which each pod of a constrained group must be assigned a value."""
        return tuple(sorted(self._keys[group] - {labels.HOSTNAME}))

    def targets_of(self, affinity: Affinity) -> list[PodGroup]:
        """Returns the groups whose pods match every term of the affinity."""
        if affinity not in self._targets:
            candidates = self._selected[affinity[0].selector]
            self._targets[affinity] = [group for group in candidates if group.is_target_of(affinity)]
        return self._targets[affinity]

    def dependents_of(self, group: PodGroup) -> list[PodGroup]:
        """Returns the other groups that have an affinity to this group."""
        return self._dependents.get(group, [])

    def targets_first(self, groups: list[PodGroup]) -> Iterator[PodGroup]:
        """Yields the groups in their order, but each only after the targets of its affinities.

        Where the groups that are left all wait for each other, the first of them goes ahead.
        """
        done: set[PodGroup] = set()
        while groups:
            affinities = {affinity for group in groups for affinity in group.affinities}
            awaited = {
                affinity: [target for target in self.targets_of(affinity) if target not in done]
                for affinity in affinities
            }
            # A group does not wait for itself.
            ready = [
                group for group in groups if all(awaited[affinity] in ([], [group]) for affinity in group.affinities)
            ]
            batch = ready or groups[:1]
            yield from batch
            done.update(batch)
            groups = [group for group in groups if group not in done]

    def _relate_by_affinity(self, group: PodGroup) -> None:
        for affinity in group.affinities:
            keys = {term.key for term in affinity}
            for target in self.targets_of(affinity):
                if target != group:
                    self._dependents[target].append(group)
                self._keys[group] |= keys
                self._keys.setdefault(target, set()).update(keys)

    def _relate_by_anti_affinity(self, group: PodGroup) -> None:
        for term in group.domain_anti_affinities:
            for other in self._selected[term.selector]:
                if other.is_anti_affine_to(term):
                    self._keys[group].add(term.key)
                    self._keys.setdefault(other, set()).add(term.key)

    def _relate_by_spread(self, owners: list[PodGroup]) -> None:
        """Gives a spread's key to its owner, and to the constrained groups that it counts, as they may bind earlier."""
        for group in owners:
            self._keys[group].update(spread.key for spread in group.spreads)
        for selector, key in {(spread.selector, spread.key) for group in owners for spread in group.spreads}:
            for counted in self._selected[selector]:
                if counted in self._keys:
                    self._keys[counted].add(key)
