"""Spot launches keep off recently interrupted offerings, and keep most of a pool off any one instance type."""

from collections import Counter

import pytest
from msgspec.structs import replace

from joiner.model.ec2.catalog import Catalog
from joiner.model.records.backoffs import BackOff, offering_key
from joiner.planning import planner
from tests.documents import (
    CAPACITY_TYPE,
    FAMILY,
    NOW,
    SIZES,
    ZONE,
    ZONES,
    all_types,
    consolidating,
    deployment,
    needs,
    node,
    pod,
    pod_term,
    required,
    snapshot_of,
    types_in,
)

APART = required("podAntiAffinity", pod_term("web"))
CLOSE = {"m6a.xlarge": 0.06, "m6i.xlarge": 0.066, "m7i.xlarge": 0.069}
FAR = {"m6a.xlarge": 0.06, "m6i.xlarge": 0.09}
TWO_SIZES = {"m6a.xlarge": 0.06, "m6a.2xlarge": 0.138}  # the larger costs 15% more for each vCPU
ONE_FAMILY = {f"m6a.{size}": 0.03 * 2**number for number, size in enumerate([*SIZES, "8xlarge", "16xlarge"])}


def plan(prices, *documents, interrupted=(), now=NOW, **pool_spec):
    """`interrupted` has the pairs of type and zone that EC2 reclaimed at NOW."""
    spot = {name: dict.fromkeys(ZONES, price) for name, price in prices.items()}
    catalog = Catalog({name: all_types()[name] for name in prices}, {name: 3 * prices[name] for name in prices}, spot)
    pool = consolidating(requirements=[needs(FAMILY, "Exists"), needs(CAPACITY_TYPE, "In", "spot")], **pool_spec)
    snapshot = snapshot_of(pool, *documents, catalog=catalog, now=now)
    keys = tuple(offering_key(name, zone, "spot") for name, zone in interrupted)
    record = BackOff(id="i-1", keys=keys, reason="SpotInterruption", until=NOW + 180, avoid_until=NOW + 6 * 3600)
    return planner.plan(replace(snapshot, state=replace(snapshot.state, backoffs=(record,))))


def everywhere(instance_type):
    return [(instance_type, zone) for zone in ZONES]


def fleet(*instance_types):
    """Spot nodes with one pod for every four vCPUs."""
    nodes = [node(f"n{n}", name, labels={CAPACITY_TYPE: "spot"}) for n, name in enumerate(instance_types)]
    counts = [all_types()[name].vcpu // 4 for name in instance_types]
    return nodes + [pod(f"old-{n}-{i}", "3", nodeName=f"n{n}") for n, count in enumerate(counts) for i in range(count)]


def largest_share(result):
    """The largest share of the planned vCPUs that one type could get, whichever offerings EC2 picks."""
    vcpus = Counter()
    for new in result.launch:
        vcpus.update({each.instance_type: all_types()[each.instance_type].vcpu for each in new.offerings})
    return max(vcpus.values()) / sum(all_types()[name].vcpu for name in types_in(result))


@pytest.mark.parametrize(("hours", "is_offered"), [(1, False), (5.9, False), (6, True)])
def test_ec2_is_not_offered_an_interrupted_offering_for_six_hours(hours, is_offered):
    interrupted = ("m6a.xlarge", ZONES[0])

    (new,) = plan(CLOSE, pod("web", "3"), interrupted=[interrupted], now=NOW + hours * 3600).launch

    offered = {(each.instance_type, each.zone) for each in new.offerings}
    assert (interrupted in offered, ("m6a.xlarge", ZONES[1]) in offered) == (is_offered, True)
    assert {each.effective for each in new.offerings} == {None}  # so EC2's allocation strategy stays as it is


@pytest.mark.parametrize(("prices", "expected"), [(CLOSE, "m6i"), (FAR, "m6a"), ({"m6a.xlarge": 0.06}, "m6a")])
def test_an_interrupted_offering_is_avoided_only_for_a_modest_premium(prices, expected):
    web = pod("web", "3", nodeSelector={ZONE: ZONES[0]})

    assert types_in(plan(prices, web, interrupted=everywhere("m6a.xlarge"), now=NOW + 600)) == [f"{expected}.xlarge"]


def test_pods_are_packed_for_another_size_if_the_best_one_was_interrupted():
    web = deployment("web", 6, "1200m")

    assert types_in(plan(ONE_FAMILY, web)) == ["m6a.2xlarge"]
    result = plan(ONE_FAMILY, web, interrupted=everywhere("m6a.2xlarge"), now=NOW + 600)
    assert types_in(result) == ["m6a.xlarge"] * 2


@pytest.mark.parametrize("instance_type", TWO_SIZES)
def test_an_interruption_makes_consolidation_move_no_node_off_the_offering_or_onto_it(instance_type):
    result = plan(TWO_SIZES, *fleet(instance_type), interrupted=everywhere("m6a.xlarge"), now=NOW + 600)

    assert result.commands == ()
    assert bool(plan(TWO_SIZES, *fleet(instance_type)).commands) == (instance_type == "m6a.2xlarge")


@pytest.mark.parametrize(
    ("prices", "replicas", "cpu"), [(CLOSE, 20, "3"), (CLOSE, 7, "3"), (ONE_FAMILY, 60, "1"), (ONE_FAMILY, 600, "1")]
)
def test_no_type_can_get_most_of_a_burst_whatever_ec2_picks(prices, replicas, cpu):
    result = plan(prices, deployment("web", replicas, cpu))

    assert not result.unschedulable
    assert largest_share(result) <= 0.5


@pytest.mark.parametrize(("prices", "replicas"), [(FAR, 20), (CLOSE, 4)])
def test_one_type_gets_it_all_if_the_others_cost_much_more_or_the_pool_is_small(prices, replicas):
    assert types_in(plan(prices, deployment("web", replicas, "3"))) == ["m6a.xlarge"] * replicas


def test_nodes_that_are_alike_share_a_request():
    result = plan(CLOSE | {"m6a.2xlarge": 0.125, "m6a.4xlarge": 0.26}, deployment("web", 40, "3", affinity=APART))

    assert len({new.offerings for new in result.launch}) == 2


def test_running_nodes_count_towards_a_types_share():
    (new,) = plan(CLOSE, *fleet(*["m6a.xlarge"] * 6), pod("web", "3")).launch

    assert {each.instance_type for each in new.offerings} == {"m6i.xlarge", "m7i.xlarge"}


@pytest.mark.parametrize("limits", [{"nodes": 1}, {"cpu": 64}])
def test_no_pod_waits_at_a_limit_for_the_sake_of_more_types(limits):
    assert not plan(ONE_FAMILY, deployment("web", 63, "1"), limits=limits).unschedulable


@pytest.mark.parametrize(("small", "large", "added"), [(6, 3, 0), (4, 4, 2), (12, 0, 0)])
def test_consolidation_fills_the_cheapest_type_only_up_to_half(small, large, added):
    result = plan(TWO_SIZES, *fleet(*["m6a.xlarge"] * small, *["m6a.2xlarge"] * large))

    launched = [name for command in result.commands for name in types_in(command.plan)]
    assert launched == ["m6a.xlarge"] * added


def test_consolidation_does_not_merge_a_mixed_pool_into_one_node():
    documents = []
    for name, size, count in [("a", "8xlarge", 31), ("b", "4xlarge", 15), ("c", "2xlarge", 7), ("d", "2xlarge", 7)]:
        documents.append(node(name, f"m6a.{size}", labels={CAPACITY_TYPE: "spot"}))
        documents += [pod(f"{name}-{number}", "1", nodeName=name) for number in range(count)]

    result = plan(ONE_FAMILY | {"m6a.16xlarge": 0.85}, *documents)

    assert "m6a.16xlarge" not in [name for command in result.commands for name in types_in(command.plan)]
