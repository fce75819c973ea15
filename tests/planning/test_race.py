"""The parts of `make race` that need no controller: what it plays, what it measures, and what it refuses."""

import csv
import io
import json
import socket
from collections import Counter
from datetime import UTC, datetime
from types import SimpleNamespace

import msgspec
import pytest
import yaml

from bench.bench_pool import NARROW, BenchPool
from bench.race import __main__ as race
from bench.race import demand, isolation, karpenter, manifests, measures, report, runs, services, simulated
from bench.race.measures import Instance, Phase, PodLife, Result
from bench.race.runs import RaceError, Run
from bench.race.services import Service
from joiner_cli import catalog_file

(DAY,) = runs.scenarios_named(["day"])


def run_of(contestant, seed=0, scenario=DAY):
    return Run(scenario, *runs.contestants_named([contestant]), seed)


def day_of(seed, minutes=30):
    return demand.day_of(services.of("day", None, 1), minutes, seed)


def test_a_word_picks_a_scenario_a_workload_or_a_pool():
    names = [each.name for each in runs.scenarios_named(["spread", "alibaba-narrow", "day"])]

    assert names == ["spread-wide", "spread-narrow", "alibaba-narrow", "day"]
    assert len(runs.scenarios_named(["wide"])) == 4


def test_runs_of_other_sizes_never_share_a_result():
    sizes = [(1, 30), (0.5, 30), (1, 3)]
    every = [run for size in sizes for run in runs.every([DAY], runs.CONTESTANTS, [0, 1], *size)]

    assert len({run.name for run in every}) == 3 * 2 * len(runs.CONTESTANTS)


def test_a_seed_fixes_the_day():
    assert day_of(1) == day_of(1) != day_of(2)


def test_the_day_about_doubles_falls_back_and_has_two_roll_outs():
    day = day_of(0)
    replicas = {service.name: service.replicas for service in day.night}
    totals = [sum(replicas.values())]
    for change in day.changes:
        replicas[change.service] = change.replicas
        totals.append(sum(replicas.values()))

    assert 2 < max(totals) / totals[0] < 2.6
    assert totals[-1] == pytest.approx(totals[0], rel=0.1)
    assert [change.at for change in day.changes if change.is_roll_out] == [120 + 630, 120 + 1260]


@pytest.mark.parametrize("minutes", [0.5, 3, 30])
def test_the_trace_has_the_replicas_that_the_race_asks_for(minutes):
    day = day_of(0, minutes)
    rows = list(csv.DictReader(io.StringIO(demand.as_trace(day))))

    def pods_at(moment):
        present = (row for row in rows if int(row["arrive_s"]) <= moment < int(row["leave_s"]))
        return Counter(row["group"].removesuffix("-v2") for row in present)

    assert pods_at(0) == {service.name: service.replicas for service in day.night}
    assert all(pods_at(each.at)[each.service] == each.replicas for each in day.changes if not each.is_roll_out)
    assert not pods_at(day.ends_at)


def test_a_roll_out_in_the_trace_surges_by_a_quarter_and_replaces_every_pod():
    day = demand.Day([Service("web", 100, 64, 8)], [demand.Change(200, "web", 8, is_roll_out=True)], 300)
    rows = csv.DictReader(io.StringIO(demand.as_trace(day)))

    assert Counter((row["group"], row["arrive_s"], row["leave_s"]) for row in rows) == {
        ("web", "0", "200"): 2,
        ("web-v2", "200", "300"): 4,
        ("web", "0", "210"): 4,
        ("web-v2", "210", "300"): 4,
        ("web", "0", "220"): 2,
    }


@pytest.mark.parametrize(("cpu_milli", "below"), [(2000, "17"), (32_000, "49")])
def test_the_tuned_pool_stops_at_4xlarge_unless_a_pod_needs_more(cpu_milli, below):
    pool = manifests.node_pool(run_of("karpenter-tuned"), BenchPool.of(None, NARROW), [Service("a", cpu_milli, 64, 1)])

    assert pool["spec"]["template"]["spec"]["requirements"][-1]["values"] == [below]


def audit_line(second, verb, name, subresource=None, code=201, **more):
    target = {"name": name, "subresource": subresource} if subresource else {} if verb == "create" else {"name": name}
    event = {
        "verb": verb,
        "objectRef": target,
        "requestURI": "/api/v1/namespaces/default/pods",
        "requestReceivedTimestamp": datetime.fromtimestamp(1000 + second, UTC).isoformat(),
        "responseStatus": {"code": code},
        "responseObject": {"metadata": {"name": name}},
    }
    return json.dumps(event | more) + "\n"


def test_only_an_eviction_that_ends_a_workloads_pod_counts():
    lines = [
        audit_line(5, "create", "app-1-a", "binding"),  # logged before the pod's creation
        *(audit_line(1, "create", name) for name in ("app-1-a", "app-1-b", "cni-a")),
        audit_line(6, "create", "app-1-a", "eviction", code=429),
        audit_line(7, "create", "app-1-a", "eviction", requestObject={"deleteOptions": {"dryRun": ["All"]}}),
        audit_line(8, "create", "app-1-a", "eviction"),
        audit_line(9, "delete", "app-1-a"),
        audit_line(3, "delete", "app-1-b"),
        audit_line(4, "create", "app-1-b", "eviction"),
        audit_line(4, "create", "cni-a", "eviction"),
        '{"half": "writ',
    ]

    assert measures.pod_lives(lines, 1000) == [PodLife(1, 5, 8, is_evicted=True), PodLife(1, deleted_at=3)]


def test_a_phase_counts_only_what_falls_inside_it():
    instances = [
        Instance("a", "z", 3.6, 0, 150),
        Instance("b", "z", 7.2, 180),
        Instance("c", "z", 9, 0, 50),
        Instance("d", "z", 9, 250),
    ]
    pods = [PodLife(90, 110, 150, True), PodLife(195), PodLife(120, deleted_at=123), PodLife(0, 1, 99, True)]

    phase = measures.phase(instances, pods, 100, 200)

    assert phase.dollars == pytest.approx(0.05 + 0.04)
    assert (phase.launched, phase.evictions, phase.pending_pod_seconds) == (1, 1, 10 + 5 + 3)
    assert (phase.hourly_cost, phase.nodes) == (7.2, {"b": 1})


def result_of(contestant, seed, dollars, planned=None):
    phase = Phase(1800, dollars, 0, 10 * seed, 0, 0, 2.1, {})
    return Result(run_of(contestant, seed), "", {"first_fleet": phase, "day": phase}, planned, [], [], 1, 1, 0)


def test_a_row_has_medians_and_compares_runs_of_the_same_seed_and_manifests():
    results = [
        *(result_of("karpenter-tuned", seed, 100) for seed in range(3)),
        *(result_of("karpenter", seed, dollars) for seed, dollars in enumerate([10, 20, 40])),
        *(result_of("joiner", seed, dollars, planned=2) for seed, dollars in enumerate([9, 30, 20])),
    ]

    _, karpenters, joiners = report.rows(results)

    assert (joiners["Seeds"], joiners["The day, $"], joiners["Evictions"]) == (3, 20, 10)
    assert (joiners["Against Karpenter, %"], joiners["Over Joiner's plan, %"]) == (-10, 5)
    assert karpenters["Over Joiner's plan, %"] == ""


def test_another_price_or_a_missing_offering_is_noticed():
    line = 'karpenter_offering_price_estimate{{capacity_type="{}",instance_type="c7i.large",zone="a"}} {}\n'
    seen = karpenter.prices_in(line.format("on-demand", 0.09) + line.format("spot", 0.03))

    assert karpenter.price_difference(seen, {("c7i.large", "a"): 0.09}) is None
    assert "it has 0.09, and EC2 has 0.1" in karpenter.price_difference(seen, {("c7i.large", "a"): 0.1})
    assert "in b it has none" in karpenter.price_difference(seen, {**seen, ("c7i.large", "b"): 0.09})


def test_any_interface_but_loopback_is_refused_while_it_is_up(monkeypatch):
    flags = {"lo": 1, "tunl0": 0, "eth0": 0}
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(flags)))
    monkeypatch.setattr(isolation, "_ioctl", lambda _, name: flags[name])
    isolation.require_loopback_only()

    flags["eth0"] = 1
    with pytest.raises(RaceError, match="eth0 is up"):
        isolation.require_loopback_only()


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """Good arguments, on a machine whose `unshare` is refused."""
    for name, script in {"controller": "exit 1", "unshare": "echo Operation not permitted >&2; exit 1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    names = ("nodepools.karpenter.sh", "nodeclaims.karpenter.sh", "ec2nodeclasses.karpenter.k8s.aws")
    definitions = [{"kind": "CustomResourceDefinition", "metadata": {"name": name}} for name in names]
    (tmp_path / "crds.yaml").write_text(yaml.safe_dump_all(definitions))
    catalog = BenchPool.of(None, NARROW).catalog
    catalog.on_demand.update(dict.fromkeys(catalog.types, 1.0))
    (tmp_path / "ec2-us-east-1.csv").write_text(catalog_file.as_csv(catalog))
    for name in ("alibaba-gpu-2023.csv", "online-boutique.csv"):
        (tmp_path / name).write_text("cpu_milli,memory_mib,gpus\n100,64,0\n")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    return ["--controller=controller", "--crds=.", "--data=."]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([], "cannot make one here: Operation not permitted"),
        (["--controller=", "--data="], "CONTROLLER, DATA must be given"),
        (["--controller=crds.yaml"], "crds.yaml is not an executable file"),
        (["--crds=nowhere"], "CRDS: there is no folder"),
        (["--crds=empty"], "defines ec2nodeclasses.karpenter.k8s.aws, nodeclaims"),
        (["--data=empty"], "lacks ec2-us-east-1.csv"),
        (["--only=day nite"], "ONLY: no scenario is called 'nite'"),
        (["--contestants=me"], "CONTESTANTS: none is called 'me'"),
        (["--only=migration", "--contestants=karpenter"], "the migration needs joiner"),
        (["--seeds=1,2"], "SEEDS: '1,2' is not a whole number"),
        (["--jobs=0"], "JOBS: '0' is not a whole number of 1 or more"),
        (["--scale=nan"], "SCALE: 'nan' is not a number above 0"),
    ],
)
def test_the_race_says_what_is_wrong_before_it_plays_anything(arguments, changes, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        race.main([*arguments, *changes])

    assert message in capsys.readouterr().err
    assert not race.RESULTS.exists()


def test_a_race_plays_only_the_runs_without_a_result_and_reports_a_failure(arguments, monkeypatch, capsys):
    played = []

    def worker(*words):
        job = msgspec.json.decode(words[-1], type=runs.Job)
        played.append(job.run.seed)
        if job.run.seed == 1:
            return ["/bin/sh", "-c", "echo it broke; exit 1"]
        job.file(".json").write_bytes(msgspec.json.encode(result_of("joiner", job.run.seed, 7)))
        return ["/bin/sh", "-c", "exit 0"]

    monkeypatch.setattr(isolation, "python_command", worker)
    monkeypatch.setattr(isolation, "check_available", lambda: None)
    monkeypatch.setattr(race.control_plane, "programs", lambda: None)
    monkeypatch.setattr(race, "_POLL_SECONDS", 0.01)
    arguments += ["--only=day", "--contestants=joiner", "--jobs=2"]

    statuses = [race.main([*arguments, *more]) for more in ([], [], ["--seeds=2", "--again"])]

    output = capsys.readouterr()
    assert (played, statuses) == ([0, 1, 2, 1, 2], [1, 1, 0])
    assert "| day | joiner | 2 |" in output.out
    assert "day/seed-1/joiner: failed: it broke" in output.err


def test_a_simulated_day_is_compared_with_the_race_including_root_volumes(tmp_path, monkeypatch):
    bench_pool = BenchPool.of(None, NARROW)
    monkeypatch.setattr(BenchPool, "of", lambda *arguments: bench_pool)
    run = Run(DAY, runs.contestants_named(["joiner-bind"])[0], 0)
    job = runs.Job(run, "", "", "", str(tmp_path))
    job.file("").parent.mkdir(parents=True)
    documents = manifests.for_joiner(run, manifests.node_pool(run, bench_pool, []))
    job.file(".yaml").write_text("\n---\n".join(map(json.dumps, documents)))
    job.file("").with_name("trace.csv").write_text(
        "arrive_s,leave_s,cpu_milli,memory_mib,gpus,group\n0,3600,500,512,0,web"
    )
    one_node = min(each.price for each in bench_pool.options.offerings.listed) + bench_pool.node_cost
    raced = SimpleNamespace(phases={"trace": SimpleNamespace(dollars=one_node / 2, evictions=7)})

    row = simulated.row(job, raced)

    assert row["Cost against the race, %"] == pytest.approx(100, abs=0.2)
    assert (row["Evictions"], row["Evictions in the race"]) == (0, 7)
