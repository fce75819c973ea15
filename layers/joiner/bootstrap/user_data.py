"""A node's user data, built from its blueprint."""

from msgspec.structs import replace

from joiner.bootstrap import al2023
from joiner.bootstrap.node import NodeSetup, UserDataError
from joiner.model import labels
from joiner.model.blueprint import Blueprint
from joiner.model.cluster import ControlPlane
from joiner.model.taints import UNREGISTERED

MAX_BYTES = 16 * 1024


def render(blueprint: Blueprint, chosen: dict[str, str], max_pods: int, control_plane: ControlPlane, own: str) -> bytes:
    """Labels that depend on the type that EC2 picks cannot be in here. Provision adds them, then lifts the taint."""
    pool, node_class = blueprint.pool, blueprint.node_class
    shared = blueprint.shared_labels() | chosen
    setup = NodeSetup(
        control_plane=control_plane,
        # A kubelet refuses to start with most labels of these domains.
        labels={key: value for key, value in shared.items() if not labels.in_domain(key, "kubernetes.io", "k8s.io")},
        taints=(*pool.taints, *pool.startup_taints, UNREGISTERED),
        kubelet=replace(node_class.kubelet, max_pods=max_pods),
        instance_store_raid=node_class.instance_store_raid,
        own=own,
    )
    rendered = al2023.render(setup).encode()
    if len(rendered) > MAX_BYTES:
        raise UserDataError(f"the user data comes to {len(rendered)} bytes, and EC2 takes {MAX_BYTES}")
    return rendered
