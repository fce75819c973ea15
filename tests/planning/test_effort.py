"""What a node costs beyond its instance, and how searches end."""

import pytest
from msgspec.structs import replace

from bench import speed
from joiner.manifests.findings import InvalidInputError
from joiner.planning import planner
from tests.documents import cluster, consolidating, deployment, node, node_pool, plan_of, pod, read, snapshot_of

MIXED = [deployment("cpu", 7, "1700m", "1Gi"), deployment("memory", 5, "300m", "6Gi")]


def test_a_fee_for_each_node_gathers_pods_on_fewer():
    plain, with_fee = (plan_of(cluster(nodeFee=fee), node_pool(), deployment("web", 5, "1800m")) for fee in (0, 0.5))

    assert (len(plain.launch), len(with_fee.launch)) == (2, 1)
    assert plain.hourly_cost < with_fee.hourly_cost


@pytest.mark.parametrize("spec", [{"nodeFee": -1}, {"nodeFee": "0.02"}, {"joinWait": "2m"}, {"joinWait": "soon"}])
def test_a_bad_fee_or_wait_is_refused_by_name(spec):
    with pytest.raises(InvalidInputError, match=next(iter(spec))):
        read(cluster(**spec), node_pool())


def test_equal_input_gives_an_equal_plan_and_one_cut_short_says_so_and_is_whole():
    snapshot = snapshot_of(node_pool(), *MIXED)

    first, second = (planner.plan(replace(snapshot)) for _ in range(2))
    hurried = planner.plan(snapshot, is_expired=lambda: True)

    assert (first == second, first.cut_short, hurried.cut_short) == (True, False, True)
    assert sum(len(each.pods) for each in hurried.launch) == 12


def test_a_search_for_savings_that_runs_out_of_time_removes_nothing():
    owned = {"ownerReferences": [{"kind": "ReplicaSet", "name": "web", "controller": True}]}
    snapshot = snapshot_of(consolidating(), node("large", "m7i.4xlarge"), pod("web", nodeName="large", metadata=owned))

    hurried = planner.plan(snapshot, is_expired=lambda: True)

    assert planner.plan(snapshot).remove
    assert (hurried.remove, hurried.cut_short, hurried.blocked[0].code) == ((), True, "NotTried")


def test_karpenters_benchmark_is_planned_whole_on_about_as_few_nodes_as_its_rules_allow():
    plan = planner.plan_launches(speed.karpenters_benchmark(1000))

    assert (plan.unschedulable, sum(len(each.pods) for each in plan.launch)) == ((), 1000)
    assert 200 <= len(plan.launch) <= 220
    assert plan.hourly_cost < 1.06 * plan.lower_bound
