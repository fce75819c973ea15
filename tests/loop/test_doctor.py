"""What `joiner doctor` finds in the account: denials, quotas, partitions, and what earlier deploys left behind."""

import json

import pytest

from joiner.aws import templates
from tests.documents import CAPACITY_TYPE, as_yaml, cluster, deployment, needs, node_class, node_pool, read

WINDOWS = {"amiSelectorTerms": [{"alias": "windows2022@latest"}]}


@pytest.fixture
def problems(command, tmp_path):
    """Returns what one check has against a folder of these manifests or, without any, against what is deployed."""

    def run(check, *manifests):
        (tmp_path / "all.yaml").write_text(as_yaml(*manifests))
        path = [str(tmp_path)] if manifests else []
        checks = json.loads(command("doctor", *path, "-o", "json").stdout)["checks"]
        return [each for each in checks if each["check"] == check and each["status"] != "ok"]

    return run


def create_role(loop, name):
    loop.box.aws.call("iam", "create_role", RoleName=name, AssumeRolePolicyDocument="{}")


def create_stack_profile(loop, role, *manifests):
    """Creates the instance profile that a deploy of the manifests would, and returns its name."""
    config = read(*manifests).config
    name = templates.instance_profile(loop.lambdas.settings.profile_prefix, config.classes["default"], config.cluster)
    create_role(loop, role)
    loop.box.aws.call("iam", "create_instance_profile", InstanceProfileName=name)
    loop.box.aws.call("iam", "add_role_to_instance_profile", InstanceProfileName=name, RoleName=role)
    return name


def network_of(loop, **settings):
    own = loop.box.aws.call("eks", "describe_cluster", name="test")["cluster"]["resourcesVpcConfig"]
    network = {"vpc": own["vpcId"], "subnets": own["subnetIds"], "clusterSecurityGroup": own["clusterSecurityGroupId"]}
    return network | {"cidrs": ["10.0.0.0/16"]} | settings


@pytest.mark.parametrize(("action", "capacity_type"), [("ec2:RunInstances", "on-demand"), ("iam:PassRole", "spot")])
def test_a_denial_that_only_a_real_fleet_would_report_is_found(loop, problems, action, capacity_type):
    loop.start(node_pool(requirements=[needs(CAPACITY_TYPE, "In", capacity_type)]))
    assert problems("CreateFleet") == []
    loop.fleets.denied_actions = {action}

    (problem,) = problems("CreateFleet")

    assert (problem["status"], action in problem["finding"]) == ("failed", True)
    loop.submit(deployment("web", 1), pending=1)
    loop.box.tick("provision")
    assert (loop.launched(), "UnauthorizedOperation" in loop.lambdas.logs("Launch refused")[0]["error"]) == ([], True)


@pytest.mark.parametrize(("quota", "unreserved"), [(10, 10), (1000, 100)])
def test_too_little_lambda_concurrency_is_a_warning(loop, problems, quota, unreserved):
    loop.start()
    loop.box.account.lambda_concurrency = {"ConcurrentExecutions": quota, "UnreservedConcurrentExecutions": unreserved}

    (problem,) = problems("Lambda concurrency")

    assert (problem["status"], f"only {unreserved} " in problem["finding"]) == ("warning", True)
    assert int(problem["fix"].rpartition(" ")[2]) > quota


def test_govcloud_asks_no_other_partition_for_prices_and_doctor_says_that_they_are_estimates(
    loop, problems, monkeypatch
):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-gov-west-1")
    loop.start(cluster(region="us-gov-west-1"), refresh=False)

    with loop.recording() as calls:
        loop.box.tick("consolidate")

    assert "pricing.GetProducts" not in calls
    assert "us-gov-west-1 has no Pricing API" in loop.lambdas.logs("Catalogue refresh failed")[0]["error"]
    loop.run_fleet(deployment("web", 1), pods=1)
    assert loop.lambdas.metric("FormulaPrices")[-1] == 1
    (problem,) = problems("prices")
    assert (problem["status"], "hourlyCost" in problem["finding"]) == ("warning", True)


def test_endpoints_in_china_need_the_region_in_the_cluster(loop, problems, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "cn-north-1")
    loop.start(cluster(region="cn-north-1"))
    network = network_of(loop, endpoints=["ec2"])

    def fixes(**spec):
        return [
            each["fix"] for each in problems("endpoint", cluster(network=network, **spec), node_pool(), node_class())
        ]

    assert set(fixes()) - set(fixes(region="cn-north-1")) == {"set spec.region to cn-north-1"}


def test_a_role_that_comes_back_finds_its_old_instance_profile_and_can_use_it(loop, problems):
    first = [cluster(), node_pool(), node_class(role="First")]
    loop.start(*first)
    profile = create_stack_profile(loop, "First", *first)
    assert problems("account", *first) == []
    loop.redeploy(cluster(), node_pool(), node_class(role="Second"))

    (problem,) = problems("account", *first)

    assert (problem["status"], f"First: {profile}" in problem["fix"]) == ("failed", True)
    mended = [cluster(existing={"instanceProfiles": {"First": profile}}), *first[1:]]
    assert problems("account", *mended) == []


def test_a_windows_class_that_comes_back_finds_its_old_instance_profile(loop, problems):
    windows = [cluster(), node_pool(), node_class(**WINDOWS)]
    loop.start()
    assert problems("account", *windows) == []
    profile = create_stack_profile(loop, "OldWindowsRole", *windows)

    (problem,) = problems("account", *windows)

    assert f"--instance-profile-name {profile} --role-name OldWindowsRole" in problem["fix"]
    assert f"delete-instance-profile --instance-profile-name {profile}" in problem["fix"]


def test_a_node_role_that_comes_back_finds_its_old_access_entry(loop, problems):
    own = [cluster(existing={"nodeRole": "Own"}), node_pool(), node_class()]
    loop.start(*own)
    create_role(loop, "Own")
    loop.box.account.authorize_node_role("Own")
    assert problems("account", *own) == []
    loop.redeploy(cluster(), *own[1:])

    (problem,) = problems("account", *own)

    assert (problem["status"], problem["fix"]) == ("failed", "list it in existing.accessEntries")


@pytest.mark.parametrize("service", ["ec2", "s3"])
def test_an_endpoint_that_comes_back_finds_the_old_one(loop, problems, service):
    loop.start()
    vpc = loop.box.account.seeder.vpc
    table = loop.box.aws.call("ec2", "create_route_table", VpcId=vpc)["RouteTable"]["RouteTableId"]
    private = [cluster(network=network_of(loop, endpoints=[service], routeTables=[table])), node_pool(), node_class()]
    assert problems("account", *private) == []
    options = {"VpcEndpointType": "Interface", "PrivateDnsEnabled": True}
    if service == "s3":
        options = {"VpcEndpointType": "Gateway", "RouteTableIds": [table]}
    loop.box.aws.call(
        "ec2", "create_vpc_endpoint", VpcId=vpc, ServiceName=f"com.amazonaws.us-east-1.{service}", **options
    )

    (problem,) = problems("account", *private)

    assert (problem["status"], problem["fix"]) == ("failed", f"take {service} out of network.endpoints")
    loop.redeploy(*private)
    assert problems("account", *private) == []


def test_a_folder_is_still_checked_when_the_deployed_configuration_cannot_be_read(loop, problems):
    loop.start()
    settings = loop.lambdas.settings
    loop.box.aws.call("s3", "delete_object", Bucket=settings.config_bucket, Key=settings.config_key)

    (problem,) = problems("account", cluster(), node_pool(), node_class())

    assert (problem["status"], problem["finding"].startswith("not checked")) == ("warning", True)
