"""ProvisioningRequests and gangs: all of their nodes, or none."""

import json

import pytest

from joiner.aws import fleet
from joiner_sandbox.kube_client import path_of
from tests import batch as b
from tests import documents as d
from tests.batch import conditions, is_true, pod_template, request
from tests.documents import ZONES

TYPES = ("g5.xlarge", "c7i.large", "c7i.xlarge")
# Nothing but Joiner's own rule for such nodes would ever remove one.
POOL = b.pool("g5", "c7i", disruption={"consolidateAfter": "Never"})


def ask(loop, document, *others, pool=POOL, manifests=()):
    loop.start(pool, *manifests, types=TYPES)
    b.define(loop, document)
    loop.apply(*(others or [pod_template("train")]), document)
    return document


def gpus_in_stock(loop, **by_zone):
    stock = {zone: by_zone.get(zone[-1], 0) for zone in ZONES}
    loop.fleets.stock = lambda instance_type, zone: stock[zone] if instance_type.startswith("g5") else None


def provision(loop, document, most=2):
    loop.minutes_until(lambda: is_true(loop, document, "Provisioned"), most)


@pytest.mark.parametrize("has_minimum", [True, False], ids=["with MinTargetCapacity", "without"])
def test_eight_gpu_nodes_of_which_ec2_has_five(loop, command, monkeypatch, has_minimum):
    if not has_minimum:  # as for a Capacity Block
        monkeypatch.setattr(fleet, "_OPTIONS_BY_CAPACITY_TYPE", {})
    job = ask(loop, request("job", train=8))
    gpus_in_stock(loop, a=5)

    loop.minute()

    assert (len(loop.launched()), loop.alive()) == (0 if has_minimum else 5, [])
    answer = conditions(loop, job)
    assert (answer["Accepted"]["status"], answer["Provisioned"]["status"]) == ("True", "False")
    assert answer["Provisioned"]["reason"] == "CapacityIsNotFound"
    why = "UnfulfillableCapacity for 8 instances at once" if has_minimum else "InsufficientInstanceCapacity"
    assert why in answer["Provisioned"]["message"]
    assert why in command("explain", "provisioningrequest/job").output

    gpus_in_stock(loop, a=8)
    provision(loop, job, most=5)

    assert (loop.types(), len(loop.kube.nodes())) == (["g5.xlarge"] * 8, 8)
    events = json.loads(command("history", "provisioningrequest/job", "-o", "json").stdout)["events"]
    given_back = [("Launched", "ProvisioningRequest")] * 5 + [("Removed", "GivenBack")] * 5
    expected = given_back * (not has_minimum) + [("Launched", "ProvisioningRequest")] * 8
    assert [(each["event"], each["reason"]) for each in events] == expected


def test_a_request_that_is_too_large_for_ec2_keeps_no_other_pod_from_what_ec2_has(loop):
    ask(loop, request("job", train=8))
    gpus_in_stock(loop, a=5)
    loop.minute()

    loop.submit(d.deployment("small", 1, extended=b.ONE_GPU), pending=1)
    loop.box.tick("provision")

    assert loop.types() == ["g5.xlarge"]


def test_a_request_for_one_zone_is_tried_in_each_until_one_has_it_all(loop):
    together = pod_template("train", affinity=d.required("podAffinity", d.pod_term("train", d.ZONE)))
    job = ask(loop, request("job", train=3), together)
    gpus_in_stock(loop, a=2, b=2, c=3)

    provision(loop, job, most=1)

    assert [each.zone for each in loop.launched()] == [ZONES[2]] * 3
    assert loop.kube.get(path_of(job))["status"]["provisioningClassDetails"] == {"zone": ZONES[2]}


def test_the_nodes_of_one_pod_set_are_given_back_if_another_gets_none_until_the_request_lapses(loop):
    templates = [pod_template("train"), pod_template("feed", "3", None)]
    job = ask(loop, request("job", parameters={"ValidUntilSeconds": "1200"}, train=2, feed=2), *templates)
    loop.fleets.sold_out = lambda instance_type, *_: instance_type.startswith("c7i")
    gpus_in_stock(loop, a=2)

    loop.minutes_until(lambda: is_true(loop, job, "Failed") or loop.alive(), most=21)

    assert (loop.alive(), conditions(loop, job)["Failed"]["reason"]) == ([], "Expired")
    assert "needs room for 4 pod(s) at once" in conditions(loop, job)["Failed"]["message"]
    assert 2 < len(loop.launched()) <= 8  # tried again, and less and less often


@pytest.mark.parametrize("placement", ["scheduler", "bind"])
def test_booked_nodes_go_to_the_requests_pods_and_are_then_ordinary_nodes(loop, command, placement):
    job = ask(loop, request("job", train=2), manifests=[d.cluster(placement=placement)])
    provision(loop, job)
    assert "stays (Booked): it is held for the pods of ProvisioningRequest default/job" in (
        command("explain", loop.alive()[0].instance_id).output
    )

    loop.apply(b.consumers("train", 2, "job"))
    loop.settle(lambda: len(loop.running()) == 2, tick=["provision"])
    loop.minute()

    assert (conditions(loop, job)["BookingExpired"]["reason"], len(loop.launched())) == ("CapacityIsUsed", 2)
    assert [claim.gang for claim in loop.box.state().claims] == [None, None]


@pytest.mark.parametrize("ending", ["expiry", "deletion"])
def test_booked_nodes_are_held_whatever_the_pool_says_and_released_if_no_pod_comes(loop, command, ending):
    job = ask(loop, request("job", train=2), pool=b.pool("g5", make=d.consolidating, budgets=["0"]))
    provision(loop, job)
    loop.redeploy(b.pool("g5", make=d.consolidating))
    loop.clock.jump(420)
    loop.minute()
    assert len(loop.alive()) == 2

    loop.redeploy(b.pool("g5", make=d.consolidating, budgets=["0"]))
    if ending == "expiry":
        loop.clock.jump(120)
    else:
        loop.kube.call("DELETE", path_of(job))
    loop.minute()

    assert (loop.alive(), len(loop.launched()), loop.kube.nodes()) == ([], 2, [])
    assert ending == "deletion" or is_true(loop, job, "BookingExpired")
    assert "has ended, and none of its pods came" in command("history", "provisioningrequest/job", "-o", "json").stdout


def test_no_other_pod_gets_a_requests_nodes_while_they_join_or_are_booked(loop):
    job = ask(loop, request("job", train=2))
    loop.box.tick("provision")
    slow, _ = loop.launched()
    loop.box.kubelets.boot_seconds = lambda machine: 200 * (machine is slow)
    loop.submit(d.deployment("web", 1), pending=1)

    loop.minute()
    loop.minute()

    (web,) = loop.running()
    assert loop.node(web["spec"]["nodeName"])["metadata"]["labels"]["node.kubernetes.io/instance-type"] == "c7i.large"
    assert conditions(loop, job)["Provisioned"]["message"] == "1 node(s) are not ready yet"
    provision(loop, job, most=3)

    loop.submit(d.deployment("thief", 1, extended=b.ONE_GPU), pending=1)
    for _ in range(6):  # longer than one hold
        loop.minute()

    booked = {claim.node for claim in loop.box.state().claims if claim.gang}
    assert (len(booked), len(loop.running())) == (2, 2)
    assert booked.isdisjoint(pod["spec"]["nodeName"] for pod in loop.running())


def test_the_nodes_of_kueues_request_are_open_when_it_is_provisioned(loop):
    job = request("job", train=2)
    job["metadata"]["labels"] = {"kueue.x-k8s.io/managed": "true"}

    provision(loop, ask(loop, job))

    assert [node["spec"].get("unschedulable") for node in loop.kube.nodes()] == [None, None]


def test_nodes_that_do_not_suit_a_request_are_given_back_and_not_bought_again_at_once(loop):
    job = ask(loop, request("job", train=2))
    loop.box.tick("provision")
    for name in loop.boot():
        taints = [*loop.node(name)["spec"]["taints"], {"key": "unexpected", "effect": "NoSchedule"}]
        loop.kube.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": taints}})

    loop.minutes_until(lambda: not loop.alive(), most=4)

    assert len(loop.launched()) == 2
    assert "was tainted unexpected" in str(conditions(loop, job))


def test_a_booking_that_loses_a_node_for_good_is_revoked_and_its_other_nodes_are_given_back(loop):
    job = ask(loop, request("job", train=2))
    provision(loop, job)
    gpus_in_stock(loop)

    loop.box.account.end_instance(loop.alive()[0].instance_id)
    loop.minutes_until(lambda: not loop.alive(), most=4)

    assert "InsufficientInstanceCapacity" in conditions(loop, job)["CapacityRevoked"]["message"]


def test_check_capacity_launches_nothing_and_is_answered_once_there_is_room(loop):
    check = ask(loop, request("check", b.CHECK, train=1), pod_template("train", "200m", None))
    loop.minute()
    assert (loop.launched(), conditions(loop, check)["Provisioned"]["reason"]) == ([], "CapacityIsNotFound")

    loop.run_fleet(d.deployment("web", 1), pods=1)
    loop.box.tick("provision")

    assert conditions(loop, check)["Provisioned"]["reason"] == "CapacityIsFound"


def test_shadow_mode_answers_no_request(loop):
    job = ask(loop, request("job", train=1), manifests=[d.cluster(mode="shadow")])

    loop.box.tick("provision", "consolidate")

    assert (loop.launched(), conditions(loop, job)) == ([], {})


@pytest.mark.parametrize("api", ["coscheduling", "volcano"])
def test_a_gang_is_bought_for_as_a_whole_and_keeps_its_nodes(loop, command, api):
    loop.start(b.pool("g5", make=d.consolidating), types=TYPES)
    gpus_in_stock(loop, a=2)
    b.define(loop, group := b.pod_group("train", 3, api))
    loop.submit(group, b.gang("train", 3, api), pending=3)

    loop.minute()

    name = loop.unschedulable()[0]["metadata"]["name"]
    assert loop.launched() == []
    assert "PodGroup default/train needs room for 3 pod(s) at once" in command("explain", name).output

    gpus_in_stock(loop, a=3)
    loop.minutes_until(lambda: len(loop.running()) == 3, most=4)
    loop.minute()
    loop.minute()

    assert "stays (Gang)" in command("explain", loop.alive()[0].instance_id).output
    assert "Launched 3 node(s)" in command("history", "podgroup/train").output
