"""Checking each removal under way against the latest plan: whether its pods have somewhere to go, and when."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from joiner.model.k8s.pods import Pod
from joiner.model.plan import Plan
from joiner.model.records.disruptions import EVENT_LEAD_SECONDS, REPLACE_SECONDS, Disruption, Phase
from joiner.model.records.node_claims import NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption.budgets import Budgets

_UNDATED_EVENT_SECONDS = 24 * 3600


class Cancellation(Struct, frozen=True):
    disruption: Disruption
    why: str
    backs_off: bool = True


def revalidate(snapshot: Snapshot, plan: Plan) -> Iterator[Disruption | Cancellation]:
    """The records that have to change."""
    under_way = [each for each in snapshot.state.disruptions if each.is_under_way and each.replaces_first]
    reviewer = _Reviewer(snapshot, plan) if under_way else None
    for disruption in under_way:
        assert reviewer is not None
        if disruption.reason.rules.cancellable and (call_off := reviewer.call_off(disruption)):
            yield call_off
        elif (updated := reviewer.updated(disruption)) != disruption:
            yield updated


class _Reviewer:
    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        self._snapshot, self._budgets = snapshot, Budgets(snapshot)
        self._claims = {claim.id: claim for claim in snapshot.state.claims}
        self._nodes = {node.name: node for node in snapshot.nodes}
        joining = {
            (node.name if (node := snapshot.node_of(claim)) else claim.id): claim.id
            for claim in snapshot.state.claims
            if claim.phase is not NodeClaimPhase.READY
        }
        # By the node that the pods are on, or by their workload if they are pending.
        self._stuck = {_source(each.pod): each for each in reversed(plan.unschedulable)}
        self._unbought = {_source(pod): pod for node in plan.launch for pod in node.pods}
        self._awaited: dict[str, set[str]] = defaultdict(set)
        for placement in (each for each in plan.place if each.node in joining):
            for pod in placement.pods:
                self._awaited[_source(pod)].add(joining[placement.node])

    def call_off(self, disruption: Disruption) -> Cancellation | None:
        snapshot, sources = self._snapshot, [*(target.node for target in disruption.targets), *disruption.workloads]
        rules = disruption.reason.rules
        is_exact = rules.needs_exact_replacement
        drain = snapshot.pool_statuses[disruption.target.pool].must_drain
        if rules.follows_pool_status and not (drain and drain.reason is disruption.reason):
            return Cancellation(disruption, "its pool has woken", backs_off=False)
        if disruption.phase is Phase.REPLACING:
            if rules.respects_budgets and not self._budgets.size(disruption.target.pool, disruption.reason):
                return Cancellation(disruption, "its budget has closed", backs_off=False)
            if disruption.awaits_room and snapshot.now >= disruption.deadline:
                return Cancellation(disruption, "its replacement was not ready in time")
        for claim in map(self._claims.get, disruption.replacements):
            leaving = snapshot.leaving.get(claim.instance_id) if claim else None
            if leaving and leaving.reason.rules.failed_launch:
                return Cancellation(disruption, "its replacement never joined")
            if is_exact and disruption.phase is Phase.REPLACING and (claim is None or leaving):
                return Cancellation(disruption, "EC2 did not provide the replacement that was planned")
        for source in sources:
            if source in self._stuck and not disruption.reason.rules.ignores_unschedulable:
                return Cancellation(disruption, f"{self._stuck[source].pod.key} had nowhere to go")
            if source in self._unbought and is_exact:
                return Cancellation(disruption, f"{self._unbought[source].key} would have needed a further node")
        return None

    def updated(self, disruption: Disruption) -> Disruption:
        snapshot, names = self._snapshot, [target.node for target in disruption.targets]
        awaited = set().union(*(self._awaited.get(name, ()) for name in names))
        replacements = (*disruption.replacements, *sorted(awaited.difference(disruption.replacements)))
        is_short = any(name in self._unbought for name in names) or any(
            self._claims[claim].phase is not NodeClaimPhase.READY for claim in replacements if claim in self._claims
        )
        if not disruption.reason.rules.cancellable:
            # It cannot be called off, so it waits only for a while, and only for the sake of pods that are running.
            is_serving = any(name in self._nodes and self._nodes[name].ready for name in names)
            until = disruption.started_at + REPLACE_SECONDS
            if disruption.reason.rules.scheduled_by_ec2:  # until which the node is as good as any
                until = (disruption.due_at or disruption.started_at + _UNDATED_EVENT_SECONDS) - EVENT_LEAD_SECONDS
                is_short = is_short or any(name in self._stuck for name in names)
            is_short = is_short and is_serving and snapshot.now < until
        return replace(disruption, replacements=replacements, awaits_room=is_short)


def _source(pod: Pod) -> str:
    return pod.node or pod.workload
