"""AL2: a call to the image's bootstrap script, after the class's own parts."""

import shlex

from joiner.bootstrap import mime
from joiner.bootstrap.node import NodeSetup


def render(setup: NodeSetup) -> str:
    plane = setup.control_plane
    options = {
        "--apiserver-endpoint": plane.endpoint,
        "--b64-cluster-ca": plane.certificate_authority,
        "--dns-cluster-ip": setup.dns_address,  # left to itself, the script guesses
        "--use-max-pods": "false",
        "--kubelet-extra-args": setup.kubelet_flags(),
    }
    if plane.ipv6:
        options |= {"--ip-family": "ipv6", "--service-ipv6-cidr": plane.service_cidr}
    if setup.instance_store_raid:
        options["--local-disks"] = "raid0"
    call = shlex.join(["/etc/eks/bootstrap.sh", plane.name, *(word for pair in options.items() for word in pair)])
    return mime.join([*mime.split(setup.own), mime.Part(mime.SHELL, f"#!/bin/bash -e\n{call}\n")])
