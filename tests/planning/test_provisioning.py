import msgspec
import pytest
from msgspec.structs import replace

from joiner.model.ec2.catalog import Catalog
from joiner.model.records.backoffs import BackOff, offering_key
from joiner.model.records.node_claims import KEEP_SHAPES_SECONDS, NodeClaimPhase
from joiner.model.records.state import State
from joiner.model.snapshot import Snapshot
from joiner.planning import planner
from joiner.planning.nodeclaim import transitions
from tests.documents import (
    CAPACITY_TYPE,
    FAMILY,
    NOW,
    ZONE,
    ZONES,
    affinity_for,
    all_types,
    cluster,
    container,
    daemon_set,
    deployment,
    needs,
    node,
    node_pool,
    plan_of,
    pod,
    small_catalog,
    snapshot_of,
    types_in,
)

CPU = "karpenter.k8s.aws/instance-cpu"
GPU = {"nvidia.com/gpu": 1}
TAINT = {"key": "dedicated", "value": "batch", "effect": "NoSchedule"}


def offered(plan):
    return [offering for each in plan.launch for offering in each.offerings]


def test_price_shapes_the_packing():
    plan = plan_of(node_pool(), deployment("cruncher", 3, "5", "4Gi"), deployment("cache", 1, "100m", "100Gi"))
    prices = dict.fromkeys(small_catalog().types, 100.0) | {"c7i.4xlarge": 0.7, "r7i.4xlarge": 1.0}
    expensive_memory = plan_of(
        node_pool(), deployment("cruncher", 6, "5", "4Gi"), catalog=replace(small_catalog(), on_demand=prices)
    )

    assert types_in(plan) == ["r7i.4xlarge"]
    assert types_in(expensive_memory) == ["c7i.4xlarge", "c7i.4xlarge"]
    assert plan.lower_bound <= plan.hourly_cost


@pytest.mark.parametrize(
    ("requirement", "expected"),
    [
        (needs(CPU, "In", "8"), "c7i.2xlarge"),
        (needs(CPU, "NotIn", "2", "4"), "c7i.2xlarge"),
        (needs(CPU, "Gt", "4"), "c7i.2xlarge"),
        (needs(CPU, "Gte", "4"), "c7i.xlarge"),
        (needs(CPU, "Lt", "4"), "c7i.large"),
        (needs(CPU, "Lte", "2"), "c7i.large"),
        (needs("karpenter.k8s.aws/instance-local-nvme", "Exists"), "m6id.large"),
        (needs("karpenter.k8s.aws/instance-local-nvme", "DoesNotExist"), "c7i.large"),
    ],
)
def test_each_operator_selects_types(requirement, expected):
    assert types_in(plan_of(node_pool(requirements=[needs(FAMILY, "In", "c7i", "m6id"), requirement]), pod("a"))) == [
        expected
    ]


def test_selectors_and_ored_affinity_terms_bind_every_alternative():
    either = affinity_for([needs(FAMILY, "In", "nope")], [needs(FAMILY, "In", "r7i")])

    plan = plan_of(node_pool(), pod("a", nodeSelector={ZONE: ZONES[1]}, affinity=either))

    assert {(each.instance_type, each.zone) for each in offered(plan)} == {("r7i.large", ZONES[1])}


def test_pods_that_select_different_zones_or_label_values_never_share_a_node():
    pool = node_pool(requirements=[needs("team", "Exists")])
    selectors = {"a": {ZONE: ZONES[0], "team": "x"}, "b": {ZONE: ZONES[1], "team": "x"}, "c": {"team": "y"}}

    plan = plan_of(pool, *(pod(name, "100m", nodeSelector=selector) for name, selector in selectors.items()))

    assert {each.pods[0].name: each.chosen_labels["team"] for each in plan.launch} == {"a": "x", "b": "x", "c": "y"}


def test_the_heaviest_pool_is_used_first_and_the_rest_overflows():
    expensive = node_pool("dear", [needs(FAMILY, "In", "r7i")], weight=50, limits={"cpu": 4})

    plan = plan_of(expensive, node_pool("cheap"), deployment("web", 10, "1"))

    assert {each.pool: len(each.pods) for each in plan.launch} == {"dear": 3, "cheap": 7}


@pytest.mark.parametrize(("selector", "expected"), [({}, "c7i.xlarge"), ({FAMILY: "c7i"}, "m7i.large")])
def test_daemon_sets_count_as_overhead_on_the_types_they_would_run_on(selector, expected):
    assert types_in(plan_of(node_pool(), pod("a", "1500m"), daemon_set("agent", "600m", nodeSelector=selector))) == [
        expected
    ]


def test_a_daemon_set_that_does_not_tolerate_the_pool_is_no_overhead():
    plan = plan_of(
        node_pool(template={"taints": [TAINT]}), pod("a", "1500m", tolerations=[TAINT]), daemon_set("agent", "600m")
    )

    assert types_in(plan) == ["c7i.large"]


def test_the_eni_limit_on_pods_counts():
    assert types_in(plan_of(node_pool(), deployment("tiny", 29, "1m", "1Mi"))) == ["c7i.large"]
    assert types_in(plan_of(node_pool(), deployment("tiny", 30, "1m", "1Mi"))) == ["c7i.xlarge"]


def test_pods_with_one_host_port_get_a_node_each():
    plan = plan_of(
        node_pool(), deployment("edge", 3, containers=[container(ports=[{"containerPort": 80, "hostPort": 80}])])
    )

    assert [len(each.pods) for each in plan.launch] == [1, 1, 1]


def test_gpu_types_are_launched_only_for_pods_that_need_them():
    pool = node_pool(requirements=[needs(FAMILY, "In", "g5", "m7i")])
    catalog = replace(small_catalog(), on_demand={"g5.xlarge": 0.01, "m7i.large": 1.0})

    assert types_in(plan_of(pool, pod("cpu"), catalog=catalog)) == ["m7i.large"]
    assert types_in(plan_of(pool, pod("cpu"), pod("gpu", extended=GPU), catalog=catalog)) == ["g5.xlarge"]


def test_existing_room_is_used_before_anything_is_launched():
    plan = plan_of(node_pool(), node("old"), pod("resident", "2", nodeName="old"), deployment("web", 3, "1"))

    assert [(each.node, len(each.pods)) for each in plan.place] == [("old", 1)]
    assert sum(len(each.pods) for each in plan.launch) == 2


@pytest.mark.parametrize(
    "closed",
    [
        {"spec": {"unschedulable": True}},
        {"spec": {"taints": [TAINT]}},
        {"status": {"conditions": [{"type": "Ready", "status": "False"}]}},
    ],
)
def test_a_cordoned_tainted_or_unready_node_takes_no_pods(closed):
    assert plan_of(node_pool(), node("old", **closed), pod("a")).place == ()


def test_limits_count_running_nodes_and_hold_for_every_alternative():
    plan = plan_of(node_pool(limits={"cpu": 12}), node("old", spec={"unschedulable": True}), deployment("web", 20, "1"))

    largest = [max(all_types()[offering.instance_type].vcpu for offering in each.offerings) for each in plan.launch]
    assert sum(largest) == 8
    assert {each.code for each in plan.unschedulable} == {"LimitReached"}


def test_a_limit_on_nodes_gathers_pods_on_larger_ones():
    catalog = replace(small_catalog(), on_demand={"c7i.large": 0.01, "c7i.4xlarge": 1.0})

    plan = plan_of(node_pool(limits={"nodes": 2}), deployment("web", 20, "1"), catalog=catalog)

    assert (types_in(plan), plan.unschedulable) == (["c7i.4xlarge"] * 2, ())


def test_a_cluster_wide_limit_in_dollars_serves_higher_priority_first():
    documents = [
        cluster(limits={"hourlyCost": 0.1}),
        node_pool(),
        pod("low", "1500m"),
        pod("urgent", "1400m", priority=9),
    ]

    plan = plan_of(*documents)

    assert [each.name for each in plan.launch[0].pods] == ["urgent"]
    assert max(each.price for each in offered(plan)) <= 0.1
    assert [(each.pod.name, each.code) for each in plan.unschedulable] == [("low", "LimitReached")]


def test_spot_is_offered_at_least_fifteen_pairs_of_type_and_zone():
    pool = node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot")])

    assert len(offered(plan_of(pool, pod("a")))) >= 15


def test_an_offering_in_shortage_is_avoided_until_its_back_off_expires():
    snapshot = snapshot_of(node_pool(), pod("a"))
    keys = tuple(offering_key("c7i.large", zone, "on-demand") for zone in ZONES)
    short = replace(snapshot, state=State(backoffs=(BackOff(id="x", keys=keys, reason="", until=NOW + 1),)))

    assert types_in(planner.plan(short)) == ["m7i.large"]
    assert types_in(planner.plan(replace(short, now=NOW + 1))) == ["c7i.large"]


def test_a_tight_plan_in_flight_is_subtracted_whole_and_not_repacked():
    workloads = [deployment(f"app-{n}", 7 + n, f"{300 + 370 * n}m", f"{5000 - 400 * n}Mi") for n in range(10)]
    snapshot = snapshot_of(node_pool(), *workloads)
    first = planner.plan(snapshot)
    in_flight = [transitions.planned(snapshot, each, f"claim-{n}", "token", NOW) for n, each in enumerate(first.launch)]

    again = planner.plan(replace(snapshot, state=State(claims=tuple(in_flight))))

    assert len(first.launch) > 5
    assert (again.launch, again.unschedulable) == ((), ())


def test_a_ready_node_claim_reserves_room_for_its_pod_shapes_for_a_stated_time():
    snapshot = snapshot_of(node_pool(), node("new", spec={"taints": [TAINT]}), pod("a"))
    claim = replace(
        snapshot.state.claims[0], phase=NodeClaimPhase.READY, ready_at=NOW, shapes=((snapshot.pods[0].shape, 1),)
    )
    holding = replace(snapshot, state=State(claims=(claim,)))

    during, after = planner.plan(holding), planner.plan(replace(holding, now=NOW + KEEP_SHAPES_SECONDS))

    assert (during.launch, during.remove) == ((), ())
    assert (len(after.launch), len(after.remove)) == (1, 1)


@pytest.mark.parametrize(
    "bystander",
    [
        pod("gated", schedulingGates=[{"name": "wait"}]),
        pod("preempting", status={"nominatedNodeName": "old"}),
        pod("done", status={"phase": "Succeeded"}),
        pod("daemon", metadata={"ownerReferences": [{"kind": "DaemonSet", "name": "agent"}]}),
        pod("deleted", metadata={"deletionTimestamp": "2027-01-15T08:00:00Z"}),
    ],
    ids=lambda document: document["metadata"]["name"],
)
def test_pods_that_no_new_node_would_help_cause_no_launch(bystander):
    plan = plan_of(node_pool(), bystander)

    assert (plan.launch, plan.unschedulable) == ((), ())


@pytest.mark.parametrize(
    ("documents", "code", "text"),
    [
        ([node_pool(), pod("a", "900")], "TooLarge", "the largest type has room for 15.89 CPU"),
        ([node_pool(), pod("a", extended=GPU)], "TooLarge", "no type that the pod can use has nvidia.com/gpu"),
        ([node_pool(template={"taints": [TAINT]}), pod("a")], "UntoleratedTaint", "dedicated=batch:NoSchedule"),
        ([node_pool(), pod("a", nodeSelector={"disk": "ssd"})], "NoMatchingType", "disk In [ssd]"),
        (
            [node_pool(requirements=[needs(ZONE, "In", "eu-west-1a")]), pod("a")],
            "NoMatchingType",
            "none of the zones that have a subnet",
        ),
        ([node_pool(limits={"cpu": 1}), pod("a")], "LimitReached", "leave 1 CPU"),
        (
            [node_pool(), pod("a", resourceClaims=[{"name": "gpu", "resourceClaimName": "mine"}])],
            "ClaimNotMet",
            "there is no ResourceClaim mine",
        ),
    ],
)
def test_a_pod_left_pending_gets_a_reason_for_each_pool(documents, code, text):
    (unschedulable,) = plan_of(*documents).unschedulable

    assert unschedulable.code == code
    assert text in unschedulable.reasons_by_pool["default"]


def test_with_no_pool_the_reason_says_so():
    assert [each.code for each in plan_of(pod("a")).unschedulable] == ["NoPool"]


def test_a_snapshot_survives_encoding_and_gives_the_same_plan():
    snapshot = snapshot_of(
        node_pool(), node("old"), deployment("web", 30), daemon_set("agent"), catalog=Catalog(all_types())
    )

    assert planner.plan(msgspec.json.decode(msgspec.json.encode(snapshot), type=Snapshot)) == planner.plan(snapshot)
