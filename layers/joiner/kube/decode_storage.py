"""Converting PersistentVolumeClaims, PersistentVolumes, StorageClasses and CSINodes to the model's types."""

from collections.abc import Sequence

from joiner.kube import shapes, wire
from joiner.kube.decode import timestamp, unreadable
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import ATTACH_PREFIX, Resources
from joiner.model.k8s.requirements import ANYWHERE, Requirement
from joiner.model.k8s.storage import EBS_DRIVER, PersistentVolume, PersistentVolumeClaim, Storage, StorageClass


def storage(
    claims: Sequence[wire.VolumeClaim],
    volumes: Sequence[wire.PersistentVolume],
    classes: Sequence[wire.StorageClass],
    csi_nodes: Sequence[wire.CsiNode],
) -> Storage:
    """Converts the storage objects. PersistentVolumeClaims are keyed by "namespace/name", and the rest by name."""
    return Storage(
        claims={source.metadata.key: volume_claim(source) for source in claims},
        volumes={source.metadata.name: _volume(source) for source in volumes},
        classes={source.metadata.name: _storage_class(source) for source in classes},
        attach_limits={source.metadata.name: _attach_limits(source) for source in csi_nodes},
        unreadable=(
            *unreadable("PersistentVolumeClaim", (source.metadata for source in claims)),
            *unreadable("PersistentVolume", (source.metadata for source in volumes)),
            *unreadable("StorageClass", (source.metadata for source in classes)),
            *unreadable("CSINode", (source.metadata for source in csi_nodes)),
        ),
    )


def volume_claim(source: wire.VolumeClaim) -> PersistentVolumeClaim:
    return PersistentVolumeClaim(
        volume=source.spec.volume_name,
        storage_class=source.spec.storage_class_name,
        selected_node=source.metadata.annotations.selected_node,
        for_one_pod="ReadWriteOncePod" in source.spec.access_modes,
        deleting=source.metadata.deletion_timestamp is not None,
        is_bound=bool(source.spec.volume_name and source.metadata.annotations.bind_completed),
        is_half_bound=bool(source.spec.volume_name and not source.metadata.annotations.bind_completed),
        is_lost=source.status.phase == "Lost",
        for_many_nodes=any(mode.endswith("Many") for mode in source.spec.access_modes),
    )


def _volume(source: wire.PersistentVolume) -> PersistentVolume:
    spec = source.spec
    # Volumes made before node affinity existed give their zones in a label, joined by two underscores.
    zone_requirements = tuple(
        Requirement(labels.ZONE, "In", tuple(value.split("__")))
        for key, value in source.metadata.labels.items()
        if labels.SYNONYMS.get(key, key) == labels.ZONE and "kubernetes.io/" in key
    )
    if spec.csi:
        driver = spec.csi.driver
    elif spec.aws_elastic_block_store is not None:
        driver = EBS_DRIVER  # CSI migration hands in-tree EBS volumes to this driver
    else:
        driver = ""
    node_affinity = shapes.node_terms(zone_requirements, spec.node_affinity.required)
    return PersistentVolume(driver, node_affinity, deleting=source.metadata.deletion_timestamp is not None)


def _storage_class(source: wire.StorageClass) -> StorageClass:
    annotations = source.metadata.annotations
    terms = tuple(
        tuple(Requirement(expression.key, "In", expression.values) for expression in term.match_label_expressions)
        for term in source.allowed_topologies
    )
    return StorageClass(
        driver=EBS_DRIVER if source.provisioner == "kubernetes.io/aws-ebs" else source.provisioner,
        terms=terms or ANYWHERE,
        waits_for_pod=source.volume_binding_mode == "WaitForFirstConsumer",
        is_default="true" in (annotations.default_class, annotations.beta_default_class),
        created_at=timestamp(source.metadata.creation_timestamp),
    )


def _attach_limits(source: wire.CsiNode) -> Resources:
    """Returns how many volumes each CSI driver can attach to the node, as resources. Unlimited drivers are left out."""
    counts = {ATTACH_PREFIX + driver.name: driver.allocatable.count for driver in source.spec.drivers or ()}
    return {resource: count for resource, count in counts.items() if count is not None}
