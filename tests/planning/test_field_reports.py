"""Situations that Karpenter's users have reported, each with the right outcome."""

import pytest
from msgspec.structs import replace

from joiner.model.ec2.catalog import Catalog
from joiner.model.records.state import State
from joiner.planning import planner
from joiner.planning.nodeclaim import transitions
from joiner_cli import offline
from joiner_sandbox.kubelet.volumes import csi_node, volume
from tests.documents import (
    FAMILY,
    NOW,
    ZONE,
    ZONES,
    affinity_for,
    all_types,
    container,
    daemon_set,
    deployment,
    mounting,
    needs,
    node,
    node_class,
    node_pool,
    plan_of,
    pod,
    pod_term,
    read,
    required,
    snapshot_of,
    spread,
    storage_class,
    types_in,
    volume_claim,
)
from tests.planning.test_constraints import running, zones_of

CPU = "karpenter.k8s.aws/instance-cpu"
CLOSED = {"unschedulable": True}


def test_each_type_reserves_room_only_for_its_own_variant_of_a_daemon_set():
    variants = [
        daemon_set("small", "400m", affinity=affinity_for([needs(CPU, "Lt", "5")])),
        daemon_set("large", "3", affinity=affinity_for([needs(CPU, "Gt", "4")])),
    ]

    assert types_in(plan_of(node_pool(), *variants, pod("a", "3500m"))) == ["c7i.xlarge"]
    assert types_in(plan_of(node_pool(), *variants, pod("a", "4900m"))) == ["c7i.2xlarge"]
    assert types_in(plan_of(node_pool(), *variants, pod("a", "5"))) == ["c7i.4xlarge"]


@pytest.mark.parametrize("step", [1, -1])
def test_a_daemon_set_counts_whichever_of_its_terms_matches(step):
    terms = [[needs("other", "Exists")], [needs("karpenter.k8s.aws/instance-gpu-manufacturer", "In", "nvidia")]][::step]

    plan = plan_of(
        node_pool(requirements=[needs(FAMILY, "In", "g5")]),
        daemon_set("gpu", "2", affinity=affinity_for(*terms)),
        pod("a", "3"),
    )

    assert types_in(plan) == ["g5.12xlarge"]


def test_a_daemon_set_that_selects_a_late_label_counts_as_overhead():
    late = daemon_set("late", "2", nodeSelector={"karpenter.sh/registered": "true"})

    assert types_in(plan_of(node_pool(), late, daemon_set("others", "125m"), pod("a", "1"))) == ["c7i.xlarge"]


def test_a_host_port_taken_by_a_daemon_set_launches_nothing_and_is_named():
    listening = [container(ports=[{"containerPort": 8080, "hostPort": 8080}])]

    plan = plan_of(node_pool(), daemon_set("agent", containers=listening), pod("a", containers=listening))

    assert (plan.launch, plan.unschedulable[0].code) == ((), "HostPortConflict")
    assert "8080/TCP" in plan.unschedulable[0].reason


@pytest.mark.parametrize(("step", "expected"), [(1, "c7i.2xlarge"), (-1, "c7i.xlarge")])
def test_a_native_sidecar_runs_beside_the_init_containers_after_it(step, expected):
    init = [container("1", name="sidecar", restartPolicy="Always"), container("3", name="init")][::step]

    assert types_in(plan_of(node_pool(), pod("a", "2", initContainers=init))) == [expected]


def test_a_spread_is_not_polluted_by_an_unrelated_pool():
    taint = {"key": "a", "effect": "NoSchedule"}
    own = node_pool("a", [needs("spread", "In", "1")], template={"taints": [taint]})
    other = node_pool("b", [needs("spread", "In", *map(str, range(2, 11)))])
    rule = spread("web", "spread", nodeAffinityPolicy="Honor", nodeTaintsPolicy="Honor")
    workload = deployment(
        "web", 8, nodeSelector={"karpenter.sh/nodepool": "a"}, tolerations=[taint], topologySpreadConstraints=[rule]
    )

    plan = plan_of(own, other, node("b1", pool="b", labels={"spread": "2"}), workload)

    assert ({each.pool for each in plan.launch}, plan.unschedulable) == ({"a"}, ())


def test_zones_that_no_pool_allows_are_no_domains():
    zones = (*ZONES, "us-east-1d")
    manifests = read(
        node_pool(requirements=[needs(ZONE, "In", *zones[1:3])]),
        deployment("web", 4, topologySpreadConstraints=[spread("web")]),
    )
    catalog = Catalog({"c7i.large": replace(all_types()["c7i.large"], zones=zones)})

    assert zones_of(planner.plan(offline.snapshot(manifests, catalog, zones, NOW))) == {zones[1]: 2, zones[2]: 2}


@pytest.mark.parametrize("is_bound", [True, False])
def test_any_of_a_volumes_topology_terms_will_do(is_bound):
    claim = volume_claim("data", "fast", "pv" * is_bound)
    source = volume("pv", claim, *ZONES) if is_bound else storage_class("fast", *ZONES)

    plan = plan_of(
        node_pool(requirements=[needs(ZONE, "In", ZONES[1])]),
        claim,
        source,
        deployment("web", 1, volumes=mounting("data")),
    )

    assert zones_of(plan) == {ZONES[1]: 1}


def test_the_attach_limit_brings_another_node_though_cpu_is_free():
    nodes = [each for name in "abc" for each in (node(name), csi_node(name, 5))]
    database = deployment("db", 22, "10m", "10Mi") | {"kind": "StatefulSet"}
    database["spec"]["volumeClaimTemplates"] = [volume_claim("data", "fast")]

    plan = plan_of(node_pool(), *nodes, storage_class("fast"), database)

    assert [len(each.pods) for each in plan.place] == [5, 5, 5]
    assert (len(plan.launch), max(len(each.pods) for each in plan.launch)) == (2, 5)


def test_a_limit_on_nodes_is_not_overshot_in_one_batch():
    apart = required("podAntiAffinity", pod_term("web"))
    old = [each for name in "ab" for each in (node(name), running(f"on-{name}", "web", name, affinity=apart))]
    new = [pod(f"new-{n}", metadata={"labels": {"app": "web"}}, affinity=apart) for n in range(3)]

    plan = plan_of(node_pool(limits={"nodes": 3}), *old, *new)

    assert (len(plan.launch), [each.code for each in plan.unschedulable]) == (1, ["LimitReached"] * 2)


def test_machines_that_never_register_count_at_full_size():
    launched = ()
    for replicas in range(1, 12):
        snapshot = replace(
            snapshot_of(node_pool(limits={"cpu": 10}), deployment("web", replicas, "1500m")),
            state=State(claims=launched),
        )
        launched += tuple(
            transitions.planned(snapshot, each, f"claim-{replicas}-{n}", "", NOW)
            for n, each in enumerate(planner.plan(snapshot).launch)
        )

    assert sum(claim.limit_usage["cpu"] for claim in launched) == 10_000


def test_a_type_that_proved_smaller_than_predicted_is_passed_over():
    documents = [
        node_pool(requirements=[needs(FAMILY, "In", "c5n")]),
        node_class(kubelet={"maxPods": 110}),
        pod("a", "1", "9037933121"),
    ]
    held_back = (255 + 11 * 58 + 100) * 1024
    seen = node("seen", "c5n.xlarge", spec=CLOSED, status={"capacity": {"memory": f"{8739468 + held_back}Ki"}})

    assert types_in(plan_of(*documents, catalog=Catalog(all_types()))) == ["c5n.xlarge"]
    assert types_in(plan_of(*documents, seen, catalog=Catalog(all_types()))) == ["c5n.2xlarge"]


def test_a_type_that_proved_larger_than_predicted_is_filled():
    documents = [
        node_pool(requirements=[needs(FAMILY, "In", "i4i"), needs(CPU, "In", "128")]),
        deployment("big", 4, "31", "240954Mi"),
    ]
    held_back = 255 + 11 * 737 + 100
    seen = node("seen", "i4i.32xlarge", spec=CLOSED, status={"capacity": {"memory": f"{1007423 + held_back}Mi"}})

    assert len(plan_of(*documents, catalog=Catalog(all_types())).launch) == 2
    assert len(plan_of(*documents, seen, catalog=Catalog(all_types())).launch) == 1
