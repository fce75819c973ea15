"""Plays a plan's bindings through, pod by pod, under the scheduler's rules for spread and pod affinity.

A pod passes only if it would whichever offering EC2 picks for each new node.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from joiner.model.plan import Plan
from joiner.model.pods import Pod, Shape
from joiner.model.requirements import ANYWHERE
from joiner.model.scene import Scene
from joiner.model.snapshot import Snapshot
from joiner.model.topology import PodSelector, PodTerm, Spread
from joiner.planning.checking.sites import Forms, Site

Refusal = tuple[Pod, Spread | PodTerm]
_Counts = Callable[[Site], set[bool]]


class Outcome(NamedTuple):
    order: list[Pod]  # in which pods were bound; empty where no pod has a rule
    refused: list[Refusal]  # the pods that never were, with the rule that keeps each off its node


def have_rules(snapshot: Snapshot, planned: set[Shape]) -> bool:
    """Whether where one of these pods may go depends on where other pods are."""
    return any(s.affinity or s.spreads for s in planned) or any(s.anti_affinity for s in planned and snapshot.shapes)


def play(scene: Scene, plan: Plan) -> Outcome:
    planned = {pod.shape for pods in (*(n.pods for n in plan.launch), *(p.pods for p in plan.place)) for pod in pods}
    if not have_rules(scene.snapshot, planned):
        return Outcome([], [])
    residents, arrivals = _layout(scene, plan)
    cluster = Bindings(scene.snapshot, {site for site, _, _ in residents} | {site for site, _ in arrivals}, planned)
    for site, pod, is_certain in residents:
        if pod:
            cluster.bind(pod, site, is_certain, is_terminating=pod.deleted_by is not None and pod.node == site.name)
    position = {pod.key: index for index, pod in enumerate(plan.order)}
    arrivals.sort(key=lambda each: position.get(each[1].key, len(position)))
    ordered = sum(pod.key in position for _, pod in arrivals)
    bound, waiting = cluster.bind_all(arrivals[:ordered])
    later, waiting = cluster.bind_all(waiting + arrivals[ordered:])
    return Outcome(bound + later, [(pod, next(cluster.broken_rules(pod, site))) for site, pod in waiting])


def _layout(scene: Scene, plan: Plan) -> tuple[list[tuple[Site, Pod | None, bool]], list[tuple[Site, Pod]]]:
    """The pods that are there before the plan's bind, with whether each is sure to be; and the plan's own."""
    residents: list[tuple[Site, Pod | None, bool]] = []
    arrivals: list[tuple[Site, Pod]] = []
    snapshot = scene.snapshot
    placements, forms = {each.node: each for each in plan.place}, Forms(snapshot)
    for host in scene.hosts:
        site, placement = Site(host.name, [host.labels], host.taints), placements.get(host.name)
        pods, held = (placement.pods, placement.held) if placement else ((), 0)
        residents += [(site, pod, True) for pod in (None, *host.pods, *pods[:held])]
        arrivals += [(site, pod) for pod in pods[held:]]
    for index, node in enumerate(plan.launch):
        taints = snapshot.blueprints[node.pool].pool.taints
        site = Site(f"(new node {index})", [forms.of(node, each) for each in node.offerings], taints, is_new=True)
        arrivals += [(site, pod) for pod in node.pods]
        for each in snapshot.daemon_sets:
            runs = {each.runs_on(form, taints) for form in (site.forms if each.shape.terms != ANYWHERE else [{}])}
            residents += [(site, each.pod, all(runs))] if any(runs) else []
    return residents, arrivals


class _Tally:
    """Pods per domain: the most that there can be, and the least."""

    def __init__(self, key: str, sites: Iterable[Site], counts_on: _Counts | None = None) -> None:
        self._domains: dict[Site, tuple[set[str], bool]] = {}  # and whether the site is sure to count in just one
        for site in sites:
            counts, values = counts_on(site) if counts_on else {True}, site.values(key)
            named = {value for value in values if value is not None and True in counts}
            self._domains[site] = named, len(values) == len(named) == 1 and False not in counts
        self.most, self.least, self.sites = Counter[str](), Counter[str](), set[Site]()
        self.possible = set[str]().union(*(named for named, _ in self._domains.values()))
        self.certain = set[str]().union(*(named for named, is_sure in self._domains.values() if is_sure))

    def add(self, site: Site, is_certain: bool) -> None:
        named, is_sure = self._domains[site]
        self.most.update(named)
        if is_certain:
            self.sites.add(site)
            self.least.update(named if is_sure else ())

    def domains(self, site: Site) -> set[str]:
        return self._domains[site][0]

    def floor(self, min_domains: int) -> int:
        is_level = len(self.certain) >= min_domains and len(self.least) == len(self.possible)
        return min(self.least.values(), default=0) if is_level else 0


class Bindings:
    """The pods bound so far, as the rules of the `planned` shapes see them."""

    def __init__(self, snapshot: Snapshot, sites: set[Site], planned: set[Shape]) -> None:
        self._namespaces = snapshot.namespaces
        self._sites = sites
        self._tallies: dict[Hashable, tuple[list[PodSelector], _Tally]] = {}
        for shape in planned:
            for term in _required(shape.anti_affinity):
                self._open(term, term.key, [term.selector])
            for term in (group := _required(shape.affinity)):
                self._open((group, term.key), term.key, [each.selector for each in group])
            for spread in (each for each in shape.spreads if each.required):
                self._open(_spread_key(shape, spread), spread.key, [spread.selector], _counted_by(shape, spread))
        self._owners = {
            term: _Tally(term.key, sites) for shape in snapshot.shapes for term in _required(shape.anti_affinity)
        }
        self._matches: dict[Hashable, tuple[list[tuple[Hashable, _Tally]], list[PodTerm]]] = {}

    def bind(self, pod: Pod, site: Site, is_certain: bool = True, is_terminating: bool = False) -> None:
        for name, tally in self._matching(pod)[0]:
            if not (is_terminating and _is_spread_key(name)):
                tally.add(site, is_certain)
        for term in _required(pod.shape.anti_affinity):
            self._owners[term].add(site, is_certain)

    def bind_all(self, waiting: list[tuple[Site, Pod]]) -> tuple[list[Pod], list[tuple[Site, Pod]]]:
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

    def broken_rules(self, pod: Pod, site: Site) -> Iterator[Spread | PodTerm]:
        shape, (matched, repelled_by) = pod.shape, self._matching(pod)
        own = {name for name, _ in matched}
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
            tally = self._tallies[name := _spread_key(shape, spread)][1]
            highest = max((tally.most[domain] for domain in tally.domains(site)), default=0)
            if (
                None in site.values(spread.key)
                or highest + (name in own) - tally.floor(spread.min_domains) > spread.max_skew
            ):
                yield spread

    def _open(self, name: Hashable, key: str, selectors: list[PodSelector], counts_on: _Counts | None = None) -> None:
        if name not in self._tallies:
            self._tallies[name] = selectors, _Tally(key, self._sites, counts_on)

    def _matching(self, pod: Pod) -> tuple[list[tuple[Hashable, _Tally]], list[PodTerm]]:
        """The tallies that count the pod, and the anti-affinity terms that select it."""
        if (alike := (pod.namespace, *pod.labels.items())) not in self._matches:

            def selects(*selectors: PodSelector) -> bool:
                return all(each.matches(pod.namespace, pod.labels, self._namespaces) for each in selectors)

            counting = [(name, tally) for name, (selectors, tally) in self._tallies.items() if selects(*selectors)]
            self._matches[alike] = counting, [term for term in self._owners if selects(term.selector)]
        return self._matches[alike]


def _required(terms: tuple[PodTerm, ...]) -> tuple[PodTerm, ...]:
    return tuple(term for term in terms if not term.weight)


def _spread_key(shape: Shape, spread: Spread) -> Hashable:
    keys = tuple(each.key for each in shape.spreads if each.required)
    return spread, keys, shape.terms, shape.tolerations if spread.honors_taints else ()


def _is_spread_key(name: Hashable) -> bool:
    return isinstance(name, tuple) and isinstance(name[0], Spread)


def _counted_by(shape: Shape, spread: Spread) -> _Counts:
    """Whether the spread looks at a site, in each of its forms."""
    keys = [each.key for each in shape.spreads if each.required]

    def counts(site: Site) -> set[bool]:
        if spread.honors_taints and not shape.tolerates(site.taints):
            return {False}
        is_selective = spread.honors_affinity and shape.terms != ANYWHERE
        if not is_selective and not any(None in site.values(key) for key in keys):
            return {True}
        return {all(key in form for key in keys) and (not is_selective or shape.selects(form)) for form in site.forms}

    return counts
