"""What `joiner savings` says about where its figure comes from, and about what would move."""

import json
from pathlib import Path

import pytest

from tests.documents import CAPACITY_TYPE, FAMILY, as_yaml, consolidating, needs, node, node_class, pod

PRICES = """name,arch,vcpu,memory_mib,gpus,gpu_manufacturer,max_enis,ipv4_per_eni,hypervisor,on_demand_usd_per_hour,\
spot_usd_per_hour
m7i.large,amd64,2,8192,0,,3,10,nitro,0.1,0.04
m7i.xlarge,amd64,4,16384,0,,4,15,nitro,0.2,0.08
c7i.large,amd64,2,4096,0,,3,10,nitro,0.07,0.07
m5.large,amd64,2,8192,0,,3,10,nitro,0.08,0.08
m7g.large,arm64,2,8192,0,,3,10,nitro,0.06,0.06
"""


def worker(name, instance_type="m7i.large", capacity_type="on-demand", pool="default", owner="ReplicaSet"):
    size = {"cpu": "1930m" if instance_type.endswith(".large") else "3920m", "memory": "7Gi", "pods": "29"}
    metadata = {"ownerReferences": [{"kind": owner, "name": "web", "controller": True}]}
    status = {"allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]}
    return [
        node(name, instance_type, pool, labels={CAPACITY_TYPE: capacity_type}, status=status),
        pod(f"web-{name}", "1930m", nodeName=name, metadata=metadata),
    ]


def pool(*families, capacity_types=("on-demand",)):
    return consolidating(requirements=[needs(FAMILY, "In", *families), needs(CAPACITY_TYPE, "In", *capacity_types)])


@pytest.fixture
def savings(joiner):
    Path("prices.csv").write_text(PRICES)

    def run(*documents, options=("-o", "json")):
        result = joiner("savings", "-", "--catalog", "prices.csv", *options, stdin=as_yaml(*documents, node_class()))
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout) if "json" in options else result.stdout

    return run


def causes(report):
    assert sum(report["byCause"].values()) == pytest.approx(report["monthlySaving"])
    assert sum(each["monthlySaving"] for each in report["byPool"]) == pytest.approx(report["monthlySaving"])
    return {cause: amount for cause, amount in report["byCause"].items() if amount}


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        ([pool("m7i"), *worker("a", "m7i.xlarge")], {"packing": 73}),
        ([pool("m7i", "c7i"), *worker("a")], {"otherTypes": 21.9}),
        ([pool("m7i", "m5"), *worker("a")], {"slowerCpus": 14.6}),
        ([pool("m7i", "m7g"), *worker("a")], {"arm": 29.2}),
        ([pool("m7i", capacity_types=["spot", "on-demand"]), *worker("a")], {"spot": 43.8}),
        ([pool("m7i"), *worker("a", "m7i.xlarge", pool=None)], {"nodeGroups": 73}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_cause_alone_gets_the_whole_saving(savings, documents, expected):
    assert causes(savings(*documents)) == expected


def test_a_half_empty_node_that_moves_to_spot_saves_by_both(savings):
    report = savings(pool("m7i", capacity_types=["spot", "on-demand"]), *worker("a", "m7i.xlarge"))

    assert causes(report) == {"packing": 73, "spot": 43.8}
    assert report["moves"] == [
        {"workload": "default/ReplicaSet/web", "pods": ["default/web-a"], "from": ["a"], "to": ["m7i.large spot"]}
    ]


def test_a_change_from_spot_to_on_demand_drifts_every_node_and_raises_the_bill(savings):
    """The empty node alone would make a saving."""
    documents = [pool("m7i"), *worker("a", capacity_type="spot"), *worker("b", capacity_type="spot")]
    documents.append(worker("empty", capacity_type="spot")[0])

    report = savings(*documents)

    assert (report["hourlyCost"]["now"], report["hourlyCost"]["joiner"], report["podsMoved"]) == (0.12, 0.2, 2)
    assert [each["node"] for each in report["drifted"]] == ["a", "b", "empty"]
    assert causes(report)["spot"] < -80
    assert "Joiner would spend $58 a month more, as 3 node(s) have drifted." in savings(*documents, options=())


def test_room_that_stays_idle_is_not_put_down_to_packing(savings):
    own_node, own_pod = worker("a", capacity_type="spot")
    own_pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] = "1"

    assert causes(savings(pool("m7i"), own_node, own_pod)) == {"spot": -43.8}


def test_a_running_job_stays_where_it_is(savings):
    report = savings(pool("m7i"), *worker("a", "m7i.xlarge"), *worker("job", "m7i.xlarge", owner="Job"))

    assert [(each["code"], each["nodes"]) for each in report["blockers"]] == [("RunningJob", ["job"])]
    assert [each["pods"] for each in report["moves"]] == [["default/web-a"]]


def test_the_tables_and_the_page_show_the_split(savings):
    documents = [pool("m7i"), *worker("a", "m7i.xlarge", pool=None)]

    text = savings(*documents, options=("--html", "page.html"))

    for shown in (text, Path("page.html").read_text()):
        assert "$73 of that needs you to shrink node groups" in shown
        assert all(part in shown for part in ("By pool", "Node groups that Joiner would not", "default/ReplicaSet/web"))
