"""The figures for CPU speed, and the pool settings optimizeFor and minCpuSpeed."""

import pytest

from joiner.model.ec2.catalog import Catalog
from joiner.model.ec2.cpu_speed import PROCESSORS, UNKNOWN_SPEED, cpu_speed
from tests.documents import (
    FAMILY,
    all_types,
    cluster,
    consolidating,
    needs,
    node,
    node_pool,
    plan_of,
    pod,
    read,
    types_in,
)

# For equal work: m5a 0.307, m6a 0.192, m7i 0.202, m7a 0.164, r7a 0.216.
PRICES = {"m5a.xlarge": 0.172, "m6a.xlarge": 0.173, "m7i.xlarge": 0.202, "m7a.xlarge": 0.232, "r7a.xlarge": 0.304}
PRICES |= {"g4dn.xlarge": 0.526, "g6.xlarge": 0.7}
ANY_FAMILY = [needs(FAMILY, "Exists")]
PERFORMANCE = {"optimizeFor": "performance"}


def plan(*documents, pool=None, settings=None, **spec):
    catalog = Catalog({name: all_types()[name] for name in PRICES}, PRICES)
    pool = pool or consolidating(requirements=ANY_FAMILY)
    return plan_of(cluster(pools={"default": settings or {}}, **spec), pool, *documents, catalog=catalog)


def running_on(instance_type):
    return node("a", instance_type), pod("web", "3", nodeName="a")


@pytest.mark.parametrize(
    ("family", "counts_as"),
    [
        ("m6idn", "m6i"),
        ("m5ad", "m5a"),
        ("m5dn", "m5"),
        ("c8i-flex", "c8i"),
        ("x2iedn", "m6i"),
        ("i9ge", "m9g"),
        ("m10g", "m9g"),
        ("hpc7a", "m7a"),
        ("u7in-16tb", "m7i"),
    ],
)
def test_a_family_that_is_not_listed_counts_as_its_nearest_relative(family, counts_as):
    assert cpu_speed(f"{family}.large") == cpu_speed(f"{counts_as}.large") != UNKNOWN_SPEED


@pytest.mark.parametrize("name", ["mac2.metal", "u-6tb1.metal", "m10.large", "q3z.large", ""])
def test_a_family_with_no_relative_counts_as_slow(name):
    assert cpu_speed(name) == UNKNOWN_SPEED


def test_each_listed_family_has_its_own_processors_speed():
    for processor in PROCESSORS:
        assert {cpu_speed(f"{family}.large") for family in processor.families.split()} == {processor.speed}


def test_performance_launches_the_most_work_for_a_dollar_and_ranks_the_alternatives_alike():
    (cheapest,) = plan(pod("web", "3")).launch
    result = plan(pod("web", "3"), settings=PERFORMANCE)

    assert [(each.instance_type, each.effective) for each in cheapest.offerings[:1]] == [("m5a.xlarge", None)]
    offerings = result.launch[0].offerings
    assert list(dict.fromkeys(each.instance_type for each in offerings)) == ["m7a.xlarge", "m6a.xlarge"]
    assert (result.hourly_cost, offerings[0].effective) == (0.232, pytest.approx(0.232 / 1.41))


def test_another_pools_settings_change_nothing():
    pools = [node_pool(requirements=ANY_FAMILY, weight=2), node_pool("fast", ANY_FAMILY)]
    settings = cluster(pools={"fast": PERFORMANCE | {"minCpuSpeed": 1.2}})
    objects = [node("a", "m7g.large"), pod("web", "3")]

    assert plan_of(settings, *pools, *objects) == plan_of(cluster(), *pools, *objects)


def test_a_dollar_limit_counts_real_prices():
    result = plan(pod("web", "3"), settings=PERFORMANCE | {"limits": {"hourlyCost": 0.2}})

    assert {each.instance_type for each in result.launch[0].offerings} == {"m6a.xlarge"}


def test_a_gpu_type_is_not_chosen_for_its_cpu():
    assert types_in(plan(pod("train", extended={"nvidia.com/gpu": 1}), settings=PERFORMANCE)) == ["g4dn.xlarge"]


def test_consolidation_moves_to_more_work_for_a_dollar_and_gives_the_real_prices():
    (command,) = plan(*running_on("m5a.xlarge"), settings=PERFORMANCE).commands

    assert types_in(command.plan) == ["m7a.xlarge"]
    assert command.remove[0].detail.endswith("for equal CPU work; the price goes from $0.1720/h to $0.2320/h")


def test_consolidation_keeps_the_fast_node_that_it_would_replace_for_price():
    assert types_in(plan(*running_on("m7a.xlarge")).commands[0].plan) == ["m5a.xlarge"]
    assert plan(*running_on("m7a.xlarge"), settings=PERFORMANCE).commands == ()


@pytest.mark.parametrize("instance_type", ["m5a.xlarge", "r7a.xlarge"])
def test_a_node_that_a_commitment_pays_for_is_launched_and_kept_whatever_its_speed(instance_type):
    options = {"settings": PERFORMANCE, "commitments": [{"instanceType": instance_type, "count": 1}]}

    assert types_in(plan(pod("web", "3"), **options)) == [instance_type]
    assert plan(*running_on(instance_type), **options).commands == ()


def test_min_cpu_speed_keeps_slower_types_out_of_the_alternatives_too():
    (new,) = plan(pod("web", "3"), settings={"minCpuSpeed": 0.9}).launch

    assert {each.instance_type for each in new.offerings} == {"m6a.xlarge", "m7i.xlarge"}


@pytest.mark.parametrize(
    ("speed", "selector", "fastest"), [(3, {}, "m7a.xlarge, at 1.41"), (1, {FAMILY: "m5a"}, "m5a.xlarge, at 0.56")]
)
def test_a_pod_that_only_slower_types_suit_is_told_of_min_cpu_speed(speed, selector, fastest):
    (entry,) = plan(pod("web", nodeSelector=selector), settings=PERFORMANCE | {"minCpuSpeed": speed}).unschedulable

    assert entry.code == "NoMatchingType"
    assert entry.reason.endswith(
        f"minCpuSpeed of {speed} rules out every type that fits the pod; the fastest is {fastest}"
    )


def test_min_cpu_speed_is_named_where_it_leaves_too_few_types_for_min_values():
    pool = node_pool(requirements=[needs(FAMILY, "Exists") | {"minValues": 3}])

    (entry,) = plan(pod("web"), pool=pool, settings={"minCpuSpeed": 1.2}).unschedulable

    assert (entry.code, "minCpuSpeed of 1.2" in entry.reason) == ("MinValues", True)


@pytest.mark.parametrize(("speed", "warnings"), [(1, 0), (1.1, 1)])
def test_a_min_cpu_speed_that_rules_out_the_whole_pool_is_warned_of(speed, warnings):
    pool = node_pool(requirements=[needs(FAMILY, "In", "m5a", "m7i")])

    findings = read(pool, cluster(pools={"default": {"minCpuSpeed": speed}})).findings

    assert (
        sum("rules out every type that it allows; the fastest has 1," in each.message for each in findings) == warnings
    )


def test_min_cpu_speed_is_not_blamed_for_a_pod_that_no_type_holds():
    (entry,) = plan(pod("big", "900"), settings={"minCpuSpeed": 1}).unschedulable

    assert (entry.code, "minCpuSpeed" in entry.reasons_by_pool["default"]) == ("TooLarge", False)


def test_a_running_node_drifts_only_if_it_is_below_min_cpu_speed():
    (command,) = plan(*running_on("m5a.xlarge"), settings={"minCpuSpeed": 0.9}).commands

    assert (command.remove[0].reason, types_in(command.plan)) == ("Drifted", ["m6a.xlarge"])
    assert "minCpuSpeed of 0.9" in command.remove[0].detail
    assert plan(*running_on("m6a.xlarge"), settings={"minCpuSpeed": 0.9}).commands == ()
