"""What a node was built from, as a digest of each manifest field that only a new node can take up.

It depends on the manifests alone and leaves out what is unset, so a later version with more fields drifts nothing.
Changing how a field is digested needs a new VERSION, as fingerprints of different versions are never compared.
"""

import hashlib

import msgspec

from joiner.model.config.node_class import NodeClass
from joiner.model.config.node_pool import NodePool

VERSION = "1"


def fingerprint(pool: NodePool, node_class: NodeClass) -> str:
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
        "kubelet": _kubelet(node_class),
        "userData": node_class.user_data_hash,
        "blockDeviceMappings": {each.name: [each.ebs, each.root] for each in node_class.block_devices},
        "instanceStorePolicy": "RAID0" if node_class.instance_store_raid else "",
        "metadataOptions": node_class.metadata_options,
        "connectionTracking": node_class.connection_tracking,
        "cpuOptions": node_class.cpu_options,
        "detailedMonitoring": node_class.detailed_monitoring or None,
        "associatePublicIPAddress": node_class.public_address,
        "networkInterfaces": sorted([each.card, each.device, each.kind] for each in node_class.interfaces),
        "context": node_class.context,
    }
    digests = (f"{name}={_digest(value)}" for name, value in values.items() if value or value is False)
    return " ".join([VERSION, *digests])


def is_comparable(stored: str) -> bool:
    return stored.partition(" ")[0] == VERSION


def changed_fields(stored: str, current: str) -> list[str]:
    differing = set(stored.split()) ^ set(current.split()) if is_comparable(stored) else set()
    return sorted({part.partition("=")[0] for part in differing})


def _kubelet(node_class: NodeClass) -> dict[str, object]:
    """Flat, so that it makes no difference which fields Joiner knows by name."""
    settings = msgspec.to_builtins(node_class.kubelet)
    settings |= settings.pop("other", {})
    return {name: value for name, value in settings.items() if value not in ({}, (), [])}


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:8]
