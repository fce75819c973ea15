"""Following the cluster's own NodePools and EC2NodeClasses, where the Cluster asks for that."""

import hashlib
import math
from collections.abc import Callable, Mapping
from functools import cache, partial

import msgspec
from msgspec.structs import replace

from joiner.aws import templates
from joiner.aws.clients import AwsError
from joiner.kube import karpenter
from joiner.kube.karpenter import Kind, Object
from joiner.model.config.live_pools import IN_FILES, ROLE_NOT_ALLOWED, Content, Fault, LiveObject, LivePools
from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import NodePool
from joiner.model.ec2.catalog import InstanceType
from joiner.state import bucket
from joiner.workflows.runtime.runtime import Runtime

_MEMO_KEY = "live pools"


def follow(runtime: Runtime, types: Mapping[str, InstanceType]) -> LivePools:
    """Call it under the lease. A list that fails raises, and so is never taken for "no pools"."""
    if not runtime.config.cluster.live_pools:
        return LivePools()
    # Pools first: a class that is applied before its pool is then never missing.
    found_pools = karpenter.listed(runtime.transport, karpenter.NODE_POOLS)
    found_classes = karpenter.listed(runtime.transport, karpenter.NODE_CLASSES)
    before = stored(runtime)
    classes = _updated(runtime, karpenter.NODE_CLASSES, found_classes, before.classes, partial(_judge_class, runtime))
    usable = {name: each.good for name, each in classes.items() if each.good} | runtime.config.classes
    pools = _updated(
        runtime, karpenter.NODE_POOLS, found_pools, before.pools, partial(_judge_pool, runtime, usable, types)
    )
    for name in {each.good.node_class for each in pools.values() if each.good} & before.classes.keys():
        classes.setdefault(name, before.classes[name])  # a deleted class serves for as long as a pool has it
    if (live := LivePools(pools, classes, is_served=found_pools is not None)) != before:
        try:
            bucket.write_live(runtime.aws, runtime.settings.bucket, live)
        except AwsError as error:
            runtime.telemetry.warning("Live pools not saved", error=str(error))
    for each in (each for each in classes.values() if each.good and each.user_data):
        runtime.cache.get(_user_data_key(each.good), math.inf, partial(str, each.user_data))
    return live


def stored(runtime: Runtime) -> LivePools:
    return runtime.cache.get_or_last(_MEMO_KEY, 0, partial(bucket.read_live, runtime.aws, runtime.settings.bucket))


def user_data(runtime: Runtime, node_class: NodeClass) -> str:
    """A snapshot holds only its hash."""
    if node_class.name in runtime.config.classes or not node_class.user_data_hash:
        return runtime.config.user_data.get(node_class.name, "")

    def lost() -> str:
        raise bucket.ConfigError(f"the user data of EC2NodeClass {node_class.name} has not been read in this pass")

    return runtime.cache.get(_user_data_key(node_class), math.inf, lost)


def _user_data_key(node_class: NodeClass | None) -> tuple[str, str]:
    return "user data", node_class.user_data_hash if node_class else ""


def _updated(
    runtime: Runtime,
    kind: Kind,
    found: list[Object] | None,
    before: dict[str, LiveObject[Content]],
    judge: Callable[[Object, LiveObject[Content]], LiveObject[Content]],
) -> dict[str, LiveObject[Content]]:
    definition = cache(partial(karpenter.definition, runtime.transport, kind))
    after: dict[str, LiveObject[Content]] = {}
    for item in (item for item in found or () if not karpenter.is_deleting(item)):
        metadata, source = item["metadata"], _as_written(item)
        digest = hashlib.sha256(msgspec.json.encode([source, runtime.settings.config_key], order="sorted")).hexdigest()
        old: LiveObject[Content] = before.get(metadata["name"]) or LiveObject("", 0, "", "")
        entry = replace(old, uid=metadata["uid"], generation=metadata["generation"], digest=digest)
        entry = entry if entry.uid == old.uid else replace(entry, definition=definition())
        if digest != old.digest or old.fault:  # whose cause may lie elsewhere, as with a class that was missing
            entry = judge(source, replace(entry, fault=None))
        if entry.fault and (entry.fault, digest) != (old.fault, old.digest):
            runtime.telemetry.warning(
                "Edit refused", kind=item["kind"], object=metadata["name"], why=entry.fault.reason
            )
        after[metadata["name"]] = entry
    # Deleting a definition deletes every object of its kind, which says nothing of what is to become of their nodes.
    gone = {name: entry for name, entry in before.items() if name not in after}
    return after | {name: entry for name, entry in gone.items() if not definition() or entry.definition != definition()}


def _as_written(item: Object) -> Object:
    notes = {key: value for key, value in item["metadata"].get("annotations", {}).items() if "joiner.dev/" in key}
    own = {key: value for key, value in item.items() if key != "status"}
    return own | {"metadata": {"name": item["metadata"]["name"], "annotations": notes}}


def _judge_class(runtime: Runtime, source: Object, entry: LiveObject[NodeClass]) -> LiveObject[NodeClass]:
    from joiner.manifests import live  # which loads pydantic, and is needed only after an edit

    files = runtime.config
    if source["metadata"]["name"] in files.classes:
        return _overridden(entry)
    try:
        node_class, own, warnings = live.read_class(
            source, replace(files.cluster, version=runtime.control_plane.version)
        )
    except live.RefusedError as error:
        return replace(entry, fault=error.fault)
    profile = partial(templates.instance_profile, "", cluster=files.cluster)
    if profile(node_class) not in map(profile, files.identities):
        field = "existing.instanceProfiles" if node_class.instance_profile else "livePools.nodeRoles"
        wanted = node_class.instance_profile or node_class.role
        message = f"Joiner may not launch nodes with {wanted}; add it to the Cluster's {field}, and deploy"
        return replace(entry, fault=Fault(ROLE_NOT_ALLOWED, message))
    return replace(entry, good=node_class, user_data=own, warnings=warnings)


def _judge_pool(
    runtime: Runtime,
    classes: Mapping[str, NodeClass],
    types: Mapping[str, InstanceType],
    source: Object,
    entry: LiveObject[NodePool],
) -> LiveObject[NodePool]:
    from joiner.manifests import live

    if any(pool.name == source["metadata"]["name"] for pool in runtime.config.pools):
        return _overridden(entry)
    try:
        pool, warnings = live.read_pool(source, runtime.config.cluster, classes, types)
    except live.RefusedError as error:
        return replace(entry, fault=error.fault)
    return replace(entry, good=pool, warnings=warnings)


def _overridden(entry: LiveObject[Content]) -> LiveObject[Content]:
    fault = Fault(IN_FILES, "Joiner's own files have one of this name, which is used instead; keep one of the two")
    return replace(entry, good=None, user_data="", fault=fault)
