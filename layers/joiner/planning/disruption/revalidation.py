"""Revalidation: checks each disruption under way against the latest plan.

A drain may evict only while its pods have a ready node to go to, and is cancelled if they will get none.

A consolidation is judged by forecasts only until its first eviction. From then on it is committed, and only a pod that
really is pending can change it: see pending_successors.py.
"""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from joiner.model.k8s.pods import Pod
from joiner.model.plan import Plan
from joiner.model.records.disruptions import EVENT_LEAD_SECONDS, REPLACE_SECONDS, Disruption, DisruptionPhase
from joiner.model.records.node_claims import FailedSaving, NodeClaimPhase
from joiner.model.snapshot import Snapshot
from joiner.planning.disruption import pending_successors, small_savings
from joiner.planning.disruption.budgets import Budgets

_UNDATED_EVENT_SECONDS = 24 * 3600  # when a scheduled event without a readable date is taken to be due


class Cancellation(Struct, frozen=True):
    """A disruption to cancel."""

    disruption: Disruption
    why: str
    backs_off: bool = True  # whether the node is then left alone for a while
    failed_savings: dict[str, FailedSaving] = {}  # to store in the NodeClaims that have these ids


def revalidate(snapshot: Snapshot, plan: Plan) -> Iterator[Disruption | Cancellation]:
    """Yields the disruptions to cancel, and the new version of each disruption whose replacements have changed."""
    under_way = [
        disruption for disruption in snapshot.state.disruptions if disruption.is_under_way and disruption.replaces_first
    ]
    if not under_way:
        return
    revalidator = _Revalidator(snapshot, plan)
    nodes_to_keep = pending_successors.nodes_to_keep(snapshot, plan)
    for disruption in under_way:
        if disruption.id in nodes_to_keep:
            yield Cancellation(disruption, nodes_to_keep[disruption.id])
            continue
        if cancellation := revalidator.cancellation(disruption):
            yield cancellation
            continue
        updated = revalidator.with_current_replacements(disruption)
        if updated != disruption:
            yield updated


class _Revalidator:
    """Indexes the plan's pods by their source: the node that a pod is on, or its workload if it is pending."""

    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        self._snapshot = snapshot
        self._budgets = Budgets(snapshot)
        self._claims = {claim.id: claim for claim in snapshot.state.claims}
        self._nodes = {node.name: node for node in snapshot.nodes}
        self._unschedulable = {_source(entry.pod): entry.pod for entry in reversed(plan.unschedulable)}
        self._needing_launch = {_source(pod): pod for node in plan.launch for pod in node.pods}

        self._unschedulable_workloads = {entry.pod.workload for entry in plan.unschedulable}
        self._unschedulable_workloads -= {pod.workload for node in plan.launch for pod in node.pods}

        joining_claims = {}  # by the name under which a plan places pods on them
        for claim in snapshot.state.claims:
            if claim.phase is not NodeClaimPhase.READY:
                node = snapshot.node_of(claim)
                joining_claims[node.name if node else claim.id] = claim.id
        self._awaited_claims: dict[str, set[str]] = defaultdict(set)
        for placement in plan.place:
            if placement.node in joining_claims:
                for pod in placement.pods:
                    self._awaited_claims[_source(pod)].add(joining_claims[placement.node])
                    self._unschedulable_workloads.discard(pod.workload)

    def cancellation(self, disruption: Disruption) -> Cancellation | None:
        if not disruption.reason.rules.cancellable:
            return None
        if disruption.id in self._snapshot.committed:
            why = self._why_successors_stay_pending(disruption)
            return Cancellation(disruption, why) if why else None
        if why := self._why_no_longer_allowed(disruption):
            return Cancellation(disruption, why, backs_off=False)
        why = self._why_replacement_failed(disruption) or self._why_pods_do_not_fit(disruption)
        return Cancellation(disruption, why) if why else self._cancellation_if_saving_is_at_risk(disruption)

    def with_current_replacements(self, disruption: Disruption) -> Disruption:
        """Returns the disruption with every NodeClaim that its pods wait for, and with whether they still wait."""
        node = disruption.target.node
        sources = disruption.workloads if disruption.id in self._snapshot.committed else (node,)
        awaited = {claim_id for source in sources for claim_id in self._awaited_claims[source]}
        newly_awaited = awaited.difference(disruption.replacements)
        replacements = (*disruption.replacements, *sorted(newly_awaited))
        claims = [self._claims[claim_id] for claim_id in replacements if claim_id in self._claims]
        needs_launch = any(source in self._needing_launch for source in sources)
        awaits_room = needs_launch or any(claim.phase is not NodeClaimPhase.READY for claim in claims)

        rules = disruption.reason.rules
        if rules.scheduled_by_ec2 and node in self._unschedulable:
            awaits_room = True
        if not rules.cancellable:
            # It cannot be cancelled, so it waits only for a while, and only for the sake of pods that still run.
            may_wait = node in self._nodes and self._nodes[node].ready and self._snapshot.now < _waits_until(disruption)
            awaits_room = awaits_room and may_wait
        return replace(
            disruption,
            replacements=replacements,
            awaits_room=awaits_room,
            unschedulable_workloads=self._workloads_without_node(disruption),
        )

    def _workloads_without_node(self, disruption: Disruption) -> tuple[str, ...]:
        """Returns the node's workloads that get no further pod a node, if a PodDisruptionBudget can time out."""
        if disruption.pdb_timeout_seconds is None:
            return ()
        workloads = {pod.workload for pod in self._snapshot.pods_on(self._nodes.get(disruption.target.node))}
        return tuple(sorted(workloads & self._unschedulable_workloads))

    def _why_successors_stay_pending(self, disruption: Disruption) -> str | None:
        """Returns why a pod that a committed command has evicted will get no node unless this node is kept."""
        for workload in disruption.workloads:
            if workload in self._unschedulable:
                return f"{self._unschedulable[workload].key} had nowhere to go"
        return self._why_replacement_failed(disruption) if disruption.awaits_room else None

    def _why_no_longer_allowed(self, disruption: Disruption) -> str | None:
        reason, pool = disruption.reason, disruption.target.pool
        if reason.rules.follows_pool_status:
            drain = self._snapshot.pool_statuses[pool].must_drain
            if drain is None or drain.reason is not reason:
                return "its pool has woken"
        has_not_evicted = disruption.phase is DisruptionPhase.REPLACING
        if has_not_evicted and reason.rules.respects_budgets and not self._budgets.size(pool, reason):
            return "its budget has closed"
        return None

    def _why_replacement_failed(self, disruption: Disruption) -> str | None:
        is_replacing = disruption.phase is DisruptionPhase.REPLACING
        if is_replacing and disruption.awaits_room and self._snapshot.now >= disruption.deadline:
            return "its replacement was not ready in time"
        for claim_id in disruption.replacements:
            claim = self._claims.get(claim_id)
            leaving = self._snapshot.leaving.get(claim.instance_id) if claim else None
            if leaving and leaving.reason.rules.failed_launch:
                return "its replacement never joined"
            is_lost = claim is None or leaving is not None
            if is_lost and is_replacing and disruption.reason.rules.needs_exact_replacement:
                return "EC2 did not provide the replacement that was planned"
        return None

    def _why_pods_do_not_fit(self, disruption: Disruption) -> str | None:
        rules = disruption.reason.rules
        for source in (disruption.target.node, *disruption.workloads):
            if source in self._unschedulable and not rules.ignores_unschedulable:
                return f"{self._unschedulable[source].key} had nowhere to go"
            if source in self._needing_launch and rules.needs_exact_replacement:
                return f"{self._needing_launch[source].key} would have needed a further node"
        return None

    def _cancellation_if_saving_is_at_risk(self, disruption: Disruption) -> Cancellation | None:
        """Judges a consolidation on its real replacements. Its first node stands for the whole command."""
        if not disruption.reason.rules.must_save or self._snapshot.binds_pods:
            return None
        command = [other for other in self._snapshot.state.disruptions if other.command == disruption.command]
        claims = [self._claims.get(claim_id) for member in command for claim_id in member.replacements]
        are_ready = all(claim and claim.phase is NodeClaimPhase.READY for claim in claims)
        if not (disruption.command and disruption is command[0] and are_ready):
            return None
        pending = small_savings.pods_that_undo_command(self._snapshot, command)
        if not pending:
            return None
        why = f"a further node for {pending[0].key} might have cost more than the saving"
        return Cancellation(disruption, why, failed_savings=small_savings.failures_of(self._snapshot, command))


def _waits_until(disruption: Disruption) -> float:
    """Returns when a disruption that cannot be cancelled stops waiting for replacements, and drains."""
    if not disruption.reason.rules.scheduled_by_ec2:
        return disruption.started_at + REPLACE_SECONDS
    due_at = disruption.due_at or disruption.started_at + _UNDATED_EVENT_SECONDS
    return due_at - EVENT_LEAD_SECONDS  # until the event, the node is as good as any other


def _source(pod: Pod) -> str:
    return pod.node or pod.workload
