"""Reading ProvisioningRequests with their PodTemplates, and writing their status."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from http import HTTPStatus

import msgspec
from msgspec.structs import replace

from joiner.kube import decode, discovery, wire
from joiner.kube.api import KubeApi
from joiner.kube.parsing import parse, parse_object
from joiner.kube.transport import KubeError, Transport
from joiner.model import provisioning_requests as model
from joiner.model.clock import rfc3339
from joiner.model.k8s import labels
from joiner.model.k8s.gangs import AUTOSCALING, GangRef
from joiner.model.k8s.pods import Pod
from joiner.model.provisioning_requests import DEFAULT_VALID_SECONDS, MAX_REQUESTED_PODS

PLURAL = "provisioningrequests"
_CHECK_CAPACITY = f"check-capacity.{AUTOSCALING}"
_ATOMIC_SCALE_UP = f"best-effort-atomic-scale-up.{AUTOSCALING}"
CLASSES = (_CHECK_CAPACITY, _ATOMIC_SCALE_UP)
_VALID_UNTIL = "ValidUntilSeconds"
_NO_RETRY = "noRetry"
PARAMETERS = (_VALID_UNTIL, _NO_RETRY)
_MANAGED_BY_KUEUE = "kueue.x-k8s.io/managed"
_POD_SET_LABEL = "(pod set)"  # which no real pod can have
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
_SECONDS = re.compile(r"[0-9]{1,10}")
# Kueue's topology levels that lie within one zone.
_ZONAL_LEVELS = (labels.ZONE, labels.ZONE_ID, "topology.k8s.aws/network-node-layer-")

TemplateReader = Callable[[str, str], wire.Pod | None]  # given a PodTemplate's namespace and name


class _Reference(wire.Wire, frozen=True):
    name: str


class _PodSet(wire.Wire, frozen=True):
    pod_template_ref: _Reference
    count: wire.Weight


class _Spec(wire.Wire, frozen=True):
    provisioning_class_name: str
    pod_sets: tuple[_PodSet, ...]
    parameters: dict[str, str] = {}


class _Condition(wire.Condition, frozen=True):
    message: str = ""
    last_transition_time: wire.Time | None = None


class _Status(wire.Wire, frozen=True):
    conditions: tuple[_Condition, ...] = ()


class ProvisioningRequest(wire.Wire, frozen=True):
    metadata: wire.Metadata
    spec: _Spec
    status: _Status = _Status()


def read(transport: Transport, now: float) -> list[model.ProvisioningRequest]:
    """Returns the requests of the two classes that Joiner serves. Without the CRD, there are none."""
    root = discovery.api_root(transport, AUTOSCALING, PLURAL)
    if root is None:
        return []
    sources = []
    for text in KubeApi(transport).items(f"{root}/{PLURAL}", msgspec.Raw):
        try:
            sources.append(parse(bytes(text), ProvisioningRequest))
        except KubeError:
            continue  # the CRD's schema admits no such object, so it is of some other API
    return requests_of(sources, partial(_read_template, transport), now)


def requests_of(
    sources: Iterable[ProvisioningRequest], read_template: TemplateReader, now: float
) -> list[model.ProvisioningRequest]:
    """Converts the requests that Joiner serves. Only those that are still open have their templates read."""
    served = (source for source in sources if source.spec.provisioning_class_name in CLASSES)
    requests = [_request(source, now) for source in served if not source.metadata.deletion_timestamp]
    return [_with_pods(request, read_template) if request.is_open(now) else request for request in requests]


def write_status(
    transport: Transport,
    request: model.ProvisioningRequest,
    conditions: Iterable[model.Condition],
    details: Mapping[str, str],
) -> None:
    """Replaces the request's conditions, and adds to its provisioningClassDetails. Fails if it has changed since."""
    status = {
        "conditions": [
            {
                "type": condition.type,
                "status": str(condition.is_true),
                "reason": condition.reason,
                "message": condition.message,
                "lastTransitionTime": rfc3339(condition.since),
            }
            for condition in conditions
        ],
        "provisioningClassDetails": dict(details),
    }
    root = discovery.api_root(transport, AUTOSCALING, PLURAL)
    path = f"{root}/namespaces/{request.ref.namespace}/{PLURAL}/{request.ref.name}/status"
    if root:
        transport.request("PATCH", path, {"metadata": {"resourceVersion": request.resource_version}, "status": status})


def _request(source: ProvisioningRequest, now: float) -> model.ProvisioningRequest:
    metadata, spec = source.metadata, source.spec
    pod_sets = tuple(model.PodSet(each.pod_template_ref.name, each.count) for each in spec.pod_sets)
    valid_seconds = spec.parameters.get(_VALID_UNTIL, str(DEFAULT_VALID_SECONDS))
    invalid = ""
    if not _SECONDS.fullmatch(valid_seconds):
        invalid, valid_seconds = "spec.parameters.ValidUntilSeconds is not a whole number of seconds", "0"
    elif not 0 < sum(each.count for each in pod_sets) <= MAX_REQUESTED_PODS:
        invalid = f"spec.podSets must ask for 1 to {MAX_REQUESTED_PODS:,} pods in all"
    elif not all(_NAME.fullmatch(each.template) for each in pod_sets):
        invalid = "spec.podSets has a podTemplateRef that is not a name"
    return model.ProvisioningRequest(
        GangRef(AUTOSCALING, metadata.namespace or "default", metadata.name),
        pod_sets,
        may_launch=spec.provisioning_class_name == _ATOMIC_SCALE_UP,
        created_at=decode.timestamp(metadata.creation_timestamp) or now,
        valid_seconds=int(valid_seconds),
        retries=spec.parameters.get(_NO_RETRY) != "true",
        is_from_kueue=_MANAGED_BY_KUEUE in metadata.labels,
        invalid=invalid,
        conditions=tuple(_condition(each, now) for each in source.status.conditions),
        resource_version=metadata.resource_version,
    )


def _condition(source: _Condition, now: float) -> model.Condition:
    since = decode.timestamp(source.last_transition_time) or now
    return model.Condition(source.type, source.status == "True", source.reason, source.message, since)


def _with_pods(request: model.ProvisioningRequest, read_template: TemplateReader) -> model.ProvisioningRequest:
    namespace = request.ref.namespace
    templates = [read_template(namespace, pod_set.template) for pod_set in request.pod_sets]
    levels = [template.metadata.annotations.required_topology for template in templates if template]
    pod_sets = tuple(
        replace(pod_set, pod=_pod_of(_kept_together(template, request, pod_set), namespace) if template else None)
        for pod_set, template in zip(request.pod_sets, templates, strict=True)
    )
    return replace(request, pod_sets=pod_sets, needs_one_zone=any(each.startswith(_ZONAL_LEVELS) for each in levels))


def _kept_together(template: wire.Pod, request: model.ProvisioningRequest, pod_set: model.PodSet) -> wire.Pod:
    """Returns the template with a pod affinity in place of Kueue's annotation, for a level such as the hostname."""
    level = template.metadata.annotations.required_topology
    if not level or level.startswith(_ZONAL_LEVELS):
        return template
    label = {_POD_SET_LABEL: f"{request.ref.name}/{pod_set.template}"}
    affinity = template.spec.affinity
    terms = (*affinity.pod_affinity.required, wire.PodTerm(level, wire.LabelSelector(label)))
    affinity = replace(affinity, pod_affinity=replace(affinity.pod_affinity, required=terms))
    metadata = replace(template.metadata, labels=template.metadata.labels | label)
    return replace(template, metadata=metadata, spec=replace(template.spec, affinity=affinity))


def _pod_of(template: wire.Pod, namespace: str) -> Pod:
    """Returns a pod made from the template.

    EKS will let the real pod tolerate a taint that is named after an extended resource which it requests. Its ephemeral
    volumes are left out, as their claims do not exist yet.
    """
    spec = template.spec
    containers = (*spec.containers, *spec.init_containers)
    extended = {name for each in containers for name in each.resources.limits if "/" in name}
    tolerations = (*spec.tolerations, *(wire.Toleration(name, "Exists", effect="NoSchedule") for name in extended))
    volumes = tuple(volume for volume in spec.volumes if not volume.ephemeral)
    spec = replace(spec, node_name="", tolerations=tolerations, volumes=volumes)
    return decode.pod(wire.Pod(spec, replace(template.metadata, namespace=namespace, deletion_timestamp=None)))


def _read_template(transport: Transport, namespace: str, name: str) -> wire.Pod | None:
    try:
        body = transport.request("GET", f"/api/v1/namespaces/{namespace}/podtemplates/{name}")
    except KubeError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return None
    source = parse_object(body, wire.PodTemplate)
    if isinstance(source.metadata, wire.PartialMetadata):  # so that its pods are set aside
        return replace(source.template, metadata=source.metadata)
    return source.template
