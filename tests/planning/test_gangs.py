"""Planning for gangs and ProvisioningRequests."""

import pytest
from msgspec.structs import replace

from joiner.model.k8s.gangs import Gang
from joiner.model.records.backoffs import BackOff, offering_key
from joiner.planning import planner
from joiner.planning.gangs import request_status
from joiner.planning.gangs.members import with_gangs
from joiner.planning.provisioning.all_or_nothing import whole_gangs_only
from joiner.planning.scheduling.dropping import without_pods
from tests import batch as b
from tests import documents as d
from tests.batch import gang, pod_group, pod_template, request
from tests.documents import deployment, node, types_in

APIS = list(b.POD_GROUP_APIS)
SAME_ZONE = d.required("podAffinity", d.pod_term("train", d.ZONE))
PROVISIONED = {"type": "Provisioned", "status": "True", "lastTransitionTime": "2027-01-15T07:55:00Z"}


def snapshot_of(*documents, make=d.node_pool, **pool):
    return d.snapshot_of(b.pool(make=make, **pool), *documents, catalog=b.catalog("g5.xlarge", "c7i.large"))


def plan_of(*documents, **pool):
    return planner.plan(snapshot_of(*documents, **pool))


def status_of(*documents, **pool):
    snapshot = snapshot_of(*documents, **pool)
    plan = planner.plan(snapshot)
    return plan, request_status.statuses(snapshot, plan)[0]


def members(on_nodes, api="coscheduling", **fields):
    """Bound pods of the PodGroup train, each on a g5.xlarge of its own."""
    template = gang("train", 0, api, extended=None)["spec"]["template"]
    pods = [
        d.pod(f"on-{name}", metadata=template["metadata"], **template["spec"] | {"nodeName": name}, **fields)
        for name in on_nodes
    ]
    return [*(node(name, "g5.xlarge") for name in on_nodes), *pods]


def pending(count, api="coscheduling"):
    template = gang("train", 0, api)["spec"]["template"]
    return [d.pod(f"new-{n}", metadata=template["metadata"], **template["spec"]) for n in range(count)]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("limit", "launched"), [(4, 4), (3, 0)])
def test_a_gang_gets_its_whole_minimum_or_nothing(api, limit, launched):
    plan = plan_of(pod_group("train", 4, api), gang("train", 4, api), limits={"nodes": limit})

    assert [(each.gang.name, each.is_atomic) for each in plan.launch] == [("train", True)] * launched
    assert {entry.code for entry in plan.unschedulable} == (set() if launched else {"LimitReached"})


def test_a_gang_that_gets_nothing_leaves_the_limit_to_other_pods():
    plan = plan_of(pod_group("train", 4), gang("train", 4), deployment("web", 2, "1500m"), limits={"nodes": 3})

    assert types_in(plan) == ["c7i.large"] * 2
    assert (
        "PodGroup default/train needs room for 4 pod(s) at once, but only 3 would fit" in plan.unschedulable[0].reason
    )


def test_a_pod_of_higher_priority_comes_before_a_gang():
    urgent = deployment("urgent", 1, priority=100)

    assert types_in(plan_of(pod_group("train", 2), gang("train", 2), urgent, limits={"nodes": 2})) == ["c7i.large"]


def test_of_two_gangs_that_do_not_both_fit_one_gets_all():
    gangs = [each for name in ("one", "two") for each in (pod_group(name, 3), gang(name, 3))]

    assert [each.gang.name for each in plan_of(*gangs, limits={"nodes": 5}).launch] == ["one"] * 3


def test_only_the_minimum_of_a_larger_gang_is_launched_all_at_once():
    plan = plan_of(pod_group("train", 2), gang("train", 5), limits={"nodes": 4})

    assert ([each.is_atomic for each in plan.launch], len(plan.unschedulable)) == ([True, True, False, False], 1)


@pytest.mark.parametrize(("nodes", "reported", "launched"), [(1, 1, 3), (1, 0, 0), (0, 0, 3)])
def test_a_gang_is_bought_for_once_any_pod_is_unschedulable_or_the_cluster_has_no_node(nodes, reported, launched):
    pods = d.read(*pending(3)).objects.pods
    pods = tuple(replace(each, unschedulable=index < reported) for index, each in enumerate(pods))
    snapshot = replace(snapshot_of(*[node("small", "c7i.large")] * nodes), pods=pods)

    assert len(planner.plan(with_gangs(snapshot, [Gang(pods[0].gang, 3)], ())).launch) == launched


def test_a_gang_gets_no_node_before_all_its_pods_exist():
    plan = plan_of(pod_group("train", 4), gang("train", 3))

    assert (plan.launch, {entry.code for entry in plan.unschedulable}) == ((), {"GangNotReady"})


@pytest.mark.parametrize(("phase", "launched"), [("Running", 2), ("Succeeded", 2), ("Failed", 0)])
def test_members_that_run_or_have_succeeded_count_towards_the_minimum(phase, launched):
    others = members("ab", status={"phase": phase})
    others[:2] = [node(name, "c7i.large") for name in "ab"]

    assert len(plan_of(pod_group("train", 4), *others, *pending(2)).launch) == launched


@pytest.mark.parametrize(("api", "launched"), [("kubernetes", 0), ("volcano", 0), ("coscheduling", 2)])
def test_without_its_pod_group_a_pod_gets_a_node_only_if_its_scheduler_would_bind_it(api, launched):
    assert len(plan_of(gang("train", 2, api)).launch) == launched


def test_a_gang_that_loses_a_pod_to_validation_loses_all_its_nodes():
    snapshot = snapshot_of(pod_group("train", 2), gang("train", 2), deployment("web", 1))
    plan = planner.plan_launches(snapshot)
    (entry, *_) = plan_of(pod_group("train", 3), gang("train", 2)).unschedulable

    assert types_in(whole_gangs_only(snapshot, without_pods(plan, {entry.pod.key}, [entry]))) == ["c7i.large"]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("minimum", "codes"), [(2, {"Gang"}), (1, set())])
def test_no_member_is_consolidated_away_from_a_running_gang(api, minimum, codes):
    small = members("ab", api)
    for each in small[2:]:
        each["spec"]["containers"] = [d.container("100m")]

    plan = plan_of(pod_group("train", minimum, api), *small, make=d.consolidating)

    assert ({each.code for each in plan.blocked}, bool(plan.commands)) == (codes, not codes)


@pytest.mark.parametrize(("bound", "removed"), [({}, 0), ({"terminationGracePeriod": "1h"}, 2)])
def test_a_gang_outlasts_its_nodes_expiry_unless_the_pool_bounds_that(bound, removed):
    plan = plan_of(pod_group("train", 2), *members("ab"), template={"expireAfter": "30m"} | bound)

    assert (len(plan.remove), [each.code for each in plan.blocked]) == (removed, ["Gang"] * (2 - removed))


def gpu_plan_of(*documents):
    return d.plan_of(*documents, catalog=b.catalog())


def claiming(name, cpu, *requests):
    return b.claim_template(name, *requests), pod_template(name, cpu, None, **b.from_template(name))


def test_the_pods_that_fit_only_a_limited_pool_get_that_pool():
    pools = [b.pool("g6e", name="a", limits={"nvidia.com/gpu": 2}), b.pool("g5", name="b")]
    templates = [*claiming("any", "3"), *claiming("large", "1", b.devices(b.memory_at_least("40Gi")))]

    plan = gpu_plan_of(*pools, *templates, request("job", any=2, large=2))

    assert types_in(plan) == ["g5.xlarge"] * 2 + ["g6e.xlarge"] * 2


@pytest.mark.parametrize(
    "template",
    [
        pod_template("train", affinity=d.required("podAffinity", d.pod_term("train"))),
        pod_template("train", annotations={"kueue.x-k8s.io/podset-required-topology": d.HOSTNAME}),
    ],
)
def test_a_request_for_one_host_passes_over_a_pool_of_small_nodes(template):
    small = d.node_pool(
        "small",
        [d.needs("node.kubernetes.io/instance-type", "In", "g5.xlarge"), d.needs(d.FAMILY, "Exists")],
        weight=10,
    )

    assert types_in(gpu_plan_of(small, b.pool("g6e"), template, request("job", train=4))) == ["g6e.12xlarge"]


def test_a_requests_pods_fall_back_together_if_the_first_alternative_fits_only_some():
    template = claiming("train", "3", [b.devices(count=4), b.devices()])

    plan = gpu_plan_of(b.pool("g5", limits={"nvidia.com/gpu": 4}), *template, request("job", train=4))

    assert len(plan.planned_pods) == 4


def test_a_minimum_that_only_the_smaller_pods_can_meet():
    large = gang("train", 1, extended={"nvidia.com/gpu": 4})
    large["metadata"]["name"] = "large"

    plan = gpu_plan_of(b.pool("g5", limits={"nvidia.com/gpu": 4}), pod_group("train", 2), large, gang("train", 2))

    assert sorted(each.name for each in plan.planned_pods) == ["train-0", "train-1"]


def test_large_requests_that_cannot_be_met_keep_no_small_one_waiting(monkeypatch):
    monkeypatch.setattr("joiner.planning.gangs.members._MAX_PLACEHOLDERS", 10)

    plan = plan_of(pod_template("train"), request("a", train=10), request("b", train=2), limits={"nodes": 4})

    assert [each.gang.name for each in plan.launch] == ["b", "b"]


def test_pods_that_need_one_zone_and_select_two_are_told_so():
    templates = [pod_template(name, nodeSelector={d.ZONE: zone}) for name, zone in zip("ab", d.ZONES, strict=False)]
    templates[0]["template"]["metadata"]["annotations"] = {"kueue.x-k8s.io/podset-required-topology": d.ZONE}

    assert "allow no zone in common" in status_of(*templates, request("job", a=1, b=1))[1].latest.message


def zones_in(plan):
    return {offering.zone for each in plan.launch for offering in each.offerings}


@pytest.mark.parametrize(
    "template",
    [
        pod_template("train", affinity=SAME_ZONE),
        pod_template("train", annotations={"kueue.x-k8s.io/podset-required-topology": d.ZONE}),
    ],
)
def test_a_request_that_needs_one_zone_gets_one_that_has_not_refused_it(template):
    snapshot = snapshot_of(template, request("job", train=3), deployment("web", 1, extended=b.ONE_GPU))
    keys = tuple(offering_key("g5.xlarge", zone, "on-demand") for zone in d.ZONES[:2])
    short = BackOff(id="x", keys=keys, reason="few", until=d.NOW + 60, gang=snapshot.requests[0].ref)

    plan = planner.plan_launches(replace(snapshot, state=replace(snapshot.state, backoffs=(short,))))

    assert zones_in(replace(plan, launch=plan.launch[:3])) == {d.ZONES[2]}
    assert zones_in(replace(plan, launch=plan.launch[3:])) == set(d.ZONES)


@pytest.mark.parametrize(
    ("fields", "zone_count", "words"),
    [
        ({"schedulingConstraints": {"topology": [{"key": d.ZONE}]}}, 1, ""),
        ({"schedulingConstraints": {"topology": [{"key": "rack"}]}}, 0, "spec.schedulingConstraints.topology"),
        ({"resourceClaims": [{"name": "fabric"}]}, 0, "spec.resourceClaims"),
    ],
)
def test_a_pod_groups_own_constraints(fields, zone_count, words):
    group = pod_group("train", 2, "kubernetes")
    group["spec"] |= fields

    plan = plan_of(group, gang("train", 2, "kubernetes"))

    assert len(zones_in(plan)) == zone_count
    assert all(words in entry.reason for entry in plan.unschedulable)


def test_a_request_for_efas_is_kept_to_one_zone_and_may_claim_its_devices():
    efa = b.claim_template("efa", b.devices(count=8), b.devices(device_class=b.EFA, count=4))
    documents = [efa, pod_template("train", extended=None, **b.from_template("efa")), request("job", train=2)]

    plan = d.plan_of(b.pool(), *documents, catalog=b.catalog())

    assert (types_in(plan), len(zones_in(plan))) == (["p4d.24xlarge"] * 2, 1)


def test_a_request_tolerates_the_taint_that_eks_will_let_its_pods_tolerate():
    tainted = {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}

    assert len(plan_of(pod_template("train"), request("job", train=2), template=tainted).launch) == 2


@pytest.mark.parametrize(
    ("document", "launched", "code", "words"),
    [
        (request("job", train=1), 0, "Provisioned", "there is room for its 1 pod(s)"),
        (request("job", train=3), 2, "Provisioning", "2 node(s) are not ready yet"),
        (request("job", train=4), 0, "CapacityIsNotFound", "only 3 would fit. After those, pool default: the"),
        (request("job", b.CHECK, train=1), 0, "Provisioned", "there is room"),
        (request("job", b.CHECK, train=2), 0, "CapacityIsNotFound", "the ready nodes have room for 1"),
        (request("job", b.CHECK, {"noRetry": "true"}, train=2), 0, "Failed", "the ready nodes have room for 1"),
        (request("job", train=1, other=1), 0, "Waiting", "there is no PodTemplate other"),
        (request("job", parameters={"ValidUntilSeconds": "1h"}, train=2), 0, "Failed", "ValidUntilSeconds"),
        (request("job", parameters={"ValidUntilSeconds": "0"}, train=2), 0, "Failed", "was not provisioned by"),
        (request("job", train=16384), 0, "Failed", "1 to 10,000 pods"),
        (request("job", b.CHECK, train=2) | {"status": {"conditions": [PROVISIONED]}}, 0, "CapacityRevoked", "lost"),
    ],
)
def test_the_answer_to_a_request_beside_one_free_gpu(document, launched, code, words):
    plan, status = status_of(node("free", "g5.xlarge"), pod_template("train"), document, limits={"nodes": 3})

    assert (len(plan.launch), status.code) == (launched, code)
    assert words in status.latest.message


def test_two_requests_are_not_promised_the_same_room():
    snapshot = snapshot_of(
        node("free", "g5.xlarge"),
        pod_template("train"),
        request("another", b.CHECK, train=1),
        request("booked", b.CHECK, train=1) | {"status": {"conditions": [PROVISIONED]}},
    )

    statuses = request_status.statuses(snapshot, planner.plan(snapshot))

    assert [each.code for each in statuses] == ["CapacityIsNotFound", "Provisioned"]


@pytest.mark.parametrize(
    "headroom", [[], [d.cluster(pools={"default": {"headroom": [{"requests": {"cpu": "100m"}}]}})]]
)
@pytest.mark.parametrize(("since", "removed"), [("07:55", []), ("07:49", ["free"])])
def test_an_empty_node_stays_for_as_long_as_it_is_booked(since, removed, headroom):
    provisioned = PROVISIONED | {"lastTransitionTime": f"2027-01-15T{since}:00Z"}
    booked = request("job", b.CHECK, train=1) | {"status": {"conditions": [provisioned]}}
    busy = [node("busy", "c7i.large"), d.pod("web", nodeName="busy")]

    plan = plan_of(*headroom, *busy, node("free", "g5.xlarge"), pod_template("train"), booked)

    assert [each.node for each in plan.remove] == removed


def test_pods_that_come_early_are_not_bought_for_twice():
    plan = plan_of(pod_template("train"), request("job", train=3), b.consumers("train", 2, "job"))

    assert sorted(each.pods[0].is_requested for each in plan.launch) == [False, False, True]


def test_the_pods_of_a_failed_request_are_not_bought_for_one_by_one():
    failed = request("job", parameters={"ValidUntilSeconds": "0"}, train=3)

    assert plan_of(pod_template("train"), failed, b.consumers("train", 3, "job"), limits={"nodes": 2}).launch == ()


def test_a_request_of_another_class_is_left_alone_with_a_warning():
    other = request("job", "best-effort-atomic-scale-up", train=2)

    assert plan_of(pod_template("train"), other).launch == ()
    assert f"use {b.CHECK} or {b.ATOMIC}" in str(list(d.read(b.pool(), other).findings))


def test_a_misspelt_parameter_gets_a_warning():
    misspelt = request("job", parameters={"validUntilSeconds": "60"}, train=2)

    assert "did you mean ValidUntilSeconds" in str(list(d.read(b.pool(), misspelt).findings))
