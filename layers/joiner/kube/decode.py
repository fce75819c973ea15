"""Kubernetes objects into the model. API responses and manifest files both come through here."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import lru_cache

from joiner.kube import wire
from joiner.model.nodes import Node
from joiner.model.pods import DaemonSet, Pod, Shape
from joiner.model.quantities import HOST_PORT_PREFIX, PODS, Resources, add, from_thousandths
from joiner.model.requirements import Requirement, Term, equal_to
from joiner.model.taints import CORDONED, Taint, Toleration

# The DaemonSet controller gives these to each of its pods.
_DAEMON_TOLERATIONS = tuple(
    Toleration(f"node.kubernetes.io/{condition}", "Exists")
    for condition in ("not-ready", "unreachable", "disk-pressure", "memory-pressure", "pid-pressure", "unschedulable")
)


def pod(source: wire.Pod) -> Pod:
    metadata, spec, status = source.metadata, source.spec, source.status
    owner = controller(metadata)
    claims = [volume.persistent_volume_claim.claim_name for volume in spec.volumes if volume.persistent_volume_claim]
    claims += [f"{metadata.name}-{volume.name}" for volume in spec.volumes if volume.ephemeral is not None]
    return Pod(
        namespace=metadata.namespace or "default",
        name=metadata.name,
        shape=shape(spec),
        uid=metadata.uid,
        node=spec.node_name,
        owner_kind="Node" if metadata.annotations.mirror else owner.kind if owner else "",
        owner_name=owner.name if owner else "",
        priority=spec.priority,
        unschedulable=any(c.type == "PodScheduled" and c.reason == "Unschedulable" for c in status.conditions),
        preempting=bool(status.nominated_node_name),
        finished=status.phase in ("Succeeded", "Failed"),
        do_not_disrupt=_protects(metadata),
        grace_seconds=spec.termination_grace_period_seconds,
        started_at=_seconds(status.start_time),
        deleted_by=_seconds(metadata.deletion_timestamp),
        volume_claims=tuple(claims),
    )


def daemon_set(source: wire.Workload) -> DaemonSet:
    metadata = source.metadata
    return DaemonSet(
        metadata.namespace or "default", metadata.name, shape(source.spec.template.spec, _DAEMON_TOLERATIONS)
    )


def node(source: wire.Node) -> Node:
    metadata, spec, status = source.metadata, source.spec, source.status
    taints = [taint(each) for each in spec.taints]
    if spec.unschedulable and CORDONED not in taints:
        taints.append(CORDONED)
    return Node(
        name=metadata.name,
        instance_id=spec.provider_id.rpartition("/")[2] if spec.provider_id.startswith("aws://") else "",
        uid=metadata.uid,
        labels=metadata.labels,
        taints=tuple(taints),
        capacity=_amounts(status.capacity),
        allocatable=_amounts(status.allocatable),
        ready=any(c.type == "Ready" and c.status == "True" for c in status.conditions),
        deleting=metadata.deletion_timestamp is not None,
        do_not_disrupt=_protects(metadata),
        created_at=_seconds(metadata.creation_timestamp) or 0,
    )


def taint(source: wire.Taint) -> Taint:
    return Taint(source.key, source.effect, source.value)


def controller(metadata: wire.Metadata) -> wire.Owner | None:
    owners = metadata.owner_references
    return next((owner for owner in owners if owner.controller), owners[0] if owners else None)


def label_selector(source: wire.LabelSelector) -> Term:
    return (*equal_to(source.match_labels), *_requirements(source.match_expressions))


def shape(spec: wire.PodSpec, implied: tuple[Toleration, ...] = ()) -> Shape:
    needs = _requests(spec) | dict.fromkeys(_host_ports(spec), 1) | {PODS: 1}
    tolerations = {Toleration(each.key, each.operator or "Equal", each.value, each.effect) for each in spec.tolerations}
    return _shared(
        Shape(
            requests=tuple(sorted(item for item in needs.items() if item[1])),
            terms=_node_terms(spec),
            tolerations=tuple(sorted(tolerations.union(implied))),
            unsupported=_unsupported(spec),
        )
    )


@lru_cache(maxsize=4096)
def _shared(shape: Shape) -> Shape:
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
        total = _amounts(spec.resources.limits) | total | _amounts(spec.resources.requests)
    add(total, _amounts(spec.overhead))
    return total


def _container_requests(container: wire.Container) -> Resources:
    return _amounts(container.resources.limits | container.resources.requests)


def _host_ports(spec: wire.PodSpec) -> list[str]:
    lasting = [*spec.containers, *(each for each in spec.init_containers if each.restart_policy == "Always")]
    return [
        f"{HOST_PORT_PREFIX}{number}/{port.protocol}"
        for container in lasting
        for port in container.ports
        if (number := port.host_port or (port.container_port if spec.host_network else 0))
    ]


def _node_terms(spec: wire.PodSpec) -> tuple[Term, ...]:
    selector, required = equal_to(spec.node_selector), spec.affinity.node_affinity.required
    if required is None:
        return (selector,)
    terms = (_requirements((*term.match_expressions, *term.match_fields)) for term in required.node_selector_terms)
    return tuple((*selector, *term) for term in terms if term)  # an empty term matches no node


def _unsupported(spec: wire.PodSpec) -> tuple[str, ...]:
    uses = {
        "required pod affinity": spec.affinity.pod_affinity.required,
        "required pod anti-affinity": spec.affinity.pod_anti_affinity.required,
        "DoNotSchedule topology spread": any(
            each.when_unsatisfiable == "DoNotSchedule" for each in spec.topology_spread_constraints
        ),
        "persistent volumes": any(each.persistent_volume_claim or each.ephemeral for each in spec.volumes),
        "resource claims": spec.resource_claims,
    }
    return tuple(name for name, used in uses.items() if used)


def _requirements(expressions: Iterable[wire.Expression]) -> Term:
    return tuple(Requirement(each.key, each.operator, each.values) for each in expressions)


def _amounts(quantities: Mapping[str, wire.Quantity]) -> Resources:
    return {name: int(from_thousandths(name, quantity)) for name, quantity in quantities.items()}


def _protects(metadata: wire.Metadata) -> bool:
    return metadata.annotations.do_not_disrupt not in ("", "false")


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None
