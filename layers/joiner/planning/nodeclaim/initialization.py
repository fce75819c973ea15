"""Judges a node that has registered: whether it is initialized, and whether it came out as the plan predicted."""

from collections.abc import Collection

from joiner.model.device_resources import driver_of, driver_resource, drivers_of
from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import PodShape
from joiner.model.k8s.quantities import default_allocatable, in_words
from joiner.model.k8s.storage import Storage
from joiner.model.k8s.taints import BOOT_TAINT_KEYS, Taint, first_untolerated, is_passing
from joiner.model.records.node_claims import NodeClaim
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import total_requests


def is_ready(snapshot: Snapshot, claim: NodeClaim, node: Node) -> bool:
    """Whether the node is Ready, has lost its startup taints, and offers every device that its pods need."""
    return node.ready and not startup_taint_on(claim, node) and not missing_resources(snapshot, claim, node)


def startup_taint_on(claim: NodeClaim, node: Node) -> Taint | None:
    """Returns a taint that the node has yet to lose: one of booting, a pool's startup taint, or a passing taint."""
    startup_keys = BOOT_TAINT_KEYS | {taint.key for taint in claim.startup_taints}
    for taint in node.taints:
        if (taint.key in startup_keys or is_passing(taint)) and taint not in claim.taints:
            return taint
    return None


def missing_resources(snapshot: Snapshot, claim: NodeClaim, node: Node) -> set[str]:
    """Returns the resources that the node's pods request, and that no device plugin or DRA driver offers yet."""
    shapes = [shape for shape, _ in claim.shapes]
    requested = {resource for shape in shapes for resource in shape.requests}
    unadvertised = {name for name in requested if claim.allocatable.get(name) and not node.allocatable.get(name)}
    return unadvertised | set(map(driver_resource, drivers_of(shapes))).difference(snapshot.allocatable_of(node))


def describe_missing(resources: Collection[str]) -> str:
    """Returns what has yet to happen on a node that lacks these resources."""
    if drivers := sorted(filter(None, map(driver_of, resources))):
        return f"the DRA driver {' or '.join(drivers)} has published no ResourceSlice"
    return f"no device plugin has advertised {' or '.join(sorted(resources))}"


def unsuitable_shapes(snapshot: Snapshot, claim: NodeClaim, node: Node) -> dict[PodShape, str]:
    """Returns the pod shapes that the node was launched for and cannot run, each with what is wrong."""
    daemon_requests = total_requests((pod for pod in snapshot.pods_on(node) if pod.is_daemon_or_static), Storage())
    allocatable = node.allocatable | snapshot.devices.published_by_node.get(node.name, {})

    def free(resource: str) -> int:
        return allocatable.get(resource, default_allocatable(resource)) - daemon_requests.get(resource, 0)

    problems = {}
    for shape, _ in claim.shapes:
        if taint := first_untolerated(node.taints, shape.tolerations):
            problems[shape] = f"was tainted {taint}"
        elif not shape.selects(node.labels | {labels.NODE_NAME_FIELD: node.name}):
            problems[shape] = "lacked a label that the pod selects"
        elif short := [resource for resource, amount in shape.request_items if amount > free(resource)]:
            problems[shape] = f"had less {in_words(short[0])} than predicted"
    return problems
