"""Turning a pod's spec into a pod shape: what the pod asks of a node, computed as kube-scheduler computes it."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from msgspec.structs import replace

from joiner.kube import wire
from joiner.model.k8s import stored_shapes
from joiner.model.k8s.pods import RESOURCE_CLAIMS, TOO_LARGE_TO_STORE, UNREADABLE, PodShape
from joiner.model.k8s.quantities import HOST_PORT_PREFIX, MAX_AMOUNT, PODS, WHOLE_PORT, Resources, add, from_thousandths
from joiner.model.k8s.requirements import Requirement, Term, Terms, equal_to
from joiner.model.k8s.taints import Toleration
from joiner.model.k8s.topology import PodAffinityTerm, PodSelector, TopologySpread


def shape(pod: wire.Pod, namespace: str, implied_tolerations: tuple[Toleration, ...] = ()) -> PodShape:
    """Returns the shape of a pod or a pod template. `implied_tolerations` are those that its controller will add."""
    spec = pod.spec
    pod_labels = pod.metadata.labels
    node_affinity = spec.affinity.node_affinity
    requests = _requests(pod) | _host_ports(spec) | {PODS: 1}
    tolerations = {
        Toleration(source.key, source.operator or "Equal", source.value, source.effect) for source in spec.tolerations
    }
    unsupported = [RESOURCE_CLAIMS] if spec.resource_claims else []
    if isinstance(pod.metadata, wire.PartialMetadata):
        unsupported.append(UNREADABLE)
    return _interned(
        PodShape(
            request_items=tuple(sorted((resource, amount) for resource, amount in requests.items() if amount)),
            node_affinity=node_terms(equal_to(spec.node_selector), node_affinity.required),
            tolerations=tuple(sorted(tolerations.union(implied_tolerations))),
            preferred_node_affinity=tuple(term for term, _ in _preferred_node_terms(node_affinity)),
            affinity=_pod_terms(spec.affinity.pod_affinity, namespace, pod_labels),
            anti_affinity=_pod_terms(spec.affinity.pod_anti_affinity, namespace, pod_labels),
            spreads=tuple(_spread(source, namespace, pod_labels) for source in spec.topology_spread_constraints),
            unsupported=tuple(unsupported),
        )
    )


def shape_inputs(pod: wire.Pod) -> tuple[object, ...]:
    """Returns everything that the pod's shape can depend on, so pods with equal results have equal shapes.

    The node name and the volumes are left out, because replicas differ in them and the shape uses neither.
    """
    metadata = pod.metadata
    status = pod.status
    spec = replace(pod.spec, node_name="", volumes=())
    granted = (status.container_statuses, status.init_container_statuses, _is_resize_infeasible(status))
    return type(metadata), metadata.namespace, metadata.labels, spec, granted


def node_affinity_weights(pod: wire.Pod) -> tuple[int, ...]:
    """Returns the weight of each term of the shape's `preferred_node_affinity`."""
    source = pod.spec.affinity.node_affinity
    return tuple(weight for _, weight in _preferred_node_terms(source)) if source.preferred else ()


def node_terms(common: Term, required: wire.NodeSelector | None) -> Terms:
    """Returns the alternative terms of a required node affinity, each with the `common` requirements added."""
    if required is None:
        return (common,)
    terms = map(_node_term, required.node_selector_terms)
    return tuple((*common, *term) for term in terms if term)  # an empty term matches no node


def label_selector(source: wire.LabelSelector) -> Term:
    """Returns a selector's matchLabels and matchExpressions as one term."""
    return (*equal_to(source.match_labels), *_requirements(source.match_expressions))


def amounts(quantities: Mapping[str, wire.Quantity]) -> Resources:
    """Returns quantities in the model's units: millicores for CPU, and whole units, rounded up, for the rest."""
    return _clamped({resource: int(from_thousandths(resource, quantity)) for resource, quantity in quantities.items()})


def _clamped(resources: Resources) -> Resources:
    return {resource: min(amount, MAX_AMOUNT) for resource, amount in resources.items()}


@lru_cache(maxsize=4096)
def _interned(shape: PodShape) -> PodShape:
    """Returns a shared object equal to `shape`, which saves memory and makes replicas cheap to compare.

    A shape that no NodeClaim could hold is marked as unsupported.
    """
    if stored_shapes.is_storable(shape):
        return shape
    return replace(shape, unsupported=(*shape.unsupported, TOO_LARGE_TO_STORE))


def _requests(pod: wire.Pod) -> Resources:
    """Returns the pod's effective requests: the peak of each resource over the pod's life, plus the pod's overhead."""
    spec = pod.spec
    running: Resources = {}  # the sum over the containers that keep running once they have started
    peak: Resources = {}
    for container in spec.init_containers:
        # An init container runs beside the sidecars that started before it.
        during_init = dict(running)
        if _is_sidecar(container):
            add(during_init, _resized_requests(container, pod.status))
            running = during_init
        else:
            add(during_init, _container_requests(container))
        peak |= {resource: amount for resource, amount in during_init.items() if amount > peak.get(resource, 0)}
    for container in spec.containers:
        add(running, _resized_requests(container, pod.status))
    total = peak | {resource: amount for resource, amount in running.items() if amount >= peak.get(resource, 0)}
    if spec.resources:
        # Pod-level requests override the containers'. A pod-level limit counts only if nothing requests the resource.
        total = amounts(spec.resources.limits) | total | amounts(spec.resources.requests)
    add(total, amounts(spec.overhead))
    return _clamped(total)


def _container_requests(container: wire.Container) -> Resources:
    """Returns the container's requests. A missing request defaults to the limit, as in the API server."""
    return amounts(container.resources.limits | container.resources.requests)


def _resized_requests(container: wire.Container, status: wire.PodStatus) -> Resources:
    """Returns the larger of what the container asks for and what it still holds, as during an in-place resize.

    A resize that the kubelet has found infeasible will never happen, so then only what the container holds counts.
    """
    for granted in (*status.container_statuses, *status.init_container_statuses):
        if granted.name == container.name and granted.resources is not None:
            requests = {} if _is_resize_infeasible(status) else _container_requests(container)
            for held in (granted.resources.requests, granted.allocated_resources):
                for resource, amount in amounts(held).items():
                    requests[resource] = max(amount, requests.get(resource, 0))
            return requests
    return _container_requests(container)


def _is_resize_infeasible(status: wire.PodStatus) -> bool:
    for condition in status.conditions:
        if condition.type == "PodResizePending":
            return condition.reason == "Infeasible"
    return status.resize == "Infeasible"


def _is_sidecar(init_container: wire.Container) -> bool:
    return init_container.restart_policy == "Always"


def _host_ports(spec: wire.PodSpec) -> Resources:
    """Returns the pod's host ports as resource requests, so that conflicting pods do not fit on the same node.

    Listening on every address takes the whole of a port's resource. Listening on one address takes a single unit of
    that resource, and the whole of a second resource for the port on that address.
    """
    requests: Resources = {}
    for container in (*spec.containers, *filter(_is_sidecar, spec.init_containers)):
        for port in container.ports:
            number = port.host_port
            if not number and spec.host_network:
                number = port.container_port
            if not number:
                continue
            resource = f"{HOST_PORT_PREFIX}{number}/{port.protocol}"
            if port.host_ip in ("", "0.0.0.0"):
                requests[resource] = WHOLE_PORT
            else:
                requests.setdefault(resource, 1)
                requests[f"{resource} on {port.host_ip}"] = WHOLE_PORT
    return requests


def _node_term(source: wire.NodeSelectorTerm) -> Term:
    return _requirements((*source.match_expressions, *source.match_fields))


def _preferred_node_terms(source: wire.NodeAffinity) -> list[tuple[Term, int]]:
    """Returns the preferred node affinity terms that are not empty, each with its weight, heaviest first."""
    heaviest_first = sorted(source.preferred, key=lambda weighted: -weighted.weight)
    return [(term, weighted.weight) for weighted in heaviest_first if (term := _node_term(weighted.preference))]


def _pod_terms(source: wire.PodAffinity, namespace: str, pod_labels: Mapping[str, str]) -> tuple[PodAffinityTerm, ...]:
    """Returns the required terms of a pod affinity or anti-affinity, then the preferred terms, lightest first."""
    terms = [_pod_term(term, namespace, pod_labels, weight=0) for term in source.required]
    for weighted in sorted(source.preferred, key=lambda weighted: weighted.weight):
        terms.append(_pod_term(weighted.pod_affinity_term, namespace, pod_labels, weighted.weight))
    return tuple(terms)


def _pod_term(source: wire.PodTerm, namespace: str, pod_labels: Mapping[str, str], weight: int) -> PodAffinityTerm:
    selected = _selector_term(source.label_selector, pod_labels, source.match_label_keys, source.mismatch_label_keys)
    if source.namespace_selector is None:
        selector = PodSelector(selected, source.namespaces or (namespace,))
    else:
        selector = PodSelector(selected, source.namespaces, label_selector(source.namespace_selector))
    return PodAffinityTerm(source.topology_key, selector, weight)


def _spread(source: wire.Spread, namespace: str, pod_labels: Mapping[str, str]) -> TopologySpread:
    # An empty selector matches every pod in an affinity term, but counts no pod in a topology spread constraint.
    selected = _selector_term(source.label_selector, pod_labels, source.match_label_keys) or None
    return TopologySpread(
        key=source.topology_key,
        selector=PodSelector(selected, (namespace,)),
        max_skew=source.max_skew,
        min_domains=source.min_domains,
        honors_affinity=source.node_affinity_policy == "Honor",
        honors_taints=source.node_taints_policy == "Honor",
        required=source.when_unsatisfiable == "DoNotSchedule",
    )


def _selector_term(
    source: wire.LabelSelector | None,
    pod_labels: Mapping[str, str],
    match_keys: Iterable[str],
    mismatch_keys: Iterable[str] = (),
) -> Term | None:
    """Returns a label selector with matchLabelKeys and mismatchLabelKeys merged in, or None if there is no selector.

    The API server may have merged the keys in already, so repeated requirements are dropped.
    """
    if source is None:
        return None
    from_keys = [Requirement(key, "In", (pod_labels[key],)) for key in match_keys if key in pod_labels]
    from_keys += [Requirement(key, "NotIn", (pod_labels[key],)) for key in mismatch_keys if key in pod_labels]
    return tuple(sorted({*label_selector(source), *from_keys}))


def _requirements(expressions: Iterable[wire.Expression]) -> Term:
    return tuple(Requirement(expression.key, expression.operator, expression.values) for expression in expressions)
