"""Plays a plan's bindings through, pod by pod, under the scheduler's rules for spread and pod affinity.

A pod passes only if it would whichever offering EC2 picks for each new node.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.requirements import ANYWHERE
from joiner.model.k8s.topology import PodSelector, PodTerm, Spread
from joiner.model.plan import Plan
from joiner.model.scenario import Scenario
from joiner.model.snapshot import Snapshot
from joiner.planning.simulation.node_labels import PossibleLabels, SimulatedNode

Refusal = tuple[Pod, Spread | PodTerm]
_Residents = tuple[SimulatedNode, tuple[Pod, ...], bool]
_Counts = Callable[[SimulatedNode], set[bool]]


class Outcome(NamedTuple):
    order: list[Pod]  # in which pods were bound; empty where no pod has a rule
    refused: list[Refusal]  # the pods that never were, with the rule that keeps each off its node


def have_rules(snapshot: Snapshot, planned: set[PodShape]) -> bool:
    """Whether where one of these pods may go depends on where other pods are."""
    return any(s.affinity or s.spreads for s in planned) or any(s.anti_affinity for s in planned and snapshot.shapes)


def check_topology(scenario: Scenario, plan: Plan) -> Outcome:
    planned = {pod.shape for pods in (*(n.pods for n in plan.launch), *(p.pods for p in plan.place)) for pod in pods}
    if not have_rules(scenario.snapshot, planned):
        return Outcome([], [])
    residents, arrivals = _layout(scenario, plan)
    cluster = Bindings(scenario.snapshot, {site for site, _, _ in residents} | {site for site, _ in arrivals}, planned)
    for site, pods, is_certain in residents:
        cluster.settle(site, pods, is_certain)
    position = {pod.key: index for index, pod in enumerate(plan.order)}
    arrivals.sort(key=lambda each: position.get(each[1].key, len(position)))
    ordered = sum(pod.key in position for _, pod in arrivals)
    bound, waiting = cluster.bind_all(arrivals[:ordered])
    later, waiting = cluster.bind_all(waiting + arrivals[ordered:])
    return Outcome(bound + later, [(pod, next(cluster.broken_rules(pod, site))) for site, pod in waiting])


def _layout(scenario: Scenario, plan: Plan) -> tuple[list[_Residents], list[tuple[SimulatedNode, Pod]]]:
    """The pods that are there before the plan's bind, with whether each is sure to be; and the plan's own."""
    residents: list[_Residents] = []
    arrivals: list[tuple[SimulatedNode, Pod]] = []
    snapshot = scenario.snapshot
    placements, forms = {each.node: each for each in plan.place}, PossibleLabels(snapshot)
    for state_node in scenario.state_nodes:
        site, placement = (
            SimulatedNode(state_node.name, [state_node.labels], state_node.taints),
            placements.get(state_node.name),
        )
        pods, held = (placement.pods, placement.held) if placement else ((), 0)
        residents.append((site, state_node.pods + pods[:held], True))
        arrivals += [(site, pod) for pod in pods[held:]]
    for index, node in enumerate(plan.launch):
        taints = snapshot.node_templates[node.pool].pool.taints
        site = SimulatedNode(f"(new node {index})", forms.all_of(node), taints, is_new=True)
        arrivals += [(site, pod) for pod in node.pods]
        for each in snapshot.daemon_sets:
            runs = {each.runs_on(form, taints) for form in (site.forms if each.shape.terms != ANYWHERE else [{}])}
            residents += [(site, (each.pod,), all(runs))] if any(runs) else []
    return residents, arrivals


class _Domains:
    """The domains of one key that each site could be in. Many rules share one."""

    def __init__(self, key: str, sites: Iterable[SimulatedNode], counts_on: _Counts | None) -> None:
        self.of: dict[SimulatedNode, tuple[set[str], bool]] = {}  # and whether the site is sure to count in just one
        for site in sites:
            counts, values = counts_on(site) if counts_on else {True}, site.values(key)
            named = {value for value in values if value is not None and True in counts}
            self.of[site] = named, len(values) == len(named) == 1 and False not in counts
        self.possible = set[str]().union(*(named for named, _ in self.of.values()))
        self.certain = set[str]().union(*(named for named, is_sure in self.of.values() if is_sure))


class _Tally:
    """Pods per domain: the most that there can be, and the least."""

    def __init__(self, domains: _Domains) -> None:
        self._domains = domains
        self.most, self.least, self.sites = Counter[str](), Counter[str](), set[SimulatedNode]()

    def add(self, site: SimulatedNode, is_certain: bool) -> None:
        named, is_sure = self._domains.of[site]
        for domain in named:
            self.most[domain] += 1
            if is_certain and is_sure:
                self.least[domain] += 1
        if is_certain:
            self.sites.add(site)

    def domains(self, site: SimulatedNode) -> set[str]:
        return self._domains.of[site][0]

    def floor(self, min_domains: int) -> int:
        is_level = len(self._domains.certain) >= min_domains and len(self.least) == len(self._domains.possible)
        return min(self.least.values(), default=0) if is_level else 0


# The tallies that count a pod, the anti-affinity terms that select it, and its labels, whose id must stay theirs.
_Matches = tuple[dict[Hashable, _Tally], list[PodTerm], dict[str, str]]


class Bindings:
    """The pods bound so far, as the rules of the `planned` shapes see them."""

    def __init__(self, snapshot: Snapshot, sites: set[SimulatedNode], planned: set[PodShape]) -> None:
        self._namespaces, self._sites = snapshot.namespaces, sites
        self._domains: dict[Hashable, _Domains] = {}
        self._tallies: dict[Hashable, tuple[list[PodSelector], _Tally]] = {}
        for shape in planned:
            for term in _required(shape.anti_affinity):
                self._tallies[term] = [term.selector], self._tally(term.key)
            for term in (group := _required(shape.affinity)):
                self._tallies[group, term.key] = [each.selector for each in group], self._tally(term.key)
            for spread in (each for each in shape.spreads if each.required):
                view = _view(shape, spread)
                self._tallies[spread, view] = (
                    [spread.selector],
                    self._tally(spread.key, view, _counted_by(shape, spread)),
                )
        self._owners = {
            term: self._tally(term.key) for shape in snapshot.shapes for term in _required(shape.anti_affinity)
        }
        self._matches: dict[Hashable, _Matches] = {}
        self._by_namespace: dict[str, list[Hashable]] = {}

    def settle(self, site: SimulatedNode, pods: Iterable[Pod], is_certain: bool = True) -> None:
        """For the pods that are there already, most of which no rule is about."""
        for pod in pods:
            matches = self._matches.get((pod.namespace, id(pod.labels))) or self._matching(pod)
            if matches[0] or pod.shape.anti_affinity:
                self.bind(pod, site, is_certain, is_terminating=pod.deleted_by is not None and pod.node == site.name)

    def bind(self, pod: Pod, site: SimulatedNode, is_certain: bool = True, is_terminating: bool = False) -> None:
        for name, tally in self._matching(pod)[0].items():
            if not (is_terminating and _is_spread_key(name)):
                tally.add(site, is_certain)
        for term in pod.shape.anti_affinity:
            if not term.weight:
                self._owners[term].add(site, is_certain)

    def bind_all(self, waiting: list[tuple[SimulatedNode, Pod]]) -> tuple[list[Pod], list[tuple[SimulatedNode, Pod]]]:
        """As the scheduler does, it tries a refused pod again once others have bound. Returns those left too."""
        bound: list[Pod] = []
        while True:
            refused = []
            for site, pod in waiting:
                if next(self.broken_rules(pod, site), None):
                    refused.append((site, pod))
                else:
                    self.bind(pod, site)
                    bound.append(pod)
            if len(refused) == len(waiting):
                return bound, refused
            waiting = refused

    def broken_rules(self, pod: Pod, site: SimulatedNode) -> Iterator[Spread | PodTerm]:
        shape, (own, repelled_by, _) = pod.shape, self._matching(pod)
        repelling = [(term, self._tallies[term][1]) for term in _required(shape.anti_affinity)]
        for term, tally in (*repelling, *((term, self._owners[term]) for term in repelled_by)):
            if any(tally.most[domain] for domain in tally.domains(site)):
                yield term
        group = _required(shape.affinity)
        tallies = [(term, self._tallies[group, term.key][1]) for term in group]
        is_first = all((group, term.key) in own and not tally.most for term, tally in tallies)
        for term, tally in tallies:
            is_beside = site in tally.sites or all(tally.least[domain] for domain in tally.domains(site))
            if None in site.values(term.key) or not (is_first or is_beside):
                yield term
        for spread in (each for each in shape.spreads if each.required):
            tally = self._tallies[name := (spread, _view(shape, spread))][1]
            highest = max((tally.most[domain] for domain in tally.domains(site)), default=0)
            if (
                None in site.values(spread.key)
                or highest + (name in own) - tally.floor(spread.min_domains) > spread.max_skew
            ):
                yield spread

    def _tally(self, key: str, view: Hashable = None, counts_on: _Counts | None = None) -> _Tally:
        if (key, view) not in self._domains:
            self._domains[key, view] = _Domains(key, self._sites, counts_on)
        return _Tally(self._domains[key, view])

    def _matching(self, pod: Pod) -> _Matches:
        """Replicas mostly share one dict of labels, so its identity is tried before its content."""
        namespace, own = pod.namespace, pod.labels
        if found := self._matches.get((namespace, id(own))):
            return found
        if (alike := (namespace, *own.items())) not in self._matches:
            if namespace not in self._by_namespace:
                names = (
                    name for name, (each, _) in self._tallies.items() if each[0].looks_in(namespace, self._namespaces)
                )
                self._by_namespace[namespace] = list(names)

            def selects(*selectors: PodSelector) -> bool:
                return all(each.matches(namespace, own, self._namespaces) for each in selectors)

            counting = {
                name: self._tallies[name][1]
                for name in self._by_namespace[namespace]
                if selects(*self._tallies[name][0])
            }
            self._matches[alike] = counting, [term for term in self._owners if selects(term.selector)], own
        found = self._matches[namespace, id(own)] = *self._matches[alike][:2], own
        return found


def _required(terms: tuple[PodTerm, ...]) -> tuple[PodTerm, ...]:
    return tuple(term for term in terms if not term.weight)


def _view(shape: PodShape, spread: Spread) -> Hashable:
    """All that decides which sites a spread looks at."""
    keys = tuple(each.key for each in shape.spreads if each.required)
    return keys, shape.terms if spread.honors_affinity else None, shape.tolerations if spread.honors_taints else None


def _is_spread_key(name: Hashable) -> bool:
    return isinstance(name, tuple) and isinstance(name[0], Spread)


def _counted_by(shape: PodShape, spread: Spread) -> _Counts:
    """Whether the spread looks at a site, in each of its forms."""
    keys = [each.key for each in shape.spreads if each.required]

    def counts(site: SimulatedNode) -> set[bool]:
        if spread.honors_taints and not shape.tolerates(site.taints):
            return {False}
        is_selective = spread.honors_affinity and shape.terms != ANYWHERE
        if not is_selective and not any(None in site.values(key) for key in keys):
            return {True}
        return {all(key in form for key in keys) and (not is_selective or shape.selects(form)) for form in site.forms}

    return counts
