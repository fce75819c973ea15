from datetime import UTC, datetime

import pytest

from joiner.model import events
from tests.documents import CAPACITY_TYPE, ZONES, consolidating, deployment, needs, node_class, node_pool

ANY = [needs(CAPACITY_TYPE, "In", "reserved", "spot", "on-demand")]
CLASS = node_class(capacityReservationSelectorTerms=[{"tags": {"team": "a*"}}, {"id": "cr-0dead"}])
LABEL = "karpenter.k8s.aws/capacity-reservation-id"


def reserve(loop, count, instance_type="m7i.xlarge", team="apps", **fields):
    made = loop.box.aws.call(
        "ec2",
        "create_capacity_reservation",
        InstanceType=instance_type,
        InstancePlatform="Linux/UNIX",
        AvailabilityZone=ZONES[1],
        InstanceCount=count,
        TagSpecifications=[{"ResourceType": "capacity-reservation", "Tags": [{"Key": "team", "Value": team}]}],
    )["CapacityReservation"]["CapacityReservationId"]
    loop.fleets.reservations.by_id[made] |= fields
    loop.clock.jump(60)
    return made


def capacity_types(loop):
    return sorted(node["metadata"]["labels"][CAPACITY_TYPE] for node in loop.kube.nodes())


def test_free_slots_are_used_first_and_counted_across_passes_with_no_refusal(loop):
    loop.start(node_pool(requirements=ANY), CLASS)
    reservation = reserve(loop, 2)
    reserve(loop, 9, team="others")
    reserve(loop, 9, InstancePlatform="Windows")

    for name, replicas, pending in (("first", 1, 1), ("rest", 2, 3)):
        loop.submit(deployment(name, replicas, "3"), pending=pending)
        loop.box.tick("provision")
    loop.minutes_until(lambda: len(loop.running()) == 3)

    assert capacity_types(loop) == ["reserved", "reserved", "spot"]
    assert [node["metadata"]["labels"].get(LABEL) for node in loop.kube.nodes()].count(reservation) == 2
    assert loop.lambdas.logs("Launch refused") == []


def test_a_slot_that_someone_else_has_just_taken_costs_one_refusal(loop):
    loop.start(node_pool(requirements=ANY), CLASS)
    reservation = reserve(loop, 1)
    loop.submit(deployment("web", 1), pending=1)
    loop.on_call("ec2.CreateFleet", lambda _: loop.fleets.reservations.by_id[reservation].update(TotalInstanceCount=0))

    loop.box.tick("provision")

    assert [machine.capacity_type for machine in loop.launched()] == ["spot"]
    assert len(loop.fleets.requests) == 2


def test_pods_move_into_a_new_reservation_and_their_node_runs_on_as_on_demand_when_it_ends(loop):
    only = [needs("node.kubernetes.io/instance-type", "In", "m7i.xlarge"), needs(CAPACITY_TYPE, "NotIn", "spot")]
    loop.start(consolidating(requirements=only), CLASS)
    loop.run_fleet(deployment("web", 1, "3"), pods=1)
    reservation = reserve(loop, 1)
    loop.minutes_until(lambda: capacity_types(loop) == ["reserved"])

    loop.box.aws.call("ec2", "cancel_capacity_reservation", CapacityReservationId=reservation)
    loop.minute()
    loop.minute()

    (node,), (claim,) = loop.kube.nodes(), loop.box.state().claims
    assert (capacity_types(loop), LABEL in node["metadata"]["labels"], len(loop.launched())) == (
        ["on-demand"],
        False,
        2,
    )
    assert claim.offering.price == loop.alive()[0].price


@pytest.mark.parametrize("kind", ["interruptible", "capacity block"])
def test_a_reclaimed_reservations_node_is_drained_and_replaced_from_elsewhere(loop, kind):
    loop.start(node_pool(requirements=ANY), CLASS)
    block = {"ReservationType": "capacity-block", "EndDate": datetime.fromtimestamp(loop.clock.now() + 7200, UTC)}
    reserve(loop, 2, **({"Interruptible": True} if kind == "interruptible" else block))
    loop.run_fleet(deployment("web", 1), pods=1)
    (old,) = loop.launched()
    assert capacity_types(loop) == ["reserved"]

    if kind == "interruptible":
        loop.box.bus.notify(
            events.RESERVATION_WARNING, {"instance-id": old.instance_id, "instance-action": "terminate"}
        )
        loop.box.deliver()
    else:
        loop.clock.jump(7200 - 42 * 60)
    loop.minutes_until(lambda: old.ended_at and loop.running(), most=3)

    assert (capacity_types(loop), len(loop.evicted())) == (["spot"], 1)
    assert loop.lambdas.logs("Interruption")[0]["reason"] == "ReservationReclaimed"


def test_an_open_reservation_that_no_class_selects_is_not_used(loop):
    loop.start(node_pool(requirements=[needs("topology.kubernetes.io/zone", "In", ZONES[1])]))
    reservation = reserve(loop, 1, "c7i.large", team="others")

    loop.run_fleet(deployment("web", 1), pods=1)

    assert (loop.types(), loop.fleets.reservations.free(reservation)) == (["c7i.large"], 1)
