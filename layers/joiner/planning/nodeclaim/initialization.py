"""Judging a node that has registered: whether it is ready, and whether it came out as it was bought."""

from collections.abc import Sequence

from msgspec.structs import replace

from joiner.model.k8s import labels
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import default_allocatable
from joiner.model.k8s.storage import Storage
from joiner.model.k8s.taints import BOOTING, first_untolerated
from joiner.model.plan import Plan
from joiner.model.records.backoffs import BackOff
from joiner.model.records.node_claims import NodeClaim
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import total_requests
from joiner.planning.backoff import back_off

_LONGEST_BACK_OFF_SECONDS = 3600
OPENING_SECONDS = 10  # the scheduler's longest back-off


def is_ready(claim: NodeClaim, node: Node) -> bool:
    """Ready, rid of its startup taints, and advertising the extended resources that its pods need."""
    passing = BOOTING | {taint.key for taint in claim.startup_taints}
    extended = {name for shape, _ in claim.shapes for name, _ in shape.request_items if claim.allocatable.get(name)}
    return (
        node.ready
        and not any(taint.key in passing and taint not in claim.taints for taint in node.taints)
        and all(node.allocatable.get(name) for name in extended)
    )


def pool_back_off(snapshot: Snapshot, failed: NodeClaim) -> BackOff | None:
    """None where the pool has changed since, or where a node of the same time did join, so that it was bad luck."""
    node_template = snapshot.node_templates.get(failed.pool)
    if node_template is None or failed.fingerprint != node_template.fingerprint:
        return None
    alike = (each for each in snapshot.state.claims if (each.pool, each.image) == (failed.pool, failed.image))
    if any(each.ready_at and each.ready_at >= failed.created_at for each in alike) or all(
        image.id != failed.image for image in node_template.resolved.images
    ):
        return None
    why = f"its instance {failed.instance_id} never joined the cluster"
    record = back_off(snapshot.state, [node_template.join_failure_key], why, snapshot.now, _LONGEST_BACK_OFF_SECONDS)
    return replace(record, id=f"{failed.instance_id}/{record.id}")


def misfits(claim: NodeClaim, node: Node, pods: Sequence[Pod]) -> dict[PodShape, str]:
    """The shapes that a node was bought for and turns out not to suit, with what is wrong. `pods` are those on it."""
    found = {}
    daemons = total_requests((pod for pod in pods if pod.is_daemon_or_static), Storage())
    for shape, _ in claim.shapes:
        room = {
            name: node.allocatable.get(name, default_allocatable(name)) - daemons.get(name, 0)
            for name in shape.requests
        }
        if taint := first_untolerated(node.taints, shape.tolerations):
            found[shape] = f"was tainted {taint}"
        elif not shape.selects(node.labels | {labels.NODE_NAME_FIELD: node.name}):
            found[shape] = "lacked a label that the pod selects"
        elif short := [name for name, amount in shape.request_items if amount > room[name]]:
            found[shape] = f"had less {short[0]} than predicted"
    return found


def shapes_being_bound(snapshot: Snapshot, plan: Plan) -> set[PodShape]:
    """The shapes of nodes that have only just opened, while pods that fit there are still unbound.

    The scheduler is then part way through them, and its packing is not ours, so what is left over is not yet known.
    """
    receiving = {each.node for each in plan.place if each.real_pods}
    opening = [c for c in snapshot.state.claims if c.ready_at and snapshot.now < c.ready_at + OPENING_SECONDS]
    if not any(claim.node in receiving for claim in opening):
        return set()
    return {shape for claim in opening for shape, _ in claim.shapes} | {
        pod.shape for claim in opening for pod in snapshot.pods_on(snapshot.node_of(claim))
    }
