"""Beside another autoscaler: shadow mode for the cluster or a pool, and handing a pool back."""

import json

import pytest

from tests import karpenter
from tests.documents import cluster, consolidating, deployment, node, node_pool, pod, pod_term, required
from tests.invariants import Invariants

BATCH = {"key": "batch", "effect": "NoSchedule"}
APART = {"affinity": required("podAntiAffinity", pod_term("web"))}
READS = ("GET ", "ec2.Describe", "eks.Describe", "ssm.Get", "s3.", "dynamodb.", "eventbridge.", "pricing.")


def test_a_shadow_run_reports_on_karpenters_nodes_and_writes_nothing_to_ec2_or_kubernetes(loop, command):
    loop.start()
    loop.run_fleet(deployment("web", 8, "1"), pods=8)
    (theirs, *_) = karpenter.take_over(loop, consolidating())
    loop.redeploy(cluster(mode="shadow", livePools={"enabled": True}))
    loop.rescale(web=0)
    loop.submit(pod("large", "14"), pod("huge", "900"), pending=2)

    with loop.recording() as calls:
        loop.box.warn_spot(theirs.instance_id)
        loop.minute()

    assert [call for call in calls if not call.startswith(READS)] == []
    assert [call for call in calls if "Transact" in call] == []
    assert f"{theirs.node} would go (Empty)" in command("explain", theirs.node).stdout
    assert "a node of pool default would be launched" in command("explain", "large").stdout
    status = json.loads(command("status", "-o", "json").stdout)
    assert status["pendingPods"] == {"Launching": 1, "TooLarge": 1}
    assert status["hourlyCost"] == pytest.approx(sum(machine.price for machine in loop.alive()))
    assert [pool["nodes"] for pool in status["pools"]] == [len(loop.alive())]
    assert f"{len(loop.alive())} node(s), {len(loop.alive())} of them in shadow mode" in command("status").stdout
    assert {each["shadow"] for each in status["nodes"]} == {True}


def test_joiner_is_active_for_one_tainted_pool_while_karpenter_keeps_the_others(loop, command):
    pools = [consolidating(), consolidating("batch", template={"taints": [BATCH]})]
    loop.start(*pools)
    loop.run_fleet(deployment("web", 1), pods=1)
    (theirs,) = karpenter.take_over(loop, pools[0])
    karpenter.start_controller(loop)
    loop.redeploy(cluster(mode="shadow", pools={"batch": {"mode": "active"}}), *pools)
    untouched = loop.node(theirs.node)
    loop.kube.scale("web", 0)
    job = pod("job", "3", tolerations=[BATCH], nodeSelector={karpenter.POOL: "batch"})
    loop.submit(job, pod("theirs", "6"), pending=2)

    loop.settle(lambda: [each["metadata"]["name"] for each in loop.running()] == ["job"], tick=["provision"])
    loop.clock.jump(120)
    loop.box.tick("provision", "consolidate")

    assert [claim.pool for claim in loop.box.state().claims] == ["batch"]
    assert (len(loop.launched()), loop.node(theirs.node)) == (2, untouched)
    assert (loop.events("FailedScheduling"), loop.lambdas.metric("UnschedulablePods")[-1]) == ([], 0)
    assert "would be launched" in command("explain", "theirs").stdout
    assert "would go (Empty)" in command("explain", theirs.node).stdout
    assert "Joiner buys only for pools with taints" in command("doctor").stdout


def test_joiners_own_nodes_stay_when_their_pool_goes_into_shadow(loop):
    loop.start()
    loop.run_fleet(deployment("web", 1), pods=1)
    loop.redeploy(cluster(pools={"default": {"mode": "shadow"}}), node_pool(), node_pool("other"))
    loop.empty("web")

    loop.minute()

    assert (len(loop.alive()), loop.tainted()) == (1, [])
    assert {line.get("shadow") for line in loop.lambdas.logs("Removal planned")} == {True}


def hand_back(loop):
    pool = consolidating(budgets=["1"])
    loop.start(pool)
    loop.run_fleet(deployment("web", 2, **APART), pods=2)
    loop.redeploy(cluster(pools={"default": {"mode": "handBack"}}), pool)
    loop.minute()
    assert loop.reasons() == []  # as nothing would launch a node for their pods
    loop.apply(pod("controller", nodeName="fargate", metadata={"labels": {"app.kubernetes.io/name": "karpenter"}}))
    loop.apply(node("fargate", pool=None, created=None))
    loop.box.kubelets.set_ready("fargate")
    loop.await_scheduler()


def karpenter_launches(loop, name):
    room = {"cpu": "2", "memory": "4Gi", "pods": "20"}
    loop.apply(node(name, created=None, status={"capacity": room, "allocatable": room}))
    loop.box.kubelets.set_ready(name)
    loop.wait(lambda: not loop.unschedulable())


def test_a_pool_is_handed_back_within_its_budget_as_the_other_autoscaler_delivers(loop):
    hand_back(loop)
    invariants = Invariants(loop, budget="1")

    for number in (1, 2):
        loop.minutes_until(loop.unschedulable)
        loop.minute()
        assert (len(loop.evicted()), len(loop.alive())) == (number, 3 - number)  # the node waits for its pod's sake
        karpenter_launches(loop, f"theirs-{number}")
    loop.minutes_until(lambda: not loop.alive())

    invariants.check()
    assert {each["spec"]["nodeName"] for each in loop.running()} == {"fargate", "theirs-1", "theirs-2"}
    assert (len(loop.launched()), loop.events("FailedScheduling")) == (2, [])


def test_a_hand_back_that_no_one_answers_gives_the_node_back_and_stops(loop, command):
    hand_back(loop)
    loop.minutes_until(loop.unschedulable)
    loop.minute()

    loop.clock.jump(600)
    loop.minutes_until(lambda: len(loop.ready("web")) == 2)
    loop.minute()

    assert "a dry run succeeds" in command("doctor", "-o", "json").stdout
    assert (len(loop.evicted()), len(loop.alive()), loop.tainted()) == (1, 2, [])
    assert {each["code"] for each in json.loads(command("status", "-o", "json").stdout)["nodes"]} == {"BackOff"}


def test_status_and_doctor_name_a_launch_that_shadow_mode_has_left_stuck(loop, command):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)
    loop.box.tick("provision")

    loop.redeploy(cluster(mode="shadow"), node_pool())
    loop.minute()

    for name in ("status", "doctor"):
        assert "when shadow mode began, and are stuck" in command(name).stdout
