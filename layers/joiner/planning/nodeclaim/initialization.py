"""Judges a node that has registered: whether it is initialized, and whether it came out as the plan predicted."""

from collections.abc import Sequence

from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import default_allocatable
from joiner.model.k8s.storage import Storage
from joiner.model.k8s.taints import BOOT_TAINT_KEYS, Taint, first_untolerated, is_passing
from joiner.model.records.node_claims import NodeClaim
from joiner.model.state_nodes import total_requests


def is_ready(claim: NodeClaim, node: Node) -> bool:
    """Whether the node is Ready, has lost its startup taints, and advertises every resource that its pods request."""
    return node.ready and not startup_taint_on(claim, node) and not missing_resources(claim, node)


def startup_taint_on(claim: NodeClaim, node: Node) -> Taint | None:
    """Returns a taint that the node has yet to lose: one of booting, a pool's startup taint, or a passing taint."""
    startup_keys = BOOT_TAINT_KEYS | {taint.key for taint in claim.startup_taints}
    for taint in node.taints:
        if (taint.key in startup_keys or is_passing(taint)) and taint not in claim.taints:
            return taint
    return None


def missing_resources(claim: NodeClaim, node: Node) -> set[str]:
    """Returns the resources that the node's pods request, and that it should advertise but does not yet."""
    requested = {resource for shape, _ in claim.shapes for resource in shape.requests}
    return {
        resource for resource in requested if claim.allocatable.get(resource) and not node.allocatable.get(resource)
    }


def unsuitable_shapes(claim: NodeClaim, node: Node, pods: Sequence[Pod]) -> dict[PodShape, str]:
    """Returns the pod shapes that the node was launched for and cannot run, each with what is wrong.

    `pods` are the pods on the node.
    """
    daemon_requests = total_requests((pod for pod in pods if pod.is_daemon_or_static), Storage())

    def free(resource: str) -> int:
        return node.allocatable.get(resource, default_allocatable(resource)) - daemon_requests.get(resource, 0)

    problems = {}
    for shape, _ in claim.shapes:
        if taint := first_untolerated(node.taints, shape.tolerations):
            problems[shape] = f"was tainted {taint}"
        elif not shape.selects(node.labels | {labels.NODE_NAME_FIELD: node.name}):
            problems[shape] = "lacked a label that the pod selects"
        elif short := [resource for resource, amount in shape.request_items if amount > free(resource)]:
            problems[shape] = f"had less {short[0]} than predicted"
    return problems
