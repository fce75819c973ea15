"""What `joiner plan` and `joiner savings` say about CPU speed."""

import json
from pathlib import Path

import pytest

from tests.documents import FAMILY, as_yaml, cluster, consolidating, needs, node, node_class, pod

PRICES = """name,arch,vcpu,memory_mib,gpus,gpu_manufacturer,max_enis,ipv4_per_eni,hypervisor,on_demand_usd_per_hour
m5a.xlarge,amd64,4,16384,0,,4,15,nitro,0.17
m7i.xlarge,amd64,4,16384,0,,4,15,nitro,0.2
m7i.4xlarge,amd64,16,65536,0,,8,30,nitro,0.8
"""
WARNING = "saving comes from slower processors"


@pytest.fixture
def run(joiner):
    Path("prices.csv").write_text(PRICES)

    def run(command, *options, busy, idle=None, settings=None):
        owners = [{"kind": "ReplicaSet", "name": "web", "controller": True}]
        documents = [cluster(pools={"default": settings or {}}), consolidating(requirements=[needs(FAMILY, "Exists")])]
        documents += [
            node("busy", busy, created=None),
            pod("web", "3", nodeName="busy", metadata={"ownerReferences": owners}),
        ]
        documents += [node("idle", idle, created=None, spec={"unschedulable": True})] if idle else []
        stdin = as_yaml(node_class(), *documents)
        result = joiner(command, "-", "--catalog", "prices.csv", *options, stdin=stdin)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout) if "json" in options else " ".join(result.stdout.split())

    return run


def test_plan_says_when_a_saving_comes_from_slower_processors(run):
    report = run("plan", "-o", "json", busy="m7i.xlarge")
    text = run("plan", busy="m7i.xlarge")

    assert (report["fleetCpuSpeed"], report["cpuSlowdown"]) == ({"before": 1, "after": 0.56}, 0.44)
    assert "with c7i as 1: 1.00 before, 0.56 after." in text
    assert WARNING in text


def test_the_mean_is_weighted_by_vcpus_and_removing_an_idle_fast_node_slows_no_pod(run):
    report = run("plan", "-o", "json", busy="m5a.xlarge", idle="m7i.4xlarge")

    assert (report["fleetCpuSpeed"], report["cpuSlowdown"]) == ({"before": 0.912, "after": 0.56}, None)


def test_savings_says_so_in_json_in_text_and_on_the_page(run):
    report = run("savings", "-o", "json", busy="m7i.xlarge")
    text = run("savings", "--html", "page.html", busy="m7i.xlarge")

    assert (report["cpuSpeed"], report["cpuSlowdown"]) == ({"now": 1, "joiner": 0.56}, 0.44)
    for shown in (text, Path("page.html").read_text()):
        assert all(part in shown for part in (WARNING, "44% slower", "0.56"))


def test_savings_gives_the_real_cost_of_faster_processors(run):
    text = run("savings", busy="m5a.xlarge", settings={"optimizeFor": "performance"})

    assert "Joiner would spend $22 a month more, on faster processors." in text
    assert WARNING not in text
