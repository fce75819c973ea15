import pytest
from msgspec.structs import replace

from joiner.model.ec2.catalog import Catalog
from joiner.planning import planner
from tests.documents import (
    CAPACITY_TYPE,
    FAMILY,
    HOSTNAME,
    NOW,
    ZONE,
    ZONES,
    all_types,
    cluster,
    consolidating,
    daemon_set,
    needs,
    node,
    plan_of,
    pod,
    pod_budget,
    pod_term,
    preferred,
    snapshot_of,
    spread,
)

ONLY_XLARGE = [needs("node.kubernetes.io/instance-type", "In", "c7i.xlarge")]
SPOT = {CAPACITY_TYPE: "spot"}


def running(name, count, cpu="900m", app="web", instance_type="c7i.xlarge", labels=None, metadata=None, **spec):
    """A node, and its pods."""
    own = {"labels": {"app": app}, **(metadata or {})}
    pods = [pod(f"{app}-{name}-{index}", cpu, nodeName=name, metadata=own, **spec) for index in range(count)]
    return [node(name, instance_type, labels=labels), *pods]


def removed(plan):
    return sorted(each.node for each in plan.remove)


def launched(plan):
    return sorted(each.offerings[0].instance_type for command in plan.commands for each in command.plan.launch)


def codes(plan):
    return {each.node: each.code for each in plan.blocked}


def test_of_two_half_full_nodes_one_goes_and_nothing_is_launched():
    plan = plan_of(consolidating(), *running("a", 2), *running("b", 2))

    assert [each.reason for each in plan.remove] == ["Underutilized"]
    assert (launched(plan), list(codes(plan).values())) == ([], ["Nominated"])


def test_two_nodes_that_both_have_too_much_room_become_one_in_a_single_command():
    large = {"instance_type": "m7i.4xlarge"}

    plan = plan_of(consolidating(), *running("a", 2, **large), *running("b", 2, **large))

    assert (removed(plan), launched(plan)) == (["a", "b"], ["c7i.xlarge"])


def test_nodes_that_are_full_and_well_chosen_are_not_removed_along_with_a_wasteful_one():
    full = [each for name in "abcde" for each in running(name, 4, "950m")]

    plan = plan_of(consolidating(), *full, *running("z", 4, "950m", instance_type="r7i.4xlarge"))

    assert (removed(plan), launched(plan)) == (["z"], ["c7i.xlarge"])
    assert set(codes(plan).values()) == {"NoSaving"}


def test_a_badly_shaped_group_is_repacked_though_no_node_could_go_alone():
    pool = consolidating(requirements=[needs("node.kubernetes.io/instance-type", "In", "m7i.xlarge")])
    cpu_bound = [each for name in "ab" for each in running(name, 2, "1500m", "cpu", "m7i.xlarge", memory="1Gi")]
    memory_bound = [each for name in "cd" for each in running(name, 2, "1", "ram", "m7i.xlarge", memory="5Gi")]
    small = [pod(f"small-{name}", "10m", "4200Mi", nodeName=name) for name in "ab"]

    plan = plan_of(pool, *cpu_bound, *memory_bound, *small)

    assert len(removed(plan)) > 1
    assert len(removed(plan)) - len(launched(plan)) == 1


def m5dn(*expensive_zones):
    prices = {"m5dn.2xlarge": 0.2903, "m5dn.xlarge": 0.1348, "m5dn.4xlarge": 0.6, "m5dn.8xlarge": 1.3}
    spot = {name: dict.fromkeys(ZONES, price) for name, price in prices.items()}
    spot["m5dn.xlarge"] |= dict.fromkeys(expensive_zones, 0.16)
    catalog = Catalog({name: all_types()[name] for name in prices}, {name: 2 * prices[name] for name in prices}, spot)
    pool = consolidating(requirements=[needs(FAMILY, "In", "m5dn"), needs(CAPACITY_TYPE, "In", "spot")])
    objects = running("big", 6, "1", instance_type="m5dn.2xlarge", labels=SPOT)
    return plan_of(pool, daemon_set("agent"), *objects, catalog=catalog)


def test_case_18_one_spot_node_is_split_into_two_that_cost_less():
    (command,) = m5dn().commands

    assert [len(each.pods) for each in command.plan.launch] == [3, 3]
    assert command.plan.hourly_cost == pytest.approx(0.2696)
    assert {each.instance_type for new in command.plan.launch for each in new.offerings} == {"m5dn.xlarge"}


def test_spot_is_not_replaced_by_spot_that_leaves_ec2_too_little_choice():
    assert codes(m5dn(*ZONES[1:])) == {"big": "FewSpotTypes"}


def test_whichever_type_ec2_picks_a_replacement_is_cheaper():
    plan = plan_of(consolidating(), *running("a", 4, instance_type="m7i.xlarge"))

    assert {each.instance_type for each in plan.commands[0].plan.launch[0].offerings} == {"c7i.xlarge"}


@pytest.mark.parametrize(("settings", "goes"), [({}, True), ({"minSavingPerPod": 0.01}, False)])
def test_a_consolidation_must_save_the_minimum_for_each_pod_that_it_evicts(settings, goes):
    plan = plan_of(
        cluster(pools={"default": settings}), consolidating(), *running("a", 4, instance_type="m7i.xlarge")
    )  # which saves $0.028/h

    assert bool(plan.remove) == goes
    assert goes or "would save $0.0280/h, and the minimum for them is $0.0434/h" in plan.blocked[0].reason


@pytest.mark.parametrize(("threshold", "gone"), [(50, 1), (45, 0)])
def test_only_nodes_below_the_utilization_threshold_are_candidates(threshold, gone):
    settings = cluster(pools={"default": {"utilizationThreshold": threshold}})

    plan = plan_of(settings, consolidating(), *running("a", 2), *running("b", 2))  # each 46% requested

    assert len(plan.remove) == gone
    assert gone or set(codes(plan).values()) == {"Utilized"}


@pytest.mark.parametrize(
    ("policy", "slightly_expensive", "far_too_large"),
    [("WhenEmptyOrUnderutilized", 1, 1), ("Balanced", 0, 1), ("WhenEmpty", 0, 0)],
)
def test_each_policy_takes_the_savings_that_it_should(policy, slightly_expensive, far_too_large):
    pool = consolidating(disruption={"consolidationPolicy": policy})

    assert len(plan_of(pool, *running("a", 4, instance_type="m7i.xlarge")).remove) == slightly_expensive
    assert len(plan_of(pool, *running("a", 4, instance_type="m7i.4xlarge")).remove) == far_too_large


def test_a_consolidation_that_fits_on_paper_is_refused_if_the_scheduler_would_leave_a_pod_pending():
    stay = {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}, "app": "fixed"}
    objects = [*running("a", 1, "1700m", **stay), *running("b", 1, "2800m", **stay), *running("c", 1, "1", app="small")]
    large = pod("large", "2", nodeName="c", metadata={"labels": {"app": "large"}})
    pool = consolidating(requirements=ONLY_XLARGE)

    # Evicted first, the large pod takes the room that only it needs. Held up by a budget, it finds that room taken.
    assert removed(plan_of(pool, *objects, large)) == ["c"]
    assert codes(plan_of(pool, *objects, large, pod_budget("large", maxUnavailable=1)))["c"] == "WouldStrand"


@pytest.mark.parametrize(("owner_kind", "expected"), [("Job", ["c"]), ("ReplicaSet", []), ("StatefulSet", [])])
def test_the_default_spread_sends_a_replica_to_the_room_that_another_pod_needs(owner_kind, expected):
    owner = {"apiVersion": "apps/v1", "kind": owner_kind, "name": "web", "uid": "1", "controller": True}
    protected = {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}
    web = {"ownerReferences": [owner]}
    objects = [
        *(node(name, "c7i.xlarge") for name in "abc"),
        *(pod(f"web-{index}", "100m", nodeName="a", metadata=web) for index in range(4)),
        pod("uses-memory", "100m", "2Gi", nodeName="a", metadata=protected),
        pod("uses-cpu", "2700m", nodeName="b", metadata=protected),
        pod("web-last", "1", nodeName="c", metadata=web),
        pod("fits-only-b", "500m", "5Gi", nodeName="c"),
    ]

    plan = plan_of(consolidating(requirements=ONLY_XLARGE), *objects)

    assert removed(plan) == expected
    assert codes(plan).get("c") == (None if expected else "WouldStrand")


@pytest.mark.parametrize("key", [HOSTNAME, ZONE])
def test_a_spread_that_still_counts_the_tainted_node_keeps_it(key):
    rules = {"topologySpreadConstraints": [spread("web", key)]}
    pool = consolidating(requirements=[*ONLY_XLARGE, needs(ZONE, "In", *ZONES[:2])])

    plan = plan_of(pool, *running("a", 1, **rules), *running("b", 1, labels={ZONE: ZONES[1]}, **rules))

    assert plan.remove == ()


@pytest.mark.parametrize(
    "affinity",
    [
        preferred("podAntiAffinity", pod_term("web")),
        preferred("nodeAffinity", {"matchExpressions": [needs(ZONE, "In", ZONES[1])]}),
    ],
)
def test_a_running_pod_does_not_lose_what_it_prefers_to_save_a_node(affinity):
    fixed = {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}
    objects = [*running("a", 1, metadata=fixed), *running("b", 1, labels={ZONE: ZONES[1]}, affinity=affinity)]

    assert codes(plan_of(consolidating(requirements=ONLY_XLARGE), *objects))["b"] == "NoSaving"


def annotated(name, value):
    return {"metadata": {"annotations": {name: value}}, "status": {"startTime": "2027-01-15T07:30:00Z"}}


@pytest.mark.parametrize(
    ("fields", "others", "code"),
    [
        (annotated("karpenter.sh/do-not-disrupt", "true"), [], "DoNotDisrupt"),
        (annotated("karpenter.sh/do-not-disrupt", "31m"), [], "DoNotDisrupt"),
        (annotated("karpenter.sh/do-not-disrupt", "29m"), [], None),
        (annotated("karpenter.sh/do-not-disrupt", "false"), [], None),
        (annotated("karpenter.sh/do-not-evict", "true"), [], "DoNotDisrupt"),
        (annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"), [], "DoNotDisrupt"),
        ({"metadata": {"uid": "1"}}, [], "NoController"),
        (
            {"metadata": {"uid": "1", "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}}},
            [],
            None,
        ),
        ({}, [pod_budget("web", minAvailable=1)], "PodDisruptionBudget"),
        ({}, [pod_budget("web", maxUnavailable="0%")], "PodDisruptionBudget"),
        ({}, [pod_budget("web", maxUnavailable="1%")], None),
        ({}, [pod_budget("web", minAvailable=0) | {"status": {"disruptionsAllowed": 0}}], "PodDisruptionBudget"),
        ({}, [pod_budget("web", name, maxUnavailable=1) for name in "xy"], "PodDisruptionBudget"),
        ({}, [pod_budget("other", minAvailable=1)], None),
        (
            {"status": {"conditions": [{"type": "Ready", "status": "False"}]}},
            [pod_budget("web", minAvailable=1, unhealthyPodEvictionPolicy="AlwaysAllow")],
            None,
        ),
        ({"tolerations": [{"operator": "Exists"}]}, [], "ToleratesTaint"),
        ({"nodeSelector": {HOSTNAME: "a"}}, [], "NoRoom"),
        (
            {},
            [pod("web-a-0x", "900", metadata={"ownerReferences": [{"kind": "ReplicaSet", "name": "web-a-0"}]})],
            "PodsPending",
        ),
    ],
)
def test_a_pod_that_must_not_move_keeps_an_oversized_node_and_is_named(fields, others, code):
    plan = plan_of(consolidating(), *running("a", 1, instance_type="m7i.4xlarge", **fields), *others)

    assert codes(plan) == ({"a": code} if code else {})
    assert all("default/" in each.reason for each in plan.blocked)


@pytest.mark.parametrize(
    "annotation",
    [
        "karpenter.sh/do-not-disrupt",
        "karpenter.sh/do-not-consolidate",
        "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    ],
)
def test_every_spelling_protects_a_node_and_a_pool(annotation):
    large, *pods = running("a", 1, instance_type="m7i.4xlarge")
    protected_pool, protection = consolidating(), {"annotations": {annotation: "true"}}
    protected_pool["spec"]["template"]["metadata"] |= protection

    assert codes(plan_of(protected_pool, large, *pods)) == {"a": "DoNotDisrupt"}
    assert codes(plan_of(consolidating(), large | {"metadata": large["metadata"] | protection}, *pods)) == {
        "a": "DoNotDisrupt"
    }


@pytest.mark.parametrize(("minutes", "gone"), [(9, 0), (10, 1)])
def test_consolidate_after_runs_from_the_last_pod_to_arrive(minutes, gone):
    objects = running("a", 1, instance_type="m7i.4xlarge", status={"startTime": "2027-01-15T08:00:00Z"})

    plan = plan_of(consolidating(disruption={"consolidateAfter": "10m"}), *objects, now=NOW + 60 * minutes)

    assert len(plan.remove) == gone


def test_empty_and_underutilized_nodes_share_one_budget():
    objects = [each for name in "abcdef" for each in running(name, 1)]

    plan = plan_of(consolidating(budgets=["3"]), node("idle"), *objects)

    assert sorted(each.reason for each in plan.remove) == ["Empty", "Underutilized", "Underutilized"]


def test_room_that_pending_pods_need_is_not_given_to_a_consolidation():
    plan = plan_of(consolidating(requirements=ONLY_XLARGE), *running("a", 2), *running("b", 2), pod("new", "900m"))

    assert (plan.remove, plan.launch) == ((), ())


def test_a_node_launched_at_a_higher_price_is_compared_at_todays_spot_price():
    snapshot = snapshot_of(
        consolidating(requirements=[needs(CAPACITY_TYPE, "In", "spot")]), *running("a", 4, labels=SPOT)
    )
    (claim,) = snapshot.state.claims
    expensive = replace(claim, offering=replace(claim.offering, price=9))

    assert planner.plan(replace(snapshot, state=replace(snapshot.state, claims=(expensive,)))).remove == ()


@pytest.mark.parametrize(("minutes", "gone"), [(15, []), (21, ["a"])])
def test_pods_wait_a_while_for_a_destination_whose_own_pods_have_just_changed(minutes, gone):
    quiet = running("a", 1, status={"startTime": "2027-01-15T08:00:00Z"})
    busy = running("b", 1, status={"startTime": "2027-01-15T08:14:00Z"})

    plan = plan_of(consolidating(disruption={"consolidateAfter": "10m"}), *quiet, *busy, now=NOW + 60 * minutes)

    assert removed(plan) == gone
