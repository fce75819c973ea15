"""When pods get their nodes: a burst's launches, and a plan's nodes opening together."""

import math
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from joiner.model.records import disruptions
from joiner.model.records.reasons import Reason
from joiner.workflows.nodeclaim.batcher import FIRST_WAIT_SECONDS
from joiner_sandbox import clock
from tests.documents import CAPACITY_TYPE, FAMILY, cluster, deployment, needs, node_pool, pod

UNREGISTERED = "karpenter.sh/unregistered"


def boot(loop, machine):
    """Boots the machines that are due. The node lifecycle controller lifts its own taint a moment later."""
    loop.boot()
    loop.wait(lambda: "node.kubernetes.io/not-ready" not in loop.taints(machine.hostname))


def two_unlike_nodes(loop, *manifests, **spec):
    """Launches both, and boots the first alone."""
    loop.start(*manifests)
    loop.submit(pod("c", nodeSelector={FAMILY: "c7i"}, **spec), pod("r", nodeSelector={FAMILY: "r7i"}), pending=2)
    loop.box.tick("provision")
    first, second = loop.launched()
    loop.box.kubelets.boot_seconds = lambda machine: 1e6 * (machine is second)
    boot(loop, first)
    return first, second


def test_a_node_waits_for_the_rest_of_its_plan_and_they_open_together(loop, monkeypatch):
    first, second = two_unlike_nodes(loop)
    seen, sleep = [], loop.clock.sleep

    def meanwhile(seconds):
        seen.append((loop.taints(first.hostname), round(seconds)))
        loop.box.kubelets.boot_seconds = lambda _: 0
        boot(loop, second)
        monkeypatch.setattr(loop.clock, "sleep", sleep)
        loop.box.tick("provision")
        seen.append(loop.taints(first.hostname) + loop.taints(second.hostname))

    monkeypatch.setattr(loop.clock, "sleep", meanwhile)
    loop.box.tick("provision")

    assert (seen[0][0], 15 < seen[0][1] <= 20, seen[1]) == ([UNREGISTERED], True, [])
    loop.wait(lambda: len(loop.running()) == 2)
    assert len(loop.launched()) == 2


@pytest.mark.parametrize("crashes", [False, True])
def test_the_wait_ends_by_itself_when_another_node_never_comes(loop, crashes):
    first, _ = two_unlike_nodes(loop, cluster(joinWait="7s"))
    start = loop.clock.now()
    if crashes:
        loop.crash_at("dynamodb.TransactWriteItems", answered=True)
        loop.box.tick("provision")
        assert loop.taints(first.hostname) == [UNREGISTERED]
        loop.clock.jump(15)  # for its lease to lapse

    loop.box.tick("provision")

    assert (loop.taints(first.hostname), loop.clock.now() - start >= 7) == ([], True)
    assert len(loop.lambdas.logs("Nodes wait for the rest of their plan")) == (not crashes)


@pytest.mark.parametrize("why", ["critical", "interruption", "switched off"])
def test_nothing_is_held_back_from_a_critical_pod_or_during_an_interruption(loop, why):
    spot = node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot")])
    critical = {"priorityClassName": "system-cluster-critical"} if why == "critical" else {}
    first, _ = two_unlike_nodes(loop, spot, cluster(joinWait="0s" if why == "switched off" else "20s"), **critical)
    if why == "interruption":
        target = disruptions.target_of(replace(loop.box.state().claims[0], id="old", instance_id="i-0123456789"), "")
        loop.box.table.save(disruptions.begin(Reason.SPOT_INTERRUPTION, target, loop.clock.now()))

    loop.box.tick("provision")

    assert (loop.taints(first.hostname), loop.lambdas.logs("Nodes wait for the rest of their plan")) == ([], [])


def test_many_nodes_are_let_in_at_once_and_each_gets_its_labels(loop):
    loop.start()
    apart = {"hostNetwork": True, "containers": [{"name": "app", "image": "pause", "ports": [{"containerPort": 80}]}]}
    loop.submit(deployment("web", 9, **apart), pending=9)
    loop.box.tick("provision")
    loop.boot()

    loop.box.tick("provision")

    assert [node["metadata"]["labels"]["karpenter.sh/initialized"] for node in loop.kube.nodes()] == ["true"] * 9


def test_a_burst_gets_one_plan_soon_and_then_one_every_ten_seconds(loop, monkeypatch):
    loop.start()
    made, planned, sleep = [], [], loop.clock.sleep

    def one_more(seconds=0):
        sleep(seconds)
        made.append(loop.apply(pod(f"web-{len(made)}", "15")))

    monkeypatch.setattr(loop.clock, "sleep", one_more)
    loop.on_call("GET /api/v1/pods?fieldSelector", lambda _: one_more(), times=999)
    loop.on_call("ec2.CreateFleet", lambda _: planned.append(loop.clock.now()), times=999)
    one_more()
    loop.wait(loop.unschedulable)
    start = loop.clock.now()
    loop.box.tick("provision")
    one_more()
    loop.wait(lambda: len(loop.unschedulable()) == len(made))
    loop.box.tick("provision")

    assert len(loop.lambdas.logs("Planned")) == 2
    assert planned[0] - start >= 2
    assert planned[-1] - planned[0] >= 9.5
    assert loop.lambdas.logs("Planned")[0]["pods"] > 1


def test_a_lone_pod_soon_after_a_launch_does_not_wait_for_the_gap(loop, monkeypatch):
    loop.start()
    slept = []
    monkeypatch.setattr(loop.clock, "sleep", slept.append)
    for number in (1, 2):
        loop.submit(pod(f"web-{number}", "1500m"), pending=number)
        loop.box.tick("provision")

    assert (len(loop.launched()), sum(slept) <= 1) == (2, True)


def test_a_slow_machine_does_not_use_up_the_wait_for_a_burst(loop, monkeypatch):
    """Real time leaps in mid-pass, which the sandbox's clock shows only once the handler has returned."""
    loop.start()
    loop.submit(pod("first"), pending=1)
    late = []
    monkeypatch.setattr(clock, "time", SimpleNamespace(time=lambda: time.time() + sum(late), sleep=time.sleep))
    loop.on_call("GET /api/v1/nodes", lambda _: late.append(10 * FIRST_WAIT_SECONDS))
    loop.on_call("GET /api/v1/pods?fieldSelector", lambda _: loop.submit(pod("second"), pending=2))
    start = loop.clock.now()

    loop.box.tick("provision")

    assert [line["pods"] for line in loop.lambdas.logs("Planned")] == [2]
    assert loop.clock.now() >= start + sum(late)


def first_of_three_nodes_is_taken(loop):
    """Three pods get a node each. The first node to boot is filled by a pod that no plan had."""
    loop.start()
    loop.submit(deployment("web", 3, "15"), pending=3)
    loop.box.tick("provision")
    boot_and_fill(loop, loop.launched()[0])


def boot_and_fill(loop, machine):
    loop.box.kubelets.boot_seconds = lambda each: 0 if each is machine else math.inf
    loop.boot()
    loop.apply(pod(f"on-{machine.instance_id}", "15", nodeName=machine.hostname, tolerations=[{"operator": "Exists"}]))
    loop.box.tick("provision")


def test_pods_that_are_left_pending_get_their_top_ups_in_one_launch(loop):
    first_of_three_nodes_is_taken(loop)
    boot_and_fill(loop, loop.launched()[1])
    assert len(loop.launched()) == 3

    loop.box.kubelets.boot_seconds = lambda _: 0
    loop.settle(lambda: len(loop.ready("web")) == 3, tick=["provision"])

    assert [line["pods"] for line in loop.lambdas.logs("Planned")] == [3, 2]


@pytest.mark.parametrize("why", ["the other nodes are slow", "a new pod comes"])
def test_a_top_up_does_not_wait_for_long_nor_hold_up_a_new_pod(loop, why):
    first_of_three_nodes_is_taken(loop)
    if why == "a new pod comes":
        loop.wait(lambda: time.time() > max(claim.created_at for claim in loop.box.state().claims) + 1)
        loop.submit(pod("late", "15"), pending=4)
    else:
        loop.clock.jump(90)

    loop.box.tick("provision")

    assert len(loop.launched()) == (5 if why == "a new pod comes" else 4)
