import json
from pathlib import Path

import pytest

from tests.documents import (
    CAPACITY_TYPE,
    FAMILY,
    ZONE,
    as_yaml,
    cluster,
    consolidating,
    needs,
    node,
    node_class,
    pod,
    pod_budget,
)

PRICES = """name,arch,vcpu,memory_mib,gpus,gpu_manufacturer,max_enis,ipv4_per_eni,hypervisor,on_demand_usd_per_hour,\
spot_usd_per_hour
m7i.large,amd64,2,8192,0,,3,10,nitro,0.1,0.04
r7i.large,amd64,2,16384,0,,3,10,nitro,0.13,0.05
"""
POOL = consolidating()


def worker(name, capacity_type="on-demand", pool="default", kubelet="v1.32.3-eks-473151a", **fields):
    status = {"nodeInfo": {"kubeletVersion": kubelet}, "conditions": [{"type": "Ready", "status": "True"}]}
    status["allocatable"] = {"cpu": "1930m", "memory": "7Gi", "pods": "29"}
    metadata = {
        "ownerReferences": [{"kind": "ReplicaSet", "name": "web", "controller": True}],
        "labels": {"app": "web"},
    }
    return [
        node(name, "m7i.large", pool, labels={CAPACITY_TYPE: capacity_type}, status=status, **fields),
        pod(f"web-{name}", "1500m", nodeName=name, metadata=metadata),
    ]


FLEET = [*worker("a"), *worker("b")]


def images(*terms, **spec):
    return node_class(amiSelectorTerms=list(terms), **spec)


@pytest.fixture
def diff(joiner):
    Path("prices.csv").write_text(PRICES)

    def run(base, head, objects=FLEET, output="json"):
        for name, documents in (("base", base), ("head", head)):
            kinds = {each["kind"] for each in documents}
            defaults = [each for each in (POOL, node_class()) if each["kind"] not in kinds]
            Path(name).mkdir(exist_ok=True)
            Path(name, "all.yaml").write_text(as_yaml(*documents, *defaults))
        result = joiner("diff", "base", "head", "-", "--catalog", "prices.csv", "-o", output, stdin=as_yaml(*objects))
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout) if output == "json" else result.stdout

    return run


def reasons(report):
    return {each["node"]: each["reason"] for each in report["drifted"]}


def has_note(report, text):
    return any(text in note for note in report["notes"])


@pytest.mark.parametrize("head", [POOL, consolidating(weight=10, limits={"cpu": 100}, budgets=["1"])])
def test_a_change_that_reaches_no_node_drifts_none(diff, head):
    report = diff([], [head])

    assert (report["drifted"], report["podsRestarted"], report["unschedulable"]) == ([], 0, [])
    assert report["monthlyCost"] == {"now": 146, "base": 146, "head": 146}


@pytest.mark.parametrize(
    ("base", "head", "reason", "doubt"),
    [
        ([], [consolidating(labels={"team": "shop"})], "labels changed in pool default or its node class", None),
        ([], [node_class(userData="#!/bin/sh\ntrue")], "userData changed in pool default or its node class", None),
        (
            [images({"alias": "al2023@v20250101"})],
            [images({"alias": "al2023@v20250202"})],
            "its AMI changes from al2023@v20250101 to al2023@v20250202",
            None,
        ),
        (
            [images({"id": "ami-1"}, amiFamily="AL2023")],
            [images({"id": "ami-2"}, amiFamily="AL2023")],
            "its AMI changes from ami-1 to ami-2",
            None,
        ),
        (
            [],
            [images({"alias": "al2023@v20250202"})],
            "its AMI changes from al2023@latest to al2023@v20250202",
            "select the same AMI",
        ),
        (
            [cluster(kubernetesVersion="1.32")],
            [cluster(kubernetesVersion="1.33")],
            "its AMI is for Kubernetes 1.32, and is replaced once the control plane has 1.33",
            None,
        ),
        (
            [node_class(securityGroupSelectorTerms=[{"id": "sg-1"}])],
            [node_class(securityGroupSelectorTerms=[{"id": "sg-2"}])],
            "its node class now selects the security groups sg-2",
            None,
        ),
    ],
)
def test_an_edit_that_replaces_every_node_says_why(diff, base, head, reason, doubt):
    report = diff(base, head)

    assert (reasons(report), report["podsRestarted"], report["unschedulable"]) == ({"a": reason, "b": reason}, 2, [])
    assert report["monthlyCost"]["base"] == report["monthlyCost"]["head"] == 146
    assert has_note(report, doubt) if doubt else not has_note(report, "of pool default:")


@pytest.mark.parametrize(
    ("base", "head", "note"),
    [
        ([], [node_class(subnetSelectorTerms=[{"tags": {"tier": "private"}}])], "subnetSelectorTerms no longer match"),
        ([], [node_class(securityGroupSelectorTerms=[{"name": "nodes"}])], "match other groups"),
        ([], [cluster(mode="handBack")], "The change of mode"),
        (
            [cluster(kubernetesVersion="1.32"), images({"id": "ami-1"}, amiFamily="AL2023")],
            [cluster(kubernetesVersion="1.33"), images({"id": "ami-1"}, amiFamily="AL2023")],
            "only with a new AMI",
        ),
    ],
)
def test_what_only_the_account_knows_is_said(diff, base, head, note):
    report = diff(base, head)

    assert (report["drifted"], has_note(report, note)) == ([], True)


def test_only_the_nodes_that_a_change_reaches_drift(diff):
    objects = [*worker("old"), *worker("new", kubelet="v1.33.1"), *worker("group", pool=None)]
    assert list(reasons(diff([], [cluster(kubernetesVersion="1.33")], objects))) == ["old"]

    either = consolidating(requirements=[needs(CAPACITY_TYPE, "In", "spot", "on-demand")])
    assert list(reasons(diff([either], [], [*worker("a"), *worker("b", "spot")]))) == ["b"]


def test_a_change_from_spot_to_on_demand_raises_the_settled_cost_though_it_is_held_up_for_now(diff):
    spot = consolidating(requirements=[needs(CAPACITY_TYPE, "In", "spot")])

    report = diff([spot], [], [*worker("a", "spot"), *worker("b", "spot"), pod_budget("web", maxUnavailable=0)])

    assert [each["blockedBy"]["code"] for each in report["drifted"]] == ["PodDisruptionBudget"] * 2
    assert report["monthlyCost"] == {"now": 58.4, "base": 58.4, "head": 146}


def test_a_zone_that_has_no_node_yet_can_take_the_pods(diff):
    report = diff([], [consolidating(requirements=[needs(ZONE, "In", "us-east-1d"), needs(FAMILY, "In", "r7i")])])

    assert (len(report["drifted"]), report["unschedulable"], report["monthlyCost"]["head"]) == (2, [], 189.8)


@pytest.mark.parametrize(
    ("head", "codes", "blockers"),
    [
        (consolidating(template={"taints": [{"key": "gpu", "effect": "NoSchedule"}]}), ["UntoleratedTaint"] * 2, 2),
        (consolidating(limits={"cpu": 2}), ["LimitReached"], 0),
    ],
)
def test_pods_that_would_no_longer_fit_are_listed(diff, head, codes, blockers):
    report = diff([], [head])

    assert [each["code"] for each in report["unschedulable"]] == codes
    assert [each["blockedBy"]["code"] for each in report["drifted"]] == ["NoRoom"] * blockers
    assert diff([head], [head])["unschedulable"] == []


def test_the_nodes_of_a_removed_pool_go(diff):
    report = diff([], [consolidating("renamed")])

    assert [each["code"] for each in report["drifted"]] == ["PoolRemoved"] * 2
    assert (report["unschedulable"], report["monthlyCost"]["head"]) == ([], 146)


def test_a_node_that_was_built_from_neither_still_shows_the_change(diff):
    objects = worker("a", metadata={"annotations": {"joiner.dev/fingerprint": "1 role=0"}})

    assert diff([], [], objects)["drifted"] == []
    report = diff([], [node_class(tags={"new": "yes"})], objects)
    assert reasons(report) == {"a": "tags changed in pool default or its node class"}
    assert has_note(report, "built from neither")


def test_markdown_names_the_budget_and_keeps_users_text_as_text(diff):
    head = images({"name": "<img src=x>|[a](b)*"}, amiFamily="AL2023")

    text = diff([], [head], [*FLEET, pod_budget("web", maxUnavailable=0)], output="markdown")

    assert "- 2 of 2 node(s) would be replaced, which restarts 2 pod(s). But 2 of those" in text
    assert r"| default | a, b | 2 | its AMI changes from al2023@latest to \<img src=x\>\|\[a\](b)\* |" in text
    assert "| a, b | PodDisruptionBudget | default/web allows no disruption |" in text
    assert "2 of 2 node(s) would be replaced" in diff([], [head], output="table")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["base", "absent", "fleet.yaml"], "absent"),
        (["base", "other.yaml", "fleet.yaml"], "different clusters: other and test"),
        (["base", "head", "fleet.yaml", "head"], "PATH holds pools"),
        (["base", "head", "--kubeconfig", "absent"], "cannot use absent"),
    ],
)
def test_a_mistake_is_named(diff, joiner, arguments, message):
    diff([cluster()], [cluster()])
    Path("fleet.yaml").write_text(as_yaml(*FLEET))
    Path("other.yaml").write_text(as_yaml(cluster() | {"metadata": {"name": "other"}}, POOL, node_class()))

    result = joiner("diff", *arguments)

    assert (result.exit_code, message in result.stderr) == (1, True), result.stderr
