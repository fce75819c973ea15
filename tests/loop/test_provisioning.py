import threading

import pytest
from msgspec.structs import replace

from joiner.model.records.node_claims import JOIN_SECONDS, NodeClaimPhase
from tests.documents import CAPACITY_TYPE, FAMILY, cluster, daemon_set, deployment, needs, node_pool, pod


def types_of(machines):
    return sorted(machine.description["InstanceType"] for machine in machines)


def test_one_pod_of_two_cpus_gets_one_xlarge(loop):
    loop.start()
    loop.run_fleet(pod("solo", "2", "2.5Gi"), pods=1)

    assert types_of(loop.launched()) == ["c7i.xlarge"]
    labels = loop.node(loop.launched()[0].hostname)["metadata"]["labels"]
    assert labels["karpenter.sh/nodepool"] == "default"
    assert labels["karpenter.k8s.aws/instance-cpu"] == "4"
    assert labels["karpenter.sh/initialized"] == "true"


def test_five_replicas_get_one_node_and_passes_while_it_boots_launch_nothing(loop):
    loop.start()
    loop.submit(deployment("web", 5, "500m", "512Mi"), pending=5)

    for _ in range(3):
        loop.box.tick("provision")
        loop.clock.jump(20)
    (machine,) = loop.box.kubelets.boot(ready=False)
    assert "karpenter.sh/unregistered" in loop.taints(machine.hostname)
    for _ in range(3):
        loop.box.tick("provision", "consolidate")
        loop.clock.jump(20)
    assert [claim.phase for claim in loop.box.state().claims] == [NodeClaimPhase.JOINING]
    loop.box.kubelets.set_ready(machine.hostname)
    loop.settle(lambda: len(loop.running()) == 5 and loop.claims_settled(), tick=["provision"])

    assert len(loop.launched()) == len(loop.fleets.requests) == 1


@pytest.mark.parametrize("trigger", ["watch", "audit"])
def test_one_trigger_alone_completes_the_scale_up(loop, trigger):
    loop.start(cluster(triggers=[trigger]))
    if trigger == "watch":
        loop.watch()
    loop.apply(deployment("web", 5))

    loop.settle(lambda: len(loop.running()) == 5 and all(claim.ready_at for claim in loop.box.state().claims))

    triggered = [event for event in loop.box.bus.archive if "feeder" in event["detail"]]
    assert {event["detail"]["feeder"] for event in triggered} == {trigger}
    assert {event["detail-type"] for event in triggered} == {"Pods Unschedulable", "Nodes Joining"}

    loop.kube.call("DELETE", "/apis/apps/v1/namespaces/default/deployments/web")
    loop.wait(lambda: not loop.kube.pods())
    loop.kube.call("DELETE", f"/api/v1/nodes/{loop.launched()[0].hostname}")
    loop.settle(lambda: not loop.alive() and not loop.box.state().claims)


def test_the_tick_alone_completes_the_loop(loop):
    loop.start(cluster(triggers=[]))
    loop.apply(deployment("web", 5))

    def ticks_until(condition):
        loop.wait(lambda: (loop.box.tick("provision", "consolidate"), loop.box.kubelets.boot(), condition())[-1])

    ticks_until(lambda: len(loop.running()) == 5)
    loop.empty("web")
    ticks_until(lambda: not loop.alive())

    assert loop.kube.nodes() == []
    assert {event["detail-type"] for event in loop.box.bus.archive if event["source"] == "joiner"} == {"Decision"}


def test_ten_invocations_at_once_launch_what_one_would(loop):
    loop.start()
    loop.submit(deployment("web", 5), pending=5)
    together = threading.Barrier(10)
    loop.on_call("dynamodb.UpdateItem", lambda _: together.wait(30), times=10)

    for thread in [loop.in_background("provision") for _ in range(10)]:
        thread.join()
    loop.box.deliver()

    assert loop.lambdas.logs("Lease held; left a mark")
    assert types_of(loop.launched()) == ["c7i.xlarge"]
    assert len(loop.box.state().claims) == 1


def test_a_pod_that_fits_nothing_launches_nothing_blocks_nobody_and_is_told_why(loop):
    loop.start()
    loop.submit(pod("huge", "900"), pending=1)
    loop.box.tick("provision")
    assert loop.launched() == []

    loop.submit(deployment("web", 2), pending=3)
    loop.settle(lambda: len(loop.running()) == 2, tick=["provision"])

    assert len(loop.launched()) == 1
    (event,) = loop.events("FailedScheduling")
    assert event["involvedObject"]["name"] == "huge"
    assert "TooLarge" in event["message"]
    assert "900 CPU" in event["message"]
    assert "pool default: the largest type has room for 15.89 CPU" in event["message"]
    assert loop.lambdas.metric("UnschedulablePods")[-1] == 1


def test_pods_reach_the_pool_that_their_selectors_and_tolerations_allow(loop):
    taint = {"key": "dedicated", "value": "batch", "effect": "NoSchedule"}
    batch = node_pool(
        "batch", [needs(FAMILY, "In", "m7g"), needs("team", "In", "a", "b")], template={"taints": [taint]}
    )
    loop.start(node_pool(), batch)
    loop.apply(daemon_set("agent", "1", tolerations=[{"operator": "Exists"}]))
    loop.submit(
        deployment("web", 1, "1"), deployment("job", 1, nodeSelector={"team": "b"}, tolerations=[taint]), pending=2
    )

    loop.settle(lambda: len(loop.running()) == 4, tick=["provision"])

    assert types_of(loop.launched()) == ["c7i.xlarge", "m7g.large"]  # a large has no room for web beside the agent


def test_the_pods_fit_whichever_alternative_ec2_picks(loop):
    loop.start(node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot")]))
    loop.fleets.picks_most_expensive = True
    loop.run_fleet(deployment("web", 7, "500m", "900Mi"), pods=7)

    (machine,), (claim,) = loop.launched(), loop.box.state().claims
    assert loop.fleets.requests[0]["SpotOptions"] == {"AllocationStrategy": "price-capacity-optimized"}
    assert machine.price > loop.lambdas.logs("Planned")[0]["hourly_cost"]
    assert (claim.offering.instance_type, claim.offering.price) == (machine.description["InstanceType"], machine.price)


def test_a_shortage_of_spot_falls_back_to_on_demand_in_the_same_pass(loop):
    loop.start(node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot", "on-demand")]))
    loop.fleets.sold_out = lambda _type, _zone, capacity_type: capacity_type == "spot"
    loop.submit(deployment("web", 2), pending=2)

    loop.box.tick("provision")

    assert [machine.capacity_type for machine in loop.launched()] == ["on-demand"]
    tokens = [request["ClientToken"] for request in loop.fleets.requests]
    assert len(set(tokens)) == len(tokens) > 1


def test_a_node_that_never_joins_is_ended_at_its_deadline_and_not_before(loop):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)
    loop.box.tick("provision")
    (first,) = loop.launched()

    loop.clock.jump(JOIN_SECONDS - 30)
    loop.box.tick("provision", "consolidate")
    assert loop.alive() == [first]
    loop.clock.jump(31)
    loop.box.tick("provision")

    assert first.ended_at is not None
    assert (loop.alive(), loop.lambdas.metric("NodesNotJoining")) == ([], [1])
    loop.clock.jump(600)  # its pool's first back-off
    loop.box.tick("provision")
    assert len(loop.alive()) == 1


def test_a_launch_that_proved_too_small_is_not_repeated(loop):
    loop.start()
    loop.box.kubelets.memory_loss = 0.2
    loop.submit(pod("tight", "500m", "3000Mi"), pending=1)

    loop.settle(loop.running, tick=["provision"])

    assert types_of(loop.launched()) == ["c7i.large", "m7i.large"]


def test_shadow_mode_plans_and_changes_nothing(loop):
    loop.start(cluster(mode="shadow"))
    loop.submit(deployment("web", 2), pod("huge", "900"), pending=3)

    with loop.recording() as calls:
        loop.box.tick("provision", "consolidate")

    assert loop.lambdas.logs("Planned")[0]["nodes"] == 1
    reads = ("GET ", "ec2.Describe", "eks.Describe", "s3.Get", "ssm.Get", "dynamodb.Scan", "dynamodb.UpdateItem")
    reports = {"s3.PutObject", "eventbridge.PutEvents"}  # its explanations, and its Decision
    assert {call for call in calls if not call.startswith((*reads, "dynamodb.GetItem", "dynamodb.Query"))} == reports


def test_each_growth_replaces_the_pools_record_of_the_last(loop):
    loop.start()
    loop.run_fleet(deployment("first", 1, "1500m"), pods=1)
    (first,), ends = loop.box.state().claims, []
    loop.box.table.save(replace(first, ready_at=first.ready_at - 600))  # pods are stamped with the real time

    for count, name in enumerate(("second", "third"), start=1):
        loop.submit(deployment(name, 1, "1500m"), pending=count)
        loop.box.tick("provision")
        ends += [record.until for record in loop.box.state().backoffs if record.id == "growth/default"]

    assert (len(loop.launched()), len(ends), ends[0] < ends[1]) == (3, 2, True)
