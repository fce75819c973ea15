"""The status that a ProvisioningRequest should have after a plan: the conditions that Kueue reads."""

from typing import NamedTuple

from msgspec.structs import replace

from joiner.model.clock import rfc3339
from joiner.model.k8s import labels
from joiner.model.plan import Plan
from joiner.model.provisioning_requests import BOOKING_SECONDS, Condition, ConditionType, ProvisioningRequest
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode, state_nodes_of

_ACCEPTED = Condition(ConditionType.ACCEPTED, True, "Accepted", "Joiner serves this request")
_NO_CAPACITY = "CapacityIsNotFound"
_MAX_MESSAGE_LENGTH = 1000


class RequestStatus(NamedTuple):
    """The conditions that a ProvisioningRequest should have after this pass."""

    request: ProvisioningRequest
    latest: Condition  # the condition that describes its present state
    conditions: tuple[Condition, ...]  # all that it should have
    zone: str = ""  # of all its nodes, if it has just been provisioned in one zone

    @property
    def code(self) -> str:
        """The latest condition's type, or its reason while it is false."""
        return self.latest.type if self.latest.is_true else self.latest.reason


def statuses(snapshot: Snapshot, plan: Plan) -> list[RequestStatus]:
    """Returns the status of each of the snapshot's requests."""
    is_any_open = any(request.is_open(snapshot.now) for request in snapshot.requests or ())
    nodes = {node.name: node for node in state_nodes_of(snapshot)} if is_any_open else {}
    return [_status(snapshot, plan, request, nodes) for request in snapshot.requests or ()]


def _status(snapshot: Snapshot, plan: Plan, request: ProvisioningRequest, nodes: dict[str, StateNode]) -> RequestStatus:
    if request.final_condition:
        return RequestStatus(request, request.final_condition, request.conditions)
    used = []
    if not request.is_open(snapshot.now):
        latest = _ending(request)
    elif request.provisioned_at is not None:
        latest = _while_booked(snapshot, plan, request)
    else:
        names = {each.node for each in plan.place if any(pod.gang == request.ref for pod in each.pods)}
        used = [node for name, node in nodes.items() if name in names]
        latest = _until_provisioned(snapshot, plan, request, used)
    latest = replace(latest, message=latest.message[:_MAX_MESSAGE_LENGTH])

    conditions = {condition.type: condition for condition in request.conditions}
    for condition in (_ACCEPTED, latest):
        stored = conditions.get(condition.type)
        since = stored.since if stored and stored.is_true == condition.is_true else snapshot.now
        conditions[condition.type] = replace(condition, since=since)
    zones = {node.labels.get(labels.ZONE, "") for node in used}
    zone = zones.pop() if len(zones) == 1 and latest.is_true else ""
    return RequestStatus(request, latest, tuple(conditions.values()), zone)


def _ending(request: ProvisioningRequest) -> Condition:
    if request.provisioned_at is not None:
        message = f"its room was held for {BOOKING_SECONDS // 60} minutes"
        return Condition(ConditionType.BOOKING_EXPIRED, True, "CapacityReservationTimeExpired", message)
    if request.invalid:
        return Condition(ConditionType.FAILED, True, "InvalidRequest", request.invalid)
    message = f"it was not provisioned by {rfc3339(request.ends_at)}"
    if last_word := request.condition(ConditionType.PROVISIONED):
        message += f": {last_word.message}"
    return Condition(ConditionType.FAILED, True, "Expired", message)


def _while_booked(snapshot: Snapshot, plan: Plan, request: ProvisioningRequest) -> Condition:
    members = snapshot.gang_members.get(request.ref, ())
    consumers = [pod for pod in members if not pod.is_requested]
    if sum(bool(pod.node) for pod in consumers) >= request.pod_count:
        return Condition(ConditionType.BOOKING_EXPIRED, True, "CapacityIsUsed", "all of its pods have been scheduled")
    # Kueue deactivates the workload of a revoked request. So one whose pods have come is left to them.
    if not consumers and (refusal := _refusal(plan, request)):
        return Condition(ConditionType.CAPACITY_REVOKED, True, "CapacityIsLost", f"its room was lost: {refusal}")
    provisioned = request.condition(ConditionType.PROVISIONED)
    assert provisioned is not None
    return provisioned


def _until_provisioned(
    snapshot: Snapshot, plan: Plan, request: ProvisioningRequest, used: list[StateNode]
) -> Condition:
    """`used` are the existing and joining nodes on which the plan places the request's pods."""
    if problem := snapshot.gangs_by_ref[request.ref].problem:
        return Condition(ConditionType.PROVISIONED, False, "Waiting", problem)
    if refusal := _refusal(plan, request):
        if not (request.retries or request.may_launch):
            return Condition(ConditionType.FAILED, True, _NO_CAPACITY, refusal)
        return Condition(ConditionType.PROVISIONED, False, _NO_CAPACITY, refusal)
    to_come = sum(node.gang == request.ref for node in plan.launch) + sum(not node.is_ready for node in used)
    if to_come:
        return Condition(ConditionType.PROVISIONED, False, "Provisioning", f"{to_come} node(s) are not ready yet")
    message = f"there is room for its {request.pod_count} pod(s), which is held for {BOOKING_SECONDS // 60} minutes"
    reason = "CapacityIsProvisioned" if request.may_launch else "CapacityIsFound"
    return Condition(ConditionType.PROVISIONED, True, reason, message)


def _refusal(plan: Plan, request: ProvisioningRequest) -> str:
    """Returns why the plan has no room for the request, or "" if it has."""
    if plan.gives_room_to(request.ref):
        return ""
    return next((entry.reason for entry in plan.unschedulable if entry.pod.gang == request.ref), "")
