"""What a security review asks of the stack: the rights of shadow mode, tags, and a template without the CDK."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from cfnlint.api import lint
from cfnlint.schema import PROVIDER_SCHEMA_MANAGER

from joiner.workflows.setup import rbac_yaml
from tests.stacks import TAGS

OWN_RESOURCES = ("JoinerStorage", "JoinerBus", "JoinerFunctions")  # as logical ids start
NOT_IN_THE_ACCOUNT = ("AWS::CloudFormation::CustomResource", "AWS::CDK::Metadata")


def template(assembly, stack):
    return json.loads((assembly / f"joiner-{stack}.template.json").read_text())


def of_type(assembly, stack, kind):
    resources = template(assembly, stack)["Resources"]
    return {name: each["Properties"] for name, each in resources.items() if each["Type"] == f"AWS::{kind}"}


def changes_to_the_account(assembly, stack):
    """Returns the actions that are no reads, and are allowed on anything but the stack's own resources."""
    actions = set()
    for policy in of_type(assembly, stack, "IAM::Policy").values():
        for statement in policy["PolicyDocument"]["Statement"]:
            resources = statement["Resource"] if isinstance(statement["Resource"], list) else [statement["Resource"]]
            if not all(any(own in json.dumps(resource) for own in OWN_RESOURCES) for resource in resources):
                actions.update([statement["Action"]] if isinstance(statement["Action"], str) else statement["Action"])
    return {action for action in actions if not action.partition(":")[2].startswith(("Describe", "Get"))}


def test_in_shadow_mode_the_functions_can_only_read_the_account(assembly):
    assert changes_to_the_account(assembly, "shadow") == set()
    assert changes_to_the_account(assembly, "test") >= {"ec2:CreateFleet", "ec2:TerminateInstances", "iam:PassRole"}


def test_in_shadow_mode_no_function_is_an_administrator_or_in_a_group_that_could_write(assembly):
    entries = of_type(assembly, "shadow", "EKS::AccessEntry").values()

    policies = [policy["PolicyArn"]["Fn::Join"][1][-1] for each in entries for policy in each.get("AccessPolicies", ())]

    assert [policy.rpartition("/")[2] for policy in policies] == ["AmazonEKSAdminViewPolicy"] * 3
    assert {group for each in entries for group in each.get("KubernetesGroups", ())} == {"joiner-shadow"}
    assert "joiner-shadow" not in rbac_yaml(binds_pods=True)


def test_the_cluster_roles_of_shadow_mode_only_read_and_replace_the_others():
    def roles(**options):
        documents = yaml.safe_load_all(rbac_yaml(binds_pods=True, **options))
        return {each["metadata"]["name"]: each["rules"] for each in documents if each["kind"] == "ClusterRole"}

    reading = roles(only_reads=True)

    assert reading.keys() == roles().keys()
    assert {verb for rules in reading.values() for rule in rules for verb in rule["verbs"]} == {"get", "list", "watch"}


def test_every_resource_that_takes_tags_gets_the_clusters(assembly):
    untagged, tagged_count = [], 0
    for name, resource in template(assembly, "private")["Resources"].items():
        if resource["Type"] in NOT_IN_THE_ACCOUNT:
            continue
        if "Tags" in PROVIDER_SCHEMA_MANAGER.get_resource_schema("us-east-1", resource["Type"]).schema["properties"]:
            tags = resource["Properties"].get("Tags", {})
            tagged_count += 1
            if (tags if isinstance(tags, dict) else {tag["Key"]: tag["Value"] for tag in tags}) != TAGS:
                untagged.append(name)

    assert (untagged, tagged_count > 30) == ([], True)


def test_export_exists_only_with_a_receiver_and_may_reach_its_port(assembly):
    def handlers(stack):
        return {each["Handler"] for each in of_type(assembly, stack, "Lambda::Function").values()}

    (group,) = [
        each for each in of_type(assembly, "private", "EC2::SecurityGroup").values() if "SecurityGroupEgress" in each
    ]

    assert handlers("private") - handlers("example") == {"joiner_functions.export.handler"}
    assert [rule["ToPort"] for rule in group["SecurityGroupEgress"]] == [443, 4318]


def run_template(*arguments, cwd):
    command = [Path(sys.executable).with_name("joiner"), "template", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def test_the_plain_template_is_the_same_stack_with_its_assets_and_no_bootstrap(assembly, tmp_path):
    result = run_template(assembly.parent / "clusters/other", cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    text = (tmp_path / "template.out/template.json").read_text()
    plain, deployed = json.loads(text), template(assembly, "other")
    assets = tmp_path / "template.out/assets"
    keys = [file.relative_to(assets).as_posix() for file in assets.rglob("*.*")]
    assert (list(plain["Parameters"]), "Rules" in plain, "hnb659fds" in text) == (["AssetBucket"], False, False)
    assert (len(keys), all(key in text for key in keys)) == (3, True)
    assert [str(match) for match in lint(text) if match.rule.id.startswith("E")] == []

    def without_asset_locations(resources, bucket, prefix):
        own = {name: {k: v for k, v in each.items() if k != "Metadata"} for name, each in resources.items()}
        own.pop("CDKMetadata", None)
        return json.loads(json.dumps(own).replace(bucket, "BUCKET").replace(prefix, ""))

    (layer,) = [each["Properties"] for each in plain["Resources"].values() if each["Type"].endswith("LayerVersion")]
    with zipfile.ZipFile(assets / layer["Content"]["S3Key"]) as archive:
        assert "python/joiner/workflows/provision.py" in archive.namelist()
    same = without_asset_locations(plain["Resources"], "${AssetBucket}", "joiner/")
    cdk_bucket = "cdk-hnb659fds-assets-${AWS::AccountId}-${AWS::Region}"
    assert same == without_asset_locations(deployed["Resources"], cdk_bucket, "joiner/")


@pytest.mark.parametrize(
    ("arguments", "message"), [(["absent"], "is not a folder"), ([".", "--out", "out"], "would be read as a manifest")]
)
def test_a_mistake_with_template_is_named(tmp_path, arguments, message):
    result = run_template(*arguments, cwd=tmp_path)

    assert (result.returncode, message in result.stderr, list(tmp_path.iterdir())) == (1, True, [])
