"""A node's user data, built from its blueprint."""

import gzip
from collections.abc import Callable

from joiner.bootstrap import al2, al2023, bottlerocket, windows
from joiner.bootstrap.node import NodeSetup, UserDataError
from joiner.model.config.cluster import ControlPlane
from joiner.model.config.node_class import AL2, AL2023, BOTTLEROCKET, CUSTOM, Kubelet
from joiner.model.k8s import labels
from joiner.model.k8s.taints import UNREGISTERED
from joiner.model.node_template import NodeTemplate

MAX_BYTES = 16 * 1024

_RENDERERS: dict[str, Callable[[NodeSetup], str]] = {
    AL2023: al2023.render,
    AL2: al2.render,
    BOTTLEROCKET: bottlerocket.render,
    CUSTOM: lambda setup: setup.own,
}


def render(
    node_template: NodeTemplate, chosen: dict[str, str], kubelet: Kubelet, control_plane: ControlPlane, own: str
) -> bytes:
    """Labels that depend on the type that EC2 picks cannot be in here. Provision adds them, then lifts the taint."""
    pool, node_class = node_template.pool, node_template.node_class
    shared = node_template.shared_labels() | chosen
    setup = NodeSetup(
        control_plane=control_plane,
        # A kubelet refuses to start with most labels of these domains.
        labels={key: value for key, value in shared.items() if not labels.in_domain(key, "kubernetes.io", "k8s.io")},
        taints=(*pool.taints, *pool.startup_taints, UNREGISTERED),
        kubelet=kubelet,
        instance_store_raid=node_class.instance_store_raid,
        own=own,
    )
    rendered = _RENDERERS.get(node_class.family, windows.render)(setup).encode()
    if len(rendered) > MAX_BYTES and node_class.family in (AL2023, AL2, BOTTLEROCKET):
        rendered = gzip.compress(rendered, mtime=0)  # only then, so that it stays readable in the console
    if len(rendered) > MAX_BYTES:
        raise UserDataError(
            f"with Joiner's own part it comes to {len(rendered):,} bytes, and EC2 takes {MAX_BYTES:,} (16 KB); "
            "shorten it, or have it download the rest"
        )
    return rendered
