import pytest

from joiner.model import events
from tests.documents import CAPACITY_TYPE, deployment, needs, node_pool


@pytest.fixture
def spot(loop):
    loop.start(node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot")], limits={"nodes": 1}))
    loop.run_fleet(deployment("web", 3), pods=3)
    loop.box.deliver()
    (loop.victim,) = loop.launched()
    return loop


def assert_replaced(loop):
    loop.settle(
        lambda: len(loop.running()) == 3 and loop.victim.ended_at and not loop.box.state().disruptions,
        tick=["provision"],
    )
    (replacement,) = loop.alive()
    assert len(loop.launched()) == 2
    assert {pod["spec"]["nodeName"] for pod in loop.running()} == {replacement.hostname}
    assert [node["metadata"]["name"] for node in loop.kube.nodes()] == [replacement.hostname]
    return replacement


def test_a_spot_warning_drains_by_eviction_and_gets_a_replacement_even_in_a_full_pool(spot):
    spot.box.warn_spot(spot.victim.instance_id)

    with spot.recording() as calls:
        spot.box.deliver()

    assert len(spot.launched()) == 2  # with no tick and no feeder
    assert sum(call.endswith("/eviction") for call in calls) == 3
    assert not [call for call in calls if call.startswith("DELETE /api/v1/namespaces")]
    replacement = assert_replaced(spot)
    assert (replacement.description, replacement.zone) != (spot.victim.description, spot.victim.zone)
    assert spot.events("Disrupting")[0]["involvedObject"]["name"] == spot.victim.hostname


def test_doubled_and_late_notices_change_nothing(spot):
    warning = spot.box.warn_spot(spot.victim.instance_id)
    for thread in [spot.in_background("interrupt", warning) for _ in range(3)]:
        thread.join()
    assert_replaced(spot)

    for event in reversed(list(spot.box.bus.archive)):
        spot.box.bus.route(event)
    spot.box.deliver()

    assert sum(spot.lambdas.metric("Interruptions")) == 1
    assert len(spot.launched()) == 2
    assert len(spot.alive()) == 1


def test_pods_that_a_budget_holds_are_deleted_in_time_for_their_grace_period(spot):
    budget = {"minAvailable": 3, "selector": {"matchLabels": {"app": "web"}}}
    spot.apply({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"}, "spec": budget})
    deleted_at = []
    spot.on_call("DELETE /api/v1/namespaces", lambda _: deleted_at.append(spot.clock.now()))
    spot.on_call("POST /api/v1/namespaces/default/pods", lambda _: spot.clock.jump(70))
    warned_at = spot.clock.now()

    spot.box.warn_spot(spot.victim.instance_id)
    spot.box.deliver()

    assert spot.lambdas.logs("Pod evicted") == []
    assert len(spot.lambdas.logs("Pod deleted before the deadline")) == 3
    assert 80 <= deleted_at[0] - warned_at <= 90  # two minutes, less a grace period of 30 s
    assert_replaced(spot)


@pytest.mark.parametrize("notice_arrives", [True, False])
def test_an_instance_that_ends_without_warning_is_cleared_and_replaced(spot, notice_arrives):
    spot.box.account.end_instance(spot.victim.instance_id)
    if not notice_arrives:
        list(spot.box.due())
        spot.box.tick("consolidate")

    assert_replaced(spot)


def test_a_stale_stop_notice_about_a_running_instance_changes_nothing(spot):
    spot.box.bus.notify(events.STATE_CHANGE, {"instance-id": spot.victim.instance_id, "state": "stopped"})

    with spot.recording() as calls:
        spot.box.deliver()

    assert calls == ["ec2.DescribeInstances"]


def test_a_notice_about_someone_elses_instance_costs_one_lookup(loop):
    loop.start()
    other = loop.box.aws.call("ec2", "run_instances", ImageId="ami-12345678", MinCount=1, MaxCount=1)["Instances"][0]
    loop.box.warn_spot(other["InstanceId"])

    with loop.recording() as calls:
        loop.box.deliver()

    assert calls == ["ec2.DescribeInstances"]


def test_a_replayed_warning_reaches_one_rule_and_acts_nowhere(spot):
    replayed = spot.box.bus.envelope("aws.ec2", events.SPOT_WARNING, {"instance-id": spot.victim.instance_id})
    replayed["replay-name"] = "yesterday"
    spot.box.bus.route(replayed)

    with spot.recording() as calls:
        spot.box.deliver()
        assert len(spot.lambdas.logs("Replayed event")) == 1
        spot.lambdas.invoke("interrupt", replayed)  # as if someone had edited a rule

    assert calls == []
