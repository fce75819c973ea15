"""Pod groups: pods that the scheduler treats as interchangeable, so that its work grows with groups, not pods."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import ATTACH_PREFIX, Resources
from joiner.model.k8s.requirements import Requirement, Term, Terms
from joiner.model.k8s.selector_index import SelectorIndex
from joiner.model.k8s.storage import EBS_DRIVER, Storage
from joiner.model.k8s.topology import PodAffinityTerm, PodSelector, TopologySpread
from joiner.model.snapshot import Snapshot

# Pod affinity terms that one and the same pod must match. kube-scheduler treats all of a pod's required terms so.
# A preferred term is an affinity by itself. The pods that match are the affinity's targets.
Affinity = tuple[PodAffinityTerm, ...]


class PodGroup(Struct, frozen=True, cache_hash=True):
    """A pod shape, with its volumes resolved and with the preferences that have not been relaxed.

    Until it is relaxed, a preference is treated as a requirement.
    """

    shape: PodShape
    matched_by: frozenset[PodSelector] = frozenset()  # the selectors of topology rules that select these pods
    volume_terms: tuple[Terms, ...] = ()  # the node affinity of the pods' volumes: a node must satisfy one term of each
    attachments: tuple[tuple[str, int], ...] = ()  # each attach-limit resource, and how many of it one pod takes
    shared_volumes: tuple[str, ...] = ()  # unbound EBS PersistentVolumeClaims that other pending pods use too
    relaxed_preferences: int = 0  # how many preferences have been given up, in the order of `_active_rules`
    volume_affinity: tuple[PodAffinityTerm, ...] = ()  # to the first user of each volume that attaches to one node

    # topology.py sets these in each attempt. A group with them is a subgroup of its `without_topology`.
    topology_requirements: Term = ()
    existing_node_requirements: Term = ()  # further requirements, which new nodes need not meet
    affine_daemon_sets: tuple[PodShape, ...] = ()  # a new node must run one of these DaemonSets
    anti_affine_daemon_sets: tuple[PodShape, ...] = ()  # a new node must run none of these
    is_colocated: bool = False  # whether the pods can only join their affinity's targets, so are placed after them

    @property
    def requests(self) -> Resources:
        """What one pod takes of a node, with its volume attachments."""
        return dict(self.shape.request_items + self.attachments)

    @property
    def without_topology(self) -> "PodGroup":
        """The group as it was before topology domains were assigned."""
        return PodGroup(
            self.shape,
            self.matched_by,
            self.volume_terms,
            self.attachments,
            self.shared_volumes,
            self.relaxed_preferences,
            self.volume_affinity,
        )

    @property
    def affinities(self) -> tuple[Affinity, ...]:
        own = _active_rules(self.shape, self.relaxed_preferences).affinities
        return (*own, *((term,) for term in self.volume_affinity)) if self.volume_affinity else own

    @property
    def hostname_affinities(self) -> list[Affinity]:
        """The affinities that ask for the same node as their target."""
        return [affinity for affinity in self.affinities if any(term.key == labels.HOSTNAME for term in affinity)]

    @property
    def anti_affinities(self) -> tuple[PodAffinityTerm, ...]:
        return _active_rules(self.shape, self.relaxed_preferences).anti_affinities

    @property
    def domain_anti_affinities(self) -> list[PodAffinityTerm]:
        """The anti-affinity terms over a zone, or over any other key but the hostname."""
        return [term for term in self.anti_affinities if term.key != labels.HOSTNAME]

    @property
    def preferred_terms(self) -> tuple[Term, ...]:
        """The terms of preferred node affinity, heaviest first."""
        return _active_rules(self.shape, self.relaxed_preferences).preferred_terms

    @property
    def spreads(self) -> tuple[TopologySpread, ...]:
        return _active_rules(self.shape, self.relaxed_preferences).spreads

    @property
    def preference_count(self) -> int:
        """How many preferences the shape has, relaxed or not."""
        return _active_rules(self.shape, self.relaxed_preferences).preference_count

    @property
    def avoids_soft_taints(self) -> bool:
        """Whether PreferNoSchedule taints still count. They are relaxed after all of the shape's preferences."""
        return self.relaxed_preferences <= self.preference_count

    @property
    def has_topology_rules(self) -> bool:
        """Whether any topology spread, pod affinity or anti-affinity applies."""
        rules = _active_rules(self.shape, self.relaxed_preferences)
        return bool(rules.affinities or rules.anti_affinities or rules.spreads or self.volume_affinity)

    def is_target_of(self, affinity: Affinity) -> bool:
        return all(term.selector in self.matched_by for term in affinity)

    def is_anti_affine_to(self, term: PodAffinityTerm) -> bool:
        """Whether the anti-affinity term keeps these pods away from the pods that have the term.

        A preference that these pods have relaxed themselves no longer keeps them from the pods that still have it.
        """
        if term.selector not in self.matched_by:
            return False
        is_relaxed = term in self.shape.anti_affinity and term not in self.anti_affinities
        return not is_relaxed

    def with_requirements(self, requirements: Iterable[Requirement]) -> "PodGroup":
        """Returns the group with further topology requirements."""
        return replace(self, topology_requirements=(*self.topology_requirements, *requirements))

    def relax_one(self) -> "PodGroup":
        """Returns the group without its next preference."""
        return replace(self.without_topology, relaxed_preferences=self.relaxed_preferences + 1)

    def ignoring_preferences(self) -> "PodGroup":
        """Returns the group without the pod's own preferences. It still avoids PreferNoSchedule taints."""
        return replace(self.without_topology, relaxed_preferences=self.preference_count)

    def relax_all(self) -> "PodGroup":
        """Returns the group without any preference, and without regard for PreferNoSchedule taints."""
        return replace(self.without_topology, relaxed_preferences=self.preference_count + 1)


PodsByGroup = dict[PodGroup, list[Pod]]


class _Rules(NamedTuple):
    affinities: tuple[Affinity, ...]
    anti_affinities: tuple[PodAffinityTerm, ...]
    preferred_terms: tuple[Term, ...]
    spreads: tuple[TopologySpread, ...]
    preference_count: int


@lru_cache(maxsize=2**14)
def _active_rules(shape: PodShape, relaxed_preferences: int) -> _Rules:
    """Returns the shape's required rules, and the preferences that are left after so many have been relaxed.

    Preferred pod affinity is relaxed first, then anti-affinity, then node affinity, and then topology spread.
    """
    preferred_affinity = [term for term in shape.affinity if term.weight]
    preferred_anti_affinity = [term for term in shape.anti_affinity if term.weight]
    preferred_spreads = [spread for spread in shape.spreads if not spread.required]
    relaxed_anti_affinity = max(relaxed_preferences - len(preferred_affinity), 0)
    relaxed_node_affinity = max(relaxed_anti_affinity - len(preferred_anti_affinity), 0)
    relaxed_spreads = max(relaxed_node_affinity - len(shape.preferred_node_affinity), 0)

    required_affinity = tuple(term for term in shape.affinity if not term.weight)
    required_anti_affinity = [term for term in shape.anti_affinity if not term.weight]
    required_spreads = [spread for spread in shape.spreads if spread.required]
    affinities = [required_affinity] if required_affinity else []
    affinities += [(term,) for term in preferred_affinity[relaxed_preferences:]]
    preferences = (preferred_affinity, preferred_anti_affinity, shape.preferred_node_affinity, preferred_spreads)
    return _Rules(
        affinities=tuple(affinities),
        anti_affinities=(*required_anti_affinity, *preferred_anti_affinity[relaxed_anti_affinity:]),
        preferred_terms=shape.preferred_node_affinity[relaxed_node_affinity:],
        spreads=(*required_spreads, *preferred_spreads[relaxed_spreads:]),
        preference_count=sum(map(len, preferences)),
    )


def group_pods(snapshot: Snapshot, pods: list[Pod], selectors: set[PodSelector]) -> PodsByGroup:
    """Returns the pods by group, each group's highest priority first.

    Labels tell pods apart only where one of the `selectors` does.
    """
    index = SelectorIndex(selectors, snapshot.namespaces)
    label_keys = sorted({requirement.key for selector in selectors for requirement in selector.labels or ()})
    volume_users = Counter(key for pod in pods if pod.volume_claims for key in pod.volume_keys)

    # The loop runs for every pod, so its answers are cached. A pod's identity is all that a selector can see of it.
    selectors_by_identity: dict[tuple[str | None, ...], frozenset[PodSelector]] = {}
    members_without_volumes: dict[tuple[PodShape, tuple[str | None, ...]], list[Pod]] = {}

    groups: PodsByGroup = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: (-pod.priority, pod.namespace, len(pod.name), pod.name)):
        identity = (pod.namespace, *map(pod.labels.get, label_keys)) if label_keys else (pod.namespace,)
        if not pod.volume_claims and (members := members_without_volumes.get((pod.shape, identity))):
            members.append(pod)
            continue
        if identity not in selectors_by_identity:
            selectors_by_identity[identity] = frozenset(index.matching(pod.namespace, pod.labels))
        group = PodGroup(pod.shape, selectors_by_identity[identity])
        if pod.volume_claims:
            group = _with_volumes(group, pod, snapshot.storage, volume_users)
        else:
            members_without_volumes[pod.shape, identity] = groups[group]
        groups[group].append(pod)
    return dict(groups)


def _with_volumes(group: PodGroup, pod: Pod, storage: Storage, volume_users: Counter[str]) -> PodGroup:
    """Returns the group with what the pod's volumes need. `volume_users` counts pods by PersistentVolumeClaim."""
    needs = storage.requirements_of(pod)
    attachments = Counter(resource for resource, _ in needs.attachments)
    zonal_claims = (key for resource, key in needs.attachments if resource == ATTACH_PREFIX + EBS_DRIVER)
    shared = tuple(key for key in zonal_claims if volume_users[key] > 1 and not storage.claims[key].volume)
    return replace(
        group, volume_terms=needs.node_affinities, attachments=tuple(sorted(attachments.items())), shared_volumes=shared
    )


def merge_groups(parts: Iterable[tuple[PodGroup, list[Pod]]]) -> PodsByGroup:
    """Joins the pods of equal groups, and leaves out the groups that have no pod."""
    groups: PodsByGroup = defaultdict(list)
    for group, pods in parts:
        if pods:
            groups[group] += pods
    return dict(groups)


def selectors_of(shape: PodShape, required_only: bool = False) -> Iterator[PodSelector]:
    """Yields the pod selectors of the shape's pod affinity, anti-affinity and topology spread."""
    for term in (*shape.affinity, *shape.anti_affinity):
        if not (required_only and term.weight):
            yield term.selector
    for spread in shape.spreads:
        if spread.required or not required_only:
            yield spread.selector
