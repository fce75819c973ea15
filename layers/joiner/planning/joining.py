"""Whether a node that has registered is ready for its pods."""

from joiner.model.claims import Claim
from joiner.model.nodes import Node
from joiner.model.taints import BOOTING


def is_ready(claim: Claim, node: Node) -> bool:
    """Ready, rid of its startup taints, and advertising the extended resources that its pods need."""
    passing = BOOTING | {taint.key for taint in claim.startup_taints}
    extended = {name for shape, _ in claim.shapes for name, _ in shape.requests if claim.allocatable.get(name)}
    return (
        node.ready
        and not any(taint.key in passing and taint not in claim.taints for taint in node.taints)
        and all(node.allocatable.get(name) for name in extended)
    )
