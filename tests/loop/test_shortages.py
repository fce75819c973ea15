"""When EC2 refuses a launch, the same pass tries other offerings, and later passes back off."""

import itertools
import random

import pytest
from botocore.exceptions import ClientError

from joiner.model.records.node_claims import JOIN_SECONDS
from joiner_sandbox.faults import Faults
from tests.documents import CAPACITY_TYPE, FAMILY, ZONES, deployment, needs, node_class, node_pool, pod_term, required

SPOT = [needs(CAPACITY_TYPE, "In", "spot")]
EITHER = [needs(CAPACITY_TYPE, "In", "spot", "on-demand")]
APART = required("podAntiAffinity", pod_term("web"))


def capacity_types(loop):
    return [request["TargetCapacitySpecification"]["DefaultTargetCapacityType"] for request in loop.fleets.requests]


def test_one_pass_goes_from_spot_to_on_demand_to_the_next_pool(loop):
    wide = node_pool(requirements=[*EITHER, needs(FAMILY, "In", "c7i", "m7i", "r7i", "m7g")], weight=9)
    loop.start(wide, node_pool("other", [needs(FAMILY, "In", "m6id")]))
    loop.fleets.sold_out = lambda instance_type, *_: not instance_type.startswith("m6id")
    loop.submit(deployment("web", 2), pending=2)

    loop.box.tick("provision")

    first = loop.fleets.requests[0]
    assert first["SpotOptions"] == {"AllocationStrategy": "price-capacity-optimized"}
    assert sum(len(each["Overrides"]) for each in first["LaunchTemplateConfigs"]) >= 15
    assert capacity_types(loop) == sorted(capacity_types(loop), reverse=True)
    assert [claim.pool for claim in loop.box.state().claims] == ["other"]


@pytest.mark.parametrize("is_known", [True, False], ids=["seen beforehand", "told by CreateFleet"])
def test_case_16_a_zone_out_of_addresses_is_passed_over(loop, is_known):
    loop.start(node_pool(requirements=[needs("node.kubernetes.io/instance-type", "In", "c7i.large")]))
    subnet = next(
        each
        for each in loop.box.account.ec2.describe_subnets()
        if each.vpc_id == loop.box.account.seeder.vpc and each.availability_zone == ZONES[0]
    )
    if is_known:
        subnet._available_ip_addresses = 0
    else:
        loop.fleets.full_subnets.add(subnet.id)

    for count in (1, 2):
        loop.submit(deployment(f"web{count}", 1, "1500m"), pending=count)
        loop.box.tick("provision")

    assert [machine.zone for machine in loop.launched()] == [ZONES[1]] * 2
    assert [subnet.id in str(request) for request in loop.fleets.requests] == [not is_known, False]


def test_a_pod_tied_to_a_zone_gets_its_other_subnet_when_the_roomiest_is_full(loop):
    loop.start(refresh=False)
    small = loop.box.account.seeder.add_subnet(ZONES[0], {"karpenter.sh/discovery": "test"}, prefix=26)
    loop.fleets.full_subnets = {each.id for each in loop.box.account.ec2.describe_subnets()} - {small}
    loop.submit(deployment("web", 1, nodeSelector={"topology.kubernetes.io/zone": ZONES[0]}), pending=1)

    loop.box.tick("provision")

    assert (len(loop.launched()), small in str(loop.fleets.requests[-1])) == (1, True)


def test_case_17_when_spot_runs_out_half_way_the_rest_go_to_the_on_demand_pool_in_the_same_pass(loop):
    loop.start(node_pool("spot", SPOT, weight=100), node_pool("on-demand", weight=10))
    loop.fleets.vcpu_quotas["spot"] = 128
    loop.submit(deployment("web", 1000, "250m", "256Mi"), pending=1000)

    loop.box.tick("provision")

    pods = dict.fromkeys(("spot", "on-demand"), 0)
    for claim in loop.box.state().claims:
        pods[claim.pool] += sum(count for _, count in claim.shapes)
    assert sum(pods.values()) == 1000
    assert 400 <= pods["spot"] <= 512


def refuse_thrown(loop, code, status=400):
    def fail(_):
        raise ClientError({"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}, "CreateFleet")

    loop.on_call("ec2.CreateFleet", fail)


@pytest.mark.parametrize(
    "code",
    ["InvalidLaunchTemplateName.NotFoundException", "InvalidLaunchTemplateId.NotFound", "IdempotentParameterMismatch"],
)
def test_a_refusal_that_a_new_request_cures_causes_no_back_off(loop, code):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)
    refuse_thrown(loop, code)

    with loop.recording() as calls:
        loop.box.tick("provision")

    assert (len(loop.launched()), loop.box.state().backoffs) == (1, ())
    assert calls.count("ec2.CreateLaunchTemplate") == (2 if "Template" in code else 1)


@pytest.mark.parametrize("is_listed", [False, True], ids=["thrown", "listed"])
def test_throttling_backs_off_across_invocations_and_the_pods_are_served_afterwards(loop, is_listed):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)
    faults, moments = Faults(loop.box, random.Random(0)), []
    loop.on_call("ec2.CreateFleet", lambda _: moments.append(loop.clock.now()), times=99)
    if is_listed:
        loop.fleets.refusal = lambda _: "RequestLimitExceeded"
    else:
        faults.throttle(lambda call: call.name == "ec2.CreateFleet", 3600)

    for _ in range(8):
        loop.box.deploy(loop.box.config)  # so that no function remembers anything
        loop.box.tick("provision")
        loop.clock.jump(5)

    gaps = [later - earlier for earlier, later in itertools.pairwise(moments)]
    assert 3 <= len(gaps) <= 5
    assert all(gap >= 2 * 2**index for index, gap in enumerate(gaps))
    faults.stop()
    loop.fleets.refusal = lambda _: None
    loop.minutes_until(loop.running, most=3)
    assert (len(loop.launched()), loop.box.state().backoffs) == (1, ())


def test_a_bad_image_cannot_run_up_a_bill_and_deploying_a_fix_is_not_kept_waiting(loop):
    loop.start()
    loop.box.kubelets.broken = lambda _: True
    loop.submit(deployment("web", 5, affinity=APART), pending=5)
    running = []

    for _ in range(12):
        loop.box.tick("provision")
        loop.box.kubelets.boot()
        running.append(len(loop.alive()))
        loop.clock.jump(JOIN_SECONDS + 1)

    assert running[:3] == [5, 0, 1]
    assert max(running[1:]) == 1
    assert sum(running[1:]) <= 4
    assert sum(loop.lambdas.metric("NodesNotJoining")) >= 7
    assert any("never joined" in event["message"] for event in loop.events("FailedScheduling"))
    loop.box.kubelets.broken = lambda _: False
    loop.redeploy(node_pool(), node_class(userData="#!/bin/sh\ntrue"))
    loop.minutes_until(lambda: len(loop.running()) == 5, most=2)


def test_one_node_that_never_joins_among_others_that_do_holds_its_pool_up_for_no_time(loop):
    loop.start()
    loop.box.kubelets.broken = lambda machine: machine is loop.launched()[0]
    loop.submit(deployment("web", 2, affinity=APART), pending=2)
    loop.minutes_until(loop.running)

    loop.clock.jump(JOIN_SECONDS)
    loop.minutes_until(lambda: len(loop.running()) == 2, most=2)

    assert (len(loop.alive()), loop.box.state().backoffs) == (2, ())
