"""The planner's working form of a shape: with its volumes resolved, and with the preferences that it still holds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import ATTACH_PREFIX, Resources
from joiner.model.k8s.requirements import Term, Terms
from joiner.model.k8s.storage import EBS_DRIVER
from joiner.model.k8s.topology import PodSelector, PodTerm, Spread
from joiner.model.snapshot import Snapshot


class PodGroup(Struct, frozen=True, cache_hash=True):
    shape: PodShape
    matched_by: frozenset[PodSelector] = frozenset()  # of the selectors that matter in this pass
    places: tuple[Terms, ...] = ()  # where its volumes can be
    attachments: tuple[tuple[str, int], ...] = ()
    shared_volumes: tuple[str, ...] = ()  # claims, not yet bound to a zone, that other pending pods use too
    relaxed_preferences: int = 0  # how many preferences, in the order of `_rules`

    # Worked out for each attempt from the rules that relate it to other pods.
    topology_requirements: Term = ()
    existing_node_requirements: Term = ()  # for existing nodes only
    beside: tuple[PodShape, ...] = ()  # DaemonSets, one of which must run on its new node
    avoids: tuple[PodShape, ...] = ()  # and those that must not
    is_colocated: bool = False  # whether it can go only to a node where a pod that it is drawn to has gone

    @property
    def requests(self) -> Resources:
        return dict(self.shape.request_items + self.attachments)

    @property
    def without_topology(self) -> "PodGroup":
        return PodGroup(
            self.shape, self.matched_by, self.places, self.attachments, self.shared_volumes, self.relaxed_preferences
        )

    @property
    def affinities(self) -> tuple[tuple[PodTerm, ...], ...]:
        """Groups of terms. One pod must match a whole group: the scheduler treats all required terms as one."""
        return _rules(self.shape, self.relaxed_preferences).affinities

    @property
    def anti_affinities(self) -> tuple[PodTerm, ...]:
        return _rules(self.shape, self.relaxed_preferences).anti_affinities

    @property
    def preferred_terms(self) -> tuple[Term, ...]:
        return _rules(self.shape, self.relaxed_preferences).preferred_terms

    @property
    def spreads(self) -> tuple[Spread, ...]:
        return _rules(self.shape, self.relaxed_preferences).spreads

    @property
    def minds_soft_taints(self) -> bool:
        """PreferNoSchedule is the last preference to go."""
        return self.relaxed_preferences <= self.preferences

    @property
    def preferences(self) -> int:
        return _rules(self.shape, self.relaxed_preferences).preferences

    @property
    def has_rules(self) -> bool:
        rules = _rules(self.shape, self.relaxed_preferences)
        return bool(rules.affinities or rules.anti_affinities or rules.spreads)

    def is_target_of(self, group: Iterable[PodTerm]) -> bool:
        return all(term.selector in self.matched_by for term in group)

    def is_anti_affine_to(self, term: PodTerm) -> bool:
        """A preference that these pods have given up themselves no longer keeps them from those that still hold it."""
        return term.selector in self.matched_by and (
            term not in self.shape.anti_affinity or term in self.anti_affinities
        )

    def relax_one(self) -> "PodGroup":
        return replace(self.without_topology, relaxed_preferences=self.relaxed_preferences + 1)

    def relax_all(self) -> "PodGroup":
        return replace(self.without_topology, relaxed_preferences=self.preferences + 1)


class _Rules(NamedTuple):
    affinities: tuple[tuple[PodTerm, ...], ...]
    anti_affinities: tuple[PodTerm, ...]
    preferred_terms: tuple[Term, ...]
    spreads: tuple[Spread, ...]
    preferences: int  # kept or not


@lru_cache(maxsize=2**14)
def _rules(shape: PodShape, relaxed_preferences: int) -> _Rules:
    """Preferred pod affinity is given up first, then anti-affinity, node affinity and spread."""
    affinity = [term for term in shape.affinity if term.weight]
    anti = [term for term in shape.anti_affinity if term.weight]
    spreads = [each for each in shape.spreads if not each.required]
    from_anti = max(relaxed_preferences - len(affinity), 0)
    from_terms = max(from_anti - len(anti), 0)
    from_spreads = max(from_terms - len(shape.preferred_terms), 0)
    required = tuple(term for term in shape.affinity if not term.weight)
    return _Rules(
        (*([required] if required else []), *((term,) for term in affinity[relaxed_preferences:])),
        (*(term for term in shape.anti_affinity if not term.weight), *anti[from_anti:]),
        shape.preferred_terms[from_terms:],
        (*(each for each in shape.spreads if each.required), *spreads[from_spreads:]),
        len(affinity) + len(anti) + len(shape.preferred_terms) + len(spreads),
    )


PodsByGroup = dict[PodGroup, list[Pod]]


def group_pods(snapshot: Snapshot, pods: list[Pod], selectors: set[PodSelector]) -> PodsByGroup:
    """Labels tell pods apart only where a selector does. Within a group, higher priority comes first."""
    keys = sorted({each.key for selector in selectors for each in selector.labels or ()})
    matches: dict[tuple[str | None, ...], frozenset[PodSelector]] = {}
    groups: PodsByGroup = defaultdict(list)
    users = Counter(key for pod in pods if pod.volume_claims for key in pod.volume_keys)
    looking_in = cache(lambda name: [each for each in selectors if each.looks_in(name, snapshot.namespaces)])
    plain: dict[tuple[object, ...], list[Pod]] = {}
    for pod in sorted(pods, key=lambda pod: (-pod.priority, pod.namespace, len(pod.name), pod.name)):
        seen = (pod.namespace, *map(pod.labels.get, keys)) if keys else (pod.namespace,)
        if not pod.volume_claims and (alike := plain.get((pod.shape, seen))):
            alike.append(pod)
            continue
        if seen not in matches:
            matches[seen] = frozenset(
                s for s in looking_in(pod.namespace) if s.matches(pod.namespace, pod.labels, snapshot.namespaces)
            )
        pod_group = PodGroup(pod.shape, matches[seen])
        if pod.volume_claims:
            volumes = snapshot.storage.needs_of(pod)
            attachments = Counter(resource for resource, _ in volumes.attachments)
            zonal = (key for resource, key in volumes.attachments if resource == ATTACH_PREFIX + EBS_DRIVER)
            shared = tuple(key for key in zonal if users[key] > 1 and not snapshot.storage.claims[key].volume)
            pod_group = replace(
                pod_group, places=volumes.places, attachments=tuple(sorted(attachments.items())), shared_volumes=shared
            )
        else:
            plain[pod.shape, seen] = groups[pod_group]
        groups[pod_group].append(pod)
    return dict(groups)


def selectors_of(shape: PodShape, required_only: bool = False) -> Iterator[PodSelector]:
    yield from (
        term.selector for term in (*shape.affinity, *shape.anti_affinity) if not (required_only and term.weight)
    )
    yield from (each.selector for each in shape.spreads if each.required or not required_only)
