"""Reads Kubernetes objects from files into the model: pods, nodes, and the workloads that stand for pending pods.

No controller has acted on a file, so this module fills in what the controllers would: a workload's pods, their
PersistentVolumeClaims, and a PodDisruptionBudget's status.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from joiner.kube import decode, decode_storage, shapes, wire
from joiner.manifests import batch_objects
from joiner.manifests.admission import Admission
from joiner.manifests.batch_objects import BatchObjects
from joiner.manifests.findings import Findings
from joiner.manifests.object_decoding import Wire, decode_object
from joiner.manifests.tree import Map
from joiner.model.config.headroom import PodTemplate
from joiner.model.k8s.labels import SURGE
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import DaemonSet, Pod, PodDisruptionBudget
from joiner.model.k8s.quantities import divide_rounding_up
from joiner.model.k8s.requirements import satisfied
from joiner.model.k8s.storage import (
    EBS_DRIVER,
    NO_PROVISIONER,
    PersistentVolume,
    PersistentVolumeClaim,
    Storage,
    StorageClass,
)

_WORKLOAD_KINDS = ("Deployment", "ReplicaSet", "StatefulSet", "Job")
_ROLLOUT = "Rollout"  # Argo's, which stands in for a Deployment
_STORAGE_KINDS = ("PersistentVolumeClaim", "PersistentVolume", "StorageClass", "CSINode")
KINDS = (
    "Pod",
    "Node",
    "Namespace",
    "RuntimeClass",
    "PriorityClass",
    "DaemonSet",
    "PodDisruptionBudget",
    "PodTemplate",
    "ServiceAccount",
    *_WORKLOAD_KINDS,
    *_STORAGE_KINDS,
)
# With their API groups.
CUSTOM_KINDS = (("argoproj.io", _ROLLOUT), ("vpcresources.k8s.aws", "SecurityGroupPolicy"), *batch_objects.KINDS)
MAX_PODS = 200_000  # that all the workloads stand for, as every replica becomes a pod in memory
MAX_VOLUMES = 200_000  # that those pods have to themselves

_Owned = TypeVar("_Owned", wire.Pod, wire.Workload)


@dataclass(frozen=True)
class Objects:
    """The Kubernetes objects that planning reads."""

    pods: tuple[Pod, ...] = ()
    nodes: tuple[Node, ...] = ()
    daemon_sets: tuple[DaemonSet, ...] = ()
    storage: Storage = field(default_factory=Storage)
    namespaces: dict[str, dict[str, str]] = field(default_factory=dict)  # each namespace's labels, by its name
    pod_budgets: tuple[PodDisruptionBudget, ...] = ()
    # The pod templates that a CapacityBuffer can refer to, by "namespace/kind/name".
    templates: dict[str, PodTemplate] = field(default_factory=dict)
    # As written, for a simulation, in which their pods come and go.
    workloads: tuple[wire.Workload, ...] = ()
    written_pod_budgets: tuple[wire.PodDisruptionBudget, ...] = ()
    batch: BatchObjects = field(default_factory=BatchObjects)


class _Workload(NamedTuple):
    """A Deployment, Rollout, ReplicaSet, StatefulSet or Job, as written and as decoded."""

    document: Map
    source: wire.Workload

    @property
    def kind(self) -> str:
        return self.document.text("kind")


def read(documents: Sequence[Map], findings: Findings) -> Objects:
    """Returns the objects in documents whose kinds are among KINDS. An undecodable one is reported and left out."""

    def decode_all(kind: str, schema: type[Wire]) -> list[Wire]:
        decoded = (decode_object(document, schema, findings) for document in documents if document["kind"] == kind)
        return [source for source in decoded if source is not None]

    admission = Admission(
        decode_all("RuntimeClass", wire.RuntimeClass),
        decode_all("PriorityClass", wire.PriorityClass),
        decode_all("SecurityGroupPolicy", wire.SecurityGroupPolicy),
        decode_all("ServiceAccount", wire.ServiceAccount),
    )
    written_pods = [admission.admit_pod(_with_assumed_controller(source)) for source in decode_all("Pod", wire.Pod)]
    workloads = _read_workloads(documents, admission, findings)

    generated_claims: dict[str, PersistentVolumeClaim] = {}  # the PersistentVolumeClaims that controllers would create
    pods = [_pod(source, generated_claims) for source in written_pods]
    for workload in _within_limits(_workloads_without_pods(workloads, written_pods), findings):
        pods += _replicas(workload, generated_claims)

    volumes = decode_all("PersistentVolume", wire.PersistentVolume)
    class_by_volume = {volume.metadata.name: volume.spec.storage_class_name for volume in volumes}
    written_claims = decode_all("PersistentVolumeClaim", wire.VolumeClaim)
    storage = decode_storage.storage(
        [_with_assumed_binding(claim, class_by_volume) for claim in written_claims],
        volumes,
        decode_all("StorageClass", wire.StorageClass),
        decode_all("CSINode", wire.CsiNode),
    )
    storage = _with_assumed_file_systems(storage, written_claims)
    templates = {
        _template_key(workload.kind, workload.source): decode.template(workload.source) for workload in workloads
    }
    pod_templates = {}
    for pod_template in decode_all("PodTemplate", wire.PodTemplate):
        as_workload = admission.admit_workload(pod_template.as_workload())
        pod_templates[pod_template.metadata.key] = as_workload.spec.template
        templates[_template_key("PodTemplate", as_workload)] = decode.template(as_workload)
    daemon_sets = [admission.admit_workload(source) for source in decode_all("DaemonSet", wire.Workload)]
    pod_budgets = decode_all("PodDisruptionBudget", wire.PodDisruptionBudget)
    return Objects(
        pods=tuple(pods),
        nodes=tuple(_node(source) for source in decode_all("Node", wire.Node)),
        daemon_sets=tuple(map(decode.daemon_set, daemon_sets)),
        storage=_with_assumed_classes(replace(storage, claims=generated_claims | storage.claims)),
        namespaces={source.metadata.name: source.metadata.labels for source in decode_all("Namespace", wire.Namespace)},
        pod_budgets=tuple(_pod_budget(source, pods) for source in pod_budgets),
        templates=templates,
        workloads=tuple(workload.source for workload in workloads),
        written_pod_budgets=tuple(pod_budgets),
        batch=batch_objects.read(documents, pod_templates, findings),
    )


def _namespace_of(metadata: wire.Metadata) -> str:
    return metadata.namespace or "default"


def _with_assumed_controller(source: _Owned) -> _Owned:
    """Takes the only owner of an object that was written by hand for its controller, unless the object denies it."""
    metadata = source.metadata
    if metadata.uid or len(metadata.owner_references) != 1:
        return source
    (owner,) = metadata.owner_references
    if owner.controller is not None:
        return source
    return replace(source, metadata=replace(metadata, owner_references=(replace(owner, controller=True),)))


def _with_assumed_binding(claim: wire.VolumeClaim, class_by_volume: dict[str, str]) -> wire.VolumeClaim:
    """Binds a claim that was written by hand to the volume that it names, if both are of one class."""
    metadata, spec = claim.metadata, claim.spec
    is_of_same_class = spec.storage_class_name in (None, class_by_volume.get(spec.volume_name))
    if metadata.uid or claim.status.phase or not is_of_same_class:
        return claim
    return replace(claim, metadata=replace(metadata, annotations=replace(metadata.annotations, bind_completed="yes")))


def _with_assumed_file_systems(storage: Storage, written_claims: Sequence[wire.VolumeClaim]) -> Storage:
    """Gives a volume to each claim that was written by hand for a file system, such as EFS, that is made at once.

    Such a volume is in no zone, so it is known before it exists. An EBS volume that is made at once is not.
    """
    claims, volumes = dict(storage.claims), dict(storage.volumes)
    for written in written_claims:
        key = f"{_namespace_of(written.metadata)}/{written.metadata.name}"
        claim = claims.get(key)
        if claim is None or written.metadata.uid or written.status.phase or claim.volume or not claim.for_many_nodes:
            continue
        made_by = storage.classes.get(storage.class_name(claim))
        if made_by and not made_by.waits_for_pod and made_by.driver not in (EBS_DRIVER, NO_PROVISIONER):
            volumes[key] = PersistentVolume(made_by.driver, made_by.terms)
            claims[key] = replace(claim, volume=key, is_bound=True)
    return replace(storage, claims=claims, volumes=volumes)


def _template_key(kind: str, source: wire.Workload) -> str:
    return f"{_namespace_of(source.metadata)}/{kind}/{source.metadata.name}"


def _read_workloads(documents: Sequence[Map], admission: Admission, findings: Findings) -> list[_Workload]:
    """Returns the workloads that can be decoded, kind by kind, with admission applied to their pod templates."""
    workloads: list[_Workload] = []
    for kind in (*_WORKLOAD_KINDS, _ROLLOUT):
        for document in documents:
            if document["kind"] != kind:
                continue
            if kind == _ROLLOUT and document.at("spec", "workloadRef") and "template" not in document.at("spec"):
                workloads = _with_referring_rollout(document, workloads, findings)
                continue
            source = decode_object(document, wire.Workload, findings)
            if source is None:
                continue
            if source.metadata.annotations.surge:
                place = document.at("metadata", "annotations").place_of(SURGE)
                findings.warning(place, "has no effect here; move it to spec.template.metadata.annotations")
            workloads.append(_Workload(document, admission.admit_workload(_with_assumed_controller(source))))
    return workloads


def _with_referring_rollout(rollout: Map, workloads: list[_Workload], findings: Findings) -> list[_Workload]:
    """Returns the workloads with a Rollout that takes its pod template from a Deployment, and in that one's place."""
    reference = rollout.at("spec", "workloadRef")
    key = f"{rollout.at('metadata').text('namespace') or 'default'}/{reference.text('kind')}/{reference.text('name')}"
    referred = next((workload for workload in workloads if _template_key(workload.kind, workload.source) == key), None)
    if referred is None:
        findings.warning(reference.place, "is not in the input, so this Rollout's pods are left out of plans; add it")
        return workloads
    source = decode_object(rollout, wire.ReferringRollout, findings)
    if source is None:
        return workloads
    spec = referred.source.spec
    as_workload = wire.Workload(source.metadata, replace(spec, replicas=source.spec.replicas))
    scaled_down = referred._replace(source=replace(referred.source, spec=replace(spec, replicas=0)))
    return [*(scaled_down if other is referred else other for other in workloads), _Workload(rollout, as_workload)]


def _workloads_without_pods(workloads: Sequence[_Workload], written_pods: Sequence[wire.Pod]) -> list[_Workload]:
    """Returns the workloads whose pods have to be generated.

    To count no pod twice, this leaves out a workload that has a pod in the input, and a ReplicaSet whose Deployment is
    in the input.
    """
    deployments = {
        (_namespace_of(workload.source.metadata), workload.source.metadata.name)
        for workload in workloads
        if workload.kind in ("Deployment", _ROLLOUT)
    }
    without_pods = []
    for workload in workloads:
        metadata = workload.source.metadata
        owner = decode.controller(metadata)
        has_deployment = owner is not None and (_namespace_of(metadata), owner.name) in deployments
        if not has_deployment and not any(_belongs_to(pod, workload.source) for pod in written_pods):
            without_pods.append(workload)
    return without_pods


def _belongs_to(pod: wire.Pod, workload: wire.Workload) -> bool:
    """Whether the workload owns the pod, directly or through a ReplicaSet, or selects the pod by its labels."""
    if _namespace_of(pod.metadata) != _namespace_of(workload.metadata):
        return False
    if owner := decode.controller(pod.metadata):
        # A Deployment names its ReplicaSets "<name>-<pod-template-hash>".
        deployment_name = owner.name.removesuffix("-" + pod.metadata.labels.get("pod-template-hash", ""))
        if workload.metadata.name in (owner.name, deployment_name):
            return True
    selector = shapes.label_selector(workload.spec.selector) if workload.spec.selector else ()
    return bool(selector) and satisfied(selector, pod.metadata.labels)


def _replica_count(workload: _Workload) -> int:
    """Returns how many pods the workload's controller would run at once."""
    spec = workload.source.spec
    if workload.kind != "Job":
        return spec.replicas
    has_ended = any(
        condition.type in ("Complete", "Failed") and condition.status == "True"
        for condition in workload.source.status.conditions
    )
    if has_ended or spec.suspend:
        return 0
    return spec.parallelism if spec.completions is None else min(spec.parallelism, spec.completions)


def _within_limits(workloads: Sequence[_Workload], findings: Findings) -> Sequence[_Workload]:
    """Returns the workloads, or none after reporting the one at which their pods or volumes become too many."""
    pods = volumes = 0
    for workload in workloads:
        spec = workload.source.spec
        count = _replica_count(workload)
        ephemeral_volumes = [volume for volume in spec.template.spec.volumes if volume.ephemeral]
        pods += count
        volumes += count * (len(spec.volume_claim_templates) + len(ephemeral_volumes))
        if pods > MAX_PODS or volumes > MAX_VOLUMES:
            limit = f"{MAX_PODS:,} pods" if pods > MAX_PODS else f"{MAX_VOLUMES:,} volumes"
            place = workload.document.at("spec").place_of("replicas")
            findings.error(place, f"more than the limit of {limit} in the whole input; lower it")
            return []
    return workloads


def _replicas(workload: _Workload, generated_claims: dict[str, PersistentVolumeClaim]) -> list[Pod]:
    """Returns the pods that the workload's controller would create, and adds their volumes to `generated_claims`."""
    count = _replica_count(workload)
    spec = workload.source.spec
    namespace = _namespace_of(workload.source.metadata)
    name = workload.source.metadata.name
    owner = wire.Owner(workload.kind, name, controller=True)
    metadata = replace(spec.template.metadata, namespace=namespace, owner_references=(owner,))
    has_volume_per_pod = spec.volume_claim_templates or any(volume.ephemeral for volume in spec.template.spec.volumes)
    pods: list[Pod] = []
    for index in range(count):
        pod_name = f"{name}-{index}"
        if pods and not has_volume_per_pod:
            pods.append(replace(pods[0], name=pod_name))  # only the name differs, and decoding a pod is slow
            continue
        pod = _pod(replace(spec.template, metadata=replace(metadata, name=pod_name)), generated_claims)
        volume_claims = {
            f"{template.metadata.name}-{pod_name}": decode_storage.volume_claim(template)
            for template in spec.volume_claim_templates
        }
        for claim_name, volume_claim in volume_claims.items():
            generated_claims[f"{namespace}/{claim_name}"] = volume_claim
        pods.append(replace(pod, volume_claims=(*pod.volume_claims, *volume_claims)))
    return pods


def _pod(source: wire.Pod, generated_claims: dict[str, PersistentVolumeClaim]) -> Pod:
    """Returns the model's pod, and adds its ephemeral volumes to `generated_claims`.

    No scheduler has seen a pod in a file, so a pod with no node and no scheduling gate counts as unschedulable.
    """
    namespace = _namespace_of(source.metadata)
    name = source.metadata.name
    for volume in source.spec.volumes:
        if volume.ephemeral:
            volume_claim = decode_storage.volume_claim(volume.ephemeral.volume_claim_template)
            generated_claims[f"{namespace}/{name}-{volume.name}"] = volume_claim
    pod = replace(decode.pod(source), unschedulable=not source.spec.node_name and not source.spec.scheduling_gates)
    if pod.uid:
        return pod  # printed by a cluster, so its owner references are complete
    # A pod written by hand stands for a workload's pod, even if it names no owner.
    if not (pod.owner_kind or source.metadata.owner_references):
        pod = replace(pod, owner_kind="ReplicaSet", owner_name=name)
    asks_to_surge = source.metadata.annotations.surge == "true" and pod.owner_kind in ("ReplicaSet", "Deployment")
    return replace(pod, asks_to_surge=asks_to_surge)


def _node(source: wire.Node) -> Node:
    """Returns the model's node. Without a Ready condition it is Ready, and without an instance id its name is used."""
    node = decode.node(source)
    has_ready_condition = any(condition.type == "Ready" for condition in source.status.conditions)
    return replace(node, ready=node.ready or not has_ready_condition, instance_id=node.instance_id or node.name)


def _pod_budget(source: wire.PodDisruptionBudget, pods: Sequence[Pod]) -> PodDisruptionBudget:
    """Returns the model's budget. Without a status, its allowed disruptions are computed from the input's pods."""
    budget = decode.pod_budget(source)
    if source.status.disruptions_allowed is not None:
        return budget
    covered = [pod for pod in pods if budget.covers(pod) and not pod.finished and pod.deletion_timestamp is None]
    return replace(budget, allowed=allowed_disruptions(source.spec, covered))


def allowed_disruptions(spec: wire.PodBudgetSpec, covered: Sequence[Pod]) -> int:
    """Returns how many pods a PodDisruptionBudget lets go. `covered` are its pods that are not ending or ended."""
    if spec.max_unavailable is None:
        desired_healthy = _pod_count(spec.min_available or 0, len(covered))
    else:
        desired_healthy = len(covered) - _pod_count(spec.max_unavailable, len(covered))
    current_healthy = sum(1 for pod in covered if pod.node and not pod.unready)
    return max(current_healthy - desired_healthy, 0)


def _pod_count(count_or_percentage: int | str, total: int) -> int:
    """Returns a count as it is, or a percentage such as "50%" of `total`, rounded up as Kubernetes does."""
    if isinstance(count_or_percentage, int):
        return count_or_percentage
    percentage = int(min(max(float(count_or_percentage[:-1]), 0), 100))  # a float takes any number of digits
    return divide_rounding_up(total * percentage, 100)


def _with_assumed_classes(storage: Storage) -> Storage:
    """If the input has no StorageClass, assumes that every class named makes EBS volumes in the pod's zone."""
    if storage.classes:
        return storage
    names = {volume_claim.storage_class or "default" for volume_claim in storage.claims.values()}
    assumed = {name: StorageClass(EBS_DRIVER, is_default=name == "default") for name in sorted(names)}
    return replace(storage, classes=assumed)
