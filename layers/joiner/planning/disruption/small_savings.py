"""The extra check for a consolidation with a small saving: it must still save if the scheduler takes another order.

Evicted pods do not reach the scheduler in the order of their eviction. One that then stays pending needs a further
node, or keeps an old one. Either can cost more than a small saving, and the replacements are already running.

The check is repeated on the real replacements. A failure there is stored, as the prediction would pass again.
"""

from collections.abc import Sequence

from joiner.model.k8s.pods import Pod
from joiner.model.plan import Plan
from joiner.model.records.disruptions import Disruption
from joiner.model.records.node_claims import FailedSaving
from joiner.model.scenario import Scenario, scenario_of
from joiner.model.snapshot import Snapshot
from joiner.model.state_nodes import StateNode, state_node_of
from joiner.planning.disruption import rescheduling
from joiner.planning.disruption.candidates import Candidate, candidates_of
from joiner.planning.disruption.consolidate_after import digest_of
from joiner.planning.provisioning import chaining
from joiner.planning.provisioning.provisioner import provision
from joiner.planning.scheduling.pool_options import OptionsCache


def is_small(saving: float, group: Sequence[Candidate]) -> bool:
    """Whether the saving would be lost if one of the group's nodes had to stay. Only replacements make it so small."""
    return saving < max(node.cost for node in group) - 1e-9


def has_failed_before(saving: float, group: Sequence[Candidate]) -> bool:
    """Whether a saving at least as large has failed the check for one of these nodes, with the pods that it has now."""
    failures = ((node, node.claim.failed_saving) for node in group)
    return any(
        failed and saving <= failed.saving + 1e-9 and failed.pods_digest == digest_of(node.pods)
        for node, failed in failures
    )


def failures_of(snapshot: Snapshot, command: Sequence[Disruption]) -> dict[str, FailedSaving]:
    """Returns what to store in each NodeClaim, by its id, for a command that has failed the check."""
    nodes = _nodes_of(command, candidates_of(snapshot))
    return {node.claim.id: FailedSaving(digest_of(node.pods), command[0].saving) for node in nodes}


def pods_that_undo(
    saving: float, scenario: Scenario, plan: Plan, leaving: Sequence[StateNode], options_cache: OptionsCache
) -> list[Pod]:
    """Returns pods that the scheduler may leave pending, and whose further nodes would cost more than the saving."""
    for pending in rescheduling.left_pending_in_other_orders(scenario, plan, leaving):
        further = provision(chaining.new_nodes_only(chaining.with_pods_to_schedule(scenario, pending)), options_cache)
        if further.unschedulable or further.hourly_cost > saving:
            return pending
    return []


def pods_that_undo_command(snapshot: Snapshot, command: Sequence[Disruption]) -> list[Pod]:
    """Repeats the check for a consolidation whose replacements are ready, as those can be smaller than predicted."""
    candidates = candidates_of(snapshot)
    claim_ids = {claim_id for disruption in command for claim_id in disruption.replacements}
    group = _nodes_of(command, candidates)
    replacements = [node for node in candidates if node.claim.id in claim_ids]
    saving = sum(node.cost for node in group) - sum(node.cost for node in replacements)
    if not (group and is_small(saving, group)):
        return []
    pods = [pod for node in group for pod in node.reschedulable_pods]
    scenario = chaining.with_pods_to_schedule(scenario_of(snapshot), pods)
    leaving = [state_node_of(snapshot, node.node, None) for node in group]
    return pods_that_undo(saving, scenario, Plan(), leaving, OptionsCache(snapshot))


def _nodes_of(command: Sequence[Disruption], candidates: Sequence[Candidate]) -> list[Candidate]:
    instance_ids = {disruption.target.instance_id for disruption in command}
    return [node for node in candidates if node.claim.instance_id in instance_ids]
