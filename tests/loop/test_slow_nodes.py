"""Nodes that come up late, or differ from what was planned, must not cause more launches."""

import pytest

from joiner.model.records.node_claims import KEEP_SHAPES_SECONDS
from tests.documents import FAMILY, deployment, needs, node_pool, pod

STARTUP = {"key": "example.com/starting", "effect": "NoSchedule"}


@pytest.mark.parametrize("late", ["gpu", "startup taint"])
def test_a_node_five_minutes_late_causes_no_second_launch_and_is_not_removed(loop, late):
    template = {"startupTaints": [STARTUP] * (late != "gpu")}
    loop.start(
        node_pool(requirements=[needs(FAMILY, "In", "g5")], template=template, disruption={"consolidateAfter": "0s"})
    )
    loop.submit(pod("train", extended={"nvidia.com/gpu": 1}), pending=1)
    loop.box.tick("provision")
    (machine,) = loop.box.kubelets.boot(devices=late != "gpu")
    loop.wait(lambda: "node.kubernetes.io/not-ready" not in loop.taints(machine.hostname))

    for _ in range(6):
        loop.box.tick("provision", "consolidate")
        loop.clock.jump(60)
    assert loop.running() == []
    loop.box.kubelets.advertise_devices(machine)
    loop.kube.patch(f"/api/v1/nodes/{machine.hostname}", {"spec": {"taints": []}})
    loop.settle(lambda: loop.running() and loop.claims_settled(), tick=["provision", "consolidate"])

    assert loop.alive() == loop.launched() == [machine]


def test_where_every_new_node_gets_tainted_the_pods_get_a_reason_and_not_a_launch_loop(loop):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)
    loop.box.tick("provision")
    (machine,) = loop.box.kubelets.boot()
    loop.wait(lambda: loop.taints(machine.hostname) == ["karpenter.sh/unregistered"])
    taints = [*loop.node(machine.hostname)["spec"]["taints"], {"key": "quarantine", "effect": "NoSchedule"}]
    loop.kube.patch(f"/api/v1/nodes/{machine.hostname}", {"spec": {"taints": taints}})

    for _ in range(10):
        loop.box.tick("provision", "consolidate")
        loop.clock.jump(KEEP_SHAPES_SECONDS)

    assert (loop.launched(), loop.alive()) == ([machine], [])
    assert "was tainted quarantine:NoSchedule" in loop.events("FailedScheduling")[0]["message"]


def test_the_pass_that_initializes_a_node_counts_its_spare_room(loop):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)
    loop.box.tick("provision")
    (machine,) = loop.box.kubelets.boot()
    loop.wait(lambda: loop.taints(machine.hostname) == ["karpenter.sh/unregistered"])
    loop.submit(deployment("api", 1, "100m"), pending=2)

    loop.settle(lambda: len(loop.running()) == 2, tick=["provision"])

    assert loop.launched() == [machine]


def submit_to_a_scheduler_that_never_binds(loop, name):
    loop.apply(pod(name, "900m", schedulerName="other"))
    unschedulable_status = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}
    loop.kube.patch(f"/api/v1/namespaces/default/pods/{name}/status", {"status": unschedulable_status})


def test_a_pod_held_back_by_a_rule_that_joiner_lacks_gets_one_node_and_a_reason(loop):
    loop.start()
    submit_to_a_scheduler_that_never_binds(loop, "odd")
    loop.settle(lambda: any(claim.ready_at for claim in loop.box.state().claims), tick=["provision"])

    for _ in range(6):
        loop.clock.jump(KEEP_SHAPES_SECONDS)
        loop.box.tick("provision", "consolidate")

    (machine,), (event,) = loop.launched(), loop.events("FailedScheduling")
    assert f"the pod fits {machine.hostname}" in event["message"]


def test_nothing_is_launched_for_a_batch_while_the_scheduler_is_still_binding_it(loop):
    loop.start(node_pool(requirements=[needs("node.kubernetes.io/instance-type", "In", "c7i.large")]))
    for name in ("p0", "p1"):
        submit_to_a_scheduler_that_never_binds(loop, name)
    loop.box.tick("provision")
    (machine,) = loop.box.kubelets.boot()
    loop.wait(lambda: loop.taints(machine.hostname) == ["karpenter.sh/unregistered"])
    loop.apply(pod("squatter", "500m", nodeName=machine.hostname, tolerations=[{"operator": "Exists"}]))
    launched_at = []
    loop.on_call("ec2.CreateFleet", lambda _: launched_at.append(loop.clock.now()))

    loop.settle(lambda: launched_at, tick=["provision"])

    (first,) = [claim for claim in loop.box.state().claims if claim.ready_at]
    assert launched_at[0] - first.ready_at >= 10
