"""A consolidation with a small saving must not depend on the order in which the scheduler takes its pods."""

import pytest
from msgspec.structs import replace

from joiner.model.records import disruptions
from joiner.model.records.node_claims import FailedSaving
from joiner.model.records.reasons import Reason
from joiner.planning import planner
from joiner.planning.disruption.consolidate_after import digest_of
from joiner.planning.disruption.revalidation import Cancellation, revalidate
from tests.documents import NOW, consolidating, needs, node, plan_of, pod, snapshot_of

# Two c7i.large hold either set. If the two pods of 950m come first, they take a node each, and 1400m fits on neither.
FITS_IN_SOME_ORDERS = (1400, 950, 950, 500)
FITS_IN_ANY_ORDER = (950, 950, 950, 950)
CASES = pytest.mark.parametrize(
    ("old_type", "millicores", "goes_ahead"),
    [
        ("m7i.xlarge", FITS_IN_SOME_ORDERS, False),
        ("m7i.xlarge", FITS_IN_ANY_ORDER, True),
        ("r7i.xlarge", FITS_IN_SOME_ORDERS, False),
        ("m7i.2xlarge", FITS_IN_SOME_ORDERS, True),
    ],
    ids=["at risk", "safe", "saves nearly a node", "pays for a further node"],
)


def old_node(instance_type, millicores):
    pool = consolidating(requirements=[needs("node.kubernetes.io/instance-type", "In", "c7i.large", instance_type)])
    pods = [pod(f"pod-{index}", f"{cpu}m", "128Mi", nodeName="old") for index, cpu in enumerate(millicores)]
    return [pool, node("old", instance_type), *pods]


@CASES
def test_a_consolidation_starts_only_if_it_saves_in_every_order(old_type, millicores, goes_ahead):
    plan = plan_of(*old_node(old_type, millicores))

    assert [each.node for each in plan.remove] == (["old"] if goes_ahead else [])
    assert [each.code for each in plan.blocked] == ([] if goes_ahead else ["WouldStrand"])


@CASES
def test_a_consolidation_is_judged_again_on_its_real_replacements(old_type, millicores, goes_ahead):
    snapshot = snapshot_of(*old_node(old_type, millicores), node("a", "c7i.large"), node("b", "c7i.large"))
    claims = {claim.node: claim for claim in snapshot.state.claims}
    record = disruptions.begin(Reason.UNDERUTILIZED, disruptions.target_of(claims["old"], "old"), NOW)
    record = replace(record, command="c", replacements=(claims["a"].id, claims["b"].id))
    snapshot = replace(snapshot, state=replace(snapshot.state, disruptions=(record,)))

    plan = planner.plan_launches(snapshot)

    assert not plan.launch
    cancelled = [change.why for change in revalidate(snapshot, plan) if isinstance(change, Cancellation)]
    assert len(cancelled) == (0 if goes_ahead else 1)
    assert all(why.endswith("might have cost more than the saving") for why in cancelled)


@pytest.mark.parametrize(
    ("share_of_saving", "have_pods_changed", "goes_ahead"),
    [(1, False, False), (1.5, False, False), (0.5, False, True), (1, True, True)],
    ids=["the same saving", "a larger one failed", "a smaller one failed", "other pods"],
)
def test_a_failed_saving_is_not_tried_again_for_the_same_pods(share_of_saving, have_pods_changed, goes_ahead):
    snapshot = snapshot_of(*old_node("m7i.xlarge", FITS_IN_ANY_ORDER))
    (command,), (claim,) = planner.plan(snapshot).commands, snapshot.state.claims
    pods = snapshot.pods[1:] if have_pods_changed else snapshot.pods
    claim = replace(claim, failed_saving=FailedSaving(digest_of(pods), command.saving * share_of_saving))

    plan = planner.plan(replace(snapshot, state=replace(snapshot.state, claims=(claim,))))

    assert [each.node for each in plan.remove] == (["old"] if goes_ahead else [])
