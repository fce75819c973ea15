"""The simulation behind `joiner simulate`, on traces that are small enough to work out by hand."""

from collections import Counter

import pytest
from msgspec.structs import replace

from bench import traces
from joiner.model.k8s.pods import Pod, PodShape
from joiner.model.k8s.storage import Storage
from joiner.model.state_nodes import total_requests
from joiner_cli.simulation import engine, report
from joiner_cli.simulation.clock import Timings
from joiner_cli.simulation.cluster import Cluster
from joiner_cli.simulation.trace import Trace, TracePod
from joiner_cli.simulation.workloads import scale_in_order
from tests.documents import (
    ZONES,
    cluster,
    consolidating,
    daemon_set,
    deployment,
    needs,
    node_pool,
    pod_budget,
    pod_term,
    read,
    required,
    small_catalog,
)

BOOT = 40
TIMINGS = Timings(boot=(BOOT, BOOT, BOOT), shutdown=30, pod_start=20, pod_stop=5)
PLACEMENTS = ("scheduler", "bind")
XLARGE = [needs("node.kubernetes.io/instance-type", "In", "c7i.xlarge")]


def pods(group, count, arrive, leave, cpu=1000, memory=1024, gpus=0, **fields):
    return [TracePod(arrive, leave, cpu, memory, gpus, group, **fields)] * count


def simulate(documents, rows, timings=TIMINGS, seed=0):
    result = engine.simulate(read(*documents), small_catalog(), ZONES, Trace.of(rows), timings, seed)
    return report.as_json(result, True)


def until(second):
    """A pod of no size and no duration, which only makes the trace longer."""
    return pods("end", 1, second, second, 0, 0)


SHRINKING = pods("web", 4, 0, 3600) + pods("batch", 1, 0, 600, cpu=10_000)


def test_one_pod_waits_for_one_boot_and_its_node_is_billed_until_it_is_removed():
    result = simulate([node_pool()], pods("web", 1, 0, 600) + until(3600))

    (node,) = result["nodes"]
    assert (node["instanceType"], node["from"], node["reason"]) == ("c7i.large", 1, "Empty")
    # Seen empty at the tick of 630, due 30 seconds later, so tainted at 690, and terminated once that has settled.
    assert node["until"] == 695
    assert result["cost"] == pytest.approx(694 / 3600 * node["hourlyPrice"], abs=1e-6)
    assert result["pendingPodSeconds"] == 1 + BOOT + 1
    assert result["podDays"] == pytest.approx(600 / 86400, abs=1e-6)
    assert result["evictions"] == 0


def test_the_lower_bound_is_the_share_of_a_node_that_the_pods_request_beside_the_daemon_sets():
    rows = pods("web", 2, 0, 1800) + pods("web", 1, 1800, 3600) + pods("huge", 1, 0, 3600, cpu=900_000)

    result = simulate([node_pool(requirements=XLARGE), daemon_set("agent", "920m")], rows)

    price = result["nodes"][0]["hourlyPrice"]
    assert result["lowerBound"] == pytest.approx(price * 1.5 / 3, abs=1e-6)  # a c7i.xlarge has 3,920 millicores
    assert [(row["group"], row["code"], row["pods"]) for row in result["unschedulable"]] == [("huge", "TooLarge", 1)]
    assert result["pendingPodSeconds"] == 3600 + 2 * (BOOT + 2)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_node_and_its_replacement_are_both_billed_while_the_replacement_boots(placement):
    result = simulate([cluster(placement=placement), consolidating()], SHRINKING)

    old, *new = result["nodes"]
    assert old["reason"] == "Underutilized"
    assert 0 < sum(node["hourlyPrice"] for node in new) < old["hourlyPrice"]
    assert all(node["from"] == 630 and node["until"] == 3600 for node in new)
    assert 630 + BOOT + 5 + 5 + 5 <= old["until"] < 630 + BOOT + 30  # two settle waits, and the pods' stop
    assert result["evictionsByGroup"] == {"web": 4}


def test_a_pod_disruption_budget_paces_a_drain_and_one_that_stalls_waits_for_the_tick():
    documents = [consolidating(), deployment("web", 0)]
    budget = pod_budget("web", maxUnavailable=1)

    free = simulate(documents, SHRINKING)
    paced = simulate([*documents, budget], SHRINKING, TIMINGS._replace(pod_start=7))
    stalling = simulate([*documents, budget], SHRINKING, TIMINGS._replace(pod_start=20))

    assert free["evictions"] == paced["evictions"] == stalling["evictions"] == 4
    assert paced["nodes"][0]["until"] == free["nodes"][0]["until"] + 3 * 7
    assert stalling["nodes"][0]["until"] > free["nodes"][0]["until"] + 2 * 60


@pytest.mark.parametrize(
    ("documents", "code"),
    [
        ([deployment("web", 0), pod_budget("web", minAvailable="100%")], "PodDisruptionBudget"),
        ([deployment("web", 0, annotations={"karpenter.sh/do-not-disrupt": "true"})], "DoNotDisrupt"),
    ],
)
def test_a_workload_that_is_named_as_the_group_can_keep_its_node(documents, code):
    result = simulate([consolidating(), *documents], SHRINKING)

    assert (len(result["nodes"]), result["evictions"]) == (1, 0)
    assert result["keptNodeHours"][code] > 0.9


def test_a_budget_that_closes_by_schedule_counts_from_monday_at_midnight():
    closed = {"nodes": "0", "schedule": "0 0 * * mon", "duration": "30m"}

    result = simulate([consolidating(budgets=[closed, "100%"])], SHRINKING)

    assert result["nodes"][1]["from"] == 1830


def test_a_workloads_anti_affinity_applies_with_the_traces_requests():
    web = deployment("web", 50, cpu="64", affinity=required("podAntiAffinity", pod_term("web")))

    result = simulate([node_pool(), web], pods("web", 3, 0, 300, cpu=100))

    assert [node["instanceType"] for node in result["nodes"]] == ["c7i.large"] * 3


def test_a_job_runs_for_its_whole_duration_once_bound_and_starts_again_if_evicted():
    job = pods("job", 1, 0, 1200, is_job=True) + until(3600)

    undisturbed = simulate([consolidating()], job)
    evicted = simulate([consolidating()], job + pods("batch", 1, 0, 600, cpu=10_000))

    assert 1200 + BOOT < undisturbed["nodes"][-1]["until"] < 1200 + BOOT + 70
    assert evicted["evictionsByGroup"] == {"job": 1}
    assert 630 + BOOT + 1200 < evicted["nodes"][-1]["until"] < 630 + BOOT + 1200 + 90


def test_a_departure_takes_a_pending_pod_first_unless_the_new_pods_are_of_another_revision():
    old = pods("web", 3, 0, 310, revision="1")
    documents = [node_pool(requirements=XLARGE, limits={"cpu": 4})]

    scaled = simulate(documents, old + pods("web", 3, 300, 600, revision="1"))
    rolled = simulate(documents, old + pods("web", 3, 300, 600, revision="2"))

    assert scaled["pendingPodSeconds"] == 3 * (BOOT + 2) + 3 * 10
    assert rolled["pendingPodSeconds"] == 3 * (BOOT + 2) + 3 * (10 + TIMINGS.pod_stop)


def test_a_replica_set_deletes_its_pods_in_the_order_of_kubernetes():
    base = Pod("default", "", PodShape(()), started_at=1)
    fields = {
        "pending": {"unready": True, "deletion_cost": 9},
        "unready": {"node": "a", "unready": True, "deletion_cost": 9},
        "cheap": {"node": "b", "deletion_cost": -1},
        "crowded": {"node": "c"},
        "new": {"node": "d", "started_at": 990},
        "old-1": {"node": "e"},
        "old-2": {"node": "f", "started_at": 100},  # newer, but its age has the same logarithm
    }
    expected = [replace(base, uid=uid, **own) for uid, own in fields.items()]
    of_other_revision = replace(base, node="c")

    ordered = scale_in_order(expected[::-1], [*expected, of_other_revision], now=1000)

    assert [pod.uid for pod in ordered] == list(fields)


def test_pods_that_keep_arriving_are_launched_for_in_batches():
    rows = [row for second in range(25) for row in pods("web", 1, second, 200, cpu=1500)]

    result = simulate([node_pool()], rows)

    assert sorted({node["from"] for node in result["nodes"]}) == [3, 13, 23]


def test_the_join_barrier_keeps_pods_waiting_for_the_slower_node_and_binding_does_not():
    rows = pods("a", 1, 0, 300, cpu=3000) + pods("b", 1, 0, 300, cpu=3500)
    timings = TIMINGS._replace(boot=(10, 200, 100))

    def waiting(**settings):
        return simulate([cluster(**settings), node_pool(requirements=XLARGE)], rows, timings)["pendingPodSeconds"]

    assert waiting(joinWait="10s") == waiting(joinWait="0s") + 10 == waiting(placement="bind") + 10


def test_gpu_pods_tolerate_the_gpu_taint_as_on_eks():
    taints = {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}
    pool = node_pool(requirements=[needs("karpenter.k8s.aws/instance-family", "In", "g5")], template=taints)

    result = simulate([pool], pods("train", 1, 0, 300, gpus=4) + pods("web", 1, 0, 300))

    assert [node["instanceType"] for node in result["nodes"]] == ["g5.12xlarge"]
    assert [(row["group"], row["code"]) for row in result["unschedulable"]] == [("web", "UntoleratedTaint")]


def test_a_static_pool_and_expiry_act_with_no_pod_pending():
    pool = node_pool(requirements=XLARGE, replicas=1, template={"expireAfter": "30m"})
    del pool["spec"]["disruption"]["consolidationPolicy"], pool["spec"]["disruption"]["consolidateAfter"]

    result = simulate([pool], until(0) + until(3000))

    assert [node["reason"] for node in result["nodes"]] == ["Expired", None]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_over_a_changing_day_no_node_is_overfull_no_pod_is_lost_and_a_rerun_is_the_same(placement, monkeypatch):
    rows = [TracePod(*row[:6], revision=str(row.revision)) for row in traces.generate(40, 5, 0.5, 0.5, seed=1)]
    documents = [cluster(placement=placement), consolidating(), daemon_set("agent")]
    take_snapshot = Cluster.snapshot
    checked = []

    def checked_snapshot(self):
        snapshot = take_snapshot(self)
        for node in snapshot.nodes:
            requested = total_requests(snapshot.pods_on(node), Storage())
            assert all(amount <= node.allocatable[resource] for resource, amount in requested.items())
        second = snapshot.now % 86400
        alive = Counter(pod.name[:5] for pod in snapshot.pods if pod.is_running_workload)
        assert alive == Counter(row.group for row in rows if row.arrives_at <= second < row.leaves_at)
        checked.append(second)
        return snapshot

    with monkeypatch.context() as patch:
        patch.setattr(Cluster, "snapshot", checked_snapshot)
        result = simulate(documents, rows, Timings())

    assert len(checked) > 100
    assert result["evictions"] > 0
    assert result["lowerBound"] < result["cost"]
    assert simulate(documents, rows, Timings()) == result
