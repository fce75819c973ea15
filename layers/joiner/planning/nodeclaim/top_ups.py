"""Top-up nodes: those for the pods that were left pending when the nodes launched for them had joined.

kube-scheduler fills each new node differently from the plan, so which pods it leaves pending is not known until it has
filled them all. A launch after each node would buy a string of small nodes, and keep the same pods waiting.
"""

from typing import NamedTuple

from joiner.model.plan import NewNode, Plan
from joiner.model.snapshot import Snapshot

SCHEDULER_BACKOFF_SECONDS = 10  # the longest, so by then kube-scheduler has tried every pending pod on a new node
_BOOT_SECONDS = 90  # no top-up waits for a node that was launched longer ago than this


class Launches(NamedTuple):
    """The part of a plan to launch now."""

    nodes: list[NewNode]
    awaits_scheduler: bool  # whether top-ups wait only for kube-scheduler, which sends no event when it has finished


def launches_due(snapshot: Snapshot, plan: Plan) -> Launches:
    """Returns the plan's new nodes, without a pool's top-ups while its other new nodes are booting or being filled.

    If the pool launches for any other pod, its top-ups go along. A gang's nodes never wait.
    """
    booting, filling = _pools_expecting_pods(snapshot, plan)
    waiting = {pool for pool in booting | filling if _has_only_top_ups(snapshot, plan, pool)}
    return Launches([node for node in plan.launch if node.gang or node.pool not in waiting], bool(waiting - booting))


def _pools_expecting_pods(snapshot: Snapshot, plan: Plan) -> tuple[set[str], set[str]]:
    """Returns the pools in which the plan places pending pods on a booting node, and on one that is just ready."""
    expecting = {placement.node for placement in plan.place if any(not pod.node for pod in placement.real_pods)}
    booting, filling = set(), set()
    for claim in snapshot.state.claims:
        node = snapshot.node_of(claim)
        if (node.name if node else claim.id) not in expecting:
            continue
        if claim.ready_at is not None:
            if snapshot.now < claim.ready_at + SCHEDULER_BACKOFF_SECONDS:
                filling.add(claim.pool)
        elif snapshot.now < claim.created_at + _BOOT_SECONDS and not snapshot.has_forced_disruption:
            booting.add(claim.pool)
    return booting, filling


def _has_only_top_ups(snapshot: Snapshot, plan: Plan, pool: str) -> bool:
    """Whether the pool launches only for ordinary pods that are older than a node which has just joined it."""
    joined = [
        claim.created_at
        for claim in snapshot.state.claims
        if claim.pool == pool and snapshot.nominated_shapes(claim) and snapshot.node_of(claim)
    ]
    nodes = [node for node in plan.launch if node.pool == pool]
    if not (joined and nodes and all(node.real_pods for node in nodes)):
        return False
    pods = [pod for node in nodes for pod in node.real_pods]
    if any(pod.node or pod.is_critical for pod in pods):
        return False
    # Pods of one shape are interchangeable, so the plan may have given a newer pod the room of an older one.
    shapes = {pod.shape for pod in pods}
    alike = (pod for pod in snapshot.pending_pods if not shapes.isdisjoint(pod.possible_shapes))
    return max(pod.created_at or 0 for pod in alike) <= max(joined)
