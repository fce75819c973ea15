"""Whatever goes wrong with new nodes, the launches for one pending pod are bounded, and the pod is told why."""

import pytest
from botocore.exceptions import ClientError

from joiner.model.records.node_claims import JOIN_SECONDS, KEEP_SHAPES_SECONDS
from joiner.state import bucket
from tests.documents import (
    CAPACITY_TYPE,
    FAMILY,
    consolidating,
    daemon_set,
    deployment,
    needs,
    node_class,
    node_pool,
    pod,
)

BAD_KEY = ("Client.InvalidKMSKey.InvalidState", "The KMS key provided is in an incorrect state")
INTERNAL_ERROR = ("Server.InternalError", "Internal error on launch")
INSTANCE_TYPE = "node.kubernetes.io/instance-type"
SPOT = needs(CAPACITY_TYPE, "In", "spot")


def failed_launches(loop):
    return sum(loop.lambdas.metric("FailedLaunches"))


def told(loop):
    return " ".join(event["message"] for event in loop.events("FailedScheduling"))


def end_every_instance(loop, state_reason, rounds, spared=None):
    for _ in range(rounds):
        loop.box.tick("provision")
        loop.clock.jump(5)
        for machine in loop.alive():
            if machine is not spared:
                loop.box.account.end_instance(machine.instance_id, *state_reason)
        loop.box.deliver()


def add_taint(loop, name, key):
    taints = [*loop.node(name)["spec"].get("taints", ()), {"key": key, "effect": "NoSchedule"}]
    loop.kube.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": taints}})


def test_a_class_that_ec2_cannot_build_is_backed_off_in_every_pool_with_doubling_until_it_is_fixed(loop):
    pools = [node_pool(), node_pool("second")]
    loop.start(*pools)
    loop.submit(deployment("web", 1), pending=1)

    end_every_instance(loop, BAD_KEY, rounds=3)
    assert (len(loop.launched()), failed_launches(loop), loop.lambdas.metric("Interruptions")) == (1, 1, [])
    assert BAD_KEY[1] in told(loop)
    assert loop.box.state().claims == ()

    for _ in range(2):  # the first back-off ends, and the second is twice as long
        loop.clock.jump(600)
        end_every_instance(loop, BAD_KEY, rounds=1)
    assert len(loop.launched()) == 2

    loop.redeploy(*pools, node_class(userData="#!/bin/sh\ntrue"))
    loop.settle(loop.running, tick=["provision"])


def test_instances_that_end_for_no_known_cause_back_off_two_offerings_and_then_the_pod(loop):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)

    end_every_instance(loop, INTERNAL_ERROR, rounds=6)

    offerings = [(machine.description["InstanceType"], machine.zone) for machine in loop.launched()]
    assert len(offerings) == len(set(offerings)) == failed_launches(loop) == 3
    assert "Internal error on launch" in told(loop)


@pytest.mark.parametrize(("bad_types", "is_replaced"), [(["4xlarge"], True), (["4xlarge", "2xlarge"], False)])
def test_one_type_that_dies_in_every_zone_stops_no_spot_replacement_but_a_second_stops_the_pool(
    loop, bad_types, is_replaced
):
    loop.start(node_pool(requirements=[needs(FAMILY, "In", "c7i"), SPOT]))
    loop.run_fleet(deployment("web", 1), pods=1)
    (healthy,) = loop.alive()
    loop.clock.jump(60)
    for count, size in enumerate(bad_types, 1):
        loop.submit(deployment(f"on-{size}", 1, nodeSelector={INSTANCE_TYPE: f"c7i.{size}"}), pending=count)
        end_every_instance(loop, INTERNAL_ERROR, rounds=4, spared=healthy)
    launches = len(loop.launched())

    loop.box.warn_spot(healthy.instance_id)
    loop.box.deliver()
    loop.await_scheduler()
    loop.box.tick("provision")

    assert launches == 1 + 3 + (len(bad_types) - 1)
    assert len(loop.launched()) == launches + is_replaced


def test_an_early_end_is_found_without_its_notice(loop):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)
    loop.box.tick("provision")
    loop.box.account.end_instance(loop.launched()[0].instance_id, *BAD_KEY)

    loop.box.tick("consolidate", "provision")

    assert (len(loop.launched()), failed_launches(loop)) == (1, 1)
    assert BAD_KEY[1] in told(loop)


def test_a_spot_instance_that_is_reclaimed_while_it_boots_is_no_failed_launch(loop):
    loop.start(node_pool(requirements=[SPOT]))
    loop.submit(deployment("web", 1), pending=1)

    end_every_instance(loop, ("Server.SpotInstanceTermination", "Spot instance termination"), rounds=1)

    assert (len(loop.alive()), failed_launches(loop)) == (1, 0)


def test_ready_nodes_that_go_unused_are_backed_off_although_the_next_is_on_its_way(loop):
    loop.start()
    loop.submit(deployment("web", 1, "1700m"), pending=1)

    for index in range(5):
        loop.box.tick("provision")
        for name in loop.boot() or ():  # a pod that no DaemonSet foretells takes the room
            static = {"annotations": {"kubernetes.io/config.mirror": "hash"}}
            loop.apply(
                pod(f"static-{index}", "1", nodeName=name, metadata=static, tolerations=[{"operator": "Exists"}])
            )
        loop.box.tick("provision")
        loop.clock.jump(KEEP_SHAPES_SECONDS)

    assert len(loop.launched()) == failed_launches(loop) == 2
    assert "had less cpu than predicted (the scheduler said: " in told(loop)


@pytest.mark.parametrize("is_deleted", [False, True], ids=["still pending", "deleted"])
def test_an_unused_node_is_a_failed_launch_only_while_its_pod_waits(loop, is_deleted):
    loop.start()
    loop.apply(pod("odd", schedulerName="other"))
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no licence"}
    loop.kube.patch("/api/v1/namespaces/default/pods/odd/status", {"status": {"conditions": [condition]}})
    loop.settle(lambda: any(claim.ready_at for claim in loop.box.state().claims), tick=["provision"])
    if is_deleted:
        loop.kube.call("DELETE", "/api/v1/namespaces/default/pods/odd", {"gracePeriodSeconds": 0})

    loop.clock.jump(KEEP_SHAPES_SECONDS)
    loop.box.tick("provision")

    reasons = [backoff.reason for backoff in loop.box.state().backoffs]
    assert failed_launches(loop) == len(reasons) == (0 if is_deleted else 1)
    assert all("no licence" in reason for reason in reasons)


def test_a_pod_runs_on_the_second_node_when_a_late_label_brings_a_daemon_set(loop):
    loop.start()
    loop.apply(daemon_set("scanner", "1", nodeSelector={"scan": "on"}, tolerations=[{"operator": "Exists"}]))
    loop.submit(deployment("web", 1, "1700m"), pending=1)

    for _ in range(4):
        loop.box.tick("provision")
        for name in loop.boot() or ():
            loop.kube.patch(f"/api/v1/nodes/{name}", {"metadata": {"labels": {"scan": "on"}}})
            loop.wait(lambda name=name: name in [each["spec"].get("nodeName") for each in loop.running()])
        loop.box.tick("provision")
        loop.await_binding()
        loop.clock.jump(KEEP_SHAPES_SECONDS)

    assert (len(loop.launched()), len(loop.ready("web"))) == (2, 1)
    assert loop.box.state().backoffs == ()


def test_a_late_label_is_still_expected_after_the_last_node_with_it_has_gone(loop):
    loop.start(consolidating())
    loop.clock.jump(3600)  # so the Node's creationTimestamp is long before it is ready
    loop.box.kubelets.late_labels = {"scan": "on"}
    loop.apply(daemon_set("scanner", "1", nodeSelector={"scan": "on"}, tolerations=[{"operator": "Exists"}]))
    loop.submit(deployment("first", 1, "100m"), pending=1)
    loop.settle(lambda: loop.ready("first") and loop.ready("scanner"), tick=["provision"])
    loop.box.tick("provision")
    loop.rescale(first=0)
    loop.clock.jump(2 * 3600)
    loop.settle(lambda: not loop.alive() and not loop.kube.nodes(), tick=["consolidate"])

    loop.submit(deployment("web", 1, "1700m"), pending=1)
    loop.box.tick("provision")

    assert [name.partition(".")[2] for name in loop.types()] == ["xlarge"]


@pytest.mark.parametrize("is_lifted", [True, False], ids=["lifted", "kept"])
def test_a_passing_taint_is_waited_out_until_the_join_deadline(loop, is_lifted):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)
    loop.box.tick("provision")
    (name,) = loop.boot()
    add_taint(loop, name, "ebs.csi.aws.com/agent-not-ready")

    for _ in range(4):
        loop.box.tick("provision", "consolidate")
        loop.clock.jump(120)
    assert (len(loop.launched()), len(loop.alive()), failed_launches(loop)) == (1, 1, 0)

    if is_lifted:
        loop.kube.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": []}})
        loop.settle(loop.running, tick=["provision"])
    else:
        loop.clock.jump(JOIN_SECONDS)
        loop.box.tick("provision")
        assert "kept the taint ebs.csi.aws.com/agent-not-ready" in told(loop)
    assert (len(loop.launched()), failed_launches(loop)) == (1, 0 if is_lifted else 1)


def test_a_missing_device_plugin_backs_off_only_the_pods_that_need_the_device(loop):
    loop.start(node_pool(requirements=[needs(FAMILY, "In", "c7i", "g5"), SPOT]))
    loop.run_fleet(deployment("web", 1), pods=1)
    loop.clock.jump(60)
    loop.submit(pod("model", extended={"nvidia.com/gpu": 1}, nodeSelector={FAMILY: "g5"}), pending=1)
    loop.box.tick("provision")
    (gpu,) = loop.box.kubelets.boot(devices=False)
    loop.wait(lambda: loop.taints(gpu.hostname) == ["karpenter.sh/unregistered"])
    loop.clock.jump(JOIN_SECONDS)
    loop.box.tick("provision")

    loop.box.warn_spot(loop.launched()[0].instance_id)
    loop.box.deliver()
    loop.await_scheduler()
    loop.box.tick("provision")

    assert gpu.ended_at
    assert [machine.description["InstanceType"][:3] for machine in loop.launched()] == ["c7i", "g5.", "c7i"]
    assert "never advertised nvidia.com/gpu" in told(loop)


def test_a_missing_device_plugin_is_a_failed_launch_although_another_pod_keeps_the_node(loop):
    loop.start(node_pool(requirements=[needs(FAMILY, "In", "g5")]))
    loop.submit(pod("model", extended={"nvidia.com/gpu": 1}), pending=1)
    loop.box.tick("provision")
    (gpu,) = loop.box.kubelets.boot(devices=False)
    loop.wait(lambda: loop.taints(gpu.hostname) == ["karpenter.sh/unregistered"])
    loop.box.tick("provision")
    loop.apply(deployment("web", 1))
    loop.wait(loop.running)
    loop.box.tick("provision")
    (waiting,) = bucket.read_pod_explanations(loop.box.aws, loop.lambdas.settings.bucket).pods
    assert waiting.reason == f"it fits {gpu.hostname}, on which no device plugin has advertised nvidia.com/gpu yet"

    for seconds in (JOIN_SECONDS, KEEP_SHAPES_SECONDS, KEEP_SHAPES_SECONDS):
        loop.clock.jump(seconds)
        loop.box.tick("provision")

    assert (len(loop.launched()), len(loop.alive()), failed_launches(loop)) == (1, 1, 1)
    assert "never advertised nvidia.com/gpu" in told(loop)


def test_a_launch_that_ec2_is_still_working_on_counts_as_unanswered(loop):
    def still_running(_):
        response = {"Error": {"Code": "IdempotentCallInProgress"}, "ResponseMetadata": {"HTTPStatusCode": 400}}
        raise ClientError(response, "CreateFleet")

    loop.start()
    loop.submit(deployment("web", 1), pending=1)
    loop.on_call("ec2.CreateFleet", still_running, answered=True)

    loop.box.tick("provision", "provision")

    (machine,), state = loop.launched(), loop.box.state()
    assert ([claim.instance_id for claim in state.claims], state.backoffs) == ([machine.instance_id], ())
