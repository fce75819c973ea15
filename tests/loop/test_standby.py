"""Standby nodes: instances that have joined, pulled their images and stopped."""

import json

import pytest

from joiner.model.records.node_claims import JOIN_SECONDS
from tests.documents import CAPACITY_TYPE, ZONE, cluster, daemon_set, deployment, needs, node_class, node_pool, pod
from tests.loop.test_operating import meanwhile

PULL_PODS = "/api/v1/namespaces/joiner-standby/pods"
TYPE = "m7i.xlarge"


def with_standby(nodes=1, images=(), instance_type=TYPE, pool_settings=None, **spec):
    standby = {"nodes": nodes, "instanceType": instance_type, "images": list(images)}
    return cluster(pools={"default": {"standby": standby} | (pool_settings or {})}, **spec)


def stopped(loop):
    return [claim for claim in loop.box.state().standby_claims if claim.phase == "stopped"]


def minutes_until(loop, condition):
    """As the loop's own, without its wait for the scheduler to bind pods after each boot."""
    for _ in range(12):
        loop.clock.jump(60)
        loop.box.tick("provision", "consolidate")
        loop.boot()
        loop.box.deliver()
        if condition():
            return
    raise AssertionError([line for line in loop.lambdas.output if "message" in line][-15:])


def warm(loop, *manifests, nodes=1):
    """Returns the machines of the standby nodes, once they have all stopped."""
    loop.start(*manifests)
    minutes_until(loop, lambda: len(stopped(loop)) == nodes)
    return loop.launched()


def provision_for(loop, *workloads, pending=1):
    """Returns the launches and starts of one pass."""
    loop.submit(*workloads, pending=pending)
    with loop.recording() as calls:
        loop.box.tick("provision")
    return [name for name in calls if name in ("ec2.StartInstances", "ec2.CreateFleet")]


def test_standby_nodes_join_pull_their_images_and_stop_in_different_zones(loop):
    pulled = []
    spot_too = node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot", "on-demand")])
    loop.start(with_standby(3, ["app:1", "model:2"]), spot_too)
    loop.box.account.on_stop = lambda _: pulled.append(loop.kube.items(PULL_PODS))

    minutes_until(loop, lambda: len(stopped(loop)) == 3)

    machines = loop.launched()
    assert {(each.description["InstanceType"], each.capacity_type, each.is_stopped) for each in machines} == {
        (TYPE, "on-demand", True)
    }
    assert len({each.zone for each in machines}) == len(machines) == 3
    assert [[each["image"] for each in pod["spec"]["containers"]] for pod in pulled[0]] == [["app:1", "model:2"]] * 3
    assert (loop.kube.nodes(), loop.lambdas.logs("Interruption")) == ([], [])

    loop.clock.jump(86400)
    with loop.recording() as calls:
        loop.minute()
    assert [name for name in calls if name.startswith(("ec2.CreateFleet", "ec2.St", "ec2.Terminate"))] == []
    assert loop.lambdas.metric("StandbyNodes")[-1] == 3
    assert 0 < loop.lambdas.metric("StandbyHourlyCost")[-1] < machines[0].price / 10


@pytest.mark.parametrize("placement", ["scheduler", "bind"])
def test_pending_pods_start_only_the_node_that_they_need_and_another_takes_its_place(loop, command, placement):
    machines = warm(loop, with_standby(2, placement=placement), nodes=2)

    assert provision_for(loop, deployment("web", 3, "1"), pending=3) == ["ec2.StartInstances"]

    loop.settle(lambda: len(loop.running()) == 3, tick=["provision"])
    (started,) = [each for each in machines if not each.is_stopped]
    assert {each["spec"]["nodeName"] for each in loop.running()} == {started.hostname}
    minutes_until(loop, lambda: len(stopped(loop)) == 2)
    entries = json.loads(command("history", "-o", "json").stdout)["events"]
    assert [len(entry["pods"]) for entry in entries if entry["event"] == "Started"] == [3]


def test_the_pods_that_standby_nodes_cannot_hold_get_new_nodes_in_the_same_pass(loop):
    warm(loop, with_standby())

    assert provision_for(loop, deployment("web", 5, "1"), pending=5) == ["ec2.StartInstances", "ec2.CreateFleet"]
    assert [plan["pods"] for plan in loop.lambdas.logs("Planned")] == [2]


@pytest.mark.parametrize("misfit", ["size", "zone", "capacity type"])
def test_a_node_that_does_not_suit_the_pod_is_not_started(loop, misfit):
    spot_too = node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot", "on-demand")])
    (machine,) = warm(loop, with_standby(), spot_too)
    elsewhere = machine.zone[:-1] + ("b" if machine.zone.endswith("a") else "a")
    selector = {"size": {}, "zone": {ZONE: elsewhere}, "capacity type": {CAPACITY_TYPE: "spot"}}[misfit]

    calls = provision_for(loop, pod("web", "7" if misfit == "size" else "1", nodeSelector=selector))

    assert calls == ["ec2.CreateFleet"]


def test_room_on_a_node_that_is_on_its_way_is_used_first(loop):
    warm(loop, with_standby())
    provision_for(loop, pod("large", "5"))

    assert provision_for(loop, pod("small", "500m"), pending=2) == []


def test_headroom_starts_no_node(loop):
    (machine,) = warm(loop, with_standby())
    loop.redeploy(with_standby(pool_settings={"headroom": [{"replicas": 1, "requests": {"cpu": "1"}}]}), node_pool())

    loop.box.tick("provision")

    assert (machine.is_stopped, len(loop.launched())) == (True, 2)


def test_a_start_that_ec2_refuses_is_followed_by_a_launch_in_the_same_pass(loop):
    (machine,) = warm(loop, with_standby())
    loop.fleets.sold_out = lambda instance_type, *_: instance_type == TYPE

    assert provision_for(loop, pod("web", "1")) == ["ec2.StartInstances", "ec2.CreateFleet"]

    minutes_until(loop, lambda: loop.running() and stopped(loop))
    assert [claim.instance_id for claim in stopped(loop)] == [machine.instance_id]


def test_a_start_with_no_answer_is_sent_again_and_buys_nothing_more(loop):
    (machine,) = warm(loop, with_standby())
    loop.time_out("ec2.StartInstances")

    provision_for(loop, pod("web", "1"))
    loop.settle(loop.running, tick=["provision"])

    assert loop.launched() == [machine]


def test_a_node_that_falls_back_to_stopped_is_a_failed_launch(loop):
    """As with a disk whose KMS key may not be used."""
    (machine,) = warm(loop, with_standby())
    provision_for(loop, pod("web", "1"))
    loop.box.aws.call("ec2", "stop_instances", InstanceIds=[machine.instance_id])

    minutes_until(loop, lambda: loop.running() and machine.ended_at)

    assert loop.lambdas.logs("Launch served no pod")


def test_a_limit_keeps_a_node_stopped_and_a_stopped_node_uses_none_of_it(loop):
    (machine,) = warm(loop, with_standby(), node_pool(limits={"cpu": 4}))
    loop.redeploy(with_standby(), node_pool(limits={"cpu": 2}))

    assert provision_for(loop, pod("web", "1")) == ["ec2.CreateFleet"]
    assert machine.is_stopped


def test_a_warming_node_takes_no_pod_but_those_of_daemon_sets(loop):
    loop.start(with_standby())
    loop.apply(daemon_set("agent", tolerations=[{"operator": "Exists"}]))
    (name,) = loop.boot()
    loop.wait(loop.running)

    assert provision_for(loop, pod("web", "1")) == ["ec2.CreateFleet"]
    assert loop.taints(name) == ["karpenter.sh/unregistered"]


def test_a_warming_node_that_a_pod_has_got_onto_is_not_stopped(loop):
    loop.start(with_standby())
    (machine,) = loop.launched()
    loop.boot()
    loop.apply(pod("anywhere", tolerations=[{"operator": "Exists"}]))
    loop.wait(loop.running)

    minutes_until(loop, lambda: stopped(loop))

    assert (machine.is_stopped, machine.ended_at, loop.taints(machine.hostname)) == (False, None, [])


def test_a_node_whose_images_cannot_be_pulled_stops_at_its_deadline(loop):
    loop.start(with_standby(images=["app:1"]))
    loop.time_out(f"POST {PULL_PODS}", times=99)
    minutes_until(loop, lambda: loop.lambdas.logs("Standby node not updated"))
    loop.clock.jump(JOIN_SECONDS)

    minutes_until(loop, lambda: stopped(loop))

    assert loop.lambdas.logs("Standby node stops without all its images")


def test_a_node_that_never_joins_is_terminated_and_backed_off(loop):
    loop.start(with_standby())
    (machine,) = loop.launched()
    loop.box.kubelets.broken = lambda _: True
    loop.clock.jump(JOIN_SECONDS)

    minutes_until(loop, lambda: machine.ended_at)

    assert loop.launched() == [machine]


def test_a_node_that_someone_starts_is_stopped_again(loop):
    (machine,) = warm(loop, with_standby())
    loop.box.aws.call("ec2", "start_instances", InstanceIds=[machine.instance_id])
    loop.boot()

    minutes_until(loop, lambda: machine.is_stopped and stopped(loop) and not loop.kube.nodes())

    assert loop.launched() == [machine]


@pytest.mark.parametrize("loss", ["terminated", "table emptied"])
def test_a_node_that_is_lost_is_replaced_and_none_is_left_behind(loop, loss):
    (machine,) = warm(loop, with_standby())
    if loss == "terminated":
        loop.box.account.end_instance(machine.instance_id)
    else:
        loop.box.table.write(delete=[*stopped(loop), *loop.box.state().rebuilt_markers])

    minutes_until(loop, lambda: machine.ended_at and stopped(loop) and len(loop.box.state().all_claims) == 1)

    assert [each.instance_id for each in loop.alive()] == [stopped(loop)[0].instance_id]


CHANGES = {
    "node class": ("Drifted", [with_standby(), node_pool(), node_class(tags={"new": "yes"})]),
    "images": ("Drifted", [with_standby(images=["app:2"]), node_pool()]),
    "type": ("Drifted", [with_standby(instance_type="c7i.xlarge"), node_pool()]),
    "age": ("Expired", [with_standby(), node_pool(template={"expireAfter": "1h"})]),
    "setting removed": ("ScaledIn", [cluster(), node_pool()]),
    "pool removed": ("PoolRemoved", [cluster(), node_pool("other")]),
    "handed back": ("HandedBack", [with_standby(mode="handBack"), node_pool()]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_stopped_node_is_removed_for_the_same_reasons_as_any_node(loop, command, change):
    (machine,) = warm(loop, with_standby())
    reason, manifests = CHANGES[change]
    loop.clock.jump(3600)
    loop.redeploy(*manifests)
    wanted = int(reason in ("Drifted", "Expired"))

    minutes_until(loop, lambda: loop.lambdas.logs("Node removed") and len(stopped(loop)) == wanted)

    assert [line["reason"] for line in loop.lambdas.logs("Node removed")] == [reason]
    assert (machine.ended_at is not None, len(loop.alive())) == (True, wanted)
    events = json.loads(command("history", "-o", "json").stdout)["events"]
    assert [event["cost"] for event in events if event["event"] == "Removed"] == [None]  # it was not running all along


def test_a_node_that_has_drifted_is_not_started(loop):
    warm(loop, with_standby())
    loop.redeploy(with_standby(), node_pool(), node_class(tags={"new": "yes"}))

    assert provision_for(loop, pod("web", "1")) == ["ec2.CreateFleet"]


def test_a_started_node_is_consolidated_like_any_other(loop):
    pool = node_pool(disruption={"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "0s"})
    (machine,) = warm(loop, with_standby(instance_type="m7i.4xlarge"), pool)
    loop.run_fleet(deployment("web", 1), pods=1)
    assert not machine.is_stopped

    loop.minutes_until(lambda: machine.ended_at)

    assert (loop.reasons(), len(loop.running())) == (["Underutilized"], 1)


def test_status_explain_and_uninstall_know_of_standby_nodes(loop, command, monkeypatch):
    (machine,) = warm(loop, with_standby())

    (pool,) = json.loads(command("status", "-o", "json").stdout)["pools"]
    assert (pool["nodes"], pool["standby"]["stopped"], pool["standby"]["instances"]) == (0, 1, [machine.instance_id])
    assert "1 of 1 node(s) stopped" in command("status").stdout
    explained = command("explain", machine.instance_id).stdout
    assert "it is a standby node" in explained
    assert f"${pool['standby']['hourlyCost']:.4f}/h" in explained
    assert "Launched 0 node(s) at $0.0000/h" in command("history").stdout
    assert "1 standby node(s) would be left behind" in command("uninstall").stderr
    meanwhile(loop, monkeypatch)
    assert command("uninstall", "--drain").exit_code == 0
    assert loop.alive() == []


def test_the_smoke_test_times_a_start_against_a_launch_of_the_same_type(loop, command, monkeypatch):
    (machine,) = warm(loop, with_standby())
    meanwhile(loop, monkeypatch)

    checks = json.loads(command("doctor", "--smoke", "-o", "json").stdout)["checks"]

    assert (checks[-1]["check"], checks[-1]["status"]) == ("smoke, standby", "ok"), checks[-1]
    assert "s after its start, where the new node took" in checks[-1]["finding"]
    assert [(each.description["InstanceType"], bool(each.ended_at)) for each in loop.launched()[:2]] == [
        (TYPE, True)
    ] * 2
    assert machine.started_at


def test_a_stopped_node_stays_while_its_pool_sleeps(loop):
    (machine,) = warm(loop, with_standby())
    loop.jump_to(23 * 3600)
    loop.redeploy(with_standby(sleep=[{"pools": ["default"], "from": "0 20 * * *", "until": "0 7 * * *"}]), node_pool())

    assert provision_for(loop, pod("web", "1")) == []
    loop.box.tick("consolidate")

    assert (machine.ended_at, loop.box.state().disruptions) == (None, ())
