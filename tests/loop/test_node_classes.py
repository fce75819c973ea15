"""Each field of a node class reaches EC2, and nodes come out as the planner predicted."""

from datetime import UTC, datetime

import pytest

from joiner.kube import api, decode, wire
from joiner.model.ec2.catalog import Offering
from joiner.model.k8s import labels
from joiner.model.k8s.quantities import POD_ENI
from joiner.model.node_template import READY_LABELS
from joiner_sandbox.cloud.images import MachineImage
from tests.adapters.test_user_data import KUBELET, LABELS, TAINTS
from tests.documents import (
    CAPACITY_TYPE,
    FAMILY,
    ZONE,
    ZONES,
    cluster,
    deployment,
    needs,
    node_class,
    node_pool,
    pod,
    snapshot_of,
)
from tests.manifests.test_dialects import SELECTORS, provisioner

ANYWHERE = [{"operator": "Exists", "key": taint["key"]} for taint in TAINTS]
STARTUP = {"key": "example.com/agent-not-ready", "effect": "NoSchedule"}
DISCOVERY = {"karpenter.sh/discovery": "test"}


def launch_one(loop, *documents, workload=None):
    loop.start(*documents)
    return launch_another(loop, workload or pod("a"))


def launch_another(loop, workload):
    loop.submit(workload, pending=len(loop.unschedulable()) + 1)
    loop.box.tick("provision")
    assert loop.launched(), loop.lambdas.output
    return loop.launched()[-1]


def real_node(loop, machine):
    return decode.node(api.parse(loop.kube.transport.request("GET", f"/api/v1/nodes/{machine.hostname}"), wire.Node))


def tags_of(specifications, resource_type):
    (found,) = [each["Tags"] for each in specifications if each["ResourceType"] == resource_type]
    return {tag["Key"]: tag["Value"] for tag in found}


def custom_user_data(loop):
    plane = loop.box.plane
    return (
        "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n"
        f"  cluster: {{name: test, apiServerEndpoint: '{plane.url}', "
        f"certificateAuthority: {plane.certificate_authority}, cidr: 10.100.0.0/16}}\n"
        "  kubelet: {flags: ['--register-with-taints=karpenter.sh/unregistered:NoExecute']}\n"
    )


@pytest.mark.parametrize(
    ("alias", "tuned"),
    [
        *((alias, tuned) for alias in ("al2023", "al2", "bottlerocket", "windows2022") for tuned in (False, True)),
        ("custom", False),
    ],
)
def test_a_node_of_each_family_joins_with_the_predicted_labels_taints_and_allocatable(loop, alias, tuned):
    spec = {"amiSelectorTerms": [{"alias": f"{alias}@latest"}]}
    if alias == "custom":
        spec = {"amiFamily": "Custom", "amiSelectorTerms": [{"id": "ami-0abc"}], "userData": custom_user_data(loop)}
    if tuned:
        device = {"bottlerocket": "/dev/xvdb", "windows2022": "/dev/sda1"}.get(alias, "/dev/xvda")
        spec |= {"kubelet": KUBELET, "blockDeviceMappings": [{"deviceName": device, "ebs": {"volumeSize": "100G"}}]}
    pool = node_pool(labels=LABELS, template={"taints": TAINTS, "startupTaints": [STARTUP]})
    pool["spec"]["template"]["metadata"]["annotations"] = {"example.com/owner": "a b: {c}"}
    documents = [cluster(kubernetesVersion="1.32"), pool, node_class(**spec)]
    machine = launch_one(loop, *documents, workload=pod("a", "2", tolerations=ANYWHERE))
    loop.box.kubelets.memory_loss = 0.075  # the planner's own allowance, so that the two can be compared exactly

    loop.settle(
        lambda: (
            loop.kube.nodes()
            and loop.taints(machine.hostname)
            and "karpenter.sh/unregistered" not in loop.taints(machine.hostname)
            and len(loop.taints(machine.hostname)) == 3
        ),
        tick=["provision"],
    )
    assert loop.box.state().claims[0].ready_at is None  # until the agent lifts its taint
    loop.kube.patch(
        f"/api/v1/nodes/{machine.hostname}",
        {
            "spec": {
                "taints": [
                    each for each in loop.node(machine.hostname)["spec"]["taints"] if each["key"] != STARTUP["key"]
                ]
            }
        },
    )
    loop.settle(lambda: loop.running() and loop.claims_settled(), tick=["provision"])

    node, node_template = real_node(loop, machine), snapshot_of(*documents).node_templates["default"]
    kind = loop.box.account.catalog.types[machine.description["InstanceType"]]
    predicted = (
        node_template.node_labels({labels.TENANCY: "default"}, kind, Offering(kind.name, machine.zone, "on-demand", 0))
        | READY_LABELS
    )
    assert node.labels == predicted | {labels.HOSTNAME: machine.hostname, labels.ZONE_ID: machine.zone_id}
    assert set(node.taints) == set(node_template.pool.taints)
    # Branch interfaces are advertised only where aws-node asks for them. test_pod_networking.py has that.
    assert node.allocatable == {name: each for name, each in node_template.allocatable(kind).items() if name != POD_ENI}
    assert loop.node(machine.hostname)["metadata"]["annotations"]["example.com/owner"] == "a b: {c}"
    assert len(loop.launched()) == 1


@pytest.mark.parametrize("alias", ["al2023", "al2", "bottlerocket"])
def test_instance_store_becomes_the_ephemeral_storage(loop, alias):
    local = node_class(amiSelectorTerms=[{"alias": f"{alias}@latest"}], instanceStorePolicy="RAID0")
    loop.start(cluster(kubernetesVersion="1.32"), node_pool(requirements=[needs(FAMILY, "In", "m6id", "m7i")]), local)

    loop.run_fleet(pod("a", extended={"ephemeral-storage": "90G"}), pods=1)

    assert [machine.description["InstanceType"] for machine in loop.launched()] == ["m6id.large"]


def test_custom_user_data_can_keep_the_pools_taints_off_its_node(loop):
    own = custom_user_data(loop).replace("flags: [", "flags: ['--node-labels=karpenter.sh/do-not-sync-taints=true', ")
    custom = node_class(amiFamily="Custom", amiSelectorTerms=[{"id": "ami-0abc"}], userData=own)
    loop.start(node_pool(template={"taints": TAINTS, "startupTaints": [STARTUP]}), custom)

    loop.run_fleet(pod("a", tolerations=ANYWHERE), pods=1)

    assert loop.taints(loop.launched()[0].hostname) == []


def test_a_provisioners_node_carries_its_old_label(loop):
    loop.start(provisioner(provider=SELECTORS))

    loop.run_fleet(pod("a", nodeSelector={"karpenter.sh/provisioner-name": "old"}), pods=1)

    assert loop.launched()[0].template["NetworkInterfaces"][0]["Groups"] == ["sg-1", "sg-2"]


def test_every_instance_label_selects_a_type_and_appears_on_its_node(loop):
    gpu = {
        "category": "g",
        "family": "g5",
        "generation": "5",
        "size": "xlarge",
        "cpu": "4",
        "memory": "16384",
        "cpu-manufacturer": "amd",
        "cpu-sustained-clock-speed-mhz": "3300",
        "hypervisor": "nitro",
        "tenancy": "default",
        "encryption-in-transit-supported": "true",
        "capability-flex": "false",
        "local-nvme": "250",
        "ebs-bandwidth": "3500",
        "network-bandwidth": "2500",
        "gpu-name": "a10g",
        "gpu-manufacturer": "nvidia",
        "gpu-count": "1",
        "gpu-memory": "22888",
    }
    neuron = {
        "accelerator-name": "inferentia2",
        "accelerator-manufacturer": "aws",
        "accelerator-count": "1",
        "tenancy": "dedicated",
    }
    others = {
        "karpenter.k8s.aws/nitro-sandbox": "true",
        "topology.ebs.csi.aws.com/zone": ZONES[2],
        "beta.kubernetes.io/arch": "amd64",
    }
    others |= {
        "topology.kubernetes.io/region": "us-east-1",
        "karpenter.k8s.aws/ec2nodeclass": "default",
        "kubernetes.io/os": "linux",
    }
    loop.start(node_pool(requirements=[needs(FAMILY, "Exists")]))
    selectors = [{labels.INSTANCE_PREFIX + name: value for name, value in wanted.items()} for wanted in (gpu, neuron)]

    loop.run_fleet(
        pod("gpu", extended={"nvidia.com/gpu": 1}, nodeSelector=selectors[0] | others),
        pod("neuron", extended={"aws.amazon.com/neuron": 1}, nodeSelector=selectors[1]),
        pods=2,
    )

    found = {m.description["InstanceType"]: (m.image.drivers, m.template.get("Placement")) for m in loop.launched()}
    assert found == {"g5.xlarge": (("nvidia",), None), "inf2.xlarge": (("neuron",), {"Tenancy": "dedicated"})}


def test_each_field_reaches_the_launch_request(loop):
    ebs = {
        "volumeSize": "1Ti",
        "volumeType": "gp3",
        "iops": 4000,
        "throughput": 250,
        "encrypted": True,
        "kmsKeyID": "alias/nodes",
        "deleteOnTermination": True,
        "snapshotID": "snap-1",
        "volumeInitializationRate": 200,
    }
    full = node_class(
        role=None,
        instanceProfile="OwnProfile",
        tags={"cost-center": "42", "Name": "worker"},
        blockDeviceMappings=[{"deviceName": "/dev/xvda", "rootVolume": True, "ebs": ebs}],
        metadataOptions={"httpPutResponseHopLimit": 3, "httpProtocolIPv6": "enabled"},
        detailedMonitoring=True,
        associatePublicIPAddress=False,
        ipPrefixCount=2,
        connectionTracking={"udpTimeout": 45},
        cpuOptions={"nestedVirtualization": "disabled"},
        placementGroupSelector={"id": "pg-1"},
        context="context-1",
    )

    machine = launch_one(loop, node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot")]), full)

    (request,), template = loop.fleets.requests, dict(machine.template)
    own = {
        "kubernetes.io/cluster/test": "owned",
        "joiner.dev/cluster": "test",
        "joiner.dev/pool": "default",
        "joiner.dev/node-class": "default",
    }
    own |= {"cost-center": "42", "Name": "worker"}
    further = {
        "joiner.dev/launch": request["ClientToken"],
        "karpenter.sh/nodepool": "default",
        "eks:eks-cluster-name": "test",
    }
    for resource in ("instance", "volume", "fleet"):
        assert tags_of(request["TagSpecifications"], resource) == own | further
    for resource in ("network-interface", "spot-instances-request"):
        assert tags_of(template["TagSpecifications"], resource) == own
    assert request["Context"] == "context-1"
    assert len(template["NetworkInterfaces"][0].pop("Groups")) == 1
    del template["TagSpecifications"], template["UserData"]
    assert template == {
        "IamInstanceProfile": {"Name": "OwnProfile"},
        "BlockDeviceMappings": [
            {
                "DeviceName": "/dev/xvda",
                "Ebs": {
                    "VolumeSize": 1024,
                    "VolumeType": "gp3",
                    "Iops": 4000,
                    "Throughput": 250,
                    "Encrypted": True,
                    "KmsKeyId": "alias/nodes",
                    "DeleteOnTermination": True,
                    "SnapshotId": "snap-1",
                    "VolumeInitializationRate": 200,
                },
            }
        ],
        "MetadataOptions": {
            "HttpEndpoint": "enabled",
            "HttpProtocolIpv6": "enabled",
            "HttpPutResponseHopLimit": 3,
            "HttpTokens": "required",
            "InstanceMetadataTags": "disabled",
        },
        "Monitoring": {"Enabled": True},
        "NetworkInterfaces": [
            {
                "DeviceIndex": 0,
                "AssociatePublicIpAddress": False,
                "Ipv4PrefixCount": 2,
                "ConnectionTrackingSpecification": {"UdpTimeout": 45},
            }
        ],
        "Placement": {"GroupId": "pg-1"},
        "CapacityReservationSpecification": {"CapacityReservationPreference": "none"},
        "CpuOptions": {"NestedVirtualization": "disabled"},
    }
    loop.settle(loop.running, tick=["provision"])
    placement = {
        key: real_node(loop, machine).labels[key] for key in (labels.PLACEMENT_GROUP, labels.PLACEMENT_PARTITION)
    }
    assert placement == {labels.PLACEMENT_GROUP: "pg-1", labels.PLACEMENT_PARTITION: "1"}


def test_the_defaults_are_an_encrypted_disk_and_imdsv2(loop):
    template = launch_one(loop).template

    assert template["BlockDeviceMappings"] == [
        {"DeviceName": "/dev/xvda", "Ebs": {"VolumeSize": 20, "VolumeType": "gp3", "Encrypted": True}}
    ]
    assert (template["MetadataOptions"]["HttpTokens"], template["MetadataOptions"]["HttpPutResponseHopLimit"]) == (
        "required",
        1,
    )


EFA_ONLY = [
    {"networkCardIndex": 0, "deviceIndex": device, "interfaceType": kind}
    for device, kind in enumerate(["interface", "efa-only"])
]


@pytest.mark.parametrize(("interfaces", "kinds"), [(None, ["efa"]), (EFA_ONLY, ["interface", "efa-only"])])
def test_a_pod_that_asks_for_efa_gets_a_node_with_one(loop, interfaces, kinds):
    loop.start(node_pool(requirements=[needs(FAMILY, "In", "c5n")]), node_class(networkInterfaces=interfaces))

    loop.run_fleet(pod("mpi", extended={"vpc.amazonaws.com/efa": 1}), pods=1)

    (machine,) = loop.launched()
    assert machine.description["InstanceType"] == "c5n.9xlarge"
    assert [each["InterfaceType"] for each in machine.template["NetworkInterfaces"]] == kinds


@pytest.mark.parametrize("setting", [{"ipFamily": "IPv6"}, {"prefixDelegation": True}])
def test_prefixes_raise_the_number_of_pods(loop, setting):
    loop.start(cluster(**setting))

    loop.run_fleet(pod("a"), pods=1)

    (machine,) = loop.launched()
    assert real_node(loop, machine).allocatable["pods"] == 110
    assert machine.template["NetworkInterfaces"][0].get("Ipv6AddressCount") == (1 if "ipFamily" in setting else None)
    assert (b"fd00:1::/108" in machine.user_data) == ("ipFamily" in setting)


def test_each_zone_uses_its_roomiest_subnet_and_tags_are_resolved_again(loop):
    loop.start()
    seeder = loop.box.account.seeder
    cramped = seeder.add_subnet(ZONES[0], DISCOVERY, prefix=27)

    def subnet_used():
        loop.clock.jump(61)
        launch_another(loop, pod(f"p{len(loop.launched())}", "1500m", nodeSelector={ZONE: ZONES[0]}))
        return loop.fleets.requests[-1]["LaunchTemplateConfigs"][0]["Overrides"][0]["SubnetId"]

    roomy = subnet_used()
    loop.box.aws.call("ec2", "delete_tags", Resources=[roomy], Tags=[{"Key": "karpenter.sh/discovery"}])

    assert roomy != cramped
    assert subnet_used() == cramped


def test_a_selector_that_matches_nothing_launches_nothing_and_says_so(loop):
    loop.start()
    groups = loop.box.aws.call("ec2", "describe_security_groups")["SecurityGroups"]
    loop.box.aws.call(
        "ec2", "delete_tags", Resources=[each["GroupId"] for each in groups], Tags=[{"Key": "karpenter.sh/discovery"}]
    )
    loop.submit(pod("a"), pending=1)

    loop.box.tick("provision")

    assert loop.launched() == []
    assert "securityGroupSelectorTerms match no security group" in loop.events("FailedScheduling")[0]["message"]


@pytest.mark.parametrize(
    "term",
    [
        {"id": "ami-0abc"},
        {"name": "app-*"},
        {"name": "app", "owner": "111122223333"},
        {"tags": {"app": "*"}},
        {"ssmParameter": "/team/ami"},
        {"alias": "al2023@v20260101"},
        {"alias": "bottlerocket@v1.40.0"},
    ],
    ids=str,
)
def test_images_are_found_by_each_kind_of_term(loop, term):
    selectors = {"subnetSelectorTerms": [{"id": "subnet-0a"}], "securityGroupSelectorTerms": [{"name": "nodes"}]}
    loop.start(node_class(amiFamily=None if "alias" in term else "AL2023", amiSelectorTerms=[term], **selectors))

    loop.run_fleet(pod("a"), pods=1)

    assert {
        each["SubnetId"] for config in loop.fleets.requests[0]["LaunchTemplateConfigs"] for each in config["Overrides"]
    } == {"subnet-0a"}


def test_each_type_gets_the_newest_trusted_image_for_its_architecture_and_accelerator(loop):
    loop.start(
        node_pool(requirements=[needs(FAMILY, "In", "m7i", "m7g", "g5")]),
        node_class(amiFamily="AL2023", amiSelectorTerms=[{"name": "eks-*"}]),
    )
    for image_id, name, arch, year, owner in [
        ("ami-01", "eks-standard", "x86_64", 2031, None),
        ("ami-02", "eks-standard", "x86_64", 2032, None),
        ("ami-03", "eks-standard", "arm64", 2031, None),
        ("ami-04", "eks-nvidia-1", "x86_64", 2033, None),
        ("ami-05", "eks-standard", "x86_64", 2034, "999999999999"),
    ]:
        image = MachineImage("AL2023", arch, ("nvidia",) if "nvidia" in name else ())
        loop.box.account.images.add(
            image_id, image, name=name, owner_id=owner, creation_date=datetime(year, 1, 1, tzinfo=UTC)
        )

    loop.run_fleet(*(pod(family, nodeSelector={FAMILY: family}) for family in ("m7i", "m7g", "g5")), pods=3)

    assert {claim.offering.instance_type: claim.image for claim in loop.box.state().claims} == {
        "m7i.large": "ami-02",
        "m7g.large": "ami-03",
        "g5.xlarge": "ami-04",
    }


def test_al2_on_a_cluster_that_has_no_al2_images_is_reported_with_the_fix(loop):
    loop.start(node_class(amiSelectorTerms=[{"alias": "al2@latest"}]))
    loop.box.account.version = "1.34"
    loop.submit(pod("a"), pending=1)

    loop.box.tick("provision")

    assert "al2023@latest" in loop.events("FailedScheduling")[0]["message"]


def test_launch_templates_are_reused_replaced_when_missing_and_cleaned_up_when_idle(loop):
    def names():
        return {
            each["LaunchTemplateName"]
            for each in loop.box.aws.call("ec2", "describe_launch_templates")["LaunchTemplates"]
        }

    def launch():
        launch_another(
            loop,
            pod(f"p{len(loop.launched())}", "1500m", nodeSelector={"node.kubernetes.io/instance-type": "c7i.large"}),
        )

    loop.start()
    loop.box.aws.call(
        "ec2", "create_launch_template", LaunchTemplateName="not-ours", LaunchTemplateData={"ImageId": "ami-1"}
    )
    launch()
    (first,) = names() - {"not-ours"}
    loop.box.deploy(loop.box.config)
    launch()
    assert names() == {"not-ours", first}

    loop.box.aws.call("ec2", "delete_launch_template", LaunchTemplateName=first)
    launch()
    assert (len(loop.launched()), names()) == (3, {"not-ours", first})

    loop.clock.jump(23 * 3600)
    loop.box.tick("consolidate")
    assert first in names()
    loop.clock.jump(2 * 3600)
    loop.box.tick("consolidate")
    assert (names(), loop.box.state().templates) == ({"not-ours"}, ())


def test_time_slices_are_learned_from_a_node_and_remembered_once_the_pool_is_empty(loop):
    loop.start(
        node_pool(requirements=[needs(FAMILY, "In", "g5"), needs("karpenter.k8s.aws/instance-size", "In", "xlarge")])
    )
    loop.box.kubelets.device_plugin = lambda devices: {name: str(4 * int(count)) for name, count in devices.items()}
    loop.run_fleet(deployment("infer", 1, "100m", extended={"nvidia.com/gpu": "1"}), pods=1)
    loop.minute()
    loop.empty("infer")
    loop.minutes_until(lambda: not loop.alive())

    loop.rescale(infer=8)
    loop.minutes_until(lambda: len(loop.running()) == 8)

    assert len(loop.launched()) == 1 + 2


def test_a_type_whose_first_card_takes_no_efa_gets_a_plain_primary_interface(loop):
    loop.start(node_pool(requirements=[needs(FAMILY, "In", "p6-b300")]), types=["p6-b300.48xlarge"])

    machine = launch_another(loop, pod("a", extended={"vpc.amazonaws.com/efa": "16"}))

    layout = [(int(each["NetworkCardIndex"]), each["InterfaceType"]) for each in machine.template["NetworkInterfaces"]]
    assert layout == [(0, "interface"), *((card, "efa") for card in range(1, 17))]
