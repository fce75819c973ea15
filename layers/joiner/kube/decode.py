"""Kubernetes objects into the model. API responses and manifest files both come through here."""

import re
from collections.abc import Iterable
from datetime import datetime

from joiner.kube import shapes, wire
from joiner.model.config.headroom import PodTemplate
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import REPAIR_POLICIES, Node
from joiner.model.k8s.pods import DaemonSet, Pod, PodDisruptionBudget
from joiner.model.k8s.quantities import ATTACH_PREFIX, Resources, parse_duration
from joiner.model.k8s.requirements import ANYWHERE, INTEGER, Requirement
from joiner.model.k8s.storage import EBS_DRIVER, Storage, StorageClass, Volume, VolumeClaim
from joiner.model.k8s.taints import CORDONED, Taint, Toleration

# The DaemonSet controller gives these to each of its pods.
_DAEMON_TOLERATIONS = tuple(
    Toleration(f"node.kubernetes.io/{condition}", "Exists")
    for condition in ("not-ready", "unreachable", "disk-pressure", "memory-pressure", "pid-pressure", "unschedulable")
)


def pods(sources: Iterable[wire.Pod]) -> list[Pod]:
    """A list has each workload's pods side by side, so most can share the last one's shape and labels."""
    found, last = list[Pod](), None
    for source in sources:
        inputs = shapes.inputs(source)
        found.append(pod(source, found[-1] if inputs == last else None))
        last = inputs
    return found


def pod(source: wire.Pod, twin: Pod | None = None) -> Pod:
    metadata, spec, status = source.metadata, source.spec, source.status
    owner, notes = controller(metadata), metadata.annotations
    protected_by, protected_for = _pod_protection(notes)
    claims = [volume.persistent_volume_claim.claim_name for volume in spec.volumes if volume.persistent_volume_claim]
    claims += [f"{metadata.name}-{volume.name}" for volume in spec.volumes if volume.ephemeral is not None]
    conditions = {each.type: each for each in status.conditions}
    detached_at = _detached_at(metadata) if notes.detached_from else None
    if detached_at is not None:
        owner = wire.Owner("ReplicaSet", notes.detached_from)
    is_of_deployment = notes.surge and owner and owner.kind == "ReplicaSet" and labels.TEMPLATE_HASH in metadata.labels
    return Pod(
        namespace=twin.namespace if twin else metadata.namespace or "default",
        name=metadata.name,
        shape=twin.shape if twin else shapes.shape(source, metadata.namespace or "default"),
        labels=twin.labels if twin else metadata.labels,
        uid=metadata.uid,
        node=spec.node_name,
        owner_kind="Node" if metadata.annotations.mirror else owner.kind if owner else "",
        owner_name=owner.name if owner else "",
        priority=spec.priority,
        unschedulable="PodScheduled" in conditions and conditions["PodScheduled"].reason == "Unschedulable",
        nominated_node=status.nominated_node_name,
        finished=status.phase in ("Succeeded", "Failed"),
        unready=status.phase == "Pending" or ("Ready" in conditions and conditions["Ready"].status != "True"),
        protected_by=protected_by,
        protected_for=protected_for,
        safe_to_evict=notes.safe_to_evict == "true",
        deletion_cost=int(notes.deletion_cost) if INTEGER.fullmatch(notes.deletion_cost) else 0,
        grace_seconds=spec.termination_grace_period_seconds,
        created_at=_seconds(metadata.creation_timestamp),
        started_at=_seconds(status.start_time),
        deleted_by=_seconds(metadata.deletion_timestamp),
        volume_claims=tuple(claims),
        asks_to_surge=detached_at is not None or bool(is_of_deployment and notes.surge == "true"),
        detached_at=detached_at,
    )


def template(source: wire.Workload) -> PodTemplate:
    own = source.spec.template
    return PodTemplate(
        shapes.shape(own, source.metadata.namespace or "default"), own.metadata.labels, source.spec.replicas
    )


def daemon_set(source: wire.Workload) -> DaemonSet:
    namespace, template = source.metadata.namespace or "default", source.spec.template
    shape = shapes.shape(template, namespace, _DAEMON_TOLERATIONS)
    has_priority = bool(template.spec.priority_class_name or template.spec.priority > 0)
    return DaemonSet(namespace, source.metadata.name, shape, template.metadata.labels, has_priority)


def pod_budget(source: wire.PodBudget) -> PodDisruptionBudget:
    """One that its controller has not reached yet allows nothing, as the Eviction API would find."""
    return PodDisruptionBudget(
        namespace=source.metadata.namespace or "default",
        name=source.metadata.name,
        selector=shapes.label_selector(source.spec.selector) if source.spec.selector else None,
        allowed=source.status.disruptions_allowed or 0,
        frees_unready=source.spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
    )


def storage(
    claims: Iterable[wire.VolumeClaim],
    volumes: Iterable[wire.PersistentVolume],
    classes: Iterable[wire.StorageClass],
    csi_nodes: Iterable[wire.CsiNode],
) -> Storage:
    return Storage(
        claims={f"{each.metadata.namespace or 'default'}/{each.metadata.name}": volume_claim(each) for each in claims},
        volumes={each.metadata.name: _volume(each) for each in volumes},
        classes={each.metadata.name: _storage_class(each) for each in classes},
        attach_limits={each.metadata.name: _attach_limits(each) for each in csi_nodes},
    )


def volume_claim(source: wire.VolumeClaim) -> VolumeClaim:
    return VolumeClaim(
        volume=source.spec.volume_name,
        storage_class=source.spec.storage_class_name,
        selected_node=source.metadata.annotations.selected_node,
        for_one_pod="ReadWriteOncePod" in source.spec.access_modes,
        deleting=source.metadata.deletion_timestamp is not None,
    )


def node(source: wire.Node) -> Node:
    metadata, spec, status = source.metadata, source.spec, source.status
    taints = [taint(each) for each in spec.taints]
    if spec.unschedulable and CORDONED not in taints:
        taints.append(CORDONED)
    notes = metadata.annotations
    values = (notes.do_not_disrupt, notes.do_not_consolidate, notes.scale_down_disabled)
    protections = zip(labels.NODE_PROTECTIONS, values, strict=True)
    return Node(
        name=metadata.name,
        instance_id=spec.provider_id.rpartition("/")[2] if spec.provider_id.startswith("aws://") else "",
        uid=metadata.uid,
        labels=metadata.labels,
        taints=tuple(taints),
        capacity=shapes.amounts(status.capacity),
        allocatable=shapes.amounts(status.allocatable),
        ready=any(c.type == "Ready" and c.status == "True" for c in status.conditions),
        deleting=metadata.deletion_timestamp is not None,
        protected_by=next((name for name, value in protections if labels.protects(value)), ""),
        created_at=_seconds(metadata.creation_timestamp) or 0,
        fingerprint=notes.fingerprint,
        ignored_drift=tuple(notes.adopted_with.split()),
        has_finalizer=labels.FINALIZER in metadata.finalizers,
        failing_condition=_failing_condition(status),
    )


def taint(source: wire.Taint) -> Taint:
    return Taint(source.key, source.effect, source.value)


def controller(metadata: wire.Metadata) -> wire.Owner | None:
    for owner in (owners := metadata.owner_references):
        if owner.controller:
            return owner
    return owners[0] if owners else None


def _volume(source: wire.PersistentVolume) -> Volume:
    spec, own = source.spec, source.metadata.labels
    # Volumes made before node affinity existed give their zones in a label, joined by two underscores.
    zones = [own[key] for key in own if labels.SYNONYMS.get(key, key) == labels.ZONE and "kubernetes.io/" in key]
    in_zone = tuple(Requirement(labels.ZONE, "In", tuple(value.split("__"))) for value in zones)
    driver = spec.csi.driver if spec.csi else EBS_DRIVER if spec.aws_elastic_block_store is not None else ""
    return Volume(driver, shapes.node_terms(in_zone, spec.node_affinity.required))


def _storage_class(source: wire.StorageClass) -> StorageClass:
    terms = tuple(
        tuple(Requirement(each.key, "In", each.values) for each in term.match_label_expressions)
        for term in source.allowed_topologies
    )
    return StorageClass(
        driver=EBS_DRIVER if source.provisioner == "kubernetes.io/aws-ebs" else source.provisioner,
        terms=terms or ANYWHERE,
        waits_for_pod=source.volume_binding_mode == "WaitForFirstConsumer",
        is_default=source.metadata.annotations.default_class == "true",
    )


def _attach_limits(source: wire.CsiNode) -> Resources:
    counts = {ATTACH_PREFIX + driver.name: driver.allocatable.count for driver in source.spec.drivers or ()}
    return {resource: count for resource, count in counts.items() if count is not None}


def _failing_condition(status: wire.NodeStatus) -> str:
    """Returns the first condition that calls for repair, such as "Ready is Unknown", or "" for a healthy node."""
    statuses = {condition.type: condition.status for condition in status.conditions}
    for policy in REPAIR_POLICIES:
        if statuses.get(policy.condition_type) == policy.status:
            return policy.condition
    ready = statuses.get("Ready", "True")
    return "" if ready == "True" else f"Ready is {ready}"


def _pod_protection(notes: wire.Annotations) -> tuple[str, float | None]:
    """The annotation that protects a pod, and for how long from its start."""
    if notes.safe_to_evict.lower() == "false":
        return f'{labels.SAFE_TO_EVICT}: "false"', None
    if labels.protects(notes.do_not_evict):
        return labels.DO_NOT_EVICT, None
    if not labels.protects(notes.do_not_disrupt):
        return "", None
    try:
        return labels.DO_NOT_DISRUPT, parse_duration(notes.do_not_disrupt)
    except ValueError:
        return labels.DO_NOT_DISRUPT, None


def _detached_at(metadata: wire.Metadata) -> float | None:
    """Anyone can write these on a pod, so a time that cannot be read counts as long ago."""
    if labels.DETACHED_HASH not in metadata.labels or not re.fullmatch(
        r"[a-z0-9][a-z0-9.-]*", metadata.annotations.detached_from
    ):
        return None
    try:
        return datetime.fromisoformat(metadata.annotations.detached_at).timestamp()
    except (ValueError, OverflowError):
        return 0


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None
