"""GPUs, huge pages and EFA, as EC2 describes them, as real nodes report them and as NodeOverlays declare them."""

import pytest
from msgspec.structs import replace

from joiner.model.ec2.catalog import Catalog
from joiner.model.k8s.quantities import GIB
from joiner.model.records.state import State
from joiner.planning import planner
from tests import documents as d

GPU, MIG = "nvidia.com/gpu", "nvidia.com/mig-1g.5gb"
EVERY_TYPE = Catalog(d.all_types())


def pool_of(*types, name="default"):
    return d.node_pool(name, [d.needs(d.FAMILY, "Exists"), d.needs("node.kubernetes.io/instance-type", "In", *types)])


def node_with(instance_type, resources, name="old", **fields):
    status = {"capacity": {"cpu": "4", "memory": "15Gi", "pods": "50"} | resources}
    return d.node(name, instance_type, status=status, spec={"unschedulable": True}, **fields)


def capacity(instance_type, *documents):
    snapshot = d.snapshot_of(*documents, catalog=EVERY_TYPE)
    return snapshot.node_templates["default"].capacity(d.all_types()[instance_type])


def overlay(**resources):
    header = {"apiVersion": "karpenter.sh/v1alpha1", "kind": "NodeOverlay", "metadata": {"name": "declared"}}
    return header | {"spec": {"requirements": [], "capacity": resources}}


def test_time_slices_are_learned_from_the_pools_nodes_and_no_other_pool_gets_them():
    pools = pool_of("g5.xlarge"), pool_of("g5.xlarge", name="whole")
    pods = [
        d.deployment(name, 8, "100m", "1Mi", {GPU: 1}, nodeSelector={"karpenter.sh/nodepool": name})
        for name in ("default", "whole")
    ]

    plan = d.plan_of(*pools, node_with("g5.xlarge", {GPU: 4}), *pods)

    assert sorted(node.pool for node in plan.launch) == ["default"] * 2 + ["whole"] * 8


@pytest.mark.parametrize(("instance_type", "gpus"), [("g5.2xlarge", 4), ("g5.12xlarge", 16), ("g6.xlarge", 1)])
def test_other_types_with_the_same_gpu_are_taken_to_be_sliced_alike(instance_type, gpus):
    assert capacity(instance_type, pool_of("g5.xlarge"), node_with("g5.xlarge", {GPU: 4}))[GPU] == gpus


def test_mig_partitions_take_the_place_of_whole_gpus():
    resources = capacity("p4d.24xlarge", pool_of("p4d.24xlarge"), node_with("p4d.24xlarge", {GPU: 0, MIG: 56}))

    assert (resources[MIG], GPU in resources) == (56, False)


@pytest.mark.parametrize(
    ("nodes", "gpus"),
    [
        ([node_with("g5.xlarge", {})], 1),
        ([node_with("g5.xlarge", {GPU: 4}, created="2027-01-15T07:59:00Z")], 1),
        ([node_with("g5.xlarge", {GPU: 4}, metadata={"annotations": {"joiner.dev/fingerprint": "1 labels=0"}})], 1),
        ([node_with("g5.xlarge", {GPU: 4}), node_with("g5.xlarge", {GPU: 2}, "other")], 2),
    ],
    ids=["no device plugin yet", "still joining", "built from other manifests", "nodes differ"],
)
def test_only_what_the_next_node_will_surely_have_is_learned(nodes, gpus):
    assert capacity("g5.xlarge", pool_of("g5.xlarge"), *nodes)[GPU] == gpus


def test_a_pool_without_nodes_remembers_its_partitions_and_may_still_launch_for_whole_gpus():
    pods = d.pod("part", extended={MIG: 1}), d.pod("whole", extended={GPU: 1})
    snapshot = d.snapshot_of(pool_of("p4d.24xlarge"), node_with("p4d.24xlarge", {MIG: 56}), *pods, catalog=EVERY_TYPE)
    emptied = replace(snapshot, nodes=(), state=State(seen_resources=tuple(snapshot.resources_to_remember())))

    assert [entry.pod.name for entry in planner.plan(snapshot).unschedulable] == ["whole"]
    assert planner.plan(emptied).unschedulable == ()
    assert emptied.resources_to_remember() == snapshot.resources_to_remember()


def test_nodes_that_are_as_ec2_describes_them_leave_nothing_to_remember():
    assert d.snapshot_of(pool_of("g5.xlarge"), node_with("g5.xlarge", {GPU: 1})).resources_to_remember() == []


def test_a_declared_count_wins_over_a_learned_one():
    assert (
        capacity("g5.xlarge", pool_of("g5.xlarge"), node_with("g5.xlarge", {GPU: 4}), overlay(**{GPU: "8"}))[GPU] == 8
    )


def test_a_fraction_of_a_gpu_is_one_gpu_to_a_pod():
    assert d.types_in(d.plan_of(pool_of("g6f.xlarge"), d.pod("a", extended={GPU: 1}), catalog=EVERY_TYPE)) == [
        "g6f.xlarge"
    ]


@pytest.mark.parametrize(
    "source", [overlay(**{"hugepages-2Mi": "8Gi"}), node_with("m7i.4xlarge", {"hugepages-2Mi": "8Gi"})]
)
def test_huge_pages_come_out_of_memory(source):
    pod = d.pod("db", "1", "10Gi", {"hugepages-2Mi": "8Gi"})
    pool = pool_of("m7i.xlarge", "m7i.2xlarge", "m7i.4xlarge")

    assert capacity("m7i.xlarge", pool, source)["hugepages-2Mi"] == 8 * GIB
    assert d.types_in(planner.plan_launches(d.snapshot_of(pool, source, pod))) == ["m7i.2xlarge"]


def test_efa_goes_on_the_cards_that_take_one_and_bandwidth_is_capped_at_the_instances():
    types = d.all_types()

    assert types["p6-b300.48xlarge"].efa_cards == list(range(1, 17))
    assert types["p4d.24xlarge"].efa_cards == [0, 1, 2, 3]
    assert types["g6e.48xlarge"].attributes["network-bandwidth"] == "400000"
    assert types["p4d.24xlarge"].attributes["network-bandwidth"] == "400000"


def test_a_class_rules_out_the_types_that_cannot_have_what_it_asks():
    tracking = d.node_class(connectionTracking={"tcpEstablishedTimeout": 600})
    template = d.snapshot_of(d.node_pool()).node_templates["default"]
    graviton = d.all_types()["c6g.large"]

    assert d.types_in(d.plan_of(pool_of("t2.large", "c6i.xlarge"), tracking, d.pod("a"), catalog=EVERY_TYPE)) == [
        "c6i.xlarge"
    ]
    assert (template.can_boot(graviton), template.can_boot(replace(graviton, name="a1.large"))) == (True, False)


@pytest.mark.parametrize(
    ("documents", "reason"),
    [
        ([d.pod("a", "1", "900Gi")], "has a type with room for 900Gi memory"),
        ([d.pod("a", extended={"hugepages-1Gi": "1Gi"})], "has a type with room for 1Gi hugepages-1Gi"),
        (
            [d.node_class(kubelet={"maxPods": 1}), d.daemon_set("logs"), d.pod("a")],
            "maxPods of 1 leaves no pod slot beside the DaemonSets default/logs",
        ),
        ([d.daemon_set("a", "9"), d.daemon_set("b", "9"), d.pod("a")], "which request more cpu than it has"),
    ],
)
def test_a_reason_names_only_the_resource_that_is_short(documents, reason):
    (entry,) = d.plan_of(d.node_pool(), *documents).unschedulable

    assert (entry.code, entry.reason[-len(reason) :]) == ("TooLarge", reason)


def test_a_node_that_has_lost_a_gpu_says_nothing_of_its_type():
    assert capacity("g5.12xlarge", pool_of("g5.12xlarge"), node_with("g5.12xlarge", {GPU: 3}))[GPU] == 4


def test_a_type_whose_memory_the_class_would_reserve_whole_is_not_launched():
    node_class = d.node_class(kubelet={"kubeReserved": {"memory": "10Gi"}})

    plan = d.plan_of(pool_of("m5.large", "m5.xlarge"), node_class, d.pod("a", "100m", "0"), catalog=EVERY_TYPE)

    assert d.types_in(plan) == ["m5.xlarge"]
