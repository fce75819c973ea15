"""User data for Amazon Linux 2023."""

import json

import msgspec

from joiner.bootstrap import mime
from joiner.bootstrap.node import NodeSetup


def render(setup: NodeSetup) -> str:
    """Returns a MIME archive of the node class's userData, followed by Joiner's NodeConfig for nodeadm.

    nodeadm merges NodeConfigs in order, so Joiner's settings win.
    """
    control_plane = setup.control_plane
    modelled_settings = msgspec.to_builtins(setup.kubelet)
    other_settings = modelled_settings.pop("other", {})
    kubelet_config = other_settings | modelled_settings | {"registerWithTaints": msgspec.to_builtins(setup.taints)}
    spec = {
        "cluster": {
            "name": control_plane.name,
            "apiServerEndpoint": control_plane.endpoint,
            "certificateAuthority": control_plane.certificate_authority,
            "cidr": control_plane.service_cidr,
        },
        "kubelet": {"config": kubelet_config, "flags": [setup.label_flag]},
    }
    if setup.instance_store_raid:
        spec["instance"] = {"localStorage": {"strategy": "RAID0"}}
    # JSON is valid YAML, and leaves no doubt about which values are strings.
    document = json.dumps({"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": spec}, sort_keys=True)
    return mime.join([*mime.split(setup.custom_user_data), mime.Part(mime.NODE_CONFIG, document)])
