"""User data for Amazon Linux 2."""

import shlex

from joiner.bootstrap import mime
from joiner.bootstrap.node import NodeSetup


def render(setup: NodeSetup) -> str:
    """Returns a MIME archive of the node class's userData, followed by a call to the image's bootstrap script."""
    control_plane = setup.control_plane
    options = {
        "--apiserver-endpoint": control_plane.endpoint,
        "--b64-cluster-ca": control_plane.certificate_authority,
        "--dns-cluster-ip": setup.dns_address,  # without this option, the script guesses the address
        "--use-max-pods": "false",
        "--kubelet-extra-args": setup.kubelet_flags(),
    }
    if control_plane.ipv6:
        options |= {"--ip-family": "ipv6", "--service-ipv6-cidr": control_plane.service_cidr}
    if setup.instance_store_raid:
        options["--local-disks"] = "raid0"
    command = ["/etc/eks/bootstrap.sh", control_plane.name]
    for option, value in options.items():
        command += [option, value]
    script = mime.Part(mime.SHELL, f"#!/bin/bash -e\n{shlex.join(command)}\n")
    return mime.join([*mime.split(setup.custom_user_data), script])
