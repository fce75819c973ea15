import random
from email.utils import formatdate

import pytest

from joiner.model import events
from joiner_sandbox.faults import Faults
from tests.documents import CAPACITY_TYPE, cluster, deployment, needs, node_pool, pod_budget, pod_term, required

SPOT = [needs(CAPACITY_TYPE, "In", "spot")]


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

    assert len(spot.launched()) == 2  # with no tick and no trigger
    assert sum(call.endswith("/eviction") for call in calls) == 3
    assert not [call for call in calls if call.startswith("DELETE /api/v1/namespaces")]
    replacement = assert_replaced(spot)
    assert (replacement.description, replacement.zone) != (spot.victim.description, spot.victim.zone)
    assert spot.events("Disrupting")[0]["involvedObject"]["name"] == spot.victim.hostname


def test_an_interrupted_offering_is_avoided_long_after_its_back_off_has_ended(spot):
    spot.box.warn_spot(spot.victim.instance_id)
    spot.box.deliver()
    assert_replaced(spot)

    spot.clock.jump(3600)
    spot.settle(lambda: True, tick=["consolidate"])

    (kept,) = [each for each in spot.box.state().backoffs if each.avoid_until]
    assert kept.keys == (f"{spot.victim.description['InstanceType']}/{spot.victim.zone}/spot",)
    assert kept.until < spot.clock.now() < kept.avoid_until - 4 * 3600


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


def test_pods_that_a_budget_blocks_are_deleted_in_time_for_their_grace_period(spot):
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


def test_pods_that_a_stalled_drain_left_on_an_ended_instance_are_deleted_with_its_node(spot):
    def stall(call):  # the drain gives up deleting pods after a few seconds
        if call.answered and call.label.endswith("draining tainted_at"):
            spot.clock.jump(30)

    spot.lambdas.hooks.append(stall)
    spot.box.account.end_instance(spot.victim.instance_id)
    spot.box.deliver()

    assert spot.lambdas.logs("Node removed")
    assert not spot.lambdas.logs("Pod deleted before the deadline")
    on_victim = [pod for pod in spot.kube.pods() if pod["spec"].get("nodeName") == spot.victim.hostname]
    assert [pod for pod in on_victim if "deletionTimestamp" not in pod["metadata"]] == []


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


def test_a_replayed_warning_reaches_no_rule_and_acts_nowhere(spot):
    replayed = spot.box.bus.envelope("aws.ec2", events.SPOT_WARNING, {"instance-id": spot.victim.instance_id})
    replayed["replay-name"] = "yesterday"
    spot.box.bus.route(replayed)

    with spot.recording() as calls:
        spot.box.deliver()
        assert spot.lambdas.logs("Replayed event") == []
        for function in ("interrupt", "provision"):  # as if someone had edited a rule
            spot.lambdas.invoke(function, replayed)

    assert (calls, len(spot.lambdas.logs("Replayed event"))) == ([], 2)


def test_the_replacement_is_requested_before_the_first_eviction(spot):
    spot.box.warn_spot(spot.victim.instance_id)
    with spot.recording() as calls:
        spot.lambdas.invoke(*next(spot.box.due()))

    assert calls.index("eventbridge.PutEvents") < min(at for at, call in enumerate(calls) if call.endswith("/eviction"))


@pytest.mark.parametrize("calls_before", [0, 8], ids=["from the start", "in mid-course"])
def test_with_dynamodb_down_a_node_with_joiners_tags_is_still_drained_but_not_ended(spot, calls_before):
    spot.apply(pod_budget("web", minAvailable=2))
    faults = Faults(spot.box, random.Random(0))
    faults.outage("dynamodb", 600, calls_before)
    spot.on_call("POST /api/v1/namespaces/default/pods", lambda _: spot.clock.jump(25), times=4)

    spot.box.warn_spot(spot.victim.instance_id)
    spot.lambdas.invoke_async(*next(spot.box.due()))

    assert spot.tainted() == [spot.victim.hostname]
    assert (spot.running(), spot.victim.ended_at) == ([], None)
    assert spot.lambdas.logs("Pod deleted before the deadline")
    faults.stop()
    spot.box.account.end_instance(spot.victim.instance_id)
    spot.box.tick("consolidate")
    assert_replaced(spot)


@pytest.mark.parametrize("service", ["ec2", "kubernetes"])
def test_a_warning_outlasts_a_minute_of_failures_within_its_own_invocation(spot, service):
    Faults(spot.box, random.Random(0)).outage(service, 60)
    spot.on_call("GET /api/v1/nodes/", lambda _: spot.clock.jump(10), times=5)
    spot.box.warn_spot(spot.victim.instance_id)
    warned_at = spot.clock.now()

    spot.lambdas.invoke(*next(spot.box.due()))

    assert len(spot.evicted()) + len(spot.lambdas.logs("Pod deleted before the deadline")) == 3
    assert spot.victim.ended_at < warned_at + 130


def health_event(loop, *entities, **detail):
    return loop.box.bus.notify(
        events.HEALTH,
        {
            "service": "EC2",
            "eventTypeCategory": "scheduledChange",
            "eventTypeCode": "AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED",
            "startTime": formatdate(loop.clock.now() + 86400, usegmt=True),
            "affectedEntities": [{"entityValue": each} for each in entities],
        }
        | detail,
    )


def test_a_scheduled_retirement_replaces_the_node_first_and_forces_only_when_it_is_due(spot):
    spot.apply(pod_budget("web", minAvailable=3))
    health_event(spot, "vol-0123456789abcdef0", "i-0123456789abcdef0", spot.victim.instance_id)

    with spot.recording() as calls:
        spot.box.deliver()
    assert (len(spot.launched()), [call for call in calls if call.endswith("/eviction")]) == (2, [])
    spot.minute()
    spot.clock.jump(80_000)
    spot.minute()
    assert {pod["spec"]["nodeName"] for pod in spot.running()} == {spot.victim.hostname}

    spot.clock.jump(spot.box.state().disruptions[0].deadline - 30 - spot.clock.now())
    spot.box.tick("consolidate")

    assert len(spot.lambdas.logs("Pod deleted before the deadline")) == 3
    assert_replaced(spot)


def test_other_notices_about_its_own_instance_change_nothing(spot):
    own = spot.victim.instance_id
    spot.lambdas.invoke("interrupt", health_event(spot, own, eventTypeCategory="issue"))
    spot.box.bus.notify(events.REBALANCE, {"instance-id": own})  # which its pool has not asked to act on

    with spot.recording() as calls:
        spot.box.deliver()

    assert calls == ["ec2.DescribeInstances", "s3.GetObject"]


def test_where_a_pool_opts_in_a_rebalance_recommendation_replaces_the_node_first(loop):
    loop.start(cluster(pools={"default": {"replaceOnRebalance": True}}), node_pool(requirements=SPOT))
    loop.run_fleet(deployment("web", 3), pods=3)
    (loop.victim,) = loop.launched()

    loop.box.bus.notify(events.REBALANCE, {"instance-id": loop.victim.instance_id})
    loop.box.deliver()

    assert (len(loop.launched()), loop.evicted()) == (2, [])
    replacement = assert_replaced(loop)
    assert (replacement.description, replacement.zone) != (loop.victim.description, loop.victim.zone)


def test_200_warnings_at_once_become_a_few_batched_launches(loop):
    """The first wakes provision, and the rest arrive while it gathers them. Their drains are left out, for time."""
    loop.start(node_pool(requirements=SPOT))
    loop.submit(deployment("web", 200, affinity=required("podAntiAffinity", pod_term("web"))), pending=200)
    loop.box.tick("provision")
    loop.box.kubelets.boot()
    loop.settle(lambda: len(loop.running()) == 200, tick=["provision"])
    list(loop.box.due())
    waiting, before = loop.launched(), len(loop.fleets.requests)

    def stop_at_the_drain(call):
        call.invocation.killed |= call.invocation.function == "interrupt" and call.service == "kubernetes"

    def warn(_=None, count=199):
        for machine in [waiting.pop() for _ in waiting[:count]]:
            loop.lambdas.invoke("interrupt", loop.box.warn_spot(machine.instance_id))

    loop.lambdas.hooks.append(stop_at_the_drain)
    warn(count=1)
    loop.on_call("GET /api/v1/pods?fieldSelector=spec.nodeName%3D&", warn)
    loop.lambdas.invoke(*next(each for each in loop.box.due() if each[0] == "provision"))

    assert (len(loop.launched()), sum(loop.lambdas.metric("NodesLaunched"))) == (400, 400)
    assert len(loop.fleets.requests) - before == 4


def test_with_no_replacement_to_be_had_a_scheduled_event_waits_and_follows_its_schedule(spot):
    own = spot.victim.instance_id
    spot.fleets.sold_out = lambda *_: True
    health_event(spot, own)
    spot.minute()
    health_event(spot, own, startTime=formatdate(spot.clock.now() + 7 * 86400, usegmt=True))
    spot.box.deliver()

    spot.clock.jump(2 * 86400)
    spot.minute()
    assert (spot.evicted(), spot.tainted()) == ([], [spot.victim.hostname])
    health_event(spot, own, statusCode="closed")
    spot.box.deliver()

    assert (len(spot.running()), spot.tainted(), spot.box.state().disruptions) == (3, [], ())


def test_a_warning_is_not_forgotten_when_the_table_is_emptied_during_its_drain(spot):
    spot.apply(pod_budget("web", minAvailable=3))

    def empty_the_table(_):
        spot.box.table.write(delete=[*spot.box.state().disruptions, *spot.box.state().claims])
        spot.clock.jump(70)

    spot.on_call("POST /api/v1/namespaces/default/pods", empty_the_table)
    spot.box.warn_spot(spot.victim.instance_id)
    spot.lambdas.invoke(*next(spot.box.due()))

    assert len(spot.lambdas.logs("Pod deleted before the deadline")) == 3
