import io
import json
from pathlib import Path

import pytest

from bench import traces
from joiner_cli.simulation import trace
from tests.cli.test_plan import CATALOG, ROOT
from tests.documents import as_yaml, cluster, deployment, node_class, node_pool

HEADER = "arrive_s,leave_s,cpu_milli,memory_mib,gpus,group"
SEMICOLONS = HEADER.replace(",", ";") + "\n"
TRACE = f"{HEADER}\n100,3700,1000,1024,0,web\n"


def simulate(joiner, text, *options, documents=None):
    Path("prices.csv").write_text(CATALOG)
    Path("trace.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    manifests = as_yaml(node_class(), *([node_pool()] if documents is None else documents))
    return joiner("simulate", "-", "--trace", "trace.csv", "--catalog", "prices.csv", *options, stdin=manifests)


def test_the_json_has_every_documented_field(joiner):
    result = simulate(joiner, TRACE, "-o", "json", "--zones", "eu-west-1b")

    report = json.loads(result.stdout)
    assert (result.exit_code, result.stderr) == (0, "")
    assert 32 <= report.pop("pendingPodSeconds") <= 77
    assert report.pop("keptNodeHours")["NotEmpty"] > 0.9
    assert report == {
        "from": 100,
        "until": 3700,
        "cost": pytest.approx(0.2 * 3599 / 3600, abs=1e-6),
        "lowerBound": pytest.approx(0.2 * 1000 / 3920, abs=1e-6),
        "meanCpuSpeed": 1,
        "evictions": 0,
        "evictionsByGroup": {},
        "podDays": pytest.approx(1 / 24, abs=1e-6),
        "cancelledDisruptions": 0,
        "unschedulable": [],
        "nodes": [
            {
                "pool": "default",
                "instanceType": "c7i.xlarge",
                "zone": "eu-west-1b",
                "capacityType": "on-demand",
                "hourlyPrice": 0.2,
                "from": 101,
                "until": 3700,
                "reason": None,
            }
        ],
        "illustrativePrices": False,
        "notes": [],
    }


def test_the_tables_and_the_page_show_the_figures_and_a_groups_name_stays_text(joiner):
    result = simulate(joiner, TRACE + "100,200,900000,1,0,<script>[bold]\n", "--html", "page.html")

    page = Path("page.html").read_text()
    assert result.exit_code == 0
    assert "$0.20" in result.stdout
    assert "<script>[bold]" in result.stdout
    assert "some pods could get no node" in result.stderr
    assert "$0.20" in page
    assert page.count("<svg") == 5
    assert "&lt;script&gt;[bold]" in page
    assert "<script" not in page


def test_a_run_that_launches_nothing_still_has_a_page(joiner):
    result = simulate(joiner, f"{HEADER}\n0,1,900000,1,0,huge\n", "--html", "page.html")

    assert result.exit_code == 0
    assert "$0.00" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "trace.csv:1: error: the header lacks arrive_s"),
        (HEADER, "trace.csv: error: lists no pod"),
        (TRACE.replace("gpus", "gpu"), "trace.csv:1: error: gpu: unknown column; did you mean gpus?"),
        (f"{HEADER},knid\n", "trace.csv:1: error: knid: unknown column; did you mean kind?"),
        (f"{HEADER},group\n", "trace.csv:1: error: group: this column appears twice"),
        (TRACE + "\n0,60,500m,1,0,a", "trace.csv:4: error: cpu_milli: '500m' is not valid; write a whole number"),
        (TRACE + "0,60,0.5,1,0,a", "trace.csv:3: error: cpu_milli: '0.5' is not valid"),
        (TRACE + "0,60,1,8589934592,0,a", "trace.csv:3: error: memory_mib: '8589934592' is not valid"),
        (TRACE + "nan,60,1,1,0,a", "trace.csv:3: error: arrive_s: 'nan' is not valid"),
        (TRACE + "1798000000000,,1,1,0,a", "arrive_s: '1798000000000' is not valid; write seconds, not milliseconds"),
        (f"{SEMICOLONS}0;1.200;1;1;0;a", "leave_s: '1.200' is not valid; its point could mark decimals or thousands"),
        (f"{SEMICOLONS}0;60;2.000;1;0;a", "cpu_milli: '2.000' is not valid; its point could mark decimals"),
        (f"{SEMICOLONS}0,5;60;1;1;0;a", "arrive_s: '0,5' is not valid; write decimals with a point"),
        (TRACE + '0,"1,200",1,1,0,a', "leave_s: '1,200' is not valid; write decimals with a point, and no comma"),
        (TRACE + "90,60,1,1,0,a", "trace.csv:3: error: leave_s: '60' is not valid; write a number of seconds from its"),
        (TRACE + "0,60,1,1,0", "trace.csv:3: error: group: '' is not valid"),
        (TRACE + "0,60,1,5,1,0,a", "trace.csv:3: error: has more cells than the header"),
        (TRACE + '0,60,1,1,0,"a\n0,60,1,1,0,b', "trace.csv:3: error: is not CSV"),
        (f"{HEADER},kind\n0,60,1,1,0,a,CronJob", "trace.csv:2: error: kind: 'CronJob' is not valid; write Deployment"),
        (f"{HEADER}\n0,,1,1,0,a", "trace.csv: error: spans no time"),
        (f"{HEADER}\n0,86400000,1,1,0,a", "trace.csv: error: spans 1,000 days, and the limit is 400; write times in"),
        (TRACE.encode() + b"0,60,1,1,0,caf\xe9", "trace.csv:3: error: this is not UTF-8 text"),
    ],
)
def test_a_fault_in_the_trace_is_named_with_its_file_and_line(joiner, text, message):
    result = simulate(joiner, text)

    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_a_trace_from_a_spreadsheet_reads_as_the_plain_one(tmp_path):
    path = tmp_path / "trace.csv"
    rows = [
        "Pods",
        "Group;Kind;Arrive_s;leave_s;cpu_milli;memory_mib;gpus;note",
        '"a;b";job;0.5;60;1.0;2;;x',
        ";;;",
        "c;;7;;3;4;1",
    ]
    path.write_bytes("\r\n".join(rows).encode("utf-8-sig"))

    read = trace.read(str(path))

    assert read.pods == [trace.TracePod(1, 60, 1, 2, 0, "a;b", True), trace.TracePod(7, float("inf"), 3, 4, 1, "c")]
    assert (read.start, read.end) == (1, 60)


def test_a_trace_with_commas_may_count_milliseconds_after_a_point_and_needs_no_gpus(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("arrive_s,leave_s,cpu_milli,memory_mib,group\n1.200,60,1,2,a\n")

    assert trace.read(str(path)).pods == [trace.TracePod(2, 60, 1, 2, 0, "a")]


def test_jobs_that_the_end_of_the_trace_cuts_off_are_counted(joiner):
    result = simulate(
        joiner, f"{HEADER},kind\n0,60,500,512,0,short,Job\n0,600,500,512,0,long,Job\n0,,1,1,0,endless,Job"
    )

    assert "note: 1 Job(s) had not finished" in result.stderr


@pytest.mark.parametrize(("namespace", "is_noted"), [("shop", True), ("default", False)])
def test_steering_that_reaches_no_pod_is_noted(joiner, namespace, is_noted):
    result = simulate(joiner, TRACE, documents=[node_pool(), cluster(steerScaleIn={"namespaces": [namespace]})])

    assert (result.exit_code, "steerScaleIn changes nothing" in result.stderr) == (0, is_noted)


def test_a_short_run_shows_enough_digits_to_compare(joiner):
    assert "$0.0066" in simulate(joiner, f"{HEADER}\n0,120,1000,1024,0,web\n").stdout


@pytest.mark.parametrize("page", ["trace.csv", "./prices.csv"])
def test_the_page_never_overwrites_an_input(joiner, page):
    result = simulate(joiner, TRACE, "--html", page)

    assert (result.exit_code, "would be overwritten" in result.stderr) == (1, True)
    assert (Path("trace.csv").read_text(), Path("prices.csv").read_text()) == (TRACE, CATALOG)


def test_a_group_that_names_workloads_in_two_namespaces_needs_its_namespace(joiner):
    other = deployment("web", 1, nodeSelector={"no": "such"})
    other["metadata"]["namespace"] = "shop"
    documents = [node_pool(), deployment("web", 1), other]

    ambiguous = simulate(joiner, TRACE, documents=documents)
    named = simulate(joiner, TRACE.replace("web", "shop/web") + "100,200,1,1,0,wbe", "-o", "json", documents=documents)

    assert ambiguous.exit_code == 1
    assert "write default/web or shop/web" in ambiguous.stderr
    assert [row["group"] for row in json.loads(named.stdout)["unschedulable"]] == ["shop/web"]
    assert "so they have no constraints: wbe" in named.stderr


def test_a_missing_pool_or_folder_is_refused_before_the_run(joiner):
    no_pool = simulate(joiner, TRACE, documents=[])
    no_folder = simulate(joiner, TRACE, "--html", "missing/page.html")

    assert (no_pool.exit_code, no_folder.exit_code, no_folder.stdout) == (1, 1, "")
    assert "there is no NodePool" in no_pool.stderr
    assert "cannot write missing/page.html" in no_folder.stderr


def test_the_example_trace_is_what_the_generator_writes_and_has_roll_outs():
    written = io.StringIO()
    traces.write(traces.generate(60, services=6, hours=4, period_hours=4, seed=1), written)

    example = ROOT / "examples/trace.csv"
    assert example.read_text() == written.getvalue()
    assert len({pod.revision for pod in trace.read(str(example)).pods}) > 1
