import pytest
from msgspec.structs import replace

from joiner.model.config.node_class import Reservation
from joiner.planning import planner
from tests.documents import CAPACITY_TYPE, FAMILY, ZONES, deployment, needs, node_class, node_pool, pod, snapshot_of

ALL = needs(CAPACITY_TYPE, "In", "reserved", "spot", "on-demand")


def plan_with(reservations, *documents, requirements=(ALL,), **spec):
    selecting = node_class(capacityReservationSelectorTerms=[{"tags": {"a": "b"}}])
    snapshot = snapshot_of(node_pool(requirements=requirements, **spec), selecting, *documents)
    own = tuple(Reservation(f"cr-{kind}", kind, ZONES[0], free) for kind, free in reservations.items())
    return planner.plan(
        replace(snapshot, resolved={"default": replace(snapshot.resolved["default"], reservations=own)})
    )


def reserved(plan):
    return sorted(
        (node.offerings[0].instance_type, len(node.pods)) for node in plan.launch if node.offerings[0].reservation
    )


def test_slots_take_the_fullest_nodes_and_the_rest_is_packed_as_if_there_were_none():
    plan = plan_with({"m7i.xlarge": 2, "c7i.large": 1}, deployment("web", 27, "900m"))

    assert reserved(plan) == [("c7i.large", 2), ("m7i.xlarge", 4), ("m7i.xlarge", 4)]
    assert plan.hourly_cost == pytest.approx(plan_with({}, deployment("web", 17, "900m")).hourly_cost, abs=1e-6)
    assert all(len(node.offerings) == 1 for node in plan.launch if node.offerings[0].reservation)


def test_a_pool_or_a_pod_that_does_not_allow_reserved_gets_no_slot():
    assert reserved(plan_with({"m7i.xlarge": 2}, pod("a"), requirements=())) == []
    assert reserved(plan_with({"m7i.xlarge": 2}, pod("a", nodeSelector={CAPACITY_TYPE: "spot"}))) == []


def test_an_ordinary_pod_does_not_take_a_gpus_slot():
    gpus = (ALL, needs(FAMILY, "In", "g5", "c7i"))

    plan = plan_with(
        {"g5.xlarge": 3}, pod("web", "3"), pod("train", "3", extended={"nvidia.com/gpu": 1}), requirements=gpus
    )

    assert reserved(plan) == [("g5.xlarge", 1)]


@pytest.mark.parametrize(("limits", "count", "code"), [({}, 2, "NoCapacity"), ({"cpu": 4}, 1, "LimitReached")])
def test_a_pool_of_reservations_alone_stops_at_its_slots_or_its_limit_and_says_which(limits, count, code):
    only = [needs(CAPACITY_TYPE, "In", "reserved"), needs(FAMILY, "In", "c7i", "m7i") | {"minValues": 2}]

    plan = plan_with({"m7i.xlarge": 2}, deployment("web", 3, "3"), requirements=only, limits=limits)

    assert (len(reserved(plan)), {each.code for each in plan.unschedulable}) == (count, {code})
