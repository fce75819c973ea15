"""Pool options: a pool's offerings under one choice of its custom labels, and which of them suit each pod group."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from joiner.model.ec2.catalog import SPOT
from joiner.model.k8s import labels
from joiner.model.k8s.gangs import GangRef
from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.quantities import Resources
from joiner.model.k8s.requirements import Term
from joiner.model.k8s.taints import first_untolerated
from joiner.model.node_template import READY_LABELS
from joiner.model.records.backoffs import shape_key
from joiner.model.snapshot import Snapshot
from joiner.planning.deadline import Deadline, never
from joiner.planning.packing.problem import Ints, Mask
from joiner.planning.scheduling.custom_labels import label_choices
from joiner.planning.scheduling.domain_counts import Domain, TopologyKeys
from joiner.planning.scheduling.instance_types import type_cache_for
from joiner.planning.scheduling.offerings import Offerings
from joiner.planning.scheduling.pod_groups import PodGroup
from joiner.planning.scheduling.pod_matrix import BASIC_RESOURCES

_STATIC_PRICE_LEEWAY = 1.2  # a static pool's new node may cost this many times the pool's usual price
_MAX_DAEMON_SET_REQUEST = 2**55  # keeps a sum of absurd requests within an int64
# A new node will have a name, but not one that any pod can be asking for.
_NEW_NODE_NAME = {labels.HOSTNAME: "(new node)", labels.NODE_NAME_FIELD: "(new node)"}


class PoolOptions:
    """The nodes that one pool could launch with these custom labels.

    `matching`, `fitting` and `usable` return masks over the offerings, each narrower than the one before. Results are
    cached, because every attempt and every what-if asks again. So callers must not change them.
    """

    def __init__(self, snapshot: Snapshot, offerings: Offerings, custom_labels: dict[str, str]) -> None:
        self.snapshot = snapshot
        self.offerings = offerings
        self.custom_labels = custom_labels
        self.node_template = offerings.node_template
        self.pool = offerings.node_template.pool
        self.pool_status = snapshot.pool_statuses[self.pool.name]
        shared_labels = self.node_template.shared_labels() | custom_labels | READY_LABELS | _NEW_NODE_NAME
        self.labels = offerings.label_index(shared_labels)

        self._soft_taints = [taint for taint in self.pool.taints if taint.effect == "PreferNoSchedule"]
        self._free_by_resource: dict[str, Ints] = {}
        self._room_by_resource: dict[str, Ints] = {}
        self._no_offering = np.zeros(len(offerings), dtype=bool)
        self._no_offering.flags.writeable = False
        self._free_amounts: dict[str, list[int]] = {}  # by resource: the distinct amounts that offerings have free
        self._matching: dict[Hashable, Mask] = {}
        self._most_free: dict[Hashable, Resources] = defaultdict(dict)
        self._fitting: dict[Hashable, Mask] = {}
        self._usable: dict[Hashable, Mask] = {}
        self._domains: dict[Hashable, list[Domain]] = {}

    @cached_property
    def without_min_cpu_speed(self) -> "PoolOptions":
        """The options that the pool would have if it set no minCpuSpeed."""
        return PoolOptions(self.snapshot, self.offerings.without_min_cpu_speed(), self.custom_labels)

    def free_resources(self, resources: Iterable[str]) -> Ints:
        """Returns offerings x resources: allocatable, less the requests of the DaemonSets that would run there.

        An offering that is too small for its DaemonSets has nothing free at all.
        """
        return np.column_stack([self._room(resource) for resource in resources])

    def free_beside_daemon_sets(self, resource: str) -> Ints:
        """Returns what the DaemonSets leave of the resource on each offering, which can be negative."""
        if resource not in self._free_by_resource:
            requested = sum(
                min(requests.get(resource, 0), _MAX_DAEMON_SET_REQUEST) * runs_there
                for requests, runs_there in self._daemon_sets
            )
            self._free_by_resource[resource] = self.offerings.allocatable(resource) - requested
        return self._free_by_resource[resource]

    def accepting(self, shape: PodShape) -> Mask:
        """Returns the offerings that meet the shape's node affinity, or none if a taint of the pool keeps it out."""
        if self.rules_out(shape):
            return self._no_offering
        return self.labels.satisfying_any(shape.node_affinity)

    def rules_out(self, shape: PodShape) -> bool:
        """Whether a taint, or one requirement in each node affinity term, keeps the shape from every offering.

        Among many pools that is the usual case, and it needs no mask.
        """
        if first_untolerated(self.pool.taints, shape.tolerations):
            return True
        return not any(all(map(self.labels.allows_any, term)) for term in shape.node_affinity)

    def matching(self, group: PodGroup) -> Mask:
        """Returns the offerings whose labels and taints suit the pool, the group's pods and their volumes."""
        key = match_key(group)
        if key not in self._matching:
            mask = self.accepting(group.shape) & self._allowed_by_pool
            for terms in group.volume_terms:
                mask &= self.labels.satisfying_any(terms)
            self._matching[key] = mask
        return self._matching[key]

    def lacking(self, group: PodGroup) -> Resources:
        """Returns each resource of which no matching offering has enough for a pod, with the most that one has free."""
        most_free = self._most_free[match_key(group)]
        lacking = {}
        for resource, amount in group.shape.request_items + group.attachments:
            if resource not in most_free:
                most_free[resource] = int(self._room(resource)[self.matching(group)].max(initial=0))
            if amount > most_free[resource]:
                lacking[resource] = most_free[resource]
        return lacking

    def fitting(self, group: PodGroup) -> Mask:
        """Returns the matching offerings that have room for one of the group's pods."""
        key = self.fit_key(group)
        if key not in self._fitting:
            mask = self.matching(group).copy()
            for resource, amount in group.requests.items():
                mask &= self._room(resource) >= amount
            self._fitting[key] = mask
        return self._fitting[key]

    def usable(self, group: PodGroup, preferred: Term = ()) -> Mask:
        """Returns the fitting offerings that can be launched now, and meet the group's topology and `preferred`."""
        key = (self.usable_key(group), preferred)
        mask = self._usable.get(key)
        if mask is None:
            mask = self._meeting_constraints(group, preferred)
            if self._is_excluded(group) or self.cheapest_allowed(mask) is None:
                mask = self._no_offering
            mask.flags.writeable = False
            self._usable[key] = mask
        return mask

    def fit_key(self, group: PodGroup) -> Hashable:
        """Returns everything about the group that decides which offerings could hold one of its pods.

        A request counts only by its rank among the amounts that offerings have free, so that similar pods share a key.
        """
        ranks = []
        for resource, amount in group.shape.request_items + group.attachments:
            if resource not in self._free_amounts:
                self._free_amounts[resource] = np.unique(self._room(resource)).tolist()
            ranks.append((resource, bisect_left(self._free_amounts[resource], amount)))
        return match_key(group), *ranks

    def usable_key(self, group: PodGroup) -> Hashable:
        """Returns everything about the group that decides which offerings it can use."""
        return (
            self.fit_key(group),
            group.topology_requirements,
            group.affine_daemon_sets,
            group.anti_affine_daemon_sets,
            self._is_excluded(group),
        )

    def domains(self, keys: TopologyKeys, rows: Mask) -> list[Domain]:
        """Returns the topology domains that these offerings are in, the cheapest offering's domain first."""
        cache_key = (keys, rows.tobytes())
        if cache_key not in self._domains:
            self._domains[cache_key] = list(self.labels.combinations(keys, rows))
        return self._domains[cache_key]

    def has_untolerated_soft_taint(self, shape: PodShape) -> bool:
        """Whether the pool has a PreferNoSchedule taint that the shape does not tolerate."""
        return any(
            not any(toleration.tolerates(taint) for toleration in shape.tolerations) for taint in self._soft_taints
        )

    def backoff_reason(self, shape: PodShape) -> str | None:
        """Returns why the pool launches no node for this shape for a while, or None if it is not backed off."""
        backoffs = self.snapshot.active_backoffs
        if not backoffs:  # the usual case, which saves working out the shape's key
            return None
        return backoffs.get(shape_key(self.pool.name, shape))

    def cheapest_allowed(self, candidates: Mask) -> list[int] | None:
        """Returns what `cheapest_meeting_min_values` does. With minValuesPolicy: BestEffort, any candidate will do."""
        rows = self.cheapest_meeting_min_values(candidates)
        if rows is None and self.snapshot.cluster.relaxes_min_values:
            return np.flatnonzero(candidates)[:1].tolist() or None
        return rows

    def cheapest_meeting_min_values(self, candidates: Mask) -> list[int] | None:
        """Returns the cheapest candidates that one launch needs to meet the pool's minValues, or None if none do.

        Without minValues that is the cheapest candidate alone. The same goes if a reservation is among the candidates,
        because its capacity is certain.
        """
        if not self.pool.min_values or (candidates & self.offerings.is_reserved).any():
            return np.flatnonzero(candidates)[:1].tolist() or None
        # One launch has one capacity type. Try first the capacity type that has the cheapest candidate.
        is_spot = self.offerings.is_spot
        for same_capacity_type in sorted((candidates & is_spot, candidates & ~is_spot), key=lambda mask: mask.argmax()):
            rows = self._rows_for_min_values(np.flatnonzero(same_capacity_type))
            if rows is not None:
                return rows
        return None

    def _rows_for_min_values(self, rows: Ints) -> list[int] | None:
        """Returns the first of these rows for as many values of each label as minValues asks, or None if too few."""
        needed: set[int] = set()
        for key, min_values in self.pool.min_values_per_launch.items():
            _, first_with_each_value = np.unique(self.labels.column(key).codes[rows], return_index=True)
            if len(first_with_each_value) < min_values:
                return None
            needed.update(rows[np.sort(first_with_each_value)[:min_values]].tolist())
        return sorted(needed)

    def _is_excluded(self, group: PodGroup) -> bool:
        """Whether the group avoids the pool's PreferNoSchedule taint, or its shape is backed off in the pool."""
        is_avoided = self._soft_taints and group.avoids_soft_taints and self.has_untolerated_soft_taint(group.shape)
        return bool(is_avoided or self.backoff_reason(group.shape))

    def _meeting_constraints(self, group: PodGroup, preferred: Term) -> Mask:
        mask = self.fitting(group) & self._launchable
        mask &= self.labels.satisfying((*group.topology_requirements, *preferred))
        if group.affine_daemon_sets:
            mask &= np.any([self.accepting(shape) for shape in group.affine_daemon_sets], axis=0)
        for shape in group.anti_affine_daemon_sets:
            mask &= ~self.accepting(shape)
        return mask

    @cached_property
    def _launchable(self) -> Mask:
        """The available offerings, and in a static pool only those near the pool's usual price.

        Nothing consolidates a static pool, so pending pods must not make its nodes any larger. The usual price of a
        capacity type is that of its cheapest offering, or of the pool's most expensive node if that is higher.
        """
        offerings = self.offerings
        if not self.pool_status.is_static:
            return offerings.available
        has_room = self.free_resources(BASIC_RESOURCES).all(1)
        could_be_empty_node = offerings.available & self._allowed_by_pool & has_room & ~offerings.is_reserved
        claims = self.snapshot.state.claims
        running = [claim.offering for claim in claims if claim.pool == self.pool.name and claim.offering]

        max_price = np.zeros(len(offerings))
        for is_spot in (False, True):
            rows = offerings.is_spot == is_spot
            cheapest = offerings.list_price[could_be_empty_node & rows].min(initial=np.inf)
            running_prices = [offering.price for offering in running if (offering.capacity_type == SPOT) == is_spot]
            max_price[rows] = _STATIC_PRICE_LEEWAY * max([cheapest, *running_prices])
        return np.asarray(offerings.available & (offerings.list_price <= max_price))

    @cached_property
    def _allowed_by_pool(self) -> Mask:
        """The offerings that meet all of the pool's requirements, given these custom labels."""
        allowed = self.labels.satisfying(self.node_template.requirements)
        if self.custom_labels.get(labels.TENANCY) == "dedicated":  # Joiner uses no reservation of dedicated tenancy
            allowed &= ~self.offerings.is_reserved
        return allowed

    @cached_property
    def _holds_daemon_sets(self) -> Mask:
        return np.asarray(np.all([self.free_beside_daemon_sets(resource) >= 0 for resource in BASIC_RESOURCES], axis=0))

    @cached_property
    def _daemon_sets(self) -> list[tuple[Resources, Mask]]:
        """Each DaemonSet's requests, and the offerings on which it would run."""
        shapes = [daemon_set.shape for daemon_set in self.snapshot.daemon_sets]
        return [(shape.requests, self.accepting(shape)) for shape in shapes]

    def _room(self, resource: str) -> Ints:
        """Returns one column of `free_resources`."""
        if resource not in self._room_by_resource:
            self._room_by_resource[resource] = (self.free_beside_daemon_sets(resource) * self._holds_daemon_sets).clip(
                0
            )
        return self._room_by_resource[resource]


def match_key(group: PodGroup) -> Hashable:
    """Returns everything about the group that decides which offerings' labels and taints suit it."""
    return group.shape.node_affinity, group.shape.tolerations, group.volume_terms


class RankedPoolOptions:
    """The options of every managed pool, in the order in which they are tried: static pools, then by weight."""

    def __init__(self, ranked: list[PoolOptions], deadline: Deadline) -> None:
        self.all = ranked
        self.deadline = deadline
        self._preferred_terms: dict[PodGroup, Term] = {}
        self._candidates: dict[Hashable, list[PoolOptions]] = {}
        self._usable: dict[PodGroup, dict[PoolOptions, Mask]] = {}

    def usable(self, group: PodGroup) -> dict[PoolOptions, Mask]:
        """Returns the offerings that the group can use, given its preferred node affinity.

        The options are in order of rank, and those without such an offering are left out.
        """
        if group not in self._usable:
            preferred = self._preferred_term(group.without_topology) if group.preferred_terms else ()
            candidates = (options for options in self._candidates_for(group) if not options.lacking(group))
            masks = {options: options.usable(group, preferred) for options in candidates}
            self._usable[group] = {options: mask for options, mask in masks.items() if mask.any()}
        return self._usable[group]

    def _candidates_for(self, group: PodGroup) -> list[PoolOptions]:
        """Returns the options that do not rule the group out by their taints or labels."""
        key = match_key(group)
        if key not in self._candidates:
            self._candidates[key] = [options for options in self.all if not options.rules_out(group.shape)]
        return self._candidates[key]

    def _preferred_term(self, group: PodGroup) -> Term:
        """Returns the group's heaviest preferred term, joined with each lighter term that some offering also meets."""
        if group not in self._preferred_terms:
            joined, *lighter_terms = group.preferred_terms
            for term in lighter_terms:
                if any(options.usable(group, (*joined, *term)).any() for options in self._candidates_for(group)):
                    joined = (*joined, *term)
            self._preferred_terms[group] = joined
        return self._preferred_terms[group]


class OptionsCache:
    """The pool options and the deadline for one snapshot. A consolidation search makes many plans from them."""

    def __init__(self, snapshot: Snapshot, is_expired: Callable[[], bool] = never) -> None:
        self.deadline = Deadline(is_expired)
        self._snapshot = snapshot
        self._type_cache = type_cache_for(snapshot)
        self._offerings: dict[str, Offerings] = {}
        self._options: dict[Hashable, PoolOptions] = {}
        self._by_gang: dict[GangRef, OptionsCache] = {}

    def for_gang(self, gang: GangRef | None) -> "OptionsCache":
        """Returns the options of one gang, which lack the offerings of which EC2 has had too few for it."""
        snapshot = self._snapshot
        if gang is None:
            return self
        if gang not in self._by_gang:
            backoffs = snapshot.state.backoffs
            own = [replace(each, gang=None) for each in backoffs if each.gang == gang and each.until > snapshot.now]
            with_own = replace(snapshot, state=replace(snapshot.state, backoffs=(*backoffs, *own)))
            self._by_gang[gang] = OptionsCache(with_own, self.deadline.is_expired) if own else self
        return self._by_gang[gang]

    def ranked_options(self, shapes: list[PodShape], topology_keys: set[str]) -> RankedPoolOptions:
        """Returns the options of every managed pool, with each choice of custom labels that the shapes call for."""
        if not shapes:
            return RankedPoolOptions([], self.deadline)
        ranked = []
        for pool, template in self._snapshot.node_templates.items():
            if self._snapshot.pool_statuses[pool].is_managed:
                ranked += [self.options(pool, choice) for choice in label_choices(template, shapes, topology_keys)]
        return RankedPoolOptions(ranked, self.deadline)

    def options(self, pool: str, custom_labels: dict[str, str]) -> PoolOptions:
        if pool not in self._offerings:
            self._offerings[pool] = Offerings(self._snapshot, self._snapshot.node_templates[pool], self._type_cache)
        key = (pool, *custom_labels.items())
        if key not in self._options:
            self._options[key] = PoolOptions(self._snapshot, self._offerings[pool], custom_labels)
        return self._options[key]
