"""The policies as the planner sees them. tests/loop has each on the real control plane."""

from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joiner.manifests import reader
from joiner.manifests.findings import InvalidInputError
from joiner.model.config.policies import Window
from tests.documents import (
    CAPACITY_TYPE,
    EXAMPLES,
    FAMILY,
    ZONE,
    all_types,
    cluster,
    consolidating,
    daemon_set,
    deployment,
    needs,
    node,
    node_pool,
    plan_of,
    pod,
    pod_spec,
    pod_term,
    read,
    required,
    snapshot_of,
    spread,
    types_in,
)

BOTH = [needs(CAPACITY_TYPE, "In", "spot", "on-demand")]
APART = {"affinity": required("podAntiAffinity", pod_term("web"))}


def overlay(name, *requirements, **spec):
    body = {"requirements": list(requirements), **spec}
    return {"apiVersion": "karpenter.sh/v1alpha1", "kind": "NodeOverlay", "metadata": {"name": name}, "spec": body}


def buffer(**spec):
    header = {"apiVersion": "autoscaling.x-k8s.io/v1beta1", "kind": "CapacityBuffer", "metadata": {"name": "spare"}}
    return header | {"spec": spec}


def vcpus(plan, capacity_type):
    offerings = (each.offerings[0] for each in plan.launch)
    return sum(all_types()[o.instance_type].vcpu for o in offerings if o.capacity_type == capacity_type)


@pytest.mark.parametrize("path", sorted(EXAMPLES.iterdir()), ids=lambda path: path.stem)
def test_each_example_is_valid_beside_the_example_pools(path):
    manifests = reader.read([str(path), str(EXAMPLES.parents[1] / "clusters/example/pools.yaml")], all_types())

    assert list(manifests.findings) == []


@pytest.mark.parametrize(
    ("moment", "is_open", "change"),
    [
        ("2027-03-26T19:59:59+01:00", False, "2027-03-26T20:00:00+01:00"),
        ("2027-03-26T20:00:00+01:00", True, "2027-03-29T07:00:00+02:00"),  # over a weekend on which clocks change
        ("2027-03-29T06:59:59+02:00", True, "2027-03-29T07:00:00+02:00"),
        ("2027-03-29T07:00:00+02:00", False, "2027-03-29T20:00:00+02:00"),
    ],
)
def test_a_window_keeps_to_local_time(moment, is_open, change):
    window, now = Window("0 20 * * mon-fri", "0 7 * * mon-fri", "Europe/Berlin"), datetime.fromisoformat(moment)

    assert window.is_open(now.timestamp()) == is_open
    assert window.next_change(now.timestamp()) == datetime.fromisoformat(change).timestamp()


def test_one_pools_sleep_moves_its_pods_to_a_pool_that_is_awake():
    sleep = cluster(sleep=[{"from": "0 0 * * *", "until": "0 12 * * *", "pools": ["default"]}])

    plan = plan_of(sleep, node_pool(weight=9), node_pool("night"), node("a"), pod("web", nodeName="a"))

    assert ([each.reason for each in plan.remove], plan.commands[0].plan.launch[0].pool) == (["Asleep"], "night")


@given(st.integers(0, 100), st.integers(0, 40), st.lists(st.tuples(st.integers(1, 12), st.integers(1, 6)), max_size=3))
def test_no_plan_exceeds_the_spot_share_whichever_types_ec2_picks_and_no_pod_waits_for_it(percent, floor, workloads):
    settings = cluster(pools={"default": {"spotPercent": percent, "onDemandFloor": floor}})
    pods = [deployment(f"app{index}", count, f"{600 * size}m") for index, (count, size) in enumerate(workloads)]

    plan, types = plan_of(settings, node_pool(requirements=BOTH), *pods), all_types()

    sizes = [(n.offerings[0].capacity_type, [types[o.instance_type].vcpu for o in n.offerings]) for n in plan.launch]
    spot = sum(max(own) for capacity_type, own in sizes if capacity_type == "spot")
    rest = sum(min(own) for capacity_type, own in sizes if capacity_type != "spot")
    assert plan.unschedulable == ()
    assert spot <= (spot + rest) * percent / 100
    assert rest >= floor or not spot


def test_a_large_plan_comes_close_to_its_spot_share_and_a_pod_that_insists_on_spot_gets_it():
    settings, pool = cluster(pools={"default": {"spotPercent": 70}}), node_pool(requirements=BOTH)

    plan = plan_of(settings, pool, deployment("web", 200, "1", "2Gi"))
    insisting = plan_of(settings, pool, pod("job", nodeSelector={CAPACITY_TYPE: "spot"}))

    assert 0.65 < vcpus(plan, "spot") / (vcpus(plan, "spot") + vcpus(plan, "on-demand")) <= 0.7
    assert vcpus(insisting, "spot") == 2


def test_consolidation_keeps_the_on_demand_floor():
    nodes = [node("a", "c7i.large", labels={CAPACITY_TYPE: "on-demand"}), node("b", labels={CAPACITY_TYPE: "spot"})]
    objects = [consolidating(requirements=BOTH), *nodes, pod("x", nodeName="a"), pod("y", "3", "9Gi", nodeName="b")]

    free, floored = plan_of(*objects), plan_of(cluster(pools={"default": {"onDemandFloor": 2}}), *objects)

    assert ([each.node for each in free.remove], floored.remove) == (["a"], ())
    assert floored.blocked[0].code == "SpotShare"


@pytest.mark.parametrize(
    ("commitment", "expected"),
    [
        ({"instanceType": "r7i.large", "count": 2}, 2),
        ({"instanceType": "r7i.large", "count": 2, "zone": "us-east-1b"}, 2),
        ({"family": "r7i", "cpu": 6}, 3),
        ({"family": "r7i", "discountPercent": 50, "hourlyCost": 0.07}, 1),  # r7i.large is $0.126/h
        ({"family": "r7i", "discountPercent": 50}, 4),
        ({"family": "r7i", "discountPercent": 10}, 0),  # at which c7i is still cheaper
        ({"instanceType": "r7i.large", "count": 2, "expires": "2027-01-15"}, 0),
    ],
)
def test_a_commitment_is_used_up_to_its_amount(commitment, expected):
    plan = plan_of(cluster(commitments=[commitment]), node_pool(), deployment("web", 4, "1", **APART))

    assert types_in(plan) == ["c7i.large"] * (4 - expected) + ["r7i.large"] * expected
    for own in ([(o.instance_type, o.zone) for o in each.offerings] for each in plan.launch):
        assert len(set(own)) == len(own)


@pytest.mark.parametrize(("count", "removed"), [(1, 1), (2, 0)])
def test_consolidation_gives_up_only_the_nodes_that_no_commitment_covers(count, removed):
    pods = [pod(name, "1", metadata={"labels": {"app": "web"}}, nodeName=name, **APART) for name in "ab"]
    settings = cluster(commitments=[{"instanceType": "m7i.xlarge", "count": count}])

    plan = plan_of(settings, consolidating(), node("a"), node("b"), *pods)

    launched = [each.offerings[0].instance_type for command in plan.commands for each in command.plan.launch]
    assert (len(plan.remove), launched) == (removed, ["c7i.large"] * removed)


@pytest.mark.parametrize(
    ("overlays", "expected"),
    [
        ([overlay("a", needs(FAMILY, "In", "c7i"), priceAdjustment="+50%")], "m7i.large"),
        ([overlay("a", needs(FAMILY, "In", "r7i"), priceAdjustment="-0.1")], "r7i.large"),
        (
            [overlay("a", needs(FAMILY, "In", "r7i"), price="0", weight=2), overlay("b", priceAdjustment="+1")],
            "r7i.large",
        ),
        ([overlay("a", needs(FAMILY, "In", "r7i"), price="0"), overlay("b", priceAdjustment="+1")], "c7i.large"),
        (
            [overlay("a", needs("karpenter.sh/nodepool", "In", "other"), needs(FAMILY, "In", "r7i"), price="0")],
            "c7i.large",
        ),
    ],
)
def test_overlays_steer_launches_and_consolidation_and_the_heaviest_prevails(overlays, expected):
    running = plan_of(*overlays, consolidating(), node("a", "c7i.large"), pod("web", nodeName="a"))

    assert types_in(plan_of(*overlays, node_pool(), pod("web"))) == [expected]
    assert [types_in(command.plan) for command in running.commands] == [[expected]] * (expected != "c7i.large")


def test_an_overlay_adds_an_extended_resource():
    fuse = overlay("fuse", needs(FAMILY, "In", "m7i"), capacity={"example.com/fuse": 2})

    plan = plan_of(fuse, node_pool(), deployment("web", 3, "100m", extended={"example.com/fuse": 1}))

    assert types_in(plan) == ["m7i.large"] * 2


@pytest.mark.parametrize(
    ("spec", "count"),
    [
        ({"scalableRef": {"kind": "Deployment", "name": "web"}, "percentage": 25}, 3),
        ({"scalableRef": {"kind": "Deployment", "name": "web"}, "percentage": 25, "replicas": 5}, 5),
        ({"podTemplateRef": {"name": "big"}, "replicas": 5, "limits": {"cpu": 7}}, 3),
        ({"podTemplateRef": {"name": "big"}, "limits": {"cpu": 9}}, 4),
        ({"podTemplateRef": {"name": "absent"}, "replicas": 5}, 0),
    ],
)
def test_a_capacity_buffer_counts_as_karpenters_does(spec, count):
    template = {
        "apiVersion": "v1",
        "kind": "PodTemplate",
        "metadata": {"name": "big"},
        "template": {"spec": pod_spec("2")},
    }

    assert len(snapshot_of(node_pool(), buffer(**spec), template, deployment("web", 10)).placeholders) == count


def test_a_buffer_keeps_its_workloads_rules_without_counting_in_them():
    web = deployment("web", 2, topologySpreadConstraints=[spread("web")], **APART)

    plan = plan_of(node_pool(), web, buffer(scalableRef={"kind": "Deployment", "name": "web"}, replicas=3))

    zones = {kind: {n.offerings[0].zone for n in plan.launch if n.pods[0].is_placeholder == kind} for kind in (0, 1)}
    assert ([len(each.pods) for each in plan.launch], len(zones[0]), len(zones[1])) == ([1] * 5, 2, 3)


def test_headroom_comes_last_at_a_limit_keeps_the_smallest_node_and_moves_with_a_roll():
    settings = cluster(pools={"default": {"headroom": [{"requests": {"cpu": "1500m"}}]}})

    limited = plan_of(settings, node_pool(limits={"cpu": 2}), pod("web", "1"))
    idle = plan_of(settings, node_pool(), node("a", "m7i.4xlarge"), node("b", "c7i.large"))
    expired = plan_of(settings, node_pool(template={"expireAfter": "1m"}), node("a"))

    assert [each.pod.name for each in limited.unschedulable] == ["headroom:default-0"]
    assert ([each.node for each in idle.remove], idle.blocked[0].code) == (["a"], "Headroom")
    assert (expired.remove[0].reason, types_in(expired.commands[0].plan)) == ("Expired", ["c7i.large"])


def test_a_pod_that_surges_is_replaced_outside_the_zone_that_it_keeps_its_like_from():
    metadata = {"labels": {"app": "web"}, "annotations": {"joiner.dev/surge": "true"}}
    web = pod("web", metadata=metadata, nodeName="a", affinity=required("podAntiAffinity", pod_term("web", ZONE)))

    plan = plan_of(
        cluster(surge={"namespaces": ["default"]}), node_pool(template={"expireAfter": "1m"}), node("a"), web
    )

    assert "us-east-1a" not in {each.zone for each in plan.commands[0].plan.launch[0].offerings}


def test_no_pod_is_moved_onto_a_node_that_is_making_room():
    there = {"matchFields": [needs("metadata.name", "In", "a")]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [there]}}}
    waiting = pod(
        "agent-a", "1", metadata={"ownerReferences": [{"kind": "DaemonSet", "name": "agent"}]}, affinity=affinity
    )
    objects = [node("a"), node("b", "m7i.4xlarge"), pod("web", "3500m", nodeName="a"), pod("idle", "0", nodeName="b")]
    objects += [node("c", "m7i.4xlarge"), pod("small", "0", nodeName="c"), daemon_set("agent", "1"), waiting]

    plan = plan_of(cluster(rollout={"makeRoomForDaemonSets": True}), consolidating(), *objects)

    assert [(each.node, each.pods_to_evict[0].name) for each in plan.partial_drains] == [("a", "web")]
    assert [(each.node, [p.name for p in each.pods]) for each in plan.commands[1].plan.place] == [("b", ["small"])]


def test_a_static_pool_keeps_to_its_spot_share():
    plan = plan_of(cluster(pools={"default": {"spotPercent": 50}}), node_pool(requirements=BOTH, replicas=4))

    assert (vcpus(plan, "spot"), vcpus(plan, "on-demand")) == (4, 4)


def test_a_dollar_limit_does_not_cost_a_pool_its_floor():
    settings = cluster(pools={"default": {"onDemandFloor": 8, "limits": {"hourlyCost": 1}}})

    plan = plan_of(settings, node_pool(requirements=BOTH), deployment("web", 200, "1", "1Gi"))

    assert vcpus(plan, "on-demand") >= 8


@pytest.mark.parametrize(("cpu", "removed"), [("1", ["a"]), ("6", [])], ids=["would then fit", "would not"])
def test_idle_headroom_gives_way_to_a_pod_that_waits_at_a_limit(cpu, removed):
    settings = cluster(limits={"cpu": 4}, pools={"default": {"headroom": [{"requests": {"cpu": 3}}]}})
    waiting = pod("urgent", cpu, nodeSelector={"karpenter.sh/nodepool": "other"})

    plan = plan_of(settings, node_pool(), node_pool("other"), node("a"), waiting)

    assert [each.node for each in plan.remove] == removed


def test_pending_pods_neither_add_to_a_static_pool_nor_make_its_nodes_larger():
    plan = plan_of(node_pool(replicas=2), deployment("web", 9, "1"))

    assert (types_in(plan), len(plan.unschedulable)) == (["c7i.large"] * 2, 7)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (cluster(sleep=[{"from": "0 20 * * *"}]), "spec.sleep[0].until: is required"),
        (cluster(sleep=[{"from": "@daily", "until": "0 7 * * *", "pools": []}]), "spec.sleep[0].pools"),
        (cluster(sleep=[{"from": "@daily", "until": "0 0 * * *"}]), "from and until are the same"),
        (cluster(sleep=[{"from": "@daily", "until": "0 7 * * *", "pools": ["defualt"]}]), "did you mean default?"),
        (cluster(pools={"default": {"headroom": [{"requests": {"memory": "2"}}]}}), "add a unit"),
        (cluster(commitments=[{"family": "m7i", "count": 2}]), "give its amount as cpu"),
        (cluster(commitments=[{"family": "m7i"}]), "or else a discountPercent below 100"),
        (cluster(commitments=[{"family": "m7i", "cpu": 2, "expires": "soon"}]), "is not a date"),
        (cluster(region="us-east-1", zones={"leave": ["eu-west-1a"]}), "eu-west-1a is not in us-east-1"),
        (overlay("a", price="1", priceAdjustment="+1"), "cannot be used together"),
        (overlay("a", capacity={"cpu": 1}), "only extended resources"),
        (buffer(podTemplateRef={"name": "a"}), "set replicas or limits"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_faulty_policy_is_named(document, message):
    with pytest.raises(InvalidInputError) as refusal:
        read(document, node_pool())

    assert message in str(refusal.value)
