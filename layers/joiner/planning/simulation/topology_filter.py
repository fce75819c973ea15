"""kube-scheduler's PodTopologySpread and InterPodAffinity filters, for nodes whose labels may not be known yet.

A new node could end up in any domain, such as a zone, that one of its offerings is in. So each rule counts two
numbers of pods for each domain, the most that it can have and the fewest, and is judged by the worse of the two.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.requirements import ANYWHERE
from joiner.model.k8s.selector_index import SelectorIndex
from joiner.model.k8s.topology import PodAffinityTerm, PodSelector, TopologySpread
from joiner.model.snapshot import Snapshot
from joiner.planning.simulation.node_labels import SimulatedNode

# Whether a spread counts a node. Both answers are returned where that depends on the offering.
_NodeFilter = Callable[[SimulatedNode], set[bool]]


def has_topology_rules(snapshot: Snapshot, planned: set[PodShape]) -> bool:
    """Whether the nodes open to pods of these shapes depend on where other pods run."""
    if not planned:
        return False
    has_own_rule = any(shape.affinity or shape.spreads for shape in planned)
    return has_own_rule or any(shape.anti_affinity for shape in snapshot.shapes)


class _Domains:
    """The domains of one topology key that each node could be in. Many rules share one instance."""

    def __init__(self, key: str, nodes: Iterable[SimulatedNode], node_filter: _NodeFilter | None) -> None:
        self.of_node: dict[SimulatedNode, set[str]] = {}
        self.certain_nodes: set[SimulatedNode] = set()  # those that are sure to count, and in just one domain
        for node in nodes:
            is_counted = node_filter(node) if node_filter else {True}
            values = node.values(key)
            domains = {value for value in values if value is not None} if True in is_counted else set()
            self.of_node[node] = domains
            if len(values) == 1 and domains and False not in is_counted:
                self.certain_nodes.add(node)
        self.possible = set[str]().union(*self.of_node.values())
        self.certain = set[str]().union(*(self.of_node[node] for node in self.certain_nodes))


class _PodCounts:
    """How many pods that match all of `selectors` each domain has: the most that it can have, and the fewest."""

    def __init__(self, selectors: list[PodSelector], domains: _Domains, counts_terminating: bool = True) -> None:
        self.selectors = selectors
        self.counts_terminating = counts_terminating
        self._domains = domains
        self.most = Counter[str]()
        self.fewest = Counter[str]()
        self.nodes: set[SimulatedNode] = set()  # those that are sure to run a matching pod

    def add(self, node: SimulatedNode, is_certain: bool) -> None:
        is_sure_of_domain = is_certain and node in self._domains.certain_nodes
        for domain in self._domains.of_node[node]:
            self.most[domain] += 1
            if is_sure_of_domain:
                self.fewest[domain] += 1
        if is_certain:
            self.nodes.add(node)

    def domains_of(self, node: SimulatedNode) -> set[str]:
        return self._domains.of_node[node]

    def may_be_near(self, node: SimulatedNode) -> bool:
        """Whether the node's domain could have a matching pod."""
        return any(self.most[domain] for domain in self.domains_of(node))

    def must_be_near(self, node: SimulatedNode) -> bool:
        """Whether the node's domain is sure to have a matching pod."""
        return node in self.nodes or all(self.fewest[domain] for domain in self.domains_of(node))

    def global_minimum(self, min_domains: int) -> int:
        """Returns the count that a spread's skew is measured from. With too few domains, or an empty one, it is 0."""
        has_enough_domains = len(self._domains.certain) >= min_domains
        every_domain_has_pods = len(self.fewest) == len(self._domains.possible)
        return min(self.fewest.values(), default=0) if has_enough_domains and every_domain_has_pods else 0


class _Matches(NamedTuple):
    """The rules that select pods of one namespace and one set of labels."""

    counted_in: list[_PodCounts]
    anti_affinity_terms: list[PodAffinityTerm]  # the required terms, of any pod in the cluster, that select these pods
    labels: dict[str, str]  # kept, so that no other dict can be given this one's id


class TopologyFilter:
    """The pods bound so far, as the required rules of the `planned` shapes count them."""

    def __init__(self, snapshot: Snapshot, nodes: set[SimulatedNode], planned: set[PodShape]) -> None:
        self._nodes = nodes
        self._domains: dict[Hashable, _Domains] = {}
        self._matches: dict[Hashable, _Matches] = {}

        # The pods that each rule selects, by the rule and whatever else decides what it counts.
        self._counts: dict[Hashable, _PodCounts] = {}
        self._spreads_of: dict[PodShape, list[tuple[TopologySpread, _PodCounts]]] = defaultdict(list)
        for shape in planned:
            for term in _required(shape.anti_affinity):
                self._counts[term] = _PodCounts([term.selector], self._domains_of(term.key))
            affinity = _required(shape.affinity)
            for term in affinity:  # one pod has to match all the terms
                selectors = [other.selector for other in affinity]
                self._counts[affinity, term.key] = _PodCounts(selectors, self._domains_of(term.key))
            for spread in _required_spreads(shape):
                policy = _inclusion_policy(shape, spread)
                if (spread, policy) not in self._counts:
                    domains = self._domains_of(spread.key, policy, _node_filter(shape, spread))
                    self._counts[spread, policy] = _PodCounts([spread.selector], domains, counts_terminating=False)
                self._spreads_of[shape].append((spread, self._counts[spread, policy]))

        # Anti-affinity is symmetric, so the pods that have each term are counted too.
        self._owners_of_term = {
            term: _PodCounts([], self._domains_of(term.key))
            for shape in snapshot.shapes
            for term in _required(shape.anti_affinity)
        }

        # The rules by selector, so that a pod is matched against only those that could select it.
        self._counts_by_selector: dict[PodSelector, list[_PodCounts]] = defaultdict(list)
        for counts in self._counts.values():
            self._counts_by_selector[counts.selectors[0]].append(counts)
        self._terms_by_selector: dict[PodSelector, list[PodAffinityTerm]] = defaultdict(list)
        for term in self._owners_of_term:
            self._terms_by_selector[term.selector].append(term)
        selectors = [selector for counts in self._counts.values() for selector in counts.selectors]
        self._selectors = SelectorIndex([*selectors, *self._terms_by_selector], snapshot.namespaces)

    def add_running_pods(self, node: SimulatedNode, pods: Iterable[Pod], is_certain: bool = True) -> None:
        """Counts the pods that are on a node already. No rule concerns most of them, so those are skipped quickly."""
        for pod in pods:
            matches = self._matches.get((pod.namespace, id(pod.labels))) or self._matches_of(pod)
            if matches.counted_in or pod.shape.anti_affinity:
                self.bind(
                    pod, node, is_certain, is_terminating=pod.deletion_timestamp is not None and pod.node == node.name
                )

    def bind(self, pod: Pod, node: SimulatedNode, is_certain: bool = True, is_terminating: bool = False) -> None:
        """Counts the pod as running on the node."""
        for counts in self._matches_of(pod).counted_in:
            if counts.counts_terminating or not is_terminating:
                counts.add(node, is_certain)
        for term in pod.shape.anti_affinity:
            if not term.weight:
                self._owners_of_term[term].add(node, is_certain)

    def constrains(self, pod: Pod) -> bool:
        """Whether any rule could keep the pod off a node: one of its own, or another pod's anti-affinity."""
        shape = pod.shape
        has_own_rule = self._spreads_of[shape] or _required(shape.affinity) or _required(shape.anti_affinity)
        return bool(has_own_rule or self._matches_of(pod).anti_affinity_terms)

    def first_broken_rule(self, pod: Pod, node: SimulatedNode) -> TopologySpread | PodAffinityTerm | None:
        """Returns a required rule that could keep the pod off the node, or None if the pod is sure to pass."""
        matches = self._matches_of(pod)
        return (
            self._broken_anti_affinity(pod.shape, matches, node)
            or self._broken_affinity(pod.shape, matches, node)
            or self._broken_spread(pod.shape, matches, node)
        )

    def _broken_anti_affinity(self, shape: PodShape, matches: _Matches, node: SimulatedNode) -> PodAffinityTerm | None:
        for term in shape.anti_affinity:
            if not term.weight and self._counts[term].may_be_near(node):
                return term
        for term in matches.anti_affinity_terms:
            if self._owners_of_term[term].may_be_near(node):
                return term
        return None

    def _broken_affinity(self, shape: PodShape, matches: _Matches, node: SimulatedNode) -> PodAffinityTerm | None:
        if not shape.affinity:
            return None
        terms = _required(shape.affinity)
        counts_by_term = {term: self._counts[terms, term.key] for term in terms}
        # The first pod of a group that is affine to itself may go anywhere.
        is_first = all(counts in matches.counted_in and not counts.most for counts in counts_by_term.values())
        for term, counts in counts_by_term.items():
            if None in node.values(term.key) or not (is_first or counts.must_be_near(node)):
                return term
        return None

    def _broken_spread(self, shape: PodShape, matches: _Matches, node: SimulatedNode) -> TopologySpread | None:
        for spread, counts in self._spreads_of[shape]:
            if None in node.values(spread.key):
                return spread
            pods_in_domain = max((counts.most[domain] for domain in counts.domains_of(node)), default=0)
            if counts in matches.counted_in:
                pods_in_domain += 1
            if pods_in_domain - counts.global_minimum(spread.min_domains) > spread.max_skew:
                return spread
        return None

    def _domains_of(self, key: str, policy: Hashable = None, node_filter: _NodeFilter | None = None) -> _Domains:
        if (key, policy) not in self._domains:
            self._domains[key, policy] = _Domains(key, self._nodes, node_filter)
        return self._domains[key, policy]

    def _matches_of(self, pod: Pod) -> _Matches:
        """Returns the rules that select the pod. Replicas mostly share one dict of labels, so its id is tried first."""
        by_identity = (pod.namespace, id(pod.labels))
        if matches := self._matches.get(by_identity):
            return matches
        by_content = (pod.namespace, *pod.labels.items())
        if by_content not in self._matches:
            self._matches[by_content] = self._match(pod)
        matches = self._matches[by_identity] = self._matches[by_content]._replace(labels=pod.labels)
        return matches

    def _match(self, pod: Pod) -> _Matches:
        selectors = self._selectors.matching(pod.namespace, pod.labels)
        selecting = set(selectors)
        matches = _Matches([], [], pod.labels)
        for selector in selectors:
            candidates = self._counts_by_selector[selector]
            matches.counted_in.extend(counts for counts in candidates if selecting.issuperset(counts.selectors))
            matches.anti_affinity_terms.extend(self._terms_by_selector[selector])
        return matches


def _required(terms: tuple[PodAffinityTerm, ...]) -> tuple[PodAffinityTerm, ...]:
    return tuple(term for term in terms if not term.weight)


def _required_spreads(shape: PodShape) -> Iterator[TopologySpread]:
    return (spread for spread in shape.spreads if spread.required)


def _inclusion_policy(shape: PodShape, spread: TopologySpread) -> Hashable:
    """Returns everything that decides which nodes the spread counts. Shapes that agree in it share their counts."""
    keys = tuple(other.key for other in _required_spreads(shape))
    node_affinity = shape.node_affinity if spread.honors_affinity else None
    tolerations = shape.tolerations if spread.honors_taints else None
    return keys, node_affinity, tolerations


def _node_filter(shape: PodShape, spread: TopologySpread) -> _NodeFilter:
    """Returns the spread's nodeAffinityPolicy and nodeTaintsPolicy as a filter. A node needs every spread key too."""
    keys = [other.key for other in _required_spreads(shape)]
    checks_affinity = spread.honors_affinity and shape.node_affinity != ANYWHERE

    def is_counted(node: SimulatedNode) -> set[bool]:
        if spread.honors_taints and not shape.tolerates(node.taints):
            return {False}
        if not checks_affinity and not any(None in node.values(key) for key in keys):
            return {True}
        return {
            all(key in node_labels for key in keys) and (not checks_affinity or shape.selects(node_labels))
            for node_labels in node.possible_labels
        }

    return is_counted
