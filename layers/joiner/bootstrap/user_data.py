"""Rendering a node's user data from its node template, in the format of its AMI family."""

import gzip
from collections.abc import Callable

from joiner.bootstrap import al2, al2023, bottlerocket, windows
from joiner.bootstrap.node import NodeSetup, UserDataError
from joiner.model.config.cluster import ControlPlane
from joiner.model.config.node_class import AL2, AL2023, BOTTLEROCKET, CUSTOM, Kubelet
from joiner.model.k8s import labels
from joiner.model.k8s.taints import UNREGISTERED
from joiner.model.node_template import NodeTemplate

MAX_BYTES = 16 * 1024  # EC2's limit, before base64 encoding

# By AMI family. Every other family is a version of Windows.
_RENDERERS: dict[str, Callable[[NodeSetup], str]] = {
    AL2023: al2023.render,
    AL2: al2.render,
    BOTTLEROCKET: bottlerocket.render,
    CUSTOM: lambda setup: setup.custom_user_data,
}
_FAMILIES_THAT_READ_GZIP = (AL2023, AL2, BOTTLEROCKET)
# A kubelet refuses to start if it is given most labels of these domains.
_RESTRICTED_DOMAINS = ("kubernetes.io", "k8s.io")


def render(
    node_template: NodeTemplate,
    chosen_labels: dict[str, str],
    kubelet: Kubelet,
    control_plane: ControlPlane,
    custom_user_data: str,
) -> bytes:
    """Returns the user data that joins a node to the cluster, combined with the node class's `custom_user_data`.

    Labels that depend on the instance type are left out, because EC2 has yet to pick the type. So the node starts with
    the unregistered taint, and registration adds those labels before it removes the taint.

    Raises UserDataError if the custom user data is malformed, or if the result is too large for EC2.
    """
    pool = node_template.pool
    node_class = node_template.node_class
    node_labels = node_template.shared_labels() | chosen_labels
    setup = NodeSetup(
        control_plane=control_plane,
        labels={key: value for key, value in node_labels.items() if not labels.in_domain(key, *_RESTRICTED_DOMAINS)},
        taints=(*pool.taints, *pool.startup_taints, UNREGISTERED),
        kubelet=kubelet,
        instance_store_raid=node_class.instance_store_raid,
        custom_user_data=custom_user_data,
    )
    render_family = _RENDERERS.get(node_class.family, windows.render)
    rendered = render_family(setup).encode()
    # User data that fits is not compressed, so that it stays readable in the EC2 console.
    if len(rendered) > MAX_BYTES and node_class.family in _FAMILIES_THAT_READ_GZIP:
        rendered = gzip.compress(rendered, mtime=0)  # a timestamp would change the launch template's name
    if len(rendered) > MAX_BYTES:
        raise UserDataError(
            f"with Joiner's own part it comes to {len(rendered):,} bytes, and EC2 takes {MAX_BYTES:,} (16 KB); "
            "shorten it, or have it download the rest"
        )
    return rendered
