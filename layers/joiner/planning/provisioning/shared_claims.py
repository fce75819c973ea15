"""The shared claim policy: pods that share a ResourceClaim are planned as one pod, as its devices are on one node."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from joiner.model.k8s import labels
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.quantities import MAX_AMOUNT
from joiner.model.k8s.requirements import ANYWHERE, Requirement
from joiner.model.k8s.storage import Storage
from joiner.model.plan import Plan, UnschedulableCode, UnschedulablePod
from joiner.model.records.backoffs import shape_key
from joiner.model.scenario import Scenario
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import total_requests
from joiner.planning.deadline import Deadline
from joiner.planning.provisioning.chaining import with_pods_to_schedule
from joiner.planning.provisioning.policy import Solve


def shared_claims(scenario: Scenario, solve: Solve, _deadline: Deadline) -> Plan:
    """Plans with one pod in place of each set of pods that share a claim, and then puts the real pods back."""
    sets = _sets_without_node(scenario)
    if not sets:
        return solve(scenario)
    snapshot = scenario.snapshot
    merged_keys = {pod.key for pods in sets.values() for pod in pods}
    pods = [pod for pod in scenario.pods_to_schedule if pod.key not in merged_keys]
    plan = solve(with_pods_to_schedule(scenario, [*pods, *(_as_one(snapshot, pods) for pods in sets.values())]))

    def expanded(planned: Iterable[Pod]) -> tuple[Pod, ...]:
        return tuple(member for pod in planned for member in sets.get(pod.key, [pod]))

    def explained(entry: UnschedulablePod) -> UnschedulablePod:
        if entry.pod.key not in sets:
            return entry
        members = sets[entry.pod.key]
        for reason in _backoffs(snapshot, members).values():
            return replace(entry, code=UnschedulableCode.NODE_NOT_USED, reason=reason)
        together = f"{len(members)} pods share ResourceClaim {entry.pod.shared_claim}, and so need one node"
        return replace(entry, reason=f"{together}: {entry.reason}")

    return replace(
        plan,
        launch=tuple(replace(node, pods=expanded(node.pods)) for node in plan.launch),
        place=tuple(replace(placement, pods=expanded(placement.pods)) for placement in plan.place),
        unschedulable=tuple(
            replace(entry, pod=pod) for entry in map(explained, plan.unschedulable) for pod in expanded([entry.pod])
        ),
        binding_order=expanded(plan.binding_order),
    )


def _sets_without_node(scenario: Scenario) -> dict[str, list[Pod]]:
    """Returns the pods that share each claim, by the first one's key, unless a node was launched for all of them."""
    by_claim = defaultdict(list)
    for pod in scenario.pods_to_schedule:
        if pod.shared_claim and not (pod.claim_node or pod.shape.unsupported):
            by_claim[pod.shared_claim].append(pod)
    if not by_claim:
        return {}
    outstanding = [node.outstanding_shapes.copy() for node in scenario.state_nodes if node.outstanding_shapes]
    sets = {}
    for pods in by_claim.values():
        shapes = Counter(pod.shape for pod in pods)
        if awaiting := next((each for each in outstanding if shapes <= each), None):
            awaiting -= shapes
        elif len(pods) > 1:
            sets[pods[0].key] = pods
    return sets


def _as_one(snapshot: Snapshot, pods: list[Pod]) -> Pod:
    """Returns a pod that fits and tolerates only the nodes on which all of these could run together."""
    first = pods[0]
    shapes: set[PodShape] = {pod.shape for pod in pods}
    requests = total_requests(pods, Storage())
    node_affinity = next((shape.node_affinity for shape in shapes if shape.node_affinity != ANYWHERE), ANYWHERE)
    if backed_off := tuple(_backoffs(snapshot, pods)):  # those are stored for the real pods' shapes
        node_affinity = tuple((*term, Requirement(labels.NODE_POOL, "NotIn", backed_off)) for term in node_affinity)
    shape = replace(
        first.shape,
        request_items=tuple(sorted((resource, min(amount, MAX_AMOUNT)) for resource, amount in requests.items())),
        node_affinity=node_affinity,
        tolerations=tuple(each for each in first.shape.tolerations if all(each in s.tolerations for s in shapes)),
    )
    return replace(first, shape=shape, volume_claims=tuple(name for pod in pods for name in pod.volume_claims))


def _backoffs(snapshot: Snapshot, pods: list[Pod]) -> dict[str, str]:
    """Returns the pools that launch no node for one of the pods' shapes for now, each with the reason."""
    return {
        pool: reason
        for pool in snapshot.node_templates
        for shape in {pod.shape for pod in pods}
        if (reason := snapshot.active_backoffs.get(shape_key(pool, shape)))
    }
