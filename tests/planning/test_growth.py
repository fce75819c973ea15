"""A pool that grows: its launches get spare room, and its consolidations have to save more."""

import pytest
from msgspec.structs import replace

from joiner.model.records.backoffs import BackOff, interrupted_key
from joiner.model.records.disruptions import DisruptionPhase, RemovedNode, begin, target_of
from joiner.model.records.reasons import Reason
from joiner.planning import backoff, growth, planner
from tests import documents as d

HOUR = 3600
M7I = [d.needs(d.FAMILY, "In", "m7i")]


def grown(snapshot, seconds_ago):
    records = growth.records_of(replace(snapshot, now=snapshot.now - seconds_ago), {"default"})
    return replace(snapshot, state=replace(snapshot.state, backoffs=tuple(records)))


def full_fleet_and_a_new_pod(*documents, nodes=12, created_at=d.NOW):
    """Full nodes of 16 vCPUs that have been ready for an hour, and a pending pod of one CPU."""
    names = [f"node-{number}" for number in range(nodes)]
    running = [d.deployment(name, 1, "15500m", "50Gi", nodeName=name) for name in names]
    fleet = [d.node(name, "m7i.4xlarge") for name in names]
    snapshot = d.snapshot_of(*documents or [d.consolidating()], *fleet, *running, d.deployment("web", 1, "1"))
    claims = tuple(replace(claim, ready_at=d.NOW - HOUR) for claim in snapshot.state.claims)
    pods = tuple(pod if pod.node else replace(pod, created_at=created_at) for pod in snapshot.pods)
    return replace(snapshot, pods=pods, state=replace(snapshot.state, claims=claims))


def recorded(snapshot):
    return [record.keys for record in backoff.before_launching(snapshot, planner.plan_launches(snapshot).launch)]


def test_a_launch_for_a_pod_that_is_newer_than_a_ready_node_is_growth():
    assert recorded(full_fleet_and_a_new_pod()) == [("growth/default",)]
    assert recorded(full_fleet_and_a_new_pod(nodes=0)) == []
    assert recorded(full_fleet_and_a_new_pod(created_at=d.NOW - 2 * HOUR)) == []


@pytest.mark.parametrize("cause", ["drain", "interruption"])
def test_a_launch_for_the_successor_of_an_evicted_pod_is_no_growth(cause):
    snapshot = full_fleet_and_a_new_pod()
    workload, claim = snapshot.pending_pods[0].workload, snapshot.state.claims[0]
    if cause == "drain":
        drain = begin(Reason.DRIFTED, target_of(claim, claim.node), d.NOW)
        records = {"disruptions": (replace(drain, phase=DisruptionPhase.DRAINING, workloads=(workload,)),)}
    else:
        records = {"backoffs": (BackOff(id="flag", keys=(interrupted_key(workload),), reason="", until=d.NOW + 60),)}

    assert recorded(replace(snapshot, state=replace(snapshot.state, **records))) == []


def test_growth_undoes_a_consolidation_only_in_a_pool_that_was_not_known_to_change():
    snapshot = full_fleet_and_a_new_pod()
    workloads = (snapshot.pending_pods[0].workload,)
    removed = RemovedNode(
        id="gone", pool="default", capacity={}, idle_since=0, left_at=d.NOW - 60, workloads=workloads, saving=0.01
    )
    snapshot = replace(snapshot, state=replace(snapshot.state, removed_nodes=(removed,)))

    assert recorded(snapshot) == [("growth/default",), (f"workload/{workloads[0]}",)]
    assert recorded(grown(snapshot, 5 * HOUR)) == [("growth/default",)]


@pytest.mark.parametrize(
    ("nodes", "seconds_ago", "limit", "expected"),
    [
        (12, 60, 1000, "m7i.2xlarge"),
        (12, 2 * HOUR, 1000, "c7i.large"),
        (1, 60, 1000, "c7i.large"),
        (12, 60, 12 * 16 + 4, "m7i.xlarge"),
    ],
    ids=["growing", "grew earlier", "small pool", "near its limit"],
)
def test_a_growing_pool_launches_a_share_of_its_size_for_one_pod(nodes, seconds_ago, limit, expected):
    snapshot = full_fleet_and_a_new_pod(d.consolidating(limits={"cpu": limit}), nodes=nodes)

    assert d.types_in(planner.plan_launches(grown(snapshot, seconds_ago))) == [expected]


def oversized(*documents, replicas):
    """A node of 16 vCPUs with pods of one CPU. Eight need both an m7i.2xlarge and an m7i.large."""
    pods = d.deployment("web", replicas, "1", "3Gi", nodeName="large")
    return d.snapshot_of(d.consolidating(requirements=M7I), *documents, d.node("large", "m7i.4xlarge"), pods)


def test_in_a_pool_that_has_grown_only_a_large_saving_pays_for_an_eviction():
    def removes(snapshot):
        return bool(planner.plan(snapshot).remove)

    fixed = d.cluster(pools={"default": {"minSavingPerPod": 0.0005}})

    assert not removes(grown(oversized(replicas=8), HOUR))
    assert removes(grown(oversized(replicas=3), HOUR))
    assert removes(grown(oversized(replicas=8), 26 * HOUR))
    assert removes(grown(oversized(fixed, replicas=8), HOUR))


def full_fleet_and(*documents, full_nodes):
    """Nearly full nodes of 16 vCPUs, and one more that is called new."""
    names = [f"node-{number}" for number in range(full_nodes)]
    full = [d.deployment(name, 31, "500m", "1800Mi", nodeName=name) for name in names]
    fleet = [d.node(name, "m7i.4xlarge") for name in (*names, "new")]
    return d.snapshot_of(d.consolidating(requirements=M7I), *documents, *fleet, *full)


def removed_and_codes(snapshot):
    plan = planner.plan(snapshot)
    return [removal.node for removal in plan.remove], {blocked.code for blocked in plan.blocked}


def test_a_growing_pool_keeps_its_spare_room_unless_that_is_much_of_it():
    """The one pod of a new node would fit on a far smaller node."""
    web = d.deployment("web", 1, "1", nodeName="new")
    fixed = d.cluster(pools={"default": {"minSavingPerPod": 0.05}})

    assert removed_and_codes(grown(full_fleet_and(web, full_nodes=5), 60)) == ([], {"Growing"})
    assert removed_and_codes(grown(full_fleet_and(web, full_nodes=5), 2 * HOUR)) == (["new"], {"NoSaving"})
    assert removed_and_codes(grown(full_fleet_and(web, full_nodes=1), 60)) == (["new"], {"NoSaving"})
    assert removed_and_codes(grown(full_fleet_and(web, fixed, full_nodes=5), 60)) == (["new"], {"NoSaving"})


@pytest.mark.parametrize(("replicas_before", "removed"), [(3, []), (6, ["new"])])
def test_a_growing_pool_is_consolidated_once_its_demand_has_fallen(replicas_before, removed):
    """Each replica is 1.2% of the demand."""
    before, after = (
        full_fleet_and(d.deployment("web", replicas, "1", "3600Mi", nodeName="new"), full_nodes=5)
        for replicas in (replicas_before, 1)
    )
    state = replace(after.state, backoffs=grown(before, 60).state.backoffs)

    assert removed_and_codes(replace(after, state=state))[0] == removed


def test_pods_that_wait_for_a_node_are_no_fall_in_demand():
    snapshot = grown(full_fleet_and(d.deployment("web", 12, "1", nodeName="new"), full_nodes=1), 60)
    evicted = tuple(replace(pod, node="") if pod.node == "new" else pod for pod in snapshot.pods)

    assert growth.fall_in_demand(replace(snapshot, pods=evicted), "default") == 0


def test_a_removal_without_a_replacement_pays_for_its_evictions_sooner():
    """A smaller node for the pods of a, and no node for the pods of b, each save over half of what those pods cost."""

    def launches_and_removals(*other_node):
        fleet = [d.node("a", "m7i.4xlarge"), d.deployment("a", 8, "1", "3Gi", nodeName="a"), *other_node]
        plan = planner.plan(grown(d.snapshot_of(d.consolidating(requirements=M7I), *fleet), 2 * HOUR))
        return len(plan.launch), len(plan.remove)

    same_saving = [d.node("b", "m7i.xlarge"), d.deployment("b", 7, "500m", "1Gi", nodeName="b")]

    assert launches_and_removals() == (0, 0)
    assert launches_and_removals(*same_saving) == (0, 1)


@pytest.mark.parametrize(
    ("kind", "minutes_run", "settings", "is_removed"),
    [
        ("Job", 5, {}, True),
        ("Job", 60, {}, False),
        ("ReplicaSet", 60, {}, True),
        ("Job", 60, {"minSavingPerPod": 0.0005}, True),
    ],
)
def test_a_saving_has_to_pay_for_the_work_that_a_job_would_lose(kind, minutes_run, settings, is_removed):
    snapshot = oversized(d.cluster(pools={"default": settings}), replicas=3)
    pods = tuple(replace(pod, owner_kind=kind, started_at=d.NOW - 60 * minutes_run) for pod in snapshot.pods)

    assert bool(planner.plan(replace(snapshot, pods=pods)).remove) == is_removed
