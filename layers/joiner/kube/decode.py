"""Converting Kubernetes objects to the model's types. API responses and manifest files both come through here."""

import hashlib
import re
from collections.abc import Iterable
from datetime import datetime

from joiner.kube import shapes, wire
from joiner.model.config.headroom import PodTemplate
from joiner.model.k8s import gangs, labels
from joiner.model.k8s.gangs import GangRef
from joiner.model.k8s.nodes import REPAIR_POLICIES, Node
from joiner.model.k8s.pods import PLACEHOLDER_KIND, DaemonSet, Pod, PodDisruptionBudget, PodResourceClaim
from joiner.model.k8s.quantities import parse_duration
from joiner.model.k8s.requirements import INTEGER
from joiner.model.k8s.taints import CORDONED, Taint, Toleration
from joiner.model.k8s.unreadable import UnreadableObject

# The DaemonSet controller gives these to each of its pods.
_DAEMON_TOLERATIONS = tuple(
    Toleration(f"node.kubernetes.io/{condition}", "Exists")
    for condition in ("not-ready", "unreachable", "disk-pressure", "memory-pressure", "pid-pressure", "unschedulable")
)
_GANG_LABELS = ("scheduling.x-k8s.io/pod-group", "pod-group.scheduling.sigs.k8s.io/name")  # the coscheduling plugin's
_REPLICA_SET_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,252}")
# Nobody knows what removing an unreadable pod or node would break. This follows "is annotated" in messages.
_PROTECTED_AS_UNREADABLE = f"{labels.DO_NOT_DISRUPT} in effect, as Joiner cannot read it"


def pods(sources: Iterable[wire.Pod]) -> list[Pod]:
    """Converts a list of pods.

    The API server lists a workload's replicas side by side, so most pods can reuse the previous pod's shape and labels,
    which saves time and memory.
    """
    converted: list[Pod] = []
    previous_inputs = None
    for source in sources:
        inputs = shapes.shape_inputs(source)
        twin = converted[-1] if inputs == previous_inputs else None
        converted.append(pod(source, twin))
        previous_inputs = inputs
    return converted


def pod(source: wire.Pod, twin: Pod | None = None) -> Pod:
    """Converts a pod. `twin` is a pod with equal shape inputs, whose namespace, shape and labels are reused."""
    metadata = source.metadata
    annotations = metadata.annotations
    spec = source.spec
    status = source.status
    namespace = twin.namespace if twin else _namespace(metadata)
    unreadable = _problem(metadata)
    protected_by, protected_for = (_PROTECTED_AS_UNREADABLE, None) if unreadable else _pod_protection(annotations)
    conditions = {condition.type: condition for condition in status.conditions}
    scheduled = conditions.get("PodScheduled")
    ready = conditions.get("Ready")
    # A pod that surge has detached still counts as its ReplicaSet's pod.
    detached_at = _detached_at(metadata) if annotations.detached_from else None
    owner = controller(metadata) if detached_at is None else wire.Owner("ReplicaSet", annotations.detached_from)
    owner_kind = _owner_kind(owner) if owner else ""
    is_deployment_pod = owner_kind == "ReplicaSet" and labels.TEMPLATE_HASH in metadata.labels
    # A successor could not start on another node while its predecessor holds a claim that both name.
    can_surge = is_deployment_pod and not any(entry.resource_claim_name for entry in spec.resource_claims)
    return Pod(
        namespace=namespace,
        name=metadata.name,
        shape=twin.shape if twin else shapes.shape(source, namespace),
        labels=twin.labels if twin else metadata.labels,
        uid=metadata.uid,
        node=spec.node_name,
        owner_kind="Node" if annotations.mirror else owner_kind,  # a mirror pod stands for a static pod
        owner_name=_plain_name(owner.name) if owner else "",
        priority=spec.priority,
        unschedulable=scheduled is not None and scheduled.reason == "Unschedulable",
        nominated_node=status.nominated_node_name,
        finished=status.phase in ("Succeeded", "Failed"),
        unready=status.phase == "Pending" or (ready is not None and ready.status != "True"),
        protected_by=protected_by,
        protected_for=protected_for,
        safe_to_evict=annotations.safe_to_evict == "true",
        deletion_cost=_cost(annotations.deletion_cost),
        disruption_cost=_cost(annotations.disruption_cost) if annotations.disruption_cost else None,
        is_starting=bool(spec.node_name) and status.phase == "Pending",
        is_gated=bool(spec.scheduling_gates),
        grace_seconds=spec.termination_grace_period_seconds,
        created_at=timestamp(metadata.creation_timestamp),
        started_at=timestamp(status.start_time),
        deletion_timestamp=timestamp(metadata.deletion_timestamp),
        volume_claims=_volume_claim_names(source),
        asks_to_surge=detached_at is not None or (can_surge and annotations.surge == "true"),
        detached_at=detached_at,
        unreadable=unreadable,
        needs_scheduler=_needs_scheduler(source),
        node_affinity_weights=shapes.node_affinity_weights(source),
        resource_claims=_resource_claims(source) if spec.resource_claims else (),
        gang=_gang(source),
        has_succeeded=status.phase == "Succeeded",
    )


def template(source: wire.Workload) -> PodTemplate:
    """Returns the shape and labels of a workload's pods, with the workload's replica count."""
    pod_template = source.spec.template
    shape = shapes.shape(pod_template, _namespace(source.metadata))
    return PodTemplate(shape, pod_template.metadata.labels, source.spec.replicas)


def daemon_set(source: wire.Workload) -> DaemonSet:
    """Converts a DaemonSet. The shape includes the tolerations that the DaemonSet controller adds."""
    namespace = _namespace(source.metadata)
    pod_template = source.spec.template
    shape = shapes.shape(pod_template, namespace, _DAEMON_TOLERATIONS)
    has_priority = bool(pod_template.spec.priority_class_name or pod_template.spec.priority > 0)
    return DaemonSet(
        namespace,
        source.metadata.name,
        shape,
        pod_template.metadata.labels,
        has_priority,
        uid=source.metadata.uid,
        unreadable=_problem(source.metadata),
    )


def pod_budget(source: wire.PodDisruptionBudget) -> PodDisruptionBudget:
    """Converts a PodDisruptionBudget. A budget that has no status yet allows no eviction, as in the Eviction API.

    Nor does an unreadable one, which covers its whole namespace unless its selector could be read.
    """
    budget = PodDisruptionBudget(
        namespace=_namespace(source.metadata),
        name=source.metadata.name,
        selector=shapes.label_selector(source.spec.selector) if source.spec.selector else None,
        allowed=source.status.disruptions_allowed or 0,
        always_allows_unready=source.spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
    )
    if problem := _problem(source.metadata):
        selector = budget.selector or ()
        return PodDisruptionBudget(
            budget.namespace, budget.name, selector, 0, uid=source.metadata.uid, unreadable=problem
        )
    return budget


def unreadable(kind: str, objects: Iterable[wire.Metadata]) -> tuple[UnreadableObject, ...]:
    """Returns those of one kind's objects that could not be decoded in full."""
    return tuple(
        UnreadableObject(kind, metadata.name, _problem(metadata), metadata.namespace, metadata.uid)
        for metadata in objects
        if _problem(metadata)
    )


def node(source: wire.Node) -> Node:
    """Converts a Node. A cordoned node gets the unschedulable taint, even before Kubernetes has added that taint.

    Joiner's own cordon is left out, as it keeps no planned pod off the node.
    """
    metadata = source.metadata
    spec = source.spec
    status = source.status
    taints = list(map(taint, spec.taints))
    held_until = _held_until(source)
    if held_until is not None:
        taints = [other for other in taints if not other.same_as(CORDONED)]
    elif spec.unschedulable and CORDONED not in taints:
        taints.append(CORDONED)
    return Node(
        name=metadata.name,
        instance_id=_instance_id(spec.provider_id),
        uid=metadata.uid,
        labels=metadata.labels,
        taints=tuple(taints),
        capacity=shapes.amounts(status.capacity),
        allocatable=shapes.amounts(status.allocatable),
        ready=any(condition.type == "Ready" and condition.status == "True" for condition in status.conditions),
        deleting=metadata.deletion_timestamp is not None,
        protected_by=_PROTECTED_AS_UNREADABLE if _problem(metadata) else _node_protection(metadata.annotations),
        created_at=timestamp(metadata.creation_timestamp) or 0,
        fingerprint=metadata.annotations.fingerprint,
        ignored_drift=tuple(metadata.annotations.adopted_with.split()),
        has_finalizer=labels.FINALIZER in metadata.finalizers,
        failing_condition=_failing_condition(status),
        unreadable=_problem(metadata),
        held_until=held_until,
        forbids_repair=labels.protects(metadata.annotations.do_not_repair),
        kubelet_version=status.node_info.kubelet_version,
    )


def taint(source: wire.Taint) -> Taint:
    return Taint(source.key, source.effect, source.value)


def controller(metadata: wire.Metadata) -> wire.Owner | None:
    """Returns the owner that is marked as the object's controller, or None. No other owner would replace it."""
    for owner in metadata.owner_references:
        if owner.controller:
            return owner
    return None


def _cost(annotation: str) -> int:
    return int(annotation) if INTEGER.fullmatch(annotation) else 0


def _owner_kind(owner: wire.Owner) -> str:
    """Returns the owner's kind. A custom resource may have any kind, but its pods must not pass for placeholders."""
    return f"Custom{owner.kind}" if owner.kind == PLACEHOLDER_KIND else _plain_name(owner.kind)


def _plain_name(text: str) -> str:
    """Returns the text if it could be an object's name, and otherwise a digest of it.

    The API server takes any text of any length as an owner's kind or name, or as a provider id. Joiner puts these in
    records and paths.
    """
    if not text or _PLAIN_NAME.fullmatch(text):
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def _instance_id(provider_id: str) -> str:
    """Returns the id in a provider id of the form aws:///ZONE/INSTANCE_ID, or "" for any other."""
    return _plain_name(provider_id.rpartition("/")[2]) if provider_id.startswith("aws://") else ""


def _problem(metadata: wire.Metadata) -> str:
    """Returns why some of the object's fields could not be decoded, or "" if all could."""
    return metadata.problem if isinstance(metadata, wire.PartialMetadata) else ""


def _namespace(metadata: wire.Metadata) -> str:
    """Returns the object's namespace, which a manifest file may leave out."""
    return metadata.namespace or "default"


def _needs_scheduler(source: wire.Pod) -> bool:
    """Whether only a scheduler can place the pod, for a reason that its shape does not show."""
    spec = source.spec
    if spec.scheduler_name not in ("", "default-scheduler") or spec.resource_claims:
        return True
    if spec.workload_ref or spec.scheduling_group:
        return True
    has_exclusive_disk = any(volume.aws_elastic_block_store or volume.iscsi or volume.rbd for volume in spec.volumes)
    return has_exclusive_disk or any(key in source.metadata.labels for key in _GANG_LABELS)


def _gang(source: wire.Pod) -> GangRef | None:
    """Returns the ProvisioningRequest that the pod consumes, or else its PodGroup."""
    metadata, spec = source.metadata, source.spec
    if name := metadata.annotations.consumed_request:
        api_group = gangs.AUTOSCALING
    elif spec.scheduling_group:
        api_group, name = gangs.KUBERNETES, spec.scheduling_group.pod_group_name
    elif group := spec.workload_ref:
        api_group, name = gangs.KUBERNETES, f"{group.name}:{group.pod_group}:{group.pod_group_replica_key}"
    elif name := metadata.annotations.volcano_group:
        api_group = gangs.VOLCANO
    else:
        api_group, name = gangs.COSCHEDULING, next(filter(None, map(metadata.labels.get, _GANG_LABELS)), "")
    return GangRef(api_group, _namespace(metadata), _plain_name(name)) if name else None


def _held_until(source: wire.Node) -> float | None:
    """Returns the deadline of Joiner's hold on the node, or None. A hold that someone has uncordoned is over."""
    deadline = source.metadata.annotations.held_until
    if not deadline:
        return None
    return _annotated_time(deadline) if source.spec.unschedulable else 0


def _volume_claim_names(source: wire.Pod) -> tuple[str, ...]:
    """Returns the names of the pod's PersistentVolumeClaims, including the claims of its ephemeral volumes."""
    volumes = source.spec.volumes
    names = [volume.persistent_volume_claim.claim_name for volume in volumes if volume.persistent_volume_claim]
    names += [f"{source.metadata.name}-{volume.name}" for volume in volumes if volume.ephemeral is not None]
    return tuple(names)


def _resource_claims(source: wire.Pod) -> tuple[PodResourceClaim, ...]:
    generated = {entry.name: entry.resource_claim_name for entry in source.status.resource_claim_statuses}
    return tuple(
        PodResourceClaim(entry.resource_claim_name or generated.get(entry.name, ""), entry.resource_claim_template_name)
        for entry in source.spec.resource_claims
    )


def _failing_condition(status: wire.NodeStatus) -> str:
    """Returns the first condition that calls for repair, such as "Ready is Unknown", or "" for a healthy node."""
    statuses = {condition.type: condition.status for condition in status.conditions}
    for policy in REPAIR_POLICIES:
        if statuses.get(policy.condition_type) == policy.status:
            return policy.condition
    ready = statuses.get("Ready", "True")
    return "" if ready == "True" else f"Ready is {ready}"


def _node_protection(annotations: wire.Annotations) -> str:
    """Returns the annotation that protects a node from disruption, or "" if the node is unprotected."""
    values = (annotations.do_not_disrupt, annotations.do_not_consolidate, annotations.scale_down_disabled)
    for name, value in zip(labels.NODE_PROTECTIONS, values, strict=True):
        if labels.protects(value):
            return name
    return ""


def _pod_protection(annotations: wire.Annotations) -> tuple[str, float | None]:
    """Returns the annotation that protects a pod from disruption, or "", and how long the protection lasts.

    The duration is in seconds from the pod's start. None means that the protection does not expire.
    """
    if annotations.safe_to_evict.lower() == "false":
        return f'{labels.SAFE_TO_EVICT}: "false"', None
    if labels.protects(annotations.do_not_evict):
        return labels.DO_NOT_EVICT, None
    if not labels.protects(annotations.do_not_disrupt):
        return "", None
    try:
        return labels.DO_NOT_DISRUPT, parse_duration(annotations.do_not_disrupt)
    except ValueError:  # the value is no duration, as with "true"
        return labels.DO_NOT_DISRUPT, None


def _detached_at(metadata: wire.Metadata) -> float | None:
    """Returns when surge detached the pod from its ReplicaSet, or None if the pod is not detached.

    Anyone can write these annotations on a pod. So the ReplicaSet's name must be well formed.
    """
    annotations = metadata.annotations
    if labels.DETACHED_HASH not in metadata.labels or not _REPLICA_SET_NAME.fullmatch(annotations.detached_from):
        return None
    return _annotated_time(annotations.detached_at)


def _annotated_time(text: str) -> float:
    """Returns the time in an annotation. One that cannot be read counts as long ago."""
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        return 0


def timestamp(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None
