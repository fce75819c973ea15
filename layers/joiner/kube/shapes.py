"""A pod's spec as a shape: what it asks of a node, computed as the scheduler computes it."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from msgspec.structs import replace

from joiner.kube import wire
from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.quantities import HOST_PORT_PREFIX, PODS, WHOLE_PORT, Resources, add, from_thousandths
from joiner.model.k8s.requirements import Requirement, Term, Terms, equal_to
from joiner.model.k8s.taints import Toleration
from joiner.model.k8s.topology import PodSelector, PodTerm, Spread


def shape(pod: wire.Pod, namespace: str, implied: tuple[Toleration, ...] = ()) -> PodShape:
    spec, own, affinity = pod.spec, pod.metadata.labels, pod.spec.affinity
    needs = _requests(spec) | _host_ports(spec) | {PODS: 1}
    tolerations = {Toleration(each.key, each.operator or "Equal", each.value, each.effect) for each in spec.tolerations}
    preferred = sorted(affinity.node_affinity.preferred, key=lambda each: -each.weight)
    return _shared(
        PodShape(
            request_items=tuple(sorted(item for item in needs.items() if item[1])),
            terms=node_terms(equal_to(spec.node_selector), affinity.node_affinity.required),
            tolerations=tuple(sorted(tolerations.union(implied))),
            preferred_terms=tuple(filter(None, (_node_term(each.preference) for each in preferred))),
            affinity=_pod_terms(affinity.pod_affinity, namespace, own),
            anti_affinity=_pod_terms(affinity.pod_anti_affinity, namespace, own),
            spreads=tuple(_spread(each, namespace, own) for each in spec.topology_spread_constraints),
            unsupported=("resource claims",) if spec.resource_claims else (),
        )
    )


def inputs(pod: wire.Pod) -> tuple[object, ...]:
    """All of a pod that its shape could depend on: what is left without the fields in which replicas differ."""
    return pod.metadata.namespace, pod.metadata.labels, replace(pod.spec, node_name="", volumes=())


def node_terms(always: Term, required: wire.NodeSelector | None) -> Terms:
    if required is None:
        return (always,)
    terms = map(_node_term, required.node_selector_terms)
    return tuple((*always, *term) for term in terms if term)  # an empty term matches no node


def label_selector(source: wire.LabelSelector) -> Term:
    return (*equal_to(source.match_labels), *_requirements(source.match_expressions))


def amounts(quantities: Mapping[str, wire.Quantity]) -> Resources:
    return {name: int(from_thousandths(name, quantity)) for name, quantity in quantities.items()}


@lru_cache(maxsize=4096)
def _shared(shape: PodShape) -> PodShape:
    """Replicas share one object, which saves memory and makes comparing them cheap."""
    return shape


def _requests(spec: wire.PodSpec) -> Resources:
    """The peak over the pod's life. A sidecar runs beside every container that starts after it."""
    running: Resources = {}
    peak: Resources = {}
    for container in spec.init_containers:
        during = dict(running)
        add(during, _container_requests(container))
        if container.restart_policy == "Always":
            running = during
        peak |= {name: amount for name, amount in during.items() if amount > peak.get(name, 0)}
    for container in spec.containers:
        add(running, _container_requests(container))
    total = peak | {name: amount for name, amount in running.items() if amount >= peak.get(name, 0)}
    if spec.resources:
        total = amounts(spec.resources.limits) | total | amounts(spec.resources.requests)
    add(total, amounts(spec.overhead))
    return total


def _container_requests(container: wire.Container) -> Resources:
    return amounts(container.resources.limits | container.resources.requests)


def _host_ports(spec: wire.PodSpec) -> Resources:
    ports: Resources = {}
    for container in (*spec.containers, *(each for each in spec.init_containers if each.restart_policy == "Always")):
        for port in container.ports:
            if number := port.host_port or (port.container_port if spec.host_network else 0):
                name = f"{HOST_PORT_PREFIX}{number}/{port.protocol}"
                if port.host_ip in ("", "0.0.0.0"):
                    ports[name] = WHOLE_PORT
                else:
                    ports |= {name: ports.get(name, 1), f"{name} on {port.host_ip}": WHOLE_PORT}
    return ports


def _node_term(source: wire.NodeSelectorTerm) -> Term:
    return _requirements((*source.match_expressions, *source.match_fields))


def _pod_terms(source: wire.PodAffinity, namespace: str, own: Mapping[str, str]) -> tuple[PodTerm, ...]:
    weighted = [(0, term) for term in source.required]
    weighted += [
        (each.weight, each.pod_affinity_term) for each in sorted(source.preferred, key=lambda each: each.weight)
    ]
    return tuple(PodTerm(term.topology_key, _selector(term, namespace, own), weight) for weight, term in weighted)


def _selector(term: wire.PodTerm, namespace: str, own: Mapping[str, str]) -> PodSelector:
    selected = _pod_labels(term.label_selector, own, term.match_label_keys, term.mismatch_label_keys)
    if term.namespace_selector is None:
        return PodSelector(selected, term.namespaces or (namespace,))
    return PodSelector(selected, term.namespaces, label_selector(term.namespace_selector))


def _spread(source: wire.Spread, namespace: str, own: Mapping[str, str]) -> Spread:
    # Unlike an affinity term's, a spread's empty selector counts no pod.
    selected = _pod_labels(source.label_selector, own, source.match_label_keys) or None
    return Spread(
        key=source.topology_key,
        selector=PodSelector(selected, (namespace,)),
        max_skew=source.max_skew,
        min_domains=source.min_domains,
        honors_affinity=source.node_affinity_policy == "Honor",
        honors_taints=source.node_taints_policy == "Honor",
        required=source.when_unsatisfiable == "DoNotSchedule",
    )


def _pod_labels(
    source: wire.LabelSelector | None, own: Mapping[str, str], same: Iterable[str], other: Iterable[str] = ()
) -> Term | None:
    """The API server may have merged the pod's own labels in already, so repeats are dropped."""
    if source is None:
        return None
    extra = [Requirement(key, "In", (own[key],)) for key in same if key in own]
    extra += [Requirement(key, "NotIn", (own[key],)) for key in other if key in own]
    return tuple(sorted({*label_selector(source), *extra}))


def _requirements(expressions: Iterable[wire.Expression]) -> Term:
    return tuple(Requirement(each.key, each.operator, each.values) for each in expressions)
