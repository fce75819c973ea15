"""When a node that was launched for a gang stops being held for it, and whether it is then given back to EC2.

The decision follows from one snapshot and its plan. So whichever pass comes after a crash makes the same one.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from joiner.model.k8s.gangs import GangRef
from joiner.model.k8s.nodes import Node
from joiner.model.k8s.pods import PodShape
from joiner.model.plan import Plan
from joiner.model.records import disruptions
from joiner.model.records.backoffs import gang_key
from joiner.model.records.base import Record
from joiner.model.records.disruptions import Disruption
from joiner.model.records.node_claims import KEEP_SHAPES_SECONDS, NodeClaim, NodeClaimPhase
from joiner.model.records.reasons import Reason
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import awaited_taints
from joiner.planning.backoff import back_off
from joiner.planning.nodeclaim import failed_launches
from joiner.planning.nodeclaim.initialization import unsuitable_shapes

# EC2 bills a partial launch for at least a minute, so a gang that keeps getting one is tried less and less often.
_FIRST_BACK_OFF_SECONDS = 120
_LONGEST_BACK_OFF_SECONDS = 1800


def changes(snapshot: Snapshot, plan: Plan) -> Iterator[list[Record]]:
    """Yields the records to store together, for each node that its gang no longer needs."""
    for ref, claims in snapshot.claims_by_gang.items():
        if ref.is_request and snapshot.requests is None:
            continue
        needed = {each.node for each in plan.place if any(pod.gang == ref for pod in each.pods)}
        refusal = _refusal(snapshot, plan, ref)
        by_claim = [records for claim in claims if (records := _change(snapshot, ref, claim, needed, refusal))]
        is_giving_back = any(isinstance(records[0], Disruption) for records in by_claim)
        if refusal and is_giving_back and gang_key(ref) not in snapshot.active_backoffs:
            yield [_backoff(snapshot, ref)]
        yield from by_claim


def _change(snapshot: Snapshot, ref: GangRef, claim: NodeClaim, needed: set[str], refusal: str) -> list[Record]:
    """Returns the node's removal, or its NodeClaim as an ordinary one, or nothing while it is still held."""
    if claim.phase is NodeClaimPhase.LAUNCHING:  # it has no instance yet
        return []
    node = snapshot.node_of(claim)
    name = node.name if node else claim.id
    is_in_use = claim.id in snapshot.replacement_claim_ids or bool(node and failed_launches.serves_pods(snapshot, node))
    if node and not is_in_use and (faults := _faults(snapshot, claim, node, is_needed=name in needed)):
        removal = _removal(snapshot, claim, f"it was launched for {ref}, and {next(iter(faults.values()))}")
        return [removal, *failed_launches.shape_backoffs(snapshot, claim, faults)]
    if name in needed or name in snapshot.preempting_pods:
        return []
    # Between the end of a PodGroup's pod and its successor, the gang has no use for a node that it will soon need.
    if is_in_use or not (ref.is_request or refusal or needed):
        return [replace(claim, gang=None)]
    if refusal:
        return [_removal(snapshot, claim, refusal)]
    why = "no longer needs it" if ref in snapshot.gangs_by_ref else "has ended, and none of its pods came to the node"
    return [_removal(snapshot, claim, f"{ref} {why}")]


def _faults(snapshot: Snapshot, claim: NodeClaim, node: Node, is_needed: bool) -> dict[PodShape, str]:
    """Returns the shapes that a ready node cannot run. One that the plan still counts on gets a while to settle."""
    if claim.ready_at is None or awaited_taints(snapshot, claim, node):
        return {}
    if is_needed and snapshot.now < claim.ready_at + KEEP_SHAPES_SECONDS:
        return {}
    return unsuitable_shapes(snapshot, claim, node)


def _refusal(snapshot: Snapshot, plan: Plan, ref: GangRef) -> str:
    """Returns why the gang gets none of its nodes, if all its pods are there and only capacity is lacking."""
    entries = [entry for entry in plan.unschedulable if entry.pod.gang == ref]
    is_refused = 0 < snapshot.shortfall_of(ref) <= len(entries) and not plan.gives_room_to(ref)
    return entries[0].reason if is_refused else ""


def _backoff(snapshot: Snapshot, ref: GangRef) -> Record:
    why = "some of its nodes were launched and given back, as the rest could not be had"
    return back_off(
        snapshot.state, [gang_key(ref)], why, snapshot.now, _LONGEST_BACK_OFF_SECONDS, _FIRST_BACK_OFF_SECONDS
    )


def _removal(snapshot: Snapshot, claim: NodeClaim, detail: str) -> Record:
    node = snapshot.node_of(claim)
    target = disruptions.target_of(claim, node.name if node else "")
    return replace(disruptions.begin(Reason.GIVEN_BACK, target, snapshot.now), detail=detail)
