"""Live pools: following the NodePools and EC2NodeClasses in the cluster, where the Cluster document asks for that.

Each edit is validated. The last good version of each object is kept in the bucket, and serves while an edit is refused.
"""

import hashlib
from collections.abc import Callable, Mapping
from functools import cache, partial

import msgspec
from msgspec.structs import replace

from joiner.aws import templates
from joiner.aws.clients import AwsError
from joiner.kube import karpenter
from joiner.kube.karpenter import Kind, Object
from joiner.model.config.live_pools import DEFINED_IN_FILES, ROLE_NOT_ALLOWED, Content, Fault, LiveObject, LivePools
from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import NodePool
from joiner.model.ec2.catalog import InstanceType
from joiner.state import bucket
from joiner.workflows.runtime.runtime import Runtime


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
    validate_pool = partial(_validate_pool, runtime, usable_classes, instance_types)
    pools = _update_entries(runtime, karpenter.NODE_POOLS, listed_pools, previous.pools, validate_pool)

    # A deleted node class serves for as long as a pool refers to it.
    used_classes = {entry.last_valid.node_class for entry in pools.values() if entry.last_valid}
    for name in used_classes & previous.classes.keys():
        classes.setdefault(name, previous.classes[name])

    live = LivePools(pools, classes, is_served=listed_pools is not None)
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


def _update_entries(
    runtime: Runtime,
    kind: Kind,
    listed: list[Object] | None,
    previous_entries: dict[str, LiveObject[Content]],
    validate: Callable[[Object, LiveObject[Content]], LiveObject[Content]],
) -> dict[str, LiveObject[Content]]:
    """Returns the entries for one kind of object, by name. Only new, edited and refused objects are validated."""
    crd_uid = cache(partial(karpenter.definition_uid, runtime.transport, kind))  # read only if it is needed
    blank_entry: LiveObject[Content] = LiveObject(uid="", generation=0, digest="", definition="")
    entries: dict[str, LiveObject[Content]] = {}
    for item in listed or ():
        if karpenter.is_deleting(item):
            continue
        metadata = item["metadata"]
        name = metadata["name"]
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

    # Deleting a CRD deletes every object of its kind, which says nothing about what should become of their nodes. So
    # the entry of a missing object is kept if its CRD has gone, or has been created again.
    for name, previous in previous_entries.items():
        if name not in entries and (not crd_uid() or previous.definition != crd_uid()):
            entries[name] = previous
    return entries


def _as_written(item: Object) -> Object:
    """Returns the object without its status, and with only its name and Joiner's annotations as metadata."""
    metadata = item["metadata"]
    annotations = {key: value for key, value in metadata.get("annotations", {}).items() if "joiner.dev/" in key}
    without_status = {key: value for key, value in item.items() if key != "status"}
    return without_status | {"metadata": {"name": metadata["name"], "annotations": annotations}}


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
    instance_types: Mapping[str, InstanceType],
    manifest: Object,
    entry: LiveObject[NodePool],
) -> LiveObject[NodePool]:
    """Returns the entry with this NodePool as its good version, or with the fault that refuses the edit."""
    from joiner.manifests import live_objects  # imported late, as above

    if any(pool.name == manifest["metadata"]["name"] for pool in runtime.config.pools):
        return _overridden_by_files(entry)
    try:
        pool, warnings = live_objects.read_pool(manifest, runtime.config.cluster, classes, instance_types)
    except live_objects.RefusedError as error:
        return replace(entry, fault=error.fault)
    return replace(entry, last_valid=pool, warnings=warnings)


def _overridden_by_files(entry: LiveObject[Content]) -> LiveObject[Content]:
    fault = Fault(
        DEFINED_IN_FILES, "Joiner's own files have one of this name, which is used instead; keep one of the two"
    )
    return replace(entry, last_valid=None, user_data="", fault=fault)
