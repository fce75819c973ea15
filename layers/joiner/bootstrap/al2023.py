"""AL2023: a NodeConfig for nodeadm."""

import json

import msgspec

from joiner.bootstrap import mime
from joiner.bootstrap.node import NodeSetup


def render(setup: NodeSetup) -> str:
    plane = setup.control_plane
    settings = msgspec.to_builtins(setup.kubelet)
    settings = settings.pop("other", {}) | settings | {"registerWithTaints": msgspec.to_builtins(setup.taints)}
    spec = {
        "cluster": {
            "name": plane.name,
            "apiServerEndpoint": plane.endpoint,
            "certificateAuthority": plane.certificate_authority,
            "cidr": plane.service_cidr,
        },
        "kubelet": {"config": settings, "flags": [setup.label_flag]},
    }
    if setup.instance_store_raid:
        spec["instance"] = {"localStorage": {"strategy": "RAID0"}}
    # JSON is YAML, and leaves no doubt about which values are text.
    document = json.dumps({"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": spec}, sort_keys=True)
    return mime.join([*mime.split(setup.own), mime.Part(mime.NODE_CONFIG, document)])  # the later part wins
