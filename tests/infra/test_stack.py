"""The synthesized stacks of tests/stacks.py."""

import hashlib
import json

import msgspec
import pytest
from cfnlint.api import lint

from joiner.model.config.cluster import Config
from joiner.workflows.runtime.runtime import Settings
from joiner.workflows.setup import rbac_yaml
from joiner_functions import routes
from tests.documents import as_yaml, node_class, node_pool
from tests.stacks import synthesize


def resources(assembly, kind, stack="example"):
    template = json.loads((assembly / f"joiner-{stack}.template.json").read_text())
    return {
        name: each.get("Properties", {})
        for name, each in template["Resources"].items()
        if each["Type"] == f"AWS::{kind}"
    }


def functions(assembly, stack="example"):
    return {
        each["Handler"].split(".")[1]: (name, each)
        for name, each in resources(assembly, "Lambda::Function", stack).items()
    }


def targets(assembly, rule, stack="example"):
    names = {logical: name for name, (logical, _) in functions(assembly, stack).items()}
    return [names.get(target["Arn"]["Fn::GetAtt"][0], "bus") for target in rule["Targets"]]


def statements(assembly, function, stack="example"):
    role = functions(assembly, stack)[function][1]["Role"]["Fn::GetAtt"][0]
    (policy,) = [
        each for each in resources(assembly, "IAM::Policy", stack).values() if each["Roles"] == [{"Ref": role}]
    ]
    found = policy["PolicyDocument"]["Statement"]
    return [
        (action, each)
        for each in found
        for action in ([each["Action"]] if isinstance(each["Action"], str) else each["Action"])
    ]


def asset(assembly, key):
    return assembly / f"asset.{key.removesuffix('.zip')}"


def test_the_functions_share_one_layer_and_each_can_read_its_settings(assembly):
    ((layer, _),) = resources(assembly, "Lambda::LayerVersion").items()
    found = functions(assembly)

    assert sorted(found) == ["audit", "consolidate", "interrupt", "provision", "setup", "watch"]
    for name, (_, function) in found.items():
        assert (function["Layers"], function["Architectures"]) == ([{"Ref": layer}], ["arm64"])
        assert (asset(assembly, function["Code"]["S3Key"]) / "joiner_functions" / f"{name}.py").exists()
        variables = {key: str(value) for key, value in function["Environment"]["Variables"].items()}
        settings = msgspec.convert(variables, Settings, strict=False)
        assert (settings.cluster, settings.shadow) == ("example", False)
    assert found["watch"][1]["MemorySize"] == 256
    assert functions(assembly, "shadow")["provision"][1]["Environment"]["Variables"]["JOINER_SHADOW"] == "true"


def test_the_layer_is_for_arm64_has_bytecode_and_fits_lambda(assembly):
    (layer,) = resources(assembly, "Lambda::LayerVersion").values()
    root = asset(assembly, layer["Content"]["S3Key"]) / "python"

    assert list(root.glob("msgspec/*cpython-313-aarch64*.so"))
    assert (root / "tzdata/zoneinfo/Europe/Berlin").exists()  # Lambda's image may have no zone files
    assert (root / "joiner/planning/__pycache__/planner.cpython-313.pyc").exists()
    assert not [name for name in ("moto", "aws_cdk", "joiner_sandbox", "joiner_cli") if (root / name).exists()]
    assert sum(file.stat().st_size for file in root.rglob("*")) < 200 * 2**20


def test_the_uploaded_configuration_is_the_folders(assembly):
    key = functions(assembly)["provision"][1]["Environment"]["Variables"]["JOINER_CONFIG_KEY"]

    config = msgspec.json.decode(asset(assembly, key).read_bytes(), type=Config)

    assert (config.cluster.name, config.pools[0].limits) == ("example", {"cpu": 1_000_000})


def test_the_table_is_on_demand_and_the_bus_is_archived(assembly):
    (table, history), (bus,), (archive,) = (
        resources(assembly, kind).items() for kind in ("DynamoDB::Table", "Events::EventBus", "Events::Archive")
    )

    assert table[1]["BillingMode"] == "PAY_PER_REQUEST"
    assert [key["AttributeName"] for key in table[1]["KeySchema"]] == ["kind", "id"]
    assert history[1]["TimeToLiveSpecification"] == {"AttributeName": "expires", "Enabled": True}
    assert archive[1]["SourceArn"] == {"Fn::GetAtt": [bus[0], "Arn"]}


def test_the_rules_are_the_ones_that_the_sandbox_routes_by_and_one_alone_takes_replays(assembly):
    rules = [rule for rule in resources(assembly, "Events::Rule").values() if "EventPattern" in rule]

    on_bus = [(rule["EventPattern"], *targets(assembly, rule)) for rule in rules if "EventBusName" in rule]
    forwarded = [(rule["EventPattern"], *targets(assembly, rule)) for rule in rules if "EventBusName" not in rule]

    assert on_bus == list(routes.RULES.values())
    assert forwarded == [(pattern, "bus") for pattern in routes.FORWARDED.values()]
    assert sum(rule["EventPattern"]["replay-name"] != [{"exists": False}] for rule in rules) == 1


@pytest.mark.parametrize(
    ("stack", "ticked", "filters"),
    [
        ("example", ["provision", "consolidate", "watch"], []),
        ("other", ["provision", "consolidate"], [routes.AUDIT_FILTER]),
    ],
)
def test_each_trigger_is_connected_only_where_it_is_asked_for(assembly, stack, ticked, filters):
    (tick,) = [rule for rule in resources(assembly, "Events::Rule", stack).values() if "ScheduleExpression" in rule]

    assert (tick["ScheduleExpression"], targets(assembly, tick, stack)) == ("rate(1 minute)", ticked)
    assert [
        each["FilterPattern"] for each in resources(assembly, "Logs::SubscriptionFilter", stack).values()
    ] == filters
    assert "DeadLetterConfig" not in functions(assembly, stack)["audit"][1]  # its input holds whole pods


def test_only_the_planners_may_launch_and_nothing_may_end_another_clusters_instance(assembly):
    for name in functions(assembly):
        granted = statements(assembly, name)
        assert ("ec2:CreateFleet" in dict(granted)) == (name in ("provision", "consolidate"))
        conditions = [each["Condition"] for action, each in granted if action == "ec2:TerminateInstances"]
        owned = {"StringEquals": {"aws:ResourceTag/joiner.dev/cluster": "example"}}
        assert conditions == ([] if name in ("watch", "audit", "setup") else [owned])


def test_each_edge_of_a_budget_window_wakes_consolidate_in_the_clusters_time_zone(assembly):
    schedules = list(resources(assembly, "Scheduler::Schedule", "other").values())

    assert [each["ScheduleExpression"] for each in schedules] == ["cron(30 2 ? * SAT *)", "cron(30 22 ? * FRI *)"]
    assert {each["ScheduleExpressionTimezone"] for each in schedules} == {"Europe/Berlin"}
    event = schedules[0]["Target"]["EventBridgeParameters"]
    assert (event["Source"], event["DetailType"]) in routes.accepted_by("consolidate")
    assert resources(assembly, "Scheduler::Schedule") == {}


def test_the_command_line_can_find_the_stack_and_an_overdue_expiry_has_an_alarm(assembly):
    (parameter,) = resources(assembly, "SSM::Parameter").values()
    text = "".join(part if isinstance(part, str) else "ref" for part in parameter["Value"]["Fn::Join"][1])

    assert parameter["Name"] == "/joiner/settings/example"
    assert msgspec.json.decode(text, type=Settings, strict=False).cluster == "example"
    assert "ExpiryOverdue" in [each["MetricName"] for each in resources(assembly, "CloudWatch::Alarm").values()]


def test_a_named_role_gets_a_profile_and_is_not_created(assembly):
    (profile,) = resources(assembly, "IAM::InstanceProfile", "other").values()
    granted = dict(statements(assembly, "provision", "other"))

    assert profile["Roles"] == ["OwnRole"]
    assert "role/OwnRole" in json.dumps(granted["iam:PassRole"]["Resource"])
    assert ':parameter/team/ami"' in json.dumps(granted["ssm:GetParameters"]["Resource"])
    assert [each.get("Type") for each in resources(assembly, "EKS::AccessEntry", "other").values()] == [None] * 5
    assert "EC2_LINUX" in [each.get("Type") for each in resources(assembly, "EKS::AccessEntry").values()]


@pytest.mark.parametrize("stack", ["example", "other", "shadow", "private", "china"])
def test_cfn_lint_finds_nothing(assembly, stack):
    region = "cn-north-1" if stack == "china" else "us-east-1"
    findings = lint((assembly / f"joiner-{stack}.template.json").read_text(), regions=[region])

    assert [str(each) for each in findings if each.rule.id != "W3005"] == []  # CDK's own redundant DependsOn


def test_a_bad_manifest_stops_the_synthesis_with_its_line(tmp_path):
    (tmp_path / "clusters/prod").mkdir(parents=True)
    (tmp_path / "clusters/prod/pool.yaml").write_text(as_yaml(node_pool(wieght=3), node_class()))

    result = synthesize(tmp_path)

    assert result.returncode == 1
    assert "pool.yaml:25: error: spec.wieght: unknown field; did you mean weight?" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.glob("out/*.template.json"))


def template(assembly, stack="example"):
    return json.loads((assembly / f"joiner-{stack}.template.json").read_text())["Resources"]


def test_what_the_cluster_names_as_existing_is_used_and_never_created(assembly):
    created = resources(assembly, "IAM::Role", "private")
    granted = dict(statements(assembly, "provision", "private"))

    assert functions(assembly, "private")["watch"][1]["Role"].endswith("role/OwnWatch")
    assert [name for name in created if "Watch" in name or "Nodes" in name] == []
    assert all(each["PermissionsBoundary"].endswith("policy/Boundary") for each in created.values())
    assert resources(assembly, "IAM::InstanceProfile", "private") == {}
    assert len(resources(assembly, "EKS::AccessEntry", "private")) == 4
    assert "role/OwnNodes" in (passed := json.dumps(granted["iam:PassRole"]["Resource"]))
    assert ':role/*"' not in passed
    assert granted["kms:CreateGrant"]["Resource"].endswith("key/1234")


def test_a_private_cluster_gets_its_functions_in_the_vpc_a_rule_and_the_endpoints_listed(assembly):
    (rule,) = resources(assembly, "EC2::SecurityGroupIngress", "private").values()
    endpoints = resources(assembly, "EC2::VPCEndpoint", "private").values()

    for _, function in functions(assembly, "private").values():
        assert function["VpcConfig"]["SecurityGroupIds"] == [rule["SourceSecurityGroupId"]]
    assert (rule["GroupId"], rule["FromPort"]) == ("sg-0123456789abcdef0", 443)
    assert [each.get("VpcEndpointType", "Gateway") for each in endpoints] == ["Interface", "Gateway"]
    whole = json.loads((assembly / "joiner-private.template.json").read_text())["Resources"].values()
    retained = [
        each["Type"] for each in whole if "EC2" in each["Type"] and each.get("DeletionPolicy", "").startswith("Retain")
    ]
    assert sorted(retained) == ["AWS::EC2::SecurityGroup", "AWS::EC2::VPCEndpoint"]  # ec2, which nodes use
    assert "VpcConfig" not in functions(assembly)["provision"][1]


@pytest.mark.parametrize(("stack", "administrators"), [("example", 1), ("private", 0)])
def test_only_setup_is_an_administrator_and_only_where_it_applies_the_cluster_roles(assembly, stack, administrators):
    entries = resources(assembly, "EKS::AccessEntry", stack)

    assert ["SetupAccess" in name for name in entries if "AccessPolicies" in entries[name]] == [True] * administrators


def test_a_destroy_stops_the_events_then_releases_the_nodes_and_keeps_what_they_need(assembly):
    found = template(assembly)
    (setup,) = resources(assembly, "CloudFormation::CustomResource")

    assert all(setup in each["DependsOn"] for each in found.values() if each["Type"] == "AWS::Events::Rule")
    assert any("SetupAccess" in name for name in found[setup]["DependsOn"])
    retained = [each["Type"][5:] for each in found.values() if each.get("DeletionPolicy") == "RetainExceptOnCreate"]
    assert sorted(retained) == ["EKS::AccessEntry", "IAM::InstanceProfile", "IAM::Role", "S3::Bucket"]


def test_every_alarm_tells_the_topic_and_logs_last_as_long_as_asked(assembly):
    alarms = resources(assembly, "CloudWatch::Alarm", "private").values()

    assert len(alarms) == 10
    assert {each["AlarmActions"][0] for each in alarms} == {"arn:aws:sns:us-east-1:111122223333:pager"}
    assert {each["RetentionInDays"] for each in resources(assembly, "Logs::LogGroup", "private").values()} == {7}


def test_several_stacks_share_no_physical_name(assembly):
    def names(stack):
        fields = (
            "Name",
            "RoleName",
            "FunctionName",
            "TableName",
            "BucketName",
            "QueueName",
            "DashboardName",
            "ArchiveName",
        )
        own = (each.get("Properties", {}) for each in template(assembly, stack).values())
        return {each[field] for each in own for field in fields if isinstance(each.get(field), str)}

    assert names("example") & names("other") == set()


@pytest.mark.parametrize(("stack", "binds"), [("test", "true"), ("shadow", None), ("private", None)])
def test_setup_grants_the_right_to_bind_only_to_a_stack_that_will_bind(assembly, stack, binds):
    (setup,) = resources(assembly, "CloudFormation::CustomResource", stack).values()

    assert setup.get("Bind") == binds


def test_setup_runs_again_for_another_cluster_and_for_any_change_to_the_roles_that_it_applies(assembly):
    (example,) = resources(assembly, "CloudFormation::CustomResource").values()
    (binding,) = resources(assembly, "CloudFormation::CustomResource", "test").values()

    assert (example.get("Cluster"), binding.get("Cluster")) == ("example", "test")
    assert binding["Rbac"] == hashlib.sha256(rbac_yaml(binds_pods=True).encode()).hexdigest()


def test_an_existing_role_gets_its_rights_in_policies_that_no_other_stack_can_overwrite(assembly):
    def actions(documents):
        found = (each["Action"] for document in documents for each in document["Statement"])
        return {action for each in found for action in ([each] if isinstance(each, str) else each)}

    inline = resources(assembly, "IAM::Policy", "china").values()
    managed = resources(assembly, "IAM::ManagedPolicy", "china")
    function_id, _ = functions(assembly, "china")["consolidate"]

    assert [each["PolicyName"] for each in inline if each["Roles"] == ["OwnConsolidate"]] == []
    assert [(each["Roles"], each.get("ManagedPolicyName")) for each in managed.values()] == [
        (["OwnConsolidate"], None)
    ] * 2
    assert actions(each["PolicyDocument"] for each in managed.values()) == {
        action for action, _ in statements(assembly, "consolidate", "private") if not action.startswith("kms:")
    }
    assert set(managed) <= set(template(assembly, "china")[function_id]["DependsOn"])
    # IAM's limit. A reference in the template is about as long as the name that it stands for.
    assert all(len(json.dumps(each["PolicyDocument"], separators=(",", ":"))) < 6144 for each in managed.values())


@pytest.mark.parametrize(
    ("stack", "names"),
    [
        ("private", ["com.amazonaws.REGION.ec2", "com.amazonaws.REGION.dynamodb"]),
        (
            "china",
            [f"cn.com.amazonaws.cn-north-1.{service}" for service in ("ec2", "eks", "sts", "ecr.api", "ecr.dkr")]
            + ["com.amazonaws.cn-north-1.ssm", "com.amazonaws.cn-north-1.events", "com.amazonaws.REGION.s3"],
        ),
    ],
)
def test_endpoints_have_the_service_names_of_their_partition(assembly, stack, names):
    def text(name):
        parts = [name] if isinstance(name, str) else name["Fn::Join"][1]
        return "".join("REGION" if part == {"Ref": "AWS::Region"} else part for part in parts)

    assert [text(each["ServiceName"]) for each in resources(assembly, "EC2::VPCEndpoint", stack).values()] == names


@pytest.mark.parametrize(
    ("stack", "woken"),
    [("example", []), ("private", ["interrupt", "setup"]), ("china", ["interrupt", "audit", "setup"])],
)
def test_a_function_in_a_vpc_that_no_tick_reaches_is_invoked_daily(assembly, stack, woken):
    rules = resources(assembly, "Events::Rule", stack).values()
    daily = [rule for rule in rules if rule.get("ScheduleExpression") == "rate(1 day)"]

    assert [name for rule in daily for name in targets(assembly, rule, stack)] == woken


def test_alarms_exist_only_while_the_functions_are_on_their_tick(assembly):
    (tick,) = [name for name, rule in resources(assembly, "Events::Rule").items() if "ScheduleExpression" in rule]
    alarms = [each for each in template(assembly).values() if each["Type"] == "AWS::CloudWatch::Alarm"]

    assert {tick in each.get("DependsOn", ()) for each in alarms} == {True}
