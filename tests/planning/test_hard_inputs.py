"""Inputs that multiply the planner's work. The tests count work, and `make bench ONLY=hard` times it."""

from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from bench import hard, hard_inputs
from joiner.model.k8s.requirements import Requirement, equal_to
from joiner.model.k8s.selector_index import SelectorIndex
from joiner.model.k8s.topology import PodSelector
from joiner.model.node_template import NodeTemplate
from joiner.planning import planner
from joiner.planning.packing import exhaustive, packer
from joiner.planning.scheduling import scheduler
from tests.documents import (
    CAPACITY_TYPE,
    SMALL_CATALOG,
    cluster,
    deployment,
    needs,
    node_pool,
    pod_term,
    required,
    small_catalog,
    snapshot_of,
)
from tests.planning.test_packer import cost_of_valid, optimum, random_problem


def snapshot_from(documents):
    return hard.snapshot_of(documents, small_catalog())


def counting(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_a_plan_that_is_out_of_time_makes_no_further_attempt_and_tries_no_surcharge():
    snapshot = snapshot_from(hard_inputs.spread_deployments(10, cpu_limit=20))

    with counting(scheduler, "_attempt") as attempts, counting(packer, "pack") as packings:
        plan = planner.plan_launches(snapshot, is_expired=lambda: True)

    assert (plan.cut_short, bool(plan.launch)) == (True, True)
    assert attempts.call_count <= 2
    assert packings.call_count <= 4


@pytest.mark.parametrize(("is_expired", "plans_again"), [(False, True), (True, False)])
def test_priorities_are_planned_apart_only_while_there_is_time(is_expired, plans_again):
    apps = [deployment(f"app-{level}", 6, "1", priority=level) for level in (0, 10)]
    snapshot = snapshot_of(node_pool(limits={"cpu": 8}), *apps, deployment("large", 3, "3", priority=20))

    with counting(scheduler, "solve") as plans:
        planner.plan_launches(snapshot, is_expired=lambda: is_expired)

    assert (plans.call_count > 1) == plans_again


def test_a_spot_share_is_kept_in_one_further_plan_once_time_is_up():
    pool = node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot", "on-demand")])
    snapshot = snapshot_of(cluster(pools={"default": {"spotPercent": 50}}), pool, deployment("web", 40, "1"))

    with counting(scheduler, "solve") as plans:
        plan = planner.plan_launches(snapshot, is_expired=lambda: True)

    assert (plans.call_count, plan.unschedulable) == (2, ())
    assert {each.offerings[0].capacity_type for each in plan.launch} == {"on-demand"}


def test_a_large_batch_under_a_limit_takes_one_attempt_and_fills_the_limit():
    snapshot = snapshot_from(hard_inputs.spread_deployments(200, cpu_limit=400))

    with counting(scheduler, "_attempt") as attempts, counting(packer, "pack") as packings:
        plan = planner.plan_launches(snapshot)

    assert attempts.call_count == 1
    assert sum(call.args[1].sum() for call in packings.call_args_list) < len(snapshot.pods)
    assert sum(pod.shape.requests["cpu"] for each in plan.launch for pod in each.pods) > 360_000
    assert {entry.code for entry in plan.unschedulable} <= {"LimitReached", "TopologySpread"}
    assert planner.plan_launches(replace(snapshot)) == plan


def test_a_large_batch_under_a_limit_serves_the_highest_priority():
    apps = [deployment(f"app-{number}", 2, f"{500 + number}m") for number in range(200)]
    urgent = deployment("urgent", 20, "1", priority=100)

    plan = planner.plan_launches(snapshot_of(node_pool(limits={"cpu": 64}), *apps, urgent))

    assert {entry.pod.priority for entry in plan.unschedulable} == {0}


def test_each_workload_is_matched_against_only_its_own_selector():
    snapshot = snapshot_from(hard_inputs.spread_deployments(100))

    with counting(PodSelector, "matches") as matches:
        plan = planner.plan_launches(snapshot)

    assert not plan.unschedulable
    assert matches.call_count < 10 * 100


def test_the_selector_index_finds_what_trying_every_selector_does():
    terms = [
        None,
        (),
        equal_to({"app": "a"}),
        equal_to({"app": "a", "tier": "web"}),
        (Requirement("app", "In", ("a", "b", "b")),),
        (Requirement("app", "In", ()),),
        (Requirement("app", "NotIn", ("a",)),),
        (Requirement("tier", "Exists"),),
    ]
    selectors = [PodSelector(term, *scope) for term in terms for scope in ((("one",),), ((), ()))]
    index = SelectorIndex(selectors, {})

    for namespace in ("one", "two"):
        for labels in ({}, {"app": "a"}, {"app": "b"}, {"app": "a", "tier": "web"}):
            expected = [selector for selector in selectors if selector.matches(namespace, labels, {})]
            assert sorted(index.matching(namespace, labels), key=selectors.index) == expected


def test_pools_of_one_node_class_work_out_each_types_resources_once():
    snapshot = snapshot_from(hard_inputs.unservable_pods(50))

    with counting(NodeTemplate, "schedulable_resources") as predictions:
        plan = planner.plan_launches(snapshot)

    assert predictions.call_count <= len(SMALL_CATALOG)
    assert {len(entry.reasons_by_pool) for entry in plan.unschedulable} == {hard_inputs.POOL_COUNT}


def test_many_anti_affinities_across_sizes_add_few_resources_and_still_keep_pods_apart():
    apps = []
    for number in range(40):
        apart = required("podAntiAffinity", pod_term(f"app-{number}"))
        for cpu in ("100m", "200m"):
            app = deployment(f"app-{number}", 2, cpu, affinity=apart)
            apps.append(app | {"metadata": {"name": f"app-{number}-{cpu}"}})

    with counting(packer, "pack") as packings:
        plan = planner.plan_launches(snapshot_of(node_pool(), *apps))

    assert not plan.unschedulable
    assert all(len({pod.labels["app"] for pod in each.pods}) == len(each.pods) for each in plan.launch)
    assert packings.call_args.args[0].size.shape[1] < 20


def test_exhaustive_packing_finds_the_optimum():
    for seed in range(20):
        problem, count = random_problem(seed, 3, 12, 3)
        if count.any():
            cost = cost_of_valid(problem, count, exhaustive.pack(problem, count))
            assert cost == pytest.approx(optimum(problem, count))


def test_the_search_comes_close_to_what_exhaustive_packing_finds():
    cases = [case for seed in range(40) if (case := random_problem(seed, 3, 12, 4))[1].any()]

    with mock.patch.object(exhaustive, "MAX_SELECTIONS", 0):
        costs = [cost_of_valid(*case, packer.pack(*case)) for case in cases]

    best = [cost_of_valid(*case, exhaustive.pack(*case)) for case in cases]
    assert np.mean(np.divide(costs, best)) < 1.02
