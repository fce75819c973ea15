"""The back-off that each of CreateFleet's errors causes."""

import pytest
from msgspec.structs import replace

from joiner.model.ec2.create_fleet import FleetError, FleetResponse, Override
from joiner.model.records.backoffs import BackOff
from joiner.model.records.state import State
from joiner.planning import planner
from joiner.planning.nodeclaim.launch_errors import LaunchScope, backoffs_for
from tests.documents import CAPACITY_TYPE, FAMILY, NOW, needs, node_pool, pod, snapshot_of

SNAPSHOT = snapshot_of(
    node_pool(
        requirements=[needs(CAPACITY_TYPE, "In", "spot", "on-demand"), needs(FAMILY, "In", "c7i", "m7i")], weight=9
    ),
    node_pool("next"),
    pod("a"),
)
ASKED = tuple(Override("t", "c7i.large", f"us-east-1{zone}", f"subnet-us-east-1{zone}", "ami") for zone in "abc")


def next_purchase(code, capacity_type="spot", overrides=ASKED):
    answer = FleetResponse(ASKED, (), (FleetError(code, code, overrides),))
    backoffs = backoffs_for(answer, LaunchScope(SNAPSHOT.catalog, "default", capacity_type, ""), is_short=True)
    stored = tuple(BackOff(id="x", keys=keys, reason=why, until=NOW + seconds) for keys, why, seconds in backoffs)
    (node,) = planner.plan(replace(SNAPSHOT, state=State(backoffs=stored))).launch
    offering = node.offerings[0]
    return f"{node.pool} {offering.capacity_type} {offering.instance_type} {offering.zone[-1]}"


@pytest.mark.parametrize(
    ("code", "then"),
    [
        ("InsufficientInstanceCapacity", "default spot m7i.large a"),
        ("InsufficientCapacity", "default spot m7i.large a"),
        ("UnfulfillableCapacity", "default spot m7i.large a"),
        ("Unsupported", "default spot m7i.large a"),
        ("MaxFleetCountExceeded", "default spot m7i.large a"),
        ("ReservationCapacityExceeded", "default spot m7i.large a"),
        ("MaxSpotInstanceCountExceeded", "default on-demand c7i.large a"),
        ("AuthFailure.ServiceLinkedRoleCreationNotPermitted", "default on-demand c7i.large a"),
        ("UnauthorizedOperation", "next on-demand c7i.large a"),
        ("InvalidAMIID.NotFound", "next on-demand c7i.large a"),
        ("InvalidParameterValue", "next on-demand c7i.large a"),
        ("PendingVerification", "next on-demand c7i.large a"),
        ("InvalidUserData.Malformed", "next on-demand c7i.large a"),
        ("RequestLimitExceeded", "default spot c7i.large a"),
    ],
)
def test_a_refusal_of_the_whole_request(code, then):
    assert next_purchase(code) == then


@pytest.mark.parametrize("code", ["InsufficientFreeAddressesInSubnet", "InvalidParameterValue"])
def test_a_refusal_of_one_override_leaves_the_rest_of_the_pool_open(code):
    assert next_purchase(code, overrides=ASKED[:1]) == "default spot c7i.large b"


def test_a_vcpu_quota_backs_off_its_own_families_and_capacity_type_from_that_size_up():
    large = (replace(ASKED[0], instance_type="c7i.2xlarge"),)
    answer = FleetResponse(large, (), (FleetError("VcpuLimitExceeded", "", large),))
    ((keys, why, seconds),) = backoffs_for(
        answer, LaunchScope(SNAPSHOT.catalog, "default", "on-demand", ""), is_short=True
    )
    state = State(backoffs=(BackOff(id="x", keys=keys, reason=why, until=NOW + seconds),))
    pool = node_pool(requirements=[needs(FAMILY, "In", "m7i", "g5")])
    pods = [pod("small", "3"), pod("large", "7"), pod("gpu", "9", extended={"nvidia.com/gpu": 4})]

    plan = planner.plan(replace(snapshot_of(pool, *pods[:2]), state=state))
    only_gpu = planner.plan(replace(snapshot_of(pool, pods[2]), state=state))

    assert "m7i.2xlarge" not in {each.instance_type for node in plan.launch for each in node.offerings}
    assert (plan.unschedulable, only_gpu.launch[0].offerings[0].instance_type) == ((), "g5.12xlarge")
