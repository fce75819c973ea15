"""Fingerprints, which detect drift: a digest of each manifest field that only a new node can pick up.

A fingerprint reads "VERSION field=digest field=digest ...". It depends on the manifests alone and leaves out unset
fields, so a release of Joiner that knows more fields drifts no node. Changing how a field is digested needs a new
VERSION, as fingerprints of different versions are never compared.
"""

import hashlib

import msgspec

from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import NodePool

VERSION = "1"


def fingerprint(pool: NodePool, node_class: NodeClass) -> str:
    """Returns the fingerprint of a node that is built from this NodePool and EC2NodeClass."""
    values = {
        "labels": pool.labels,
        "annotations": pool.annotations,
        "taints": sorted(map(str, pool.taints)),
        "startupTaints": sorted(map(str, pool.startup_taints)),
        "nodeClassRef": pool.node_class,
        "amiFamily": node_class.family,
        "role": node_class.role,
        "instanceProfile": node_class.instance_profile,
        "tags": node_class.tags,
        "kubelet": _kubelet_settings(node_class),
        "userData": node_class.user_data_hash,
        "blockDeviceMappings": {device.name: [device.ebs, device.root] for device in node_class.block_devices},
        "instanceStorePolicy": "RAID0" if node_class.instance_store_raid else "",
        "metadataOptions": node_class.metadata_options,
        "connectionTracking": node_class.connection_tracking,
        "cpuOptions": node_class.cpu_options,
        "detailedMonitoring": node_class.detailed_monitoring or None,
        "associatePublicIPAddress": node_class.public_address,
        "networkInterfaces": sorted([eni.card, eni.device, eni.kind] for eni in node_class.interfaces),
        "context": node_class.context,
    }
    # An explicit False counts as set: associatePublicIPAddress: false differs from leaving it to the subnet.
    digests = (f"{name}={_digest(value)}" for name, value in values.items() if value or value is False)
    return " ".join([VERSION, *digests])


def is_comparable(stored: str) -> bool:
    """Whether a node's fingerprint has the current VERSION."""
    version, _, _ = stored.partition(" ")
    return version == VERSION


def changed_fields(stored: str, current: str) -> list[str]:
    """Returns the names of the fields in which two fingerprints differ, or none if they cannot be compared."""
    if not is_comparable(stored):
        return []
    differing = set(stored.split()) ^ set(current.split())
    return sorted({entry.partition("=")[0] for entry in differing})


def _kubelet_settings(node_class: NodeClass) -> dict[str, object]:
    """Returns the kubelet settings in one flat dict, so that it makes no difference which Joiner knows by name."""
    settings = msgspec.to_builtins(node_class.kubelet)
    settings |= settings.pop("other", {})
    return {name: value for name, value in settings.items() if value not in ({}, (), [])}


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:8]
