"""Live pools: following the pools, node classes, overlays and buffers in the cluster, if the Cluster asks for that.

Each edit is validated. The last good version of each object is kept in the bucket, and serves while an edit is refused.
"""

import hashlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from http import HTTPStatus

import msgspec
from msgspec.structs import replace

from joiner.aws import templates
from joiner.aws.clients import AwsError
from joiner.kube import karpenter
from joiner.kube.karpenter import Kind, Object
from joiner.kube.transport import KubeError
from joiner.model.config.headroom import CapacityBuffer
from joiner.model.config.live_pools import (
    DEFINED_IN_FILES,
    ROLE_NOT_ALLOWED,
    TOO_MANY,
    Content,
    Fault,
    LiveObject,
    LivePools,
)
from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import NodePool
from joiner.model.config.pricing import Overlay
from joiner.model.ec2.catalog import InstanceType
from joiner.state import bucket
from joiner.workflows.runtime.runtime import Runtime

_MAX_BUFFERS = 100  # each takes a call in every pass, and any tenant may be allowed to create them
_REPEAT_WARNING_SECONDS = 3600

_Validator = Callable[[Object, LiveObject[Content]], LiveObject[Content]]


def follow(runtime: Runtime, instance_types: Mapping[str, InstanceType]) -> LivePools:
    """Lists and validates the live objects, stores any change, and returns the result. Call it under the lease.

    A list that fails raises, and so is never taken to mean that there are no pools.
    """
    if not runtime.config.cluster.live_pools:
        return LivePools()
    # Pools are listed first, so that a node class which is applied before its pool is never missing.
    listed_pools = karpenter.list_objects(runtime.transport, karpenter.NODE_POOLS)
    listed_classes = karpenter.list_objects(runtime.transport, karpenter.NODE_CLASSES)
    previous = stored(runtime)

    validate_class = partial(_validate_class, runtime)
    classes = _update_entries(runtime, karpenter.NODE_CLASSES, listed_classes, previous.classes, validate_class)
    usable_classes = {
        name: entry.last_valid for name, entry in classes.items() if entry.last_valid
    } | runtime.config.classes
    user_data = {name: entry.user_data for name, entry in classes.items()} | runtime.config.user_data
    validate_pool = partial(_validate_pool, runtime, usable_classes, user_data, instance_types)
    pools = _update_entries(runtime, karpenter.NODE_POOLS, listed_pools, previous.pools, validate_pool)

    # A deleted node class serves for as long as a pool refers to it.
    used_classes = {entry.last_valid.node_class for entry in pools.values() if entry.last_valid}
    for name in used_classes & previous.classes.keys():
        classes.setdefault(name, previous.classes[name])

    overlays = _follow_optional(
        runtime, karpenter.NODE_OVERLAYS, previous.overlays, partial(_validate_overlay, runtime)
    )
    buffers = _follow_optional(
        runtime, karpenter.CAPACITY_BUFFERS, previous.buffers, partial(_validate_buffer, runtime)
    )
    for key in sorted(buffers)[_MAX_BUFFERS:]:
        fault = Fault(TOO_MANY, f"Joiner follows the first {_MAX_BUFFERS} CapacityBuffers; remove some")
        buffers[key] = replace(buffers[key], last_valid=None, fault=fault)

    live = LivePools(pools, classes, is_served=listed_pools is not None, overlays=overlays, buffers=buffers)
    if live != previous:
        try:
            bucket.write_live_pools(runtime.aws, runtime.settings.bucket, live)
        except AwsError as error:
            runtime.telemetry.warning("Live pools not saved", error=str(error))
    return live


def stored(runtime: Runtime) -> LivePools:
    """Reads the live pools from the bucket. If S3 does not answer, returns the last ones that were read."""
    return runtime.cache.get_or_last(
        "live pools", 0, partial(bucket.read_live_pools, runtime.aws, runtime.settings.bucket)
    )


def _follow_optional(
    runtime: Runtime, kind: Kind, previous_entries: dict[str, LiveObject[Content]], validate: _Validator[Content]
) -> dict[str, LiveObject[Content]]:
    """Returns the entries for a kind that launches can do without, and that an older ClusterRole does not allow."""
    try:
        listed = karpenter.list_objects(runtime.transport, kind)
    except KubeError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        warn = partial(runtime.telemetry.warning, "Live objects not listed", kind=kind.plural, error=str(error))
        runtime.cooldowns.once(kind, _REPEAT_WARNING_SECONDS, warn)
        return dict(previous_entries)
    return _validated_entries(runtime, listed, previous_entries, validate, crd_uid=lambda: "")


def _update_entries(
    runtime: Runtime,
    kind: Kind,
    listed: list[Object] | None,
    previous_entries: dict[str, LiveObject[Content]],
    validate: _Validator[Content],
) -> dict[str, LiveObject[Content]]:
    """Returns the entries for the NodePools or the EC2NodeClasses, by name.

    Deleting a CRD deletes every object of its kind, which says nothing about what should become of their nodes. So the
    entry of a missing object is kept if its CRD has gone, or has been created again.
    """
    crd_uid = cache(partial(karpenter.definition_uid, runtime.transport, kind))  # read only if it is needed
    entries = _validated_entries(runtime, listed, previous_entries, validate, crd_uid)
    for name, previous in previous_entries.items():
        if name not in entries and (not crd_uid() or previous.definition != crd_uid()):
            entries[name] = previous
    return entries


def _validated_entries(
    runtime: Runtime,
    listed: list[Object] | None,
    previous_entries: dict[str, LiveObject[Content]],
    validate: _Validator[Content],
    crd_uid: Callable[[], str],
) -> dict[str, LiveObject[Content]]:
    """Returns an entry for each listed object. Only new, edited and refused objects are validated."""
    blank_entry: LiveObject[Content] = LiveObject(uid="", generation=0, digest="", definition="")
    entries: dict[str, LiveObject[Content]] = {}
    for item in listed or ():
        if karpenter.is_deleting(item):
            continue
        metadata = item["metadata"]
        name = karpenter.key_of(item)
        manifest = _as_written(item)
        digest = _digest(manifest, runtime.settings.config_key)
        previous = previous_entries.get(name) or blank_entry
        entry = replace(previous, uid=metadata["uid"], generation=metadata["generation"], digest=digest)
        if entry.uid != previous.uid:
            entry = replace(entry, definition=crd_uid())
        is_edited = digest != previous.digest
        if is_edited or previous.fault:  # a fault's cause may lie elsewhere, as with a node class that was missing
            entry = validate(manifest, replace(entry, fault=None))
        if entry.fault and (is_edited or entry.fault != previous.fault):
            runtime.telemetry.warning("Edit refused", kind=item["kind"], object=name, why=entry.fault.reason)
        entries[name] = entry
    return entries


def _as_written(item: Object) -> Object:
    """Returns the object without its status, and with only its name, namespace and Joiner's annotations as metadata."""
    metadata = item["metadata"]
    annotations = {key: value for key, value in metadata.get("annotations", {}).items() if "joiner.dev/" in key}
    without_status = {key: value for key, value in item.items() if key != "status"}
    identity = {field: metadata[field] for field in ("name", "namespace") if field in metadata}
    return without_status | {"metadata": identity | {"annotations": annotations}}


def _digest(manifest: Object, config_key: str) -> str:
    """Returns a hash that changes when the object is edited, or when a new configuration is deployed."""
    return hashlib.sha256(msgspec.json.encode([manifest, config_key], order="sorted")).hexdigest()


def _validate_class(runtime: Runtime, manifest: Object, entry: LiveObject[NodeClass]) -> LiveObject[NodeClass]:
    """Returns the entry with this EC2NodeClass as its good version, or with the fault that refuses the edit."""
    from joiner.manifests import live_objects  # imported late, as it loads pydantic and is needed only after an edit

    config = runtime.config
    if manifest["metadata"]["name"] in config.classes:
        return _overridden_by_files(entry)
    cluster = replace(config.cluster, version=runtime.control_plane.version)
    try:
        node_class, user_data, warnings = live_objects.read_class(manifest, cluster)
    except live_objects.RefusedError as error:
        return replace(entry, fault=error.fault)

    allowed_profiles = [templates.instance_profile("", allowed, config.cluster) for allowed in config.identity_classes]
    if templates.instance_profile("", node_class, config.cluster) not in allowed_profiles:
        setting = "existing.instanceProfiles" if node_class.instance_profile else "livePools.nodeRoles"
        identity = node_class.instance_profile or node_class.role
        message = f"Joiner may not launch nodes with {identity}; add it to the Cluster's {setting}, and deploy"
        return replace(entry, fault=Fault(ROLE_NOT_ALLOWED, message))
    return replace(entry, last_valid=node_class, user_data=user_data, warnings=warnings)


def _validate_pool(
    runtime: Runtime,
    classes: Mapping[str, NodeClass],
    user_data: Mapping[str, str],
    instance_types: Mapping[str, InstanceType],
    manifest: Object,
    entry: LiveObject[NodePool],
) -> LiveObject[NodePool]:
    """Returns the entry with this NodePool as its good version, or with the fault that refuses the edit."""
    from joiner.manifests import live_objects  # imported late, as above

    if any(pool.name == manifest["metadata"]["name"] for pool in runtime.config.pools):
        return _overridden_by_files(entry)
    try:
        pool, warnings = live_objects.read_pool(manifest, runtime.config.cluster, classes, user_data, instance_types)
    except live_objects.RefusedError as error:
        return replace(entry, fault=error.fault)
    return replace(entry, last_valid=pool, warnings=warnings)


def _validate_overlay(runtime: Runtime, manifest: Object, entry: LiveObject[Overlay]) -> LiveObject[Overlay]:
    from joiner.manifests import live_objects  # imported late, as above

    if any(overlay.name == manifest["metadata"]["name"] for overlay in runtime.config.cluster.overlays):
        return _overridden_by_files(entry)
    try:
        overlay, warnings = live_objects.read_overlay(manifest)
    except live_objects.RefusedError as error:
        return replace(entry, fault=error.fault)
    return replace(entry, last_valid=overlay, warnings=warnings)


def _validate_buffer(
    runtime: Runtime, manifest: Object, entry: LiveObject[CapacityBuffer]
) -> LiveObject[CapacityBuffer]:
    from joiner.manifests import live_objects  # imported late, as above

    if any(
        f"{buffer.namespace}/{buffer.name}" == karpenter.key_of(manifest) for buffer in runtime.config.cluster.buffers
    ):
        return _overridden_by_files(entry)
    try:
        buffer, warnings = live_objects.read_buffer(manifest)
    except live_objects.RefusedError as error:
        return replace(entry, fault=error.fault)
    return replace(entry, last_valid=buffer, warnings=warnings)


def _overridden_by_files(entry: LiveObject[Content]) -> LiveObject[Content]:
    fault = Fault(
        DEFINED_IN_FILES, "Joiner's own files have one of this name, which is used instead; keep one of the two"
    )
    return replace(entry, last_valid=None, user_data="", fault=fault)
