"""From a cluster with only CoreDNS pending, to seeing it, replaying it and taking it away again."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from joiner.aws import fleet
from joiner.model.records.node_claims import JOIN_SECONDS
from joiner_sandbox.cloud.account import CLUSTER_ROLE
from tests.documents import (
    CAPACITY_TYPE,
    FAMILY,
    as_yaml,
    aws_node,
    cluster,
    consolidating,
    deployment,
    needs,
    node_class,
    node_pool,
    pod,
    pod_budget,
    pod_term,
    preferred,
)

SPOT = [needs(CAPACITY_TYPE, "In", "spot")]
COREDNS = deployment(
    "coredns",
    2,
    "100m",
    "70Mi",
    priorityClassName="system-cluster-critical",
    tolerations=[{"key": "CriticalAddonsOnly", "operator": "Exists"}],
    affinity=preferred("podAntiAffinity", pod_term("coredns")),
)
ROLES = "/apis/rbac.authorization.k8s.io/v1/clusterroles"


def as_json(command, *arguments):
    return json.loads(command(*arguments, "-o", "json").stdout)


def custom_resource(loop, request_type, **fields):
    """Calls the setup function as CloudFormation would, and returns its response."""
    answers = []

    class Bucket(BaseHTTPRequestHandler):
        def do_PUT(self):
            answers.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        request = {"RequestType": request_type, "StackId": "s", "RequestId": "r", "LogicalResourceId": "Setup"}
        request |= {"ResponseURL": f"http://127.0.0.1:{server.server_port}/", "ResourceProperties": {"Rbac": "digest"}}
        loop.lambdas.invoke("setup", request | fields)
    return answers[0]


def meanwhile(loop, monkeypatch):
    """Runs the functions whenever a command sleeps, since the command is waiting for them."""
    sleep, is_inside = loop.clock.sleep, []

    def step(seconds):
        sleep(seconds)
        if not is_inside:
            is_inside.append(True)
            if loop.boot():
                loop.box.tick("provision")
            loop.box.deliver()
            is_inside.clear()

    monkeypatch.setattr(loop.clock, "sleep", step)


def test_from_init_to_coredns_running_and_then_a_destroy_that_leaves_the_nodes_working(
    loop, command, tmp_path, monkeypatch
):
    loop.start()
    monkeypatch.chdir(tmp_path)
    loop.submit(COREDNS, pending=2)
    assert command("init", "test").exit_code == command("validate", "--strict", "clusters/test").exit_code == 0
    loop.redeploy(
        *(each for file in (tmp_path / "clusters/test").iterdir() for each in yaml.safe_load_all(file.read_text()))
    )
    loop.kube.call("DELETE", f"{ROLES}/joiner")
    loop.kube.patch(f"{ROLES}/joiner-watch", {"rules": []})
    loop.kube.call("DELETE", f"{ROLES}/joiner-bind")
    findings = command("doctor").stdout

    installed = custom_resource(loop, "Create", ResourceProperties={"Rbac": "digest", "Bind": "true"})
    assert ("joiner rbac clusters/NAME | kubectl apply" in findings, "joiner-bind is missing" in findings) == (
        True,
        True,
    )
    assert (installed["Status"], command("doctor").exit_code) == ("SUCCESS", 0)
    assert [role for role in loop.box.aws.call("iam", "list_roles")["Roles"] if "spot" in role["Path"]]
    loop.minutes_until(lambda: len(loop.running()) == 2)
    assert loop.events("Nominated")

    loop.apply(pod_budget("coredns", minAvailable=2))
    loop.box.tick("consolidate")
    loop.kube.patch(
        f"/api/v1/nodes/{loop.alive()[0].hostname}",
        {"spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}},
    )
    custom_resource(loop, "Delete", PhysicalResourceId="joiner-another-cluster")
    assert loop.tainted()
    assert custom_resource(loop, "Delete", PhysicalResourceId=installed["PhysicalResourceId"])["Status"] == "SUCCESS"
    assert (loop.tainted(), len(loop.running())) == ([], 2)
    assert not [node for node in loop.kube.nodes() if node["metadata"].get("finalizers")]


def test_a_setup_that_cannot_reach_the_cluster_says_so_and_its_rollback_does_nothing(loop):
    loop.start()
    loop.time_out("POST /apis/rbac", times=99)

    failed = custom_resource(loop, "Create")

    assert (failed["Status"], "`network`" in failed["Reason"]) == ("FAILED", True)
    with loop.recording() as calls:
        assert custom_resource(loop, "Delete", PhysicalResourceId=failed["PhysicalResourceId"])["Status"] == "SUCCESS"
    assert calls == []


def test_a_first_deploy_gives_the_alarms_on_missing_data_their_first_data_point(loop, assembly):
    loop.start(refresh=False)
    resources = json.loads((assembly / "joiner-test.template.json").read_text())["Resources"].values()
    alarms = [each["Properties"] for each in resources if each["Type"] == "AWS::CloudWatch::Alarm"]
    heartbeats = [alarm["MetricName"] for alarm in alarms if alarm["TreatMissingData"] == "breaching"]

    created = custom_resource(loop, "Create")
    custom_resource(loop, "Update", PhysicalResourceId=created["PhysicalResourceId"])

    assert [loop.lambdas.metric(name) for name in heartbeats] == [[0], [0]]


def test_the_daily_invocation_of_idle_functions_does_nothing(loop, assembly):
    loop.start(refresh=False)
    resources = json.loads((assembly / "joiner-china.template.json").read_text())["Resources"]
    rules = [each["Properties"] for each in resources.values() if each["Type"] == "AWS::Events::Rule"]
    (daily,) = [rule for rule in rules if rule.get("ScheduleExpression") == "rate(1 day)"]

    with loop.recording() as calls:
        for target in daily["Targets"]:
            handler = resources[target["Arn"]["Fn::GetAtt"][0]]["Properties"]["Handler"]
            loop.lambdas.invoke(handler.split(".")[1], json.loads(target["Input"]))

    assert (calls, loop.lambdas.output) == ([], [])


def test_init_finds_what_exists_and_writes_shadow_beside_another_autoscaler(loop, command, tmp_path, monkeypatch):
    loop.start(node_pool(), node_class(securityGroupSelectorTerms=[{"name": "nodes"}]))
    monkeypatch.chdir(tmp_path)
    iam, role = lambda name, **fields: loop.box.aws.call("iam", name, **fields), "KarpenterNodeRole-test"
    for name in (CLUSTER_ROLE, role):
        iam(
            "create_role",
            RoleName=name,
            AssumeRolePolicyDocument="{}",
            PermissionsBoundary="arn:aws:iam::123456789012:policy/Fence",
        )
    iam("create_instance_profile", InstanceProfileName="nodes")
    iam("add_role_to_instance_profile", InstanceProfileName="nodes", RoleName=role)
    loop.box.account.authorize_node_role(role)
    loop.box.account.described = {"resourcesVpcConfig": {"endpointPublicAccess": False, "endpointPrivateAccess": True}}
    loop.apply(deployment("karpenter", 1))
    (tmp_path / "app.py").write_text("# mine\n")

    assert command("init", "test").exit_code == 0

    spec = yaml.safe_load((tmp_path / "clusters/test/cluster.yaml").read_text())["spec"]
    assert (spec["mode"], spec["account"], len(spec["network"]["subnets"])) == ("shadow", "123456789012", 3)
    assert spec["placement"] == "bind"
    assert {"ec2", "eks", "dynamodb", "ecr.dkr"} < set(spec["network"]["endpoints"])
    assert (spec["existing"]["nodeRole"], spec["existing"]["instanceProfiles"]) == (role, {role: "nodes"})
    assert spec["existing"]["permissionsBoundary"].endswith("policy/Fence")
    assert (
        command("validate", "--strict", "clusters/test").exit_code == command("doctor", "clusters/test").exit_code == 0
    )
    assert (tmp_path / "app.py").read_text() == "# mine\n"
    assert "is left as it is" in command("init", "test").stderr


def test_doctor_finds_each_fault_and_prints_its_fix(loop, command):

    loop.start()
    account = loop.box.account
    network = {"publicAccessCidrs": ["203.0.113.0/24"]}
    account.version = "1.34"  # which has no AL2 images
    account.described = {
        "accessConfig": {"authenticationMode": "CONFIG_MAP"},
        "logging": {},
        "resourcesVpcConfig": network,
    }
    account.fleets.vcpu_quotas["on-demand"], account.fleets.denied_actions = 5, {"ec2:CreateFleet"}
    account.lambda_concurrency = {"ConcurrentExecutions": 10, "UnreservedConcurrentExecutions": 10}
    loop.redeploy(
        cluster(triggers=["audit"], account="999999999999"),
        node_pool(),
        node_class(role="Unknown"),
        node_class("lost", amiSelectorTerms=[{"alias": "al2@v20240101"}]),
    )
    hook = {"name": "policy.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None"}
    hook |= {"clientConfig": {"service": {"namespace": "policy", "name": "absent"}}}
    hook |= {"rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}]}
    hook |= {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}}}
    hooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
    loop.kube.call("POST", hooks, {"metadata": {"name": "policy"}, "webhooks": [hook]})
    loop.apply(deployment("cluster-autoscaler", 1), aws_node(ENABLE_PREFIX_DELEGATION="true"))
    loop.clock.jump(600)

    result = command("doctor", "-o", "json")

    loop.kube.call("DELETE", hooks)
    checks = json.loads(result.stdout)["checks"]
    assert result.exit_code == 1
    assert all(each["status"] != "ok" and each["fix"] and "not checked" not in each["finding"] for each in checks), (
        checks
    )
    assert len({each["check"] for each in checks}) == 12
    assert loop.box.aws.call("ec2", "describe_launch_templates")["LaunchTemplates"] == []


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({"existing": {"nodeRole": "absent"}}, "the role absent does not exist"),
        ({"existing": {"nodeRole": "nodes"}}, "nodes has a path"),
        ({"existing": {"instanceProfiles": {"nodes": "absent"}}}, "no instance profile absent holds"),
        ({"network": {"subnets": ["subnet-00000000"]}}, "has no subnet-00000000"),
        ({"network": {}}, "no NAT, and the functions cannot reach ec2, eks"),
    ],
)
def test_doctor_fails_a_folder_that_could_not_deploy(loop, command, tmp_path, change, finding):
    loop.start()
    loop.box.aws.call("ssm", "delete_parameter", Name="/joiner/settings/test")
    loop.box.aws.call("iam", "create_role", RoleName="nodes", Path="/eks/", AssumeRolePolicyDocument="{}")
    own = loop.box.aws.call("eks", "describe_cluster", name="test")["cluster"]["resourcesVpcConfig"]
    if "network" in change:
        real = {"vpc": own["vpcId"], "subnets": own["subnetIds"], "clusterSecurityGroup": own["clusterSecurityGroupId"]}
        change = {"network": real | change["network"]}
    (tmp_path / "all.yaml").write_text(as_yaml(cluster(**change), node_pool(), node_class()))

    result = command("doctor", str(tmp_path))

    assert (result.exit_code, finding in result.stdout) == (1, True), result.stdout
    assert command("doctor", str(tmp_path), "--cluster", "another").exit_code == 2


def test_the_smoke_test_launches_one_node_though_provision_is_woken_meanwhile(loop, command, monkeypatch):
    loop.start()
    meanwhile(loop, monkeypatch)
    send = fleet.send
    monkeypatch.setattr(fleet, "send", lambda *call: (loop.box.tick("provision"), send(*call))[1])

    assert command("doctor", "--smoke").exit_code == 0
    assert (len(loop.launched()), loop.alive()) == (1, [])


@pytest.mark.parametrize("is_idempotent", [True, False])
def test_the_smoke_test_takes_one_tainted_node_through_its_life(loop, command, monkeypatch, is_idempotent):
    loop.start()
    meanwhile(loop, monkeypatch)
    taints = []
    loop.on_call(
        "POST /api/v1/namespaces/default/pods/", lambda _: taints.extend(loop.taints(loop.launched()[0].hostname))
    )
    if not is_idempotent:
        monkeypatch.setattr(loop.fleets, "_answers", type("Forgetful", (dict,), {"__contains__": lambda *_: False})())

    report = as_json(command, "doctor", "--smoke")

    steps = [each["check"].removeprefix("smoke, ") for each in report["checks"] if each["check"].startswith("smoke")]
    if is_idempotent:
        assert steps == ["launch", "repeated ClientToken", "join", "pod", "drain and termination"], report
        assert (report["ok"], loop.alive(), loop.kube.nodes(), "joiner.dev/smoke" in taints) == (True, [], [], True)
    else:
        assert (report["ok"], "a repeated ClientToken gave" in report["checks"][-1]["finding"]) == (False, True)
        assert (len(loop.launched()), len(loop.alive())) == (2, 1)


def test_status_and_explain_show_pools_nodes_cost_and_why_a_pod_waits(loop, command):
    loop.start(
        node_pool(limits={"cpu": 8}, template={"expireAfter": "1h"}),
        node_pool("idle", [needs(FAMILY, "In", "m7g")], limits={"cpu": 0}),
    )
    loop.submit(
        deployment("web", 1, annotations={"karpenter.sh/do-not-disrupt": "true"}), pod("huge", "900"), pending=2
    )
    loop.box.tick("provision")
    assert (
        "waits (Launching)"
        in command(
            "explain",
            f"pod/{next(p for p in loop.unschedulable() if 'web' in p['metadata']['name'])['metadata']['name']}",
        ).stdout
    )
    loop.minutes_until(loop.running)
    loop.clock.jump(3600)
    loop.minute()

    report, (machine,) = as_json(command, "status"), loop.launched()

    assert (report["hourlyCost"], report["pendingPods"], report["silent"]) == (machine.price, {"TooLarge": 1}, False)
    assert [(each["pool"], each["nodes"]) for each in report["pools"]] == [("default", 1), ("idle", 0)]
    assert report["pools"][0]["limits"] == {"cpu": "25% of 8 CPU"}
    assert re.search(rf"{machine.hostname} +default +c7i.large .* stays \(DoNotDisrupt\)", command("status").stdout)
    assert as_json(command, "explain", "huge", "-n", "default")["code"] == "TooLarge"
    assert "it expired" in loop.events("DisruptionBlocked")[0]["message"]


def test_status_watch_prints_each_change_until_interrupted(loop, command, monkeypatch):
    loop.start()
    changes = iter([lambda: None, lambda: command("pause")])

    def sleep(_):
        if (change := next(changes, None)) is None:
            raise KeyboardInterrupt
        change()

    monkeypatch.setattr(loop.clock, "sleep", sleep)

    result = command("status", "--watch", "-o", "json")

    assert (result.exit_code, [len(json.loads(line)["pauses"]) for line in result.stdout.splitlines()]) == (0, [0, 1])


def test_a_replay_shows_each_decision_again_and_an_old_spot_warning_touches_nothing(
    loop, command, tmp_path, monkeypatch
):
    secret = deployment("web", 4, "900m", annotations={"note": "hunter2"})
    secret["spec"]["template"]["spec"]["containers"][0] |= {
        "env": [{"name": "KEY", "value": "hunter2"}],
        "args": ["hunter2"],
    }
    loop.start(consolidating(), node_class(userData="#!/bin/sh\necho hunter2"))
    loop.run_fleet(secret, pods=4)
    loop.rescale(web=1)
    loop.minutes_until(lambda: loop.evicted() and loop.is_at_rest())
    (machine,) = loop.alive()
    loop.box.warn_spot(machine.instance_id)
    list(loop.box.due())  # archived, and never delivered
    (changed := tmp_path / "pools.yaml").write_text(
        as_yaml(consolidating(requirements=SPOT), node_class(userData="#!/bin/sh\necho hunter2"))
    )
    meanwhile(loop, monkeypatch)

    with loop.recording() as calls:
        report = as_json(command, "replay", "--since", "24h", "--config", str(changed))

    first, second = report["decisions"]
    assert [(row["function"], row["now"] == row["then"], row["local"]) for row in (first, second)] == [
        ("provision", True, False),
        ("consolidate", True, False),
    ]
    assert second["then"]["remove"][0].endswith("Underutilized")
    assert first["withConfig"]["launch"][0].endswith("spot")
    assert report["hourlyDifference"] < 0
    assert set(calls) == {"s3.GetObject", "s3.PutObject"}
    assert "EC2 Spot Instance Interruption Warning" in [event["detail-type"] for event in loop.box.bus.archive]
    assert loop.lambdas.logs("Replayed event") == []  # only Decisions cost an invocation
    assert (loop.alive(), loop.tainted()) == ([machine], [])
    saved = loop.box.aws.call("s3", "get_object", Bucket="joiner-sandbox", Key=second["snapshot"])["Body"].read()
    assert (b"web" in gzip.decompress(saved), b"hunter2" in gzip.decompress(saved)) == (True, False)
    loop.box.bus.archive.clear()
    assert "2 decision(s), 0 different" in command("replay").stdout


@pytest.mark.parametrize("drain", [False, True])
def test_uninstall_lets_the_nodes_go_or_removes_them(loop, command, monkeypatch, drain):
    loop.start()
    loop.run_fleet(deployment("web", 2), pods=2)
    meanwhile(loop, monkeypatch)

    result = command("uninstall", *["--drain"] * drain)
    loop.minute()

    assert f"{1 - drain} of its node(s) keep running" in result.stdout
    assert (len(loop.launched()), len(loop.alive()), len(loop.evicted())) == (1, 1 - drain, 2 * drain)
    assert not [node for node in loop.kube.nodes() if node["metadata"].get("finalizers")]


def test_every_metric_that_is_charted_or_alarmed_is_emitted(loop, assembly):
    dead_receiver = {"endpoint": "http://127.0.0.1:1/v1/metrics"}
    loop.start(cluster(limits={"cpu": 99}, otlp=dead_receiver), node_pool(requirements=SPOT, limits={"cpu": 99}))
    loop.run_fleet(deployment("web", 1), pods=1)
    loop.minute()
    loop.box.tick("export")
    loop.time_out("ec2.CreateFleet", times=2)
    loop.box.kubelets.broken = lambda _: True
    loop.box.warn_spot(loop.launched()[0].instance_id)
    loop.box.deliver()
    for _ in range(3):
        loop.clock.jump(JOIN_SECONDS)
        loop.box.tick("provision")
    loop.redeploy(cluster(pools={"default": {"standby": {"nodes": 1, "instanceType": "m7i.large"}}}), node_pool())
    loop.box.tick("consolidate")

    records = [(line, line["_aws"]["CloudWatchMetrics"][0]) for line in loop.lambdas.output if "_aws" in line]
    emitted = {
        (each["Name"], *sorted(f"{key}={line[key]}" for key in own["Dimensions"][0]))
        for line, own in records
        for each in own["Metrics"]
    }
    resources = json.loads((assembly / "joiner-test.template.json").read_text())["Resources"].values()
    alarms = [each["Properties"] for each in resources if each["Type"] == "AWS::CloudWatch::Alarm"]
    wanted = {(each["MetricName"], "Cluster=test") for each in alarms if each["Namespace"] == "Joiner"}
    (body,) = [each["Properties"]["DashboardBody"] for each in resources if each["Type"].endswith("Dashboard")]
    widgets = json.loads("".join(part if isinstance(part, str) else "ref" for part in body["Fn::Join"][1]))["widgets"]
    for line in (line for widget in widgets for line in widget["properties"].get("metrics", ())):
        if len(line) == 1:
            search = re.search(r'{Joiner,Cluster,Reason} MetricName="(\w+)" Cluster="test"', line[0]["expression"])
            wanted.add((search[1], "Cluster=test", "Reason=SpotInterruption"))
        else:
            wanted.add(
                (line[1], *sorted(f"{key}={value}" for key, value in zip(line[2:-1:2], line[3:-1:2], strict=True)))
            )
    assert len(wanted) > 20
    assert wanted - emitted == set()
    assert len(emitted) <= 40


def test_the_policy_check_refuses_what_the_conditions_refuse(policies):
    instance = "arn:aws:ec2:REGION:123456789012:instance/i-1"

    def may(function, action, key, cluster):
        return policies.allows(function, action, instance, {f"aws:{key}/joiner.dev/cluster": cluster})

    assert [may("interrupt", "ec2:TerminateInstances", "ResourceTag", each) for each in ("test", "other")] == [
        True,
        False,
    ]
    assert [may("provision", "ec2:RunInstances", "RequestTag", each) for each in ("test", None)] == [True, False]
    assert not may("interrupt", "ec2:RunInstances", "RequestTag", "test")


def test_status_covers_every_cluster_of_the_region_though_one_cannot_be_read(loop, command):
    loop.start()
    loop.run_fleet(deployment("web", 1), pods=1)
    loop.minute()
    own = loop.box.aws.call("ssm", "get_parameter", Name="/joiner/settings/test")["Parameter"]["Value"]
    for name, value in (("broken", "{"), ("twin", own.replace('"test"', '"twin"'))):
        loop.box.aws.call("ssm", "put_parameter", Name=f"/joiner/settings/{name}", Type="String", Value=value)

    result = command("status", "--all-clusters", "-o", "json")

    report = json.loads(result.stdout)
    assert [each["cluster"] for each in report["clusters"]] == ["test", "twin"]
    assert (result.exit_code, [each["cluster"] for each in report["errors"]]) == (1, ["broken"])
    assert report["hourlyCost"] == pytest.approx(2 * loop.alive()[0].price)
    assert re.search(r"twin +active +1 .* v1\.[0-9]+\.0", command("status", "--all-clusters").stdout)


def test_in_shadow_mode_setup_changes_nothing_and_a_destroy_does_not_abandon_nodes(loop):
    loop.start(cluster(mode="shadow"))
    with loop.recording() as calls:
        installed = custom_resource(loop, "Create", ResourceProperties={"Rbac": "", "Shadow": "true"})
        deleted = custom_resource(loop, "Delete", PhysicalResourceId=installed["PhysicalResourceId"])
    assert (installed["Status"], deleted["Status"], calls) == ("SUCCESS", "SUCCESS", ["dynamodb.Query"])

    loop.redeploy(node_pool())
    loop.run_fleet(deployment("web", 1), pods=1)
    loop.redeploy(cluster(mode="shadow"), node_pool())
    refused = custom_resource(loop, "Delete", PhysicalResourceId=installed["PhysicalResourceId"])
    assert (refused["Status"], "Deploy with mode: active" in refused["Reason"]) == ("FAILED", True)
