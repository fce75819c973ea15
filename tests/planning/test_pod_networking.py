"""How many pods a node holds, under each way of giving pods addresses."""

import io

import pytest

from joiner.kube import addons
from joiner.manifests import reader
from joiner.model.config.cluster import Cluster
from joiner.model.ec2.branch_interfaces import branch_interfaces
from joiner.model.ec2.catalog import Catalog
from joiner.model.k8s.quantities import MEMORY, POD_ENI, PODS
from joiner_cli.network_checks import check_settings
from tests import documents as d

EVERY_TYPE = Catalog(d.all_types())
CUSTOM_NETWORKING = "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG"


def pool_of(*types):
    return d.node_pool(
        requirements=[d.needs(d.FAMILY, "Exists"), d.needs("node.kubernetes.io/instance-type", "In", *types)]
    )


def allocatable(instance_type, **settings):
    snapshot = d.snapshot_of(d.cluster(**settings), d.node_pool())
    return snapshot.node_templates["default"].allocatable(d.all_types()[instance_type])


def policy(**spec):
    header = {"apiVersion": "vpcresources.k8s.aws/v1beta1", "kind": "SecurityGroupPolicy", "metadata": {"name": "db"}}
    return header | {"spec": spec | {"securityGroups": {"groupIds": ["sg-1"]}}}


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


@pytest.mark.parametrize(
    ("instance_type", "settings", "pods"),
    [
        ("m5.large", {}, 29),
        ("m5.large", {"reservedENIs": 1}, 20),
        ("m5.large", {"reservedENIs": 2}, 11),
        ("m5.large", {"prefixDelegation": True}, 110),
        ("t3.micro", {"prefixDelegation": True, "reservedENIs": 1}, 18),
        ("m5.large", {"podNetwork": "overlay"}, 110),
        ("m5.24xlarge", {"podNetwork": "overlay"}, 110),
    ],
)
def test_max_pods_follows_the_pod_network(instance_type, settings, pods):
    assert allocatable(instance_type, **settings)[PODS] == pods


def test_reserved_interfaces_leave_the_reserved_memory_as_it_was():
    assert allocatable("m5.large", reservedENIs=1)[MEMORY] == allocatable("m5.large")[MEMORY]


def test_a_type_with_no_interface_left_for_pods_is_not_launched():
    documents = d.cluster(reservedENIs=2), pool_of("t3.small", "t3.micro"), d.pod("a", "10m", "10Mi")

    assert d.types_in(d.plan_of(*documents, catalog=EVERY_TYPE)) == ["t3.small"]


@pytest.mark.parametrize(
    ("instance_type", "branches"),
    [("m5.large", 9), ("m6i.12xlarge", 114), ("c7i-flex.large", 3), ("t3.large", 0), ("m4.large", 0), ("z9z.large", 0)],
)
def test_each_type_has_the_branch_interfaces_that_aws_publishes(instance_type, branches):
    assert branch_interfaces(instance_type) == branches


def test_pods_with_a_security_group_get_types_with_a_trunk_and_enough_branches():
    pods = d.deployment("billing", 10, "10m", "10Mi", {POD_ENI: 1})

    assert d.types_in(d.plan_of(pool_of("t3.large", "m6i.large"), pods, catalog=EVERY_TYPE)) == ["m6i.large"] * 2
    entry = d.plan_of(pool_of("t3.large"), pods, catalog=EVERY_TYPE).unschedulable[0]
    assert entry.reason.endswith(f"room for 1 {POD_ENI}")
    assert "trunk interface" in entry.reasons_by_pool["default"]


@pytest.mark.parametrize(
    ("spec", "has_group"),
    [
        ({"podSelector": {"matchLabels": {"app": "web"}}}, True),
        ({"podSelector": {}}, True),
        ({"podSelector": {"matchLabels": {"app": "other"}}}, False),
        ({"serviceAccountSelector": {"matchLabels": {"role": "db"}}}, True),
        ({"podSelector": {}, "serviceAccountSelector": {"matchLabels": {"role": "other"}}}, False),
    ],
)
def test_a_security_group_policy_in_the_files_gives_its_pods_a_branch_interface(spec, has_group):
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "web", "labels": {"role": "db"}}}
    web = d.deployment("web", 1, serviceAccountName="web", serviceAccount="web")

    (pod,) = d.snapshot_of(d.node_pool(), policy(**spec), account, web).pods

    assert (POD_ENI in pod.shape.requests) == has_group


@pytest.mark.parametrize(("fields", "nodes"), [({}, 3), ({"hostNetwork": True}, 1)])
def test_a_windows_node_holds_as_many_pods_as_one_interface_has_addresses(fields, nodes):
    windows = d.node_class(amiSelectorTerms=[{"alias": "windows2022@latest"}])
    pods = d.deployment("iis", 20, "50m", "64Mi", nodeSelector={"kubernetes.io/os": "windows"}, **fields)

    assert len(d.plan_of(pool_of("m5.large"), windows, pods, catalog=EVERY_TYPE).launch) == nodes


@pytest.mark.parametrize(
    ("objects", "wanted"),
    [
        ([d.aws_node()], []),
        ([d.aws_node(**{CUSTOM_NETWORKING: "true"})], ["reservedENIs: 1"]),
        ([d.aws_node(ENABLE_POD_ENI="true", **{CUSTOM_NETWORKING: "True"})], ["reservedENIs: 2"]),
        ([d.aws_node(ENABLE_PREFIX_DELEGATION="true", ENABLE_POD_ENI="false")], ["prefixDelegation: true"]),
        ([d.daemon_set("cilium")], ["podNetwork: overlay"]),
        ([d.daemon_set("calico-node"), d.aws_node()], []),
        (
            [d.daemon_set("cilium"), d.daemon_set("aws-node", nodeSelector={"io.cilium/aws-node-enabled": "true"})],
            ["podNetwork: overlay"],
        ),
        (
            [d.daemon_set("calico-node"), d.daemon_set("aws-node", nodeSelector={"non-calico": "true"})],
            ["podNetwork: overlay"],
        ),
        ([d.daemon_set("calico-node"), d.daemon_set("aws-node", nodeSelector={"kubernetes.io/os": "linux"})], []),
        ([d.daemon_set("cilium"), config_map("cilium-config", ipam="eni")], []),
        ([d.aws_node(), d.karpenter_controller(RESERVED_ENIS="1")], ["reservedENIs: 1"]),
        ([d.aws_node(ENABLE_POD_ENI="true"), d.karpenter_controller(RESERVED_ENIS="0")], ["reservedENIs: 1"]),
        (
            [
                d.karpenter_controller(
                    "--min-values-policy=BestEffort", "--preference-policy", "Ignore", VM_MEMORY_OVERHEAD_PERCENT="0.1"
                )
            ],
            ["preferencePolicy: Ignore", "minValuesPolicy: BestEffort", "vmMemoryOverheadPercent: 0.1"],
        ),
        ([d.karpenter_controller(RESERVED_ENIS="many", VM_MEMORY_OVERHEAD_PERCENT="0.075")], []),
    ],
)
def test_the_add_ons_say_which_settings_a_cluster_needs(objects, wanted):
    assert list(map(str, addons.disagreements(Cluster("test"), objects))) == wanted


def test_a_setting_that_aws_node_takes_from_a_config_map_counts():
    aws_node = d.aws_node()
    source = {"configMapKeyRef": {"name": "cni", "key": "prefixes"}}
    aws_node["spec"]["template"]["spec"]["containers"][0]["env"] = [
        {"name": "ENABLE_PREFIX_DELEGATION", "valueFrom": source}
    ]

    assert addons.config_maps_of([aws_node]) == [("kube-system", "cni")]
    assert [
        str(each) for each in addons.disagreements(Cluster("test"), [aws_node, config_map("cni", prefixes="true")])
    ] == ["prefixDelegation: true"]


@pytest.mark.parametrize(("clusters", "reserved"), [([], 1), ([d.cluster()], 0)])
def test_a_plan_follows_aws_node_unless_a_cluster_says_otherwise_and_warns_either_way(clusters, reserved):
    text = d.as_yaml(*clusters, d.node_pool(), d.node_class(), d.aws_node(**{CUSTOM_NETWORKING: "true"}))

    manifests = reader.read(["-"], d.all_types(), io.BytesIO(text.encode()), only_plans=True)

    assert manifests.config.cluster.reserved_enis == reserved
    assert ["reservedENIs: 1" in finding.message for finding in manifests.findings] == [True]


@pytest.mark.parametrize(("cap", "kubelet", "faults"), [("1", {}, 1), ("1", {"maxPods": 11}, 0), ("-1", {}, 0)])
def test_a_cap_on_interfaces_needs_a_max_pods(cap, kubelet, faults):
    aws_node = d.aws_node(MAX_ENI=cap)
    text = d.as_yaml(pool_of("m5.large"), d.node_class(kubelet=kubelet), aws_node)

    manifests = reader.read(["-"], d.all_types(), io.BytesIO(text.encode()))

    assert ["MAX_ENI=1" in finding.message for finding in manifests.findings] == [True] * faults
    assert [each.status for each in check_settings(manifests.config, [aws_node], is_ipv6=False)] == ["failed"] * faults
