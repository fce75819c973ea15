import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.documents import (
    FAMILY,
    as_yaml,
    aws_node,
    cluster,
    consolidating,
    daemon_set,
    needs,
    node,
    node_class,
    node_pool,
    pod,
    pod_budget,
    pod_spec,
    pod_term,
    required,
)

PRICES = """name,arch,vcpu,memory_mib,gpus,gpu_manufacturer,max_enis,ipv4_per_eni,hypervisor,on_demand_usd_per_hour
m7i.large,amd64,2,8192,0,,3,10,nitro,0.1
m7i.xlarge,amd64,4,16384,0,,4,15,nitro,0.2
m7i.4xlarge,amd64,16,65536,0,,8,30,nitro,0.8
m7g.large,arm64,2,8192,0,,3,10,nitro,0.01
"""
ALLOCATABLE = {"cpu": "15890m", "memory": "58Gi", "pods": "234"}
GROUP = {"eks.amazonaws.com/nodegroup": "workers", "kubernetes.io/arch": "amd64"}


def big(name, pool=None, labels=GROUP, **fields):
    conditions = [{"type": "Ready", "status": "True"}]
    status = {"capacity": ALLOCATABLE, "allocatable": ALLOCATABLE, "conditions": conditions}
    spec = {"providerID": f"aws:///us-east-1a/i-{name}", **fields.pop("spec", {})}
    return node(name, "m7i.4xlarge", pool, labels=labels, status=status, spec=spec, **fields)


def running(name, on, cpu="500m", annotations=None, **spec):
    app = name.partition("-")[0]
    owners = [{"kind": "ReplicaSet", "name": app, "controller": True}]
    metadata = {"ownerReferences": owners, "labels": {"app": app}, "annotations": annotations or {}}
    return pod(name, cpu, nodeName=on, metadata=metadata, **spec)


def as_dump(*documents):
    items = [each | {"metadata": each["metadata"] | {"uid": str(n)}} for n, each in enumerate(documents)]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


@pytest.fixture
def savings(joiner):
    Path("prices.csv").write_text(PRICES)

    def run(*documents, options=(), form=as_dump):
        result = joiner("savings", "-", "--catalog", "prices.csv", "-o", "json", *options, stdin=form(*documents))
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.mark.parametrize("form", [as_dump, as_yaml])
def test_a_node_group_is_repacked_on_its_own_architecture_with_its_daemon_sets(savings, form):
    fargate = node("fargate-1", "", None, status={"allocatable": ALLOCATABLE})
    pods = [running("web-0", "a", "1"), running("web-1", "b", "800m"), running("job-0", "fargate-1"), pod("pending")]

    report = savings(big("a"), big("b"), fargate, *pods, daemon_set("agent"), form=form)

    assert (report["hourlyCost"]["now"], report["hourlyCost"]["joiner"]) == (1.6, 0.2)
    assert 0.09 < report["hourlyCost"]["lowerBound"] < 0.12
    assert (report["monthlySaving"], report["podsMoved"], report["blockers"]) == (1022, 2, [])
    assert [(each["instanceType"], each["requested"]["cpu"]) for each in report["after"]] == [("m7i.xlarge", 2)]
    assert any("1 node(s) are left out" in note for note in report["notes"])


def test_the_pods_and_rules_that_block_the_rest_are_named(savings):
    apart = {"affinity": required("podAntiAffinity", pod_term("cache"))}
    pods = [
        running("ledger-0", "a", annotations={"karpenter.sh/do-not-disrupt": "true"}),
        running("db-0", "b"),
        running("odd-0", "c", nodeSelector={"kubernetes.io/hostname": "c"}),
        *(running(f"cache-{name}", name, **apart) for name in "abcd"),
    ]

    report = savings(*map(big, "abcd"), *pods, pod_budget("db", maxUnavailable=0))

    assert sorted((each["nodes"], each["code"], each["reason"].split()[0]) for each in report["blockers"]) == [
        (["a"], "DoNotDisrupt", "default/ledger-0"),
        (["b"], "PodDisruptionBudget", "default/db"),
        (["c"], "NoRoom", "default/odd-0"),
    ]
    assert report["rules"] == [{"workload": "default/ReplicaSet/cache", "rule": "podAntiAffinity", "nodes": 4}]
    assert report["hourlyCost"]["joiner"] == 2.5


def test_a_groups_taints_and_selected_labels_carry_over(savings):
    taint = {"key": "team", "value": "ml", "effect": "NoSchedule"}
    own = running("train-0", "a", tolerations=[taint], nodeSelector={"team": "ml"})

    report = savings(
        big("a", labels=GROUP | {"team": "ml"}, spec={"taints": [taint]}), big("b"), own, running("w", "b")
    )

    assert sorted(each["pool"] for each in report["after"]) == ["workers", "workers-2"]


@pytest.mark.parametrize(
    ("pool", "cost", "codes"),
    [
        (consolidating(requirements=[needs(FAMILY, "In", "m7g")], disruption={"consolidateAfter": "24h"}), 0.01, []),
        (node_pool(), 0.8, ["NotEmpty"]),
        (consolidating(budgets=["0"]), 0.8, ["Budget"]),
    ],
)
def test_the_clusters_own_pools_are_used_unless_others_are_given(savings, pool, cost, codes):
    cluster = [big("a", "default"), running("web-0", "a"), pool | {"status": {"nodes": 1}}, node_class()]
    Path("pools.yaml").write_text(as_yaml(consolidating(), node_class()))

    own, tried = savings(*cluster), savings(*cluster, options=["pools.yaml"])

    assert (own["hourlyCost"]["joiner"], [each["code"] for each in own["blockers"]]) == (cost, codes)
    assert tried["hourlyCost"]["joiner"] == 0.1


def test_what_a_saving_rests_on_is_said_and_a_limit_does_not_lower_the_bound(savings):
    pool = consolidating(requirements=[needs(FAMILY, "In", "m7g"), needs("karpenter.sh/capacity-type", "In", "spot")])
    objects = [big("a", "default"), big("b", "default"), node_class(), running("idle-0", "a", "0")]
    objects += [
        *(running(f"web-{n}", "a", "1") for n in range(4)),
        running("odd-0", "b", "14", nodeSelector={"a": "b"}),
    ]

    report = savings(*objects, pool)
    limited = savings(*objects, pool | {"spec": pool["spec"] | {"limits": {"cpu": 2}}})

    notes = " ".join(report["notes"])
    assert "1 moved pod(s) lack a CPU or memory request" in notes
    assert re.search("from on-demand to spot.* another architecture.* leaves out 1 pod", notes)
    assert limited["hourlyCost"]["lowerBound"] == report["hourlyCost"]["lowerBound"] > 0


def test_settings_are_warned_of_only_if_the_cluster_lacks_their_pool_too(joiner):
    Path("cluster.yaml").write_text(as_yaml(cluster(pools={name: {"minCpuSpeed": 0.9} for name in ("web", "wbe")})))

    result = joiner("savings", "-", "cluster.yaml", stdin=as_dump(big("a", "web"), running("web-1", "a")))

    assert re.findall(r"spec.pools.(\w+): there is no such pool", result.stderr) == ["wbe"]


@pytest.mark.parametrize("path", ["dumps", "dumps/cluster.json"])
def test_the_page_never_overwrites_an_input(joiner, path):
    dump = Path("dumps/cluster.json")
    dump.parent.mkdir()
    dump.write_text(as_dump(big("a"), running("web-1", "a")))

    result = joiner("savings", path, "--html", dump)

    assert (result.exit_code, "would be overwritten" in result.stderr) == (1, True)
    assert json.loads(dump.read_text())["kind"] == "List"


def test_a_tightly_packed_cluster_is_not_promised_a_saving(savings):
    report = savings(big("a"), running("web-0", "a", "15"))

    assert (report["monthlySaving"], report["podsMoved"], report["after"]) == (0, 0, report["before"])


def test_the_page_stands_alone_and_names_stay_text(savings):
    evil = '"><script>alert(1)</script><img src=x onerror=alert(1)>'
    held = running(evil, evil, annotations={"karpenter.sh/do-not-disrupt": "true"})
    groups = {"eks.amazonaws.com/nodegroup": evil}

    savings(big(evil), big("b", labels=groups), held, running("w", "b", "15400m"), options=["--html", "page.html"])

    tags, attributes, texts, parser = set(), set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, own: (tags.add(tag), attributes.update(name for name, _ in own))
    parser.handle_data = texts.append
    parser.feed(page := Path("page.html").read_text())
    assert tags.isdisjoint({"script", "img", "link", "iframe"})
    assert attributes.isdisjoint({"src", "href", "onerror"})
    assert evil in texts
    assert re.findall(r"url\(|@import|https?:", page) == []


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["-"], as_dump(big("a")), "there is no Pod"),
        (["-"], as_dump(running("w", "a")), "there is no Node"),
        (["-"], as_yaml(running("w", "a")), "pods but no Node"),
        (["-"], as_dump(node("a", "z9.huge"), running("w", "a")), "with a type in the catalogue"),
        (["-"], as_dump(big("a"), running("w", "a", "lots")), "cannot read the dump"),
        (["-"], as_dump(big("a"))[:-20], "<stdin>:1: error"),
        (["-", "--context", "prod"], as_dump(big("a")), "the files hold a cluster already"),
        (["-", "--html", "no/page.html"], as_dump(big("a"), running("w", "a")), "cannot write no/page.html"),
        (["-"], "", "- holds no Node and no pool"),
        (["-"], as_dump(), "- holds no Node and no pool"),
        (["-"], as_dump(big("a"), node_pool(), node_class(novel=1)), "EC2NodeClass default: spec.novel: unknown"),
        (["--kubeconfig", "missing"], "", "cannot use missing"),
        (["missing.json"], "", "missing.json: error: cannot be read"),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 40 else "",
)
def test_bad_input_is_named(joiner, arguments, stdin, message):
    result = joiner("savings", *arguments, stdin=stdin)

    assert (result.exit_code, message in result.stderr) == (1, True), result.stderr


def test_new_nodes_hold_only_as_many_pods_as_aws_node_has_addresses_for(savings):
    pods = [running(f"tiny-{index}", "a", "10m") for index in range(12)]
    pods += [
        each | {"spec": pod_spec("10m", "1Mi", nodeName="a")} for each in (running(f"b-{n}", "a") for n in range(12))
    ]

    plain = savings(big("a"), aws_node(), *pods)
    custom = savings(big("a"), aws_node(AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG="true"), *pods)

    assert [any("reservedENIs: 1" in note for note in each["notes"]) for each in (plain, custom)] == [False, True]
    assert (plain["hourlyCost"]["joiner"], custom["hourlyCost"]["joiner"]) == (0.1, 0.2)
