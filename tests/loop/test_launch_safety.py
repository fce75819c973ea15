"""Rules 3, 4 and 5: record before launching, remember what was bought, and one writer at a time."""

import pytest

from joiner.model.records.node_claims import NodeClaimPhase
from joiner.planning import planner
from joiner.state.lease import LEASE_SECONDS, Lease
from joiner.state.table import key
from tests.documents import deployment


@pytest.fixture
def pending(loop):
    loop.start()
    loop.submit(deployment("web", 5), pending=5)
    return loop


def test_the_claims_and_the_exact_request_are_stored_before_ec2_is_called(pending):
    seen = []
    pending.on_call("ec2.CreateFleet", lambda _: seen.append(pending.box.state()))

    pending.box.tick("provision")

    (launch,), (claim,) = seen[0].launches, seen[0].claims
    assert [launch.request] == pending.fleets.requests
    assert (claim.phase, sum(count for _, count in claim.shapes)) == (NodeClaimPhase.LAUNCHING, 5)
    assert pending.box.state().launches == ()


@pytest.mark.parametrize("answered", [False, True], ids=["request lost", "answer lost"])
def test_an_unanswered_launch_is_resent_unchanged(pending, answered):
    pending.time_out("ec2.CreateFleet", answered, times=2)

    pending.box.tick("provision", "provision", "consolidate")
    assert [claim.phase for claim in pending.box.state().claims] == [NodeClaimPhase.LAUNCHING]
    pending.box.tick("provision")

    (machine,), (claim,) = pending.launched(), pending.box.state().claims
    assert (claim.phase, claim.instance_id) == (NodeClaimPhase.JOINING, machine.instance_id)


@pytest.mark.parametrize("answered", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("call", ["ec2.CreateLaunchTemplate", "dynamodb.TransactWriteItems", "ec2.CreateFleet"])
def test_a_crash_during_a_launch_buys_one_node(pending, call, answered):
    pending.crash_at(call, answered)
    pending.box.tick("provision", "provision")
    assert pending.lambdas.logs("Lease held; left a mark")  # the dead invocation could not release it

    pending.clock.jump(LEASE_SECONDS)
    pending.settle(lambda: len(pending.running()) == 5, tick=["provision"])

    assert len(pending.launched()) == 1


def test_a_holder_paused_past_its_lease_cannot_commit(pending):
    def overtake(_):
        # Paused on the wire, after its last chance to renew: only the fence can stop it.
        pending.clock.jump(LEASE_SECONDS + 1)
        pending.in_background("provision").join()

    pending.on_call("ec2.CreateLaunchTemplate", lambda _: pending.on_call("dynamodb.TransactWriteItems", overtake))
    pending.box.tick("provision")

    assert pending.lambdas.logs("Lease lost")
    assert len(pending.launched()) == len(pending.box.state().claims) == 1


def test_a_plan_that_takes_longer_than_the_lease_keeps_it(pending, monkeypatch):
    plan_launches, rivals = planner.plan_launches, []

    def slowly(snapshot, **options):
        for _ in range(3):
            pending.clock.jump(LEASE_SECONDS / 2)
            pending.wait(lambda: expiry() > pending.clock.now() + LEASE_SECONDS * 0.7)
        rivals.append(Lease.take_or_flag_rerun(pending.box.table, pending.clock, "consolidate"))
        return plan_launches(snapshot, **options)

    def expiry():
        return float(pending.box.table.call("get_item", Key=key("lease", "planner"))["Item"]["expires"]["N"])

    monkeypatch.setattr(planner, "plan_launches", slowly)
    pending.box.tick("provision")

    assert (rivals, len(pending.launched())) == ([None], 1)


def test_a_holder_repeats_its_workflow_twice_then_publishes_a_wake_up_for_each_mark(loop):
    loop.start()

    def knock(_):
        for workflow in ("provision", "consolidate"):
            assert Lease.take_or_flag_rerun(loop.box.table, loop.clock, workflow) is None

    loop.lambdas.hooks.append(
        lambda call: call.name.startswith("GET /api/v1/nodes") and not call.answered and knock(call)
    )
    with loop.recording() as calls:
        loop.box.tick("provision")

    assert sum(call.startswith("GET /api/v1/nodes") for call in calls) == 3
    assert sorted(event["detail-type"] for event in loop.box.bus.archive) == [
        "Consolidate Requested",
        "Provision Requested",
    ]
    assert Lease.take_or_flag_rerun(loop.box.table, loop.clock, "provision") is not None


def test_a_refused_launch_pauses_its_pool_and_tells_the_pods_why(pending):
    pending.box.tick("consolidate")
    pending.on_call("ec2.CreateFleet", lambda _: pending.box.account.images.by_id.clear())

    pending.box.tick("provision", "provision")

    assert pending.box.state().claims == pending.box.state().launches == ()
    assert len(pending.lambdas.logs("Launch refused")) == 1
    assert "InvalidAMIID.NotFound" in pending.events("FailedScheduling")[0]["message"]


def test_with_the_table_emptied_claims_are_rebuilt_and_no_node_is_ended(loop):
    loop.start()
    loop.run_fleet(deployment("web", 5), pods=5)
    (before,) = loop.box.state().claims
    loop.box.table.write(delete=[before])
    loop.clock.jump(7200)

    loop.box.tick("consolidate", "provision", "consolidate")

    (after,) = loop.box.state().claims
    assert (after.phase, after.node, after.offering, after.limit_usage) == (
        before.phase,
        before.node,
        before.offering,
        before.limit_usage,
    )
    assert len(loop.alive()) == len(loop.launched()) == 1
