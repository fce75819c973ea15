import json
from pathlib import Path

import pytest

from tests.documents import CAPACITY_TYPE, FAMILY, as_yaml, deployment, needs, node, node_class, node_pool, pod

ROOT = Path(__file__).parents[2]
HEADER = "name,arch,vcpu,memory_mib,gpus,gpu_manufacturer,max_enis,ipv4_per_eni,hypervisor,on_demand_usd_per_hour"
ROWS = ["c7i.xlarge,amd64,4,8192,0,,4,15,nitro,0.2", "m7i.xlarge,amd64,4,16384,0,,4,15,nitro,0.22"]
CATALOG = "\n".join([HEADER, *ROWS, ""])


def plan(joiner, *documents, catalog=CATALOG, options=()):
    Path("prices.csv").write_bytes(catalog if isinstance(catalog, bytes) else catalog.encode())
    return joiner(
        "plan", "-", "--catalog", "prices.csv", "-o", "json", *options, stdin=as_yaml(node_class(), *documents)
    )


def test_the_example_for_gpu_and_batch_clusters(joiner):
    example = str(ROOT / "examples/gpu-and-batch.yaml")

    report = json.loads(joiner("plan", example, "-o", "json").stdout)

    launched = [(each["instanceType"], each["gang"]) for each in report["launch"]]
    assert launched == [("g6e.xlarge", "ProvisioningRequest default/train")] * 4 + [("g6e.xlarge", None)]
    assert [(each["request"], each["code"]) for each in report["provisioningRequests"]] == [
        ("default/train", "Provisioning")
    ]
    assert "default/train  Provisioning" in joiner("plan", example).stdout


def test_the_json_has_every_documented_field(joiner):
    documents = [node_pool(), node("busy"), pod("db", "3", nodeName="busy"), node("idle", spec={"unschedulable": True})]
    documents += [deployment("web", 2, "900m"), pod("big", "900")]

    result = plan(joiner, *documents, options=["--at", "2027-01-15T08:00:00Z", "--zones", "eu-west-1b"])

    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert report.pop("solveSeconds") >= 0
    assert report == {
        "launch": [
            {
                "pool": "default",
                "instanceType": "c7i.xlarge",
                "zone": "eu-west-1b",
                "capacityType": "on-demand",
                "hourlyPrice": 0.2,
                "effectiveHourlyPrice": 0.2,
                "commitment": None,
                "alternatives": ["m7i.xlarge"],
                "pods": ["default/web-1"],
                "replaces": [],
                "gang": None,
            }
        ],
        "place": [{"node": "busy", "pods": ["default/web-0"]}],
        "remove": [{"node": "idle", "reason": "Empty"}],
        "removeDetails": {"idle": "it is empty"},
        "keep": [{"node": "busy", "code": "NotEmpty", "reason": "it runs 1 pod"}],
        "unschedulable": [
            {
                "pod": "default/big",
                "code": "TooLarge",
                "reason": "no pool that it can use has a type with room for 900 CPU",
                "pools": {"default": "the largest type has room for 3.92 CPU"},
            }
        ],
        "provisioningRequests": [],
        "hourlyCost": 0.2,
        "lowerBound": 0.2,
        "fleetHourlyCost": {"before": 0.44, "after": 0.42},
        "fleetCpuSpeed": {"before": 1, "after": 1},
        "cpuSlowdown": None,
        "evict": [],
        "policies": [],
        "cutShort": False,
        "illustrativePrices": False,
    }


def test_a_drifted_node_is_still_paid_for_while_a_protected_pod_stays_on_it(joiner):
    pool = node_pool(requirements=[needs(FAMILY, "In", "c7i")], template={"terminationGracePeriod": "48h"})
    train = pod("train", nodeName="stale", metadata={"annotations": {"karpenter.sh/do-not-disrupt": "true"}})

    result = plan(joiner, pool, node("stale"), train, options=["--at", "2027-01-15T08:00:00Z"])

    report = json.loads(result.stdout)
    assert (report["remove"], report["launch"]) == ([{"node": "stale", "reason": "Drifted"}], [])
    assert report["fleetHourlyCost"] == {"before": 0.22, "after": 0.22}
    assert report["removeDetails"]["stale"].endswith("it stays for now, because default/train is protected")


def test_the_examples_plan_with_no_catalogue_and_the_prices_are_marked(joiner):
    result = joiner("plan", ROOT / "clusters/example", ROOT / "examples/workloads.yaml")

    assert result.exit_code == 0
    assert "default/web-*" in result.stdout
    assert all("illustrative" in line for line in result.stdout.splitlines() if "$" in line)


def test_a_fleet_chosen_for_the_scheduler_has_no_second_node_where_the_first_holds_every_pod(joiner):
    result = joiner("plan", ROOT / "clusters/example", ROOT / "examples/workloads.yaml", "-o", "json")

    assert [(node["instanceType"], len(node["pods"])) for node in json.loads(result.stdout)["launch"]] == [
        ("m5.4xlarge", 21)
    ]


def test_spot_prices_come_from_their_column_and_otherwise_from_the_ceiling(joiner):
    documents = [node_pool(requirements=[needs(CAPACITY_TYPE, "In", "spot"), needs(FAMILY, "In", "c7i")]), pod("a")]

    priced = plan(joiner, *documents, catalog=f"{HEADER},spot_usd_per_hour\n{ROWS[0]},0.07\n")
    unpriced = plan(joiner, *documents)

    assert json.loads(priced.stdout)["hourlyCost"] == 0.07
    assert json.loads(unpriced.stdout)["hourlyCost"] == 0.2
    assert "spot nodes are shown at on-demand prices" in unpriced.stderr


@pytest.mark.parametrize(
    "catalog",
    [
        "\ufeff" + CATALOG.replace("\n", "\r\n"),
        "Prices\n\n" + CATALOG.replace(",", ";") + ";;;\n",
        CATALOG.replace(",", ", "),
        CATALOG.encode("utf-16"),
    ],
    ids=["BOM and CRLF", "title and semicolons", "spaces", "UTF-16"],
)
def test_a_catalogue_saved_by_a_spreadsheet_reads_the_same(joiner, catalog):
    assert json.loads(plan(joiner, node_pool(), pod("a"), catalog=catalog).stdout)["hourlyCost"] == 0.2


@pytest.mark.parametrize(
    ("catalog", "message"),
    [
        (CATALOG.replace("vcpu", "cores"), "prices.csv:1: error: the header lacks vcpu"),
        (CATALOG.replace("0.22", "nan"), "prices.csv:3: error: on_demand_usd_per_hour: 'nan' is not valid"),
        (CATALOG.replace("0.22", "0,22"), "prices.csv:3: error: has 11 cells"),
        (CATALOG + ROWS[0], "prices.csv:4: error: name: 'c7i.xlarge' is not valid; it is listed twice"),
        (HEADER, "lists no instance type"),
    ],
)
def test_a_bad_catalogue_is_refused_by_line_and_column(joiner, catalog, message):
    result = plan(joiner, node_pool(), catalog=catalog)

    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["x", "--at", "tomorrow"],
        ["x", "--at", "2027-01-01T00:00:00"],
        ["x", "--zones", "us-east-1"],
        ["x", "-o", "xml"],
    ],
)
def test_wrong_usage_exits_2(joiner, arguments):
    assert joiner("plan", *arguments).exit_code == 2


def test_a_missing_file_exits_1_and_is_named(joiner):
    result = joiner("plan", "absent.yaml")

    assert (result.exit_code, result.stderr) == (
        1,
        "absent.yaml: error: cannot be read: No such file or directory; check the path\n",
    )
