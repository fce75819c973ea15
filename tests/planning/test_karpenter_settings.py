"""Karpenter's controller settings, annotations and budget reasons, and nodes in a dump."""

from collections import Counter

import pytest
from msgspec.structs import replace

from joiner.model import allocatable
from joiner.model.k8s.quantities import GIB, MEMORY, MIB
from joiner.planning.disruption.candidates import candidates_of
from joiner.planning.disruption.repair import Repairs
from tests import documents as d

IN_LAST_ZONE = d.preferred("nodeAffinity", {"matchExpressions": [d.needs(d.ZONE, "In", d.ZONES[2])]})
NOT_READY = {"conditions": [{"type": "Ready", "status": "False"}]}


@pytest.mark.parametrize(("policy", "nodes"), [("Respect", 3), ("Ignore", 1)])
def test_preference_policy_says_whether_nodes_are_launched_for_preferences(policy, nodes):
    web = d.deployment("web", 3, affinity=d.preferred("podAntiAffinity", d.pod_term("web")))

    assert len(d.plan_of(d.cluster(preferencePolicy=policy), d.node_pool(), web).launch) == nodes


def test_ignoring_preferences_keeps_required_rules():
    web = d.deployment("web", 3, affinity=IN_LAST_ZONE, topologySpreadConstraints=[d.spread("web")])

    assert len(d.plan_of(d.cluster(preferencePolicy="Ignore"), d.node_pool(), web).launch) == 3


@pytest.mark.parametrize("replicas", [3, 30])
def test_a_preferred_zone_does_not_narrow_a_required_spread(replicas):
    web = d.deployment("web", replicas, affinity=IN_LAST_ZONE, topologySpreadConstraints=[d.spread("web")])

    plan = d.plan_of(d.node_pool(), web)

    pods_by_zone = Counter(node.offerings[0].zone for node in plan.launch for _ in node.pods)
    assert pods_by_zone == dict.fromkeys(d.ZONES, replicas // 3)


@pytest.mark.parametrize(("policy", "pods_by_node"), [("Strict", []), ("BestEffort", [4])])
def test_min_values_policy_says_whether_a_pod_that_cannot_meet_min_values_gets_a_node(policy, pods_by_node):
    pool = d.node_pool(requirements=[d.needs(d.FAMILY, "In", "c7i", "m7i", "r7i") | {"minValues": 3}])
    web = d.deployment("web", 4, "100m", nodeSelector={d.FAMILY: "m7i"})

    plan = d.plan_of(d.cluster(minValuesPolicy=policy), pool, web)

    assert [len(node.pods) for node in plan.launch] == pods_by_node


def test_best_effort_still_meets_min_values_where_it_can():
    pool = d.node_pool(requirements=[d.needs(d.FAMILY, "In", "c7i", "m7i", "r7i") | {"minValues": 3}])

    plan = d.plan_of(d.cluster(minValuesPolicy="BestEffort"), pool, d.deployment("web", 6, "100m", "12Gi"))

    assert {len({offering.instance_type[:3] for offering in node.offerings}) for node in plan.launch} == {3}


@pytest.mark.parametrize(("share", "mib"), [(0, 8192), (0.075, 7577), (0.25, 6144)])
def test_vm_memory_overhead_is_taken_from_a_types_memory(share, mib):
    template = d.snapshot_of(d.cluster(vmMemoryOverheadPercent=share), d.node_pool()).node_templates["default"]

    assert template.capacity(d.all_types()["m7i.large"])[MEMORY] == mib * MIB


def test_no_setting_and_no_default_volume_changes_a_fingerprint():
    bottlerocket = d.node_class(amiSelectorTerms=[{"alias": "bottlerocket@latest"}])
    settings = {
        "reservedENIs": 1,
        "podNetwork": "overlay",
        "preferencePolicy": "Ignore",
        "vmMemoryOverheadPercent": 0.1,
    }
    plain, tuned = (
        d.snapshot_of(d.cluster(**each), d.node_pool(), bottlerocket).node_templates["default"]
        for each in ({}, settings)
    )

    assert plain.fingerprint == tuned.fingerprint
    assert "blockDeviceMappings" not in plain.fingerprint
    assert [device.size // GIB for device in allocatable.block_devices(plain.node_class)] == [6, 20]


@pytest.mark.parametrize(
    ("annotations", "cost"),
    [
        ({}, 2),
        ({"karpenter.sh/disruption-cost": str(2**28)}, 4),
        ({"controller.kubernetes.io/pod-deletion-cost": str(2**28)}, 4),
        ({"controller.kubernetes.io/pod-deletion-cost": str(2**28), "karpenter.sh/disruption-cost": "0"}, 2),
    ],
)
def test_disruption_cost_takes_the_place_of_deletion_cost(annotations, cost):
    snapshot = d.snapshot_of(d.node_pool(), d.node("a"), d.deployment("web", 1, annotations=annotations, nodeName="a"))

    assert [candidate.disruption_cost for candidate in candidates_of(snapshot)] == [cost]


@pytest.mark.parametrize(
    ("budgets", "annotations", "repaired"),
    [
        ([{"nodes": "0"}], {}, 2),
        ([{"nodes": "0", "reasons": ["Unhealthy"]}], {}, 0),
        ([{"nodes": "1", "reasons": ["Unhealthy"]}], {}, 1),
        ([{"nodes": "0"}], {"karpenter.sh/do-not-repair": "true"}, 0),
        ([{"nodes": "0"}], {"karpenter.sh/do-not-repair": "false"}, 2),
    ],
)
def test_repair_keeps_to_budgets_that_name_unhealthy_and_to_do_not_repair(budgets, annotations, repaired):
    sick = [d.node(f"sick-{index}", status=NOT_READY, metadata={"annotations": annotations}) for index in range(2)]
    snapshot = d.snapshot_of(d.node_pool(disruption={"budgets": budgets}), *sick, *(d.node(f"n{n}") for n in range(8)))
    claims = tuple(replace(claim, unhealthy_since=d.NOW - 3600) for claim in snapshot.state.claims)

    repairs = Repairs(replace(snapshot, state=replace(snapshot.state, claims=claims)), {})

    assert len(list(repairs.due())) == repaired


def test_a_budget_for_unhealthy_nodes_limits_nothing_else():
    pool = d.node_pool(disruption={"budgets": [{"nodes": "0", "reasons": ["Unhealthy"]}]})

    assert [removal.reason for removal in d.plan_of(pool, d.node("idle")).remove] == ["Empty"]


@pytest.mark.parametrize(("phase", "removals"), [("Pending", 1), ("Running", 0)])
def test_a_budget_does_not_hold_a_pod_that_never_started(phase, removals):
    pod = d.pod("api", nodeName="big", metadata={"labels": {"app": "api"}}, status={"phase": phase})

    plan = d.plan_of(d.consolidating(), d.node("big", "m7i.4xlarge"), pod, d.pod_budget("api", minAvailable=1))

    assert len(plan.remove) == removals


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": {"karpenter.sh/registered": "true"}},
        {"spec": {"taints": [{"key": "example.com/cni", "effect": "NoSchedule"}]}},
        {"spec": {"taints": [{"key": "karpenter.sh/unregistered", "effect": "NoExecute"}]}},
        {"status": NOT_READY},
    ],
)
def test_a_node_in_a_dump_that_is_still_joining_takes_pods_and_stays(fields):
    pool = d.consolidating(template={"startupTaints": [{"key": "example.com/cni", "effect": "NoSchedule"}]})

    plan = d.plan_of(pool, d.node("fresh", created="2027-01-15T07:59:40Z", **fields), d.deployment("api", 2))

    assert (plan.launch, plan.commands) == ((), ())
    assert [blocked.code for blocked in plan.blocked] == ["Joining"]


def test_the_pods_of_a_deleted_node_in_a_dump_get_a_new_one():
    going = d.node("going", metadata={"deletionTimestamp": "2027-01-15T07:59:50Z"})

    plan = d.plan_of(d.node_pool(), going, d.pod("api", nodeName="going"))

    assert [[pod.name for pod in node.pods] for node in plan.launch] == [["api"]]
