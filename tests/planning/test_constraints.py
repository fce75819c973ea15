"""What the planner should choose under each constraint. That the scheduler agrees is for tests/conformance."""

from collections import Counter

import pytest
from msgspec.structs import replace

from joiner.model.records.backoffs import BackOff, offering_key
from joiner.model.records.state import State
from joiner.model.scenario import scenario_of
from joiner.planning import planner
from joiner.planning.nodeclaim import transitions
from joiner.planning.scheduling.topology_spread import Skew, distribute
from joiner.planning.validation.launches import PlanRejectedError, validate_launches
from joiner_sandbox.kubelet.volumes import volume
from tests.documents import (
    CAPACITY_TYPE,
    FAMILY,
    HOSTNAME,
    NOW,
    ZONE,
    ZONES,
    container,
    daemon_set,
    deployment,
    mounting,
    needs,
    node,
    node_pool,
    plan_of,
    pod,
    pod_term,
    preferred,
    required,
    small_catalog,
    snapshot_of,
    spread,
    storage_class,
    types_in,
    volume_claim,
)

A, B, C = ZONES


def zones_of(plan, app="web"):
    """The zones of the new nodes. A node's offerings must agree, or the count would depend on EC2's choice."""
    counts = Counter()
    for each in plan.launch:
        if pods := sum(pod.labels.get("app") == app for pod in each.pods):
            (zone,) = {offering.zone for offering in each.offerings}
            counts[zone] += pods
    return dict(counts)


def web(replicas, *spreads, cpu="500m", **spec):
    return deployment("web", replicas, cpu, topologySpreadConstraints=list(spreads), **spec)


def running(name, app, on, **spec):
    return pod(name, "10m", metadata={"labels": {"app": app}} | spec.pop("metadata", {}), nodeName=on, **spec)


def full(name, zone):
    return node(name, labels={ZONE: zone}, spec={"unschedulable": True})


def test_a_spread_fills_the_emptier_zones_first():
    plan = plan_of(
        node_pool(),
        full("a", A),
        *(running(f"p{n}", "web", "a") for n in range(3)),
        *(
            pod(f"new-{n}", metadata={"labels": {"app": "web"}}, topologySpreadConstraints=[spread("web")])
            for n in range(6)
        ),
    )

    assert zones_of(plan) == {B: 3, C: 3}


def test_a_large_spread_is_distributed_in_cycles_and_not_pod_by_pod(monkeypatch):
    steps, excess = [], Skew.excess
    monkeypatch.setattr(Skew, "excess", lambda skew: steps.append(1) or excess(skew))
    skew = Skew(0, {"a": 2, "b": 0, "c": 0}, max_skew=1, has_floor=True, counts_itself=True)

    domains = distribute(100_000, {("a",): 10**9, ("b",): 10**9, ("c",): 20_000}, {}, [skew])

    assert Counter(domains) == {("a",): 19_999, ("b",): 20_001, ("c",): 20_000}
    assert len(steps) < 50


def test_with_fewer_domains_than_min_domains_each_takes_only_max_skew():
    plan = plan_of(node_pool(), web(9, spread("web", max_skew=2, minDomains=4)))

    assert zones_of(plan) == {A: 2, B: 2, C: 2}
    assert [each.code for each in plan.unschedulable] == ["TopologySpread"] * 3


def test_a_zone_in_shortage_holds_a_spread_back_only_if_it_has_a_node():
    def plan(*documents):
        snapshot = snapshot_of(node_pool(), web(6, spread("web")), *documents)
        keys = tuple(offering_key(name, C, "on-demand") for name in snapshot.catalog.types)
        short = BackOff(id="x", keys=keys, reason="", until=NOW + 9)
        return planner.plan(replace(snapshot, state=replace(snapshot.state, backoffs=(short,))))

    assert zones_of(plan()) == {A: 3, B: 3}
    assert zones_of(plan(full("c", C))) == {A: 1, B: 1}


def test_spreads_by_zone_hostname_and_capacity_type_hold_together():
    pool = node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot", "on-demand")])

    plan = plan_of(pool, web(12, spread("web"), spread("web", HOSTNAME, 2), spread("web", CAPACITY_TYPE)))

    assert zones_of(plan) == {A: 4, B: 4, C: 4}
    assert max(len(each.pods) for each in plan.launch) <= 2
    assert sum(len(each.pods) for each in plan.launch if each.offerings[0].capacity_type == "spot") == 6


def test_anti_affine_workloads_share_nodes_with_each_other():
    apart = [deployment(app, 3, affinity=required("podAntiAffinity", pod_term(app))) for app in ("web", "api")]

    plan = plan_of(node_pool(), *apart)

    assert [sorted(pod.labels["app"] for pod in each.pods) for each in plan.launch] == [["api", "web"]] * 3


@pytest.mark.parametrize(
    ("scope", "zones"), [({}, set(ZONES)), ({"namespaceSelector": {"matchLabels": {"tier": "shared"}}}, {B, C})]
)
def test_a_running_pods_anti_affinity_reaches_the_namespaces_that_it_selects(scope, zones):
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default", "labels": {"tier": "shared"}}}
    guard = running(
        "guard",
        "guard",
        "a",
        metadata={"namespace": "other"},
        affinity=required("podAntiAffinity", pod_term("web", ZONE, **scope)),
    )

    plan = plan_of(node_pool(), namespace, full("a", A), guard, web(1))

    assert {offering.zone for offering in plan.launch[0].offerings} == zones


def test_a_pod_is_planned_into_the_zone_of_a_pending_pod_that_it_has_affinity_for():
    affine = web(2, affinity=required("podAffinity", pod_term("db", ZONE)), nodeSelector={ZONE: C})

    plan = plan_of(node_pool(), affine, deployment("db", 1))

    assert (zones_of(plan), zones_of(plan, "db")) == ({C: 2}, {C: 1})


def test_pods_with_affinity_for_one_another_by_hostname_get_one_node_large_enough():
    plan = plan_of(node_pool(), web(6, cpu="1", affinity=required("podAffinity", pod_term("web"))))

    assert (types_in(plan), plan.unschedulable) == (["c7i.2xlarge"], ())


@pytest.mark.parametrize(
    "documents",
    [
        [web(1, affinity=required("podAffinity", pod_term("absent", ZONE)))],
        [web(1, affinity=required("podAffinity", pod_term("db"))), full("a", A), running("db", "db", "a")],
        [web(1, affinity=required("podAntiAffinity", pod_term("agent"))), daemon_set("agent")],
    ],
    ids=["affine to nothing", "affine to a full node", "anti-affine to a DaemonSet"],
)
def test_where_no_new_node_would_satisfy_an_affinity_none_is_launched(documents):
    plan = plan_of(node_pool(), *documents)

    assert (plan.launch, [each.code for each in plan.unschedulable]) == ((), ["PodAffinity"])


def test_a_spread_in_flight_is_subtracted_and_counted():
    snapshot = snapshot_of(node_pool(), web(2, spread("web")))
    in_flight = tuple(
        transitions.planned(snapshot, each, f"claim-{n}", "token", NOW)
        for n, each in enumerate(planner.plan(snapshot).launch)
    )

    grown = replace(snapshot_of(node_pool(), web(3, spread("web"))), state=State(claims=in_flight))

    assert zones_of(planner.plan(grown)) == {C: 1}


def test_the_checker_rejects_an_alternative_that_would_break_a_spread():
    snapshot = snapshot_of(node_pool(), web(3, spread("web")))
    plan = planner.plan(snapshot)
    loose = replace(plan.launch[0], offerings=(*plan.launch[0].offerings, *plan.launch[1].offerings))

    with pytest.raises(PlanRejectedError, match="would break a rule"):
        validate_launches(scenario_of(snapshot), replace(plan, launch=(loose, *plan.launch[1:])))


def wishes(*conditions):
    return preferred("nodeAffinity", *({"matchExpressions": [each]} for each in conditions))


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ([needs(FAMILY, "In", "r7i"), needs(ZONE, "In", B)], ("r7i.large", B)),
        ([needs(ZONE, "In", C), needs(ZONE, "In", B)], ("c7i.large", C)),
        ([needs(FAMILY, "In", "g5"), needs(ZONE, "In", B)], ("c7i.large", B)),
    ],
    ids=["both kept", "the heavier of two that clash", "an impossible one given up alone"],
)
def test_preferred_node_affinity(conditions, expected):
    (offering, *_) = plan_of(node_pool(), pod("a", affinity=wishes(*conditions))).launch[0].offerings

    assert (offering.instance_type, offering.zone) == expected


def test_only_the_pods_that_cannot_keep_a_preference_give_it_up():
    plan = plan_of(node_pool(), web(5, affinity=preferred("podAntiAffinity", pod_term("web", ZONE))))

    assert ({each.offerings[0].zone for each in plan.launch}, plan.unschedulable) == (set(ZONES), ())


@pytest.mark.parametrize(("limits", "nodes"), [({}, 4), ({"nodes": 2}, 2)])
def test_a_preference_never_costs_a_pod_its_place(limits, nodes):
    plan = plan_of(node_pool(limits=limits), web(4, affinity=preferred("podAntiAffinity", pod_term("web"))))

    assert (len(plan.launch), plan.unschedulable) == (nodes, ())


def test_nothing_is_launched_for_the_preference_of_a_pod_that_fits_a_ready_node():
    assert plan_of(node_pool(), node("old"), web(3, spread("web", whenUnsatisfiable="ScheduleAnyway"))).launch == ()


def test_a_pool_with_a_soft_taint_is_the_last_resort():
    soft = node_pool("soft", weight=9, template={"taints": [{"key": "x", "effect": "PreferNoSchedule"}]})

    assert [each.pool for each in plan_of(soft, node_pool(), pod("a")).launch] == ["default"]
    assert [each.pool for each in plan_of(soft, pod("a")).launch] == ["soft"]


def test_min_values_keeps_nodes_small_enough_for_that_many_families():
    pool = node_pool(requirements=[needs(FAMILY, "In", "c7i", "m7i", "r7i") | {"minValues": 3}])

    plan = plan_of(pool, deployment("web", 4, "1", "20Gi"), pod("huge", "1", "100Gi"))

    assert {len({each.instance_type[0] for each in launch.offerings}) for launch in plan.launch} == {3}
    assert [(each.pod.name, each.code) for each in plan.unschedulable] == [("huge", "MinValues")]


def test_a_bound_volume_ties_its_pod_to_its_zone():
    claim = volume_claim("data", volume="pv")

    plan = plan_of(node_pool(), claim, volume("pv", claim, C), web(1, volumes=mounting("data")))

    assert zones_of(plan) == {C: 1}


def test_a_stateful_sets_volumes_follow_their_class_and_count_against_new_nodes():
    database = deployment("web", 30, "1m", "1Mi") | {"kind": "StatefulSet"}
    database["spec"]["volumeClaimTemplates"] = [volume_claim("data", "fast")]

    plan = plan_of(node_pool(requirements=[needs(FAMILY, "In", "c5n")]), storage_class("fast", B), database)

    assert zones_of(plan) == {B: 30}
    assert len(plan.launch) == 2


@pytest.mark.parametrize(
    ("documents", "text"),
    [
        ([], "does not exist"),
        ([volume_claim("data", volume="gone")], "is bound to gone"),
        ([volume_claim("data", "slow"), storage_class("slow", mode="Immediate")], "would not make its volume"),
        (
            [
                volume_claim("data", "fast", mode="ReadWriteOncePod"),
                running("holder", "x", "a", volumes=mounting("data")),
            ],
            "default/holder has it",
        ),
    ],
)
def test_no_node_is_launched_for_a_volume_that_cannot_be_had(documents, text):
    plan = plan_of(node_pool(), web(1, volumes=mounting("data")), *documents)

    assert (plan.launch, plan.unschedulable[0].code) == ((), "VolumeNotReady")
    assert text in plan.unschedulable[0].reasons_by_pool["default"]


@pytest.mark.parametrize(
    ("addresses", "nodes"), [(("10.0.0.1", "10.0.0.2"), 1), (("10.0.0.1", "10.0.0.1"), 2), (("10.0.0.1", ""), 2)]
)
def test_a_host_port_clashes_only_on_the_same_address(addresses, nodes):
    pods = [
        pod(f"p{n}", containers=[container(ports=[{"hostPort": 80, "hostIP": each}])])
        for n, each in enumerate(addresses)
    ]

    assert len(plan_of(node_pool(), *pods).launch) == nodes


def test_a_preempting_pod_keeps_its_room():
    assert (
        plan_of(node_pool(), node("old"), pod("vip", "3", status={"nominatedNodeName": "old"}), pod("a", "2")).place
        == ()
    )


@pytest.mark.parametrize(
    ("spec", "warned"),
    [({}, True), ({"priorityClassName": "high"}, False), ({"tolerations": [{"operator": "Exists"}]}, False)],
)
def test_a_daemon_set_that_could_lose_its_room_gets_a_warning(spec, warned):
    warnings = plan_of(node_pool(), pod("a"), daemon_set("agent", **spec)).warnings

    assert ["default/agent could lose its room" in each for each in warnings] == [True] * warned


def stateful_set(replicas, bound_in, **spec):
    """`bound_in` gives the zone of each replica whose volume exists."""
    workload = deployment("web", replicas, **spec) | {"kind": "StatefulSet"}
    workload["spec"]["volumeClaimTemplates"] = [volume_claim("data", "fast")]
    made = {n: volume_claim(f"data-web-{n}", "fast", f"pv-{n}") for n in bound_in}
    return [workload, storage_class("fast"), *made.values(), *(volume(f"pv-{n}", made[n], bound_in[n]) for n in made)]


@pytest.mark.parametrize(
    ("replicas", "bound_in", "spec", "expected"),
    [
        (9, dict(enumerate(ZONES * 3)), {"topologySpreadConstraints": [spread("web")]}, {A: 3, B: 3, C: 3}),
        (6, dict(enumerate(sorted(ZONES * 2))), {"topologySpreadConstraints": [spread("web")]}, {A: 2, B: 2, C: 2}),
        (4, {2: A, 3: A}, {"topologySpreadConstraints": [spread("web")]}, {A: 2, B: 1, C: 1}),
        (3, {2: A}, {"affinity": required("podAntiAffinity", pod_term("web", ZONE))}, {A: 1, B: 1, C: 1}),
    ],
)
def test_replicas_that_their_volumes_tie_to_a_zone_are_planned_first_and_the_rest_around_them(
    replicas, bound_in, spec, expected
):
    assert zones_of(plan_of(node_pool(), *stateful_set(replicas, bound_in, **spec))) == expected


SPLINTERING = replace(
    small_catalog(), on_demand={"c7i.large": 0.01, "c7i.xlarge": 0.2, "c7i.2xlarge": 0.4, "c7i.4xlarge": 0.8}
)


def test_a_binding_limit_is_not_spent_on_half_empty_nodes():
    assert plan_of(node_pool(limits={"cpu": 16}), web(12, cpu="1"), catalog=SPLINTERING).unschedulable == ()


def test_a_limit_cuts_a_spread_short_evenly_and_is_given_as_the_reason():
    pool = node_pool(requirements=[needs("node.kubernetes.io/instance-type", "In", "c7i.large")], limits={"cpu": 12})

    plan = plan_of(
        pool,
        *(full(zone, zone) | {"metadata": {"name": zone, "labels": {ZONE: zone}}} for zone in ZONES),
        web(12, spread("web"), cpu="1"),
    )

    assert zones_of(plan) == {A: 2, B: 2, C: 2}
    assert {each.code for each in plan.unschedulable} == {"LimitReached"}


def test_pods_that_share_a_claim_are_planned_as_its_volume_allows():
    def plan(mode):
        return plan_of(
            node_pool(), volume_claim("data", "fast", mode=mode), web(3, spread("web"), volumes=mounting("data"))
        )

    assert zones_of(plan("ReadWriteOnce")) == {A: 3}
    assert [each.code for each in plan("ReadWriteOncePod").unschedulable] == ["VolumeNotReady"] * 2


def test_a_runtime_class_in_the_input_adds_its_overhead_and_selector():
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "kata"}, "handler": "kata"}
    runtime |= {"overhead": {"podFixed": {"cpu": 2}}, "scheduling": {"nodeSelector": {ZONE: C}}}

    plan = plan_of(node_pool(), runtime, web(1, runtimeClassName="kata"))

    assert (types_in(plan), zones_of(plan)) == (["c7i.xlarge"], {C: 1})


@pytest.mark.parametrize(
    ("documents", "text"),
    [
        ([node_pool(), web(4, spread("web", minDomains=4))], "has 3 domains, and minDomains is 4"),
        ([node_pool(requirements=[needs(ZONE, "In", A)]), full("c", C), web(2, spread("web"))], "counts us-east-1c"),
        ([node_pool(), web(1, affinity=required("podAffinity", pod_term("absent")))], "no pod matches"),
        (
            [node_pool(), web(1), daemon_set("a", "10"), daemon_set("b", "10")],
            "beside the DaemonSets default/a, default/b",
        ),
    ],
)
def test_a_reason_names_its_cause(documents, text):
    assert text in plan_of(*documents).unschedulable[0].reasons_by_pool["default"]


@pytest.mark.parametrize("requests", [{"cpu": "500"}, {"memory": "4Ei"}])
def test_a_daemon_set_that_no_pool_could_hold_gets_no_room_and_a_warning(requests):
    plan = plan_of(node_pool(), web(1), daemon_set("typo", **requests))

    assert types_in(plan) == ["c7i.large"]
    assert [warning.partition(" than")[0] for warning in plan.warnings] == [
        "DaemonSet default/typo asks for more CPU or memory"
    ]


def test_a_daemon_set_that_one_pool_can_hold_keeps_pods_from_the_pool_that_cannot():
    small = node_pool("small", [needs("node.kubernetes.io/instance-type", "In", "c7i.large")], weight=10)

    plan = plan_of(small, node_pool(), web(1), daemon_set("agent", "3", priorityClassName="system-node-critical"))

    assert ([each.pool for each in plan.launch], plan.warnings) == (["default"], ())


def test_a_large_daemon_set_for_nodes_of_no_pool_gets_no_warning():
    elsewhere = daemon_set("db", "500", nodeSelector={"role": "db"}, priorityClassName="system-node-critical")

    assert plan_of(node_pool(), web(1), elsewhere).warnings == ()
