"""Folders and files as teams keep them: beside charts, Kustomizations and policies, and saved by other programs."""

import json
from pathlib import Path

import pytest

from tests import documents as d

APP = d.as_yaml(d.node_pool(), d.node_class(), d.deployment("web", 2))
HEADER = "name,arch,vcpu,memory_mib,gpus,gpu_manufacturer,max_enis,ipv4_per_eni,hypervisor,on_demand_usd_per_hour"


def write(**files):
    for name, text in ({"app.yaml": APP} | files).items():
        path = Path("repo", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def planned(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["launch"]


def pods_in(result):
    return sum(len(node["pods"]) for node in planned(result))


def plan_of(joiner, *documents, options=()):
    return joiner("plan", "-", "-o", "json", *options, stdin=d.as_yaml(*documents))


def test_other_tools_files_are_passed_over_with_a_note(joiner):
    others = {
        "Chart.yaml": "apiVersion: v2\nname: shop\nversion: 1.0.0\n",
        "values.yaml": "kind: DaemonSet\nreplicaCount: 2\n",
        "values-prod.yaml": "image: {{ tag }}\nimage: twice\n",
        "policy.json": '{"Version": "2012-10-17", "Statement": [{"Resource": ${ARN}}]}',
        "kustomization.yaml": "resources: [app.yaml]\n",
        "tasks.yaml": "- name: install\n  shell: make\n",
        "templates/service.yaml": "kind: Service\nmetadata:\n  name: {{ .Release.Name }}\n",
    }
    write(**others)

    result = joiner("plan", "repo", "-o", "json")

    assert pods_in(result) == 2
    assert [name for name in others if f"repo/{name}: note: skipped" not in result.stderr] == []
    assert joiner("validate", "repo", "--strict").exit_code == 0


@pytest.mark.parametrize(
    "text",
    [
        "metadata: {name: gpu}\nspec: {}\n",
        "apiVersion: karpenter.sh/v1\nkind: NodePool\nspec: [\n",
        "apiversion: karpenter.sh/v1\nKind: NodePool\n",
        "version 1, stored elsewhere\n",
    ],
)
def test_a_damaged_manifest_in_a_folder_is_still_an_error(joiner, text):
    write(**{"gpu.yaml": text})

    assert joiner("plan", "repo").exit_code == 1


def test_a_file_that_is_named_has_to_be_a_manifest(joiner):
    write(**{"values.yaml": "replicaCount: 2\n"})

    assert joiner("validate", "repo/app.yaml", "./repo/values.yaml").exit_code == 1


@pytest.mark.parametrize(
    ("files", "warning", "is_deployable"),
    [
        ({"kustomization.yaml": "replicas: [{name: web, count: 12}]"}, "changes the objects by replicas", True),
        ({"Kustomization": "replicas: [{name: web, count: 12}]"}, "changes the objects by replicas", True),
        (
            {"kustomization.yaml": "resources: [app.yaml]", "old.yaml": d.as_yaml(d.deployment("old", 0))},
            "repo/old.yaml: warning: is read, though its folder's Kustomization does not list it",
            True,
        ),
        (
            {"db.yaml": "{apiVersion: postgresql.cnpg.io/v1, kind: Cluster, metadata: {name: db}}"},
            "1 Cluster.postgresql.cnpg.io are left out",
            True,
        ),
        ({"kustomization.yaml": "resources: [app.yaml, ../base]"}, "adds objects from outside the input", True),
        (
            {"kustomization.yaml": "patches: [{path: more.yaml}]", "more.yaml": d.as_yaml(d.deployment("web", 6))},
            "repo/more.yaml: warning: is a Kustomize patch",
            False,
        ),
        (
            {"c/Chart.yaml": "name: c", "c/templates/a.yaml": "kind: Deployment\nx: {{ .Values.x }}"},
            "helm template",
            True,
        ),
        (
            {"job.yaml": "{apiVersion: batch/v1, kind: CronJob, spec: {a: {containers: []}}}"},
            "1 CronJob are left out",
            True,
        ),
    ],
)
def test_what_a_plan_leaves_out_gets_a_warning(joiner, files, warning, is_deployable):
    write(**files)

    result = joiner("plan", "repo", "-o", "json")

    assert pods_in(result) == 2
    assert [line for line in result.stderr.splitlines() if warning in line and ": warning: " in line]
    assert (joiner("validate", "repo").exit_code == 0) == is_deployable


def test_an_argo_rollout_is_planned_with_its_own_template_or_a_deployments(joiner):
    header = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout"}
    own = d.deployment("front", 3) | header
    reference = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "back"}
    referring = header | {"metadata": {"name": "back"}, "spec": {"replicas": 4, "workloadRef": reference}}
    pool = d.node_pool(), d.node_class()

    assert pods_in(plan_of(joiner, *pool, own, referring, d.deployment("back", 1))) == 7
    assert "this Rollout's pods are left out" in plan_of(joiner, *pool, referring).stderr


@pytest.mark.parametrize(
    "spec",
    [
        {"role": "KarpenterNodeRole-${CLUSTER_NAME}"},
        {"amiSelectorTerms": [{"alias": "al2023@${ALIAS_VERSION}"}]},
        {"amiFamily": "AL2023", "amiSelectorTerms": [{"id": "${AMI_ID}"}]},
        {"subnetSelectorTerms": [{"id": "$SUBNET"}]},
    ],
)
def test_a_variable_that_no_plan_depends_on_blocks_only_a_deploy(joiner, spec):
    documents = d.node_pool(), d.node_class(**spec), d.pod("a")

    result = plan_of(joiner, *documents)

    assert (pods_in(result), "unexpanded variable" in result.stderr) == (1, True)
    assert joiner("validate", "-", stdin=d.as_yaml(*documents)).exit_code == 1


@pytest.mark.parametrize(
    ("documents", "options", "zone"),
    [
        ([d.node_pool(requirements=[d.needs(d.ZONE, "In", "eu-west-1b")])], [], "eu-west-1b"),
        ([d.node_pool(requirements=[d.needs(d.ZONE, "In", "us-east-1f")])], [], "us-east-1f"),
        ([d.node_pool(requirements=[d.needs(d.ZONE, "In", "us-west-2-lax-1a")])], [], "us-west-2-lax-1a"),
        ([d.node_pool(requirements=[d.needs("topology.kubernetes.io/region", "In", "eu-west-1")])], [], "eu-west-1a"),
        ([d.cluster(region="ap-south-1"), d.node_pool()], [], "ap-south-1a"),
        ([d.node_pool()], ["--zones", "us-east-1-wl1-bos-wlz-1"], "us-east-1-wl1-bos-wlz-1"),
    ],
)
def test_zones_follow_the_input(joiner, documents, options, zone):
    (node,) = planned(plan_of(joiner, *documents, d.node_class(), d.pod("a"), options=options))

    assert node["zone"] == zone


def test_a_zone_id_of_another_region_asks_for_zones(joiner):
    documents = d.node_pool(requirements=[d.needs("topology.k8s.aws/zone-id", "In", "euw1-az1")]), d.node_class()

    assert "a pool names euw1-az1" in plan_of(joiner, *documents).stderr
    assert "a pool names" not in plan_of(joiner, *documents, options=["--zones", "eu-west-1a"]).stderr


def test_json_is_read_as_json_and_its_faults_keep_their_lines(joiner):
    annotated = d.pod("a", metadata={"annotations": {"owner": "launch team \N{ROCKET}", "half": "\ud83d"}})
    write(**{"pods.json": json.dumps(annotated, indent="\t") + json.dumps(d.pod("b")).replace("/", "\\/")})
    assert pods_in(joiner("plan", "repo", "-o", "json")) == 4

    text = json.dumps(d.node_pool("other", weight="heavy"), indent=2)
    write(**{"pods.json": text})
    line = text[: text.index("heavy")].count("\n") + 1
    assert f"repo/pods.json:{line}: error: spec.weight" in joiner("validate", "repo").stderr

    write(**{"pods.json": '{\n"apiVersion": "v1"\n"kind": "Pod"}'})
    assert "repo/pods.json:3: error: not valid JSON" in joiner("validate", "repo").stderr


@pytest.mark.parametrize(
    ("delimiter", "memory", "price"),
    [
        (";", "65536", "0,768"),
        (";", "65.536", "0,768 $"),
        ("\t", "65\N{NO-BREAK SPACE}536,00", "0,768"),
        (",", '"65,536"', "$0.768"),
        (",", '"65,536.00"', "USD 7.68E-01"),
        (",", "65536", '"0,768"'),
    ],
)
def test_a_catalogue_from_a_spreadsheet_gives_the_same_plan(joiner, delimiter, memory, price):
    row = ["m7i.4xlarge", "amd64", "16", memory, "0", "", "8", "30", "nitro", price]
    Path("prices.csv").write_text(f"{HEADER.replace(',', delimiter)}\r\n{delimiter.join(row)}\r\n")

    result = plan_of(
        joiner, d.node_pool(), d.node_class(), d.pod("a", "1", "50Gi"), options=["--catalog", "prices.csv"]
    )

    assert [node["hourlyPrice"] for node in planned(result)] == [0.768]


@pytest.mark.parametrize(("price", "message"), [('"1,536"', "decimals or thousands"), ("€0.768", "write dollars")])
def test_a_price_that_could_mean_two_things_is_named(joiner, price, message):
    Path("prices.csv").write_text(f"{HEADER}\nm7i.4xlarge,amd64,16,65536,0,,8,30,nitro,{price}\n")

    result = plan_of(joiner, d.node_pool(), d.node_class(), options=["--catalog", "prices.csv"])

    assert (result.exit_code, message in result.stderr) == (1, True)
