"""What the scheduler gives up when an attempt leaves pods over: room in a domain, a preference, or the pod itself."""

from collections import Counter

from joiner.model.plan import UnschedulablePod
from joiner.planning.scheduling import unschedulable
from joiner.planning.scheduling.domain_capacity import ALL_DOMAINS, CapScope
from joiner.planning.scheduling.limits import RemainingLimits
from joiner.planning.scheduling.pod_groups import PodGroup, PodsByGroup, merge_groups
from joiner.planning.scheduling.pod_matrix import PodMatrix
from joiner.planning.scheduling.pool_options import RankedPoolOptions
from joiner.planning.scheduling.topology import DomainAssignment

_MAX_CAP_ROUNDS = 12  # after these, a domain that runs out of room is closed to the pod group altogether


class Relaxation:
    """The state that carries over from one attempt to the next.

    With `caps_evenly`, a pod group that a limit cuts short is capped in total, so that every domain gets fewer pods.
    Without it, the group is capped only in the domains that ran out.
    """

    def __init__(self, groups: PodsByGroup, ranked_options: RankedPoolOptions, caps_evenly: bool) -> None:
        self.groups = groups  # the pods of the next attempt
        self.caps: dict[CapScope, int] = {}
        self._ranked_options = ranked_options
        self._caps_evenly = caps_evenly
        self._cap_rounds = 0
        self._limited: set[PodGroup] = set()  # the groups that had usable offerings, but not within the limits
        self._dropped: list[UnschedulablePod] = []

    @property
    def has_capped_evenly(self) -> bool:
        """Whether any pod group has been capped in total, and not just in a domain."""
        return any(scope.domain == ALL_DOMAINS for scope in self.caps)

    def record_limited(self, matrix: PodMatrix) -> None:
        """Notes the groups that have pods left over although they had usable offerings, to blame a limit later."""
        self._limited |= {group.without_topology for group in matrix.unplaced() if self._has_usable_offering(group)}

    def relax(self, assignment: DomainAssignment, matrix: PodMatrix) -> bool:
        """Lowers the caps, or else relaxes a preference, of the pods left over. Returns whether anything changed."""
        return self._lower_caps(assignment, matrix) or self.relax_preferences(matrix.unplaced())

    def relax_preferences(self, unplaced: PodsByGroup) -> bool:
        """Moves each of these pods to a group with one preference fewer. Returns whether any pod had one left."""
        new_group_of: dict[str, PodGroup] = {}
        for group, pods in unplaced.items():
            if self.can_relax(group):
                new_group_of |= dict.fromkeys((pod.key for pod in pods), group.relax_one())
        if not new_group_of:
            return False
        self.groups = merge_groups(
            (new_group_of.get(pod.key, group), [pod]) for group, pods in self.groups.items() for pod in pods
        )
        return True

    def relax_everything(self) -> None:
        """Gives up every preference at once, for a last attempt."""
        self.groups = merge_groups(
            (group.relax_all() if self.can_relax(group) else group, pods) for group, pods in self.groups.items()
        )

    def drop(self, refused: list[UnschedulablePod]) -> None:
        """Leaves the pods that failed the topology check out of further attempts. They wait for a later pass."""
        self._dropped += refused
        keys = {entry.pod.key for entry in refused}
        self.groups = merge_groups(
            (group, [pod for pod in pods if pod.key not in keys]) for group, pods in self.groups.items()
        )

    def unschedulable_pods(
        self, assignment: DomainAssignment, matrix: PodMatrix, limits: RemainingLimits
    ) -> tuple[UnschedulablePod, ...]:
        """Returns the pods that this attempt leaves over and those dropped before it, each with its reasons."""
        left_over = assignment.unassigned | matrix.unplaced()
        explained = unschedulable.explain(self._ranked_options, left_over, limits, self._limited, assignment.reasons)
        return (*explained, *self._dropped)

    def _lower_caps(self, assignment: DomainAssignment, matrix: PodMatrix) -> bool:
        """Caps each group that ran out of room in a domain at the number of pods placed. Returns whether any did."""
        placed = Counter[CapScope]()
        exhausted = set()
        for index, subgroup in enumerate(matrix.pod_groups):
            domain = assignment.domain_of.get(subgroup)
            if not domain:
                continue
            in_domain = CapScope(subgroup.without_topology, domain)
            in_total = CapScope(subgroup.without_topology, ALL_DOMAINS)
            placed[in_domain] += matrix.placed_count(index)
            placed[in_total] += matrix.placed_count(index)
            if matrix.count[index]:
                caps_in_total = self._caps_evenly and self._has_usable_offering(subgroup)
                exhausted.add(in_total if caps_in_total else in_domain)
        if not exhausted:
            return False
        self._cap_rounds += 1
        for scope in exhausted:
            self.caps[scope] = placed[scope] if self._cap_rounds <= _MAX_CAP_ROUNDS else 0
        return True

    def _has_usable_offering(self, group: PodGroup) -> bool:
        """Whether some pool could launch a node for the group, limits aside."""
        if group.is_colocated:
            return False
        return bool(self._ranked_options.usable(group))

    def can_relax(self, group: PodGroup) -> bool:
        """Whether the group has a preference left. The last is to avoid the pools with a PreferNoSchedule taint."""
        if group.relaxed_preferences == group.preference_count:
            return any(options.has_untolerated_soft_taint(group.shape) for options in self._ranked_options.all)
        return group.relaxed_preferences < group.preference_count
