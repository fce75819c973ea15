"""What a plan does about the pods of a consolidation that has begun to evict."""

import pytest
from msgspec.structs import replace

from joiner.model.records import disruptions
from joiner.model.records.disruptions import DisruptionPhase
from joiner.model.records.reasons import Reason
from joiner.planning import planner
from joiner.planning.disruption.revalidation import Cancellation, revalidate
from tests.documents import NOW, consolidating, deployment, node, node_pool, pod, snapshot_of

SNAPSHOT = snapshot_of(node_pool(), node("old"), deployment("web", 2, nodeName="old"))
TARGET = disruptions.target_of(SNAPSHOT.state.claims[0], "old")
FORECAST = replace(disruptions.begin(Reason.UNDERUTILIZED, TARGET, NOW), command="c", phase=DisruptionPhase.DRAINING)
COMMITTED = replace(FORECAST, has_evicted=True)
SPOT_WARNING = disruptions.begin(Reason.SPOT_INTERRUPTION, TARGET, NOW, NOW + 120)


@pytest.mark.parametrize(
    ("records", "pods_launched_for"),
    [((FORECAST,), 2), ((COMMITTED,), 0), ((COMMITTED, SPOT_WARNING), 2), ((SPOT_WARNING, COMMITTED), 2)],
    ids=["before an eviction", "committed", "spot warning last", "spot warning first"],
)
def test_a_committed_nodes_pods_are_planned_again_only_after_a_spot_warning(records, pods_launched_for):
    snapshot = replace(SNAPSHOT, state=replace(SNAPSHOT.state, disruptions=records))

    plan = planner.plan_launches(snapshot)

    assert sum(len(new_node.pods) for new_node in plan.launch) == pods_launched_for


@pytest.mark.parametrize(
    ("record", "pods_left", "pool", "waits"),
    [
        (COMMITTED, 2, "default", True),
        (FORECAST, 2, "default", True),
        (COMMITTED, 0, "default", False),
        (COMMITTED, 2, "other", False),
        (replace(COMMITTED, started_at=NOW - 901), 2, "default", False),
    ],
    ids=["committed", "before an eviction", "all evicted", "another pool", "a slow drain"],
)
def test_a_pools_next_consolidation_waits_for_the_last_ones_evictions(record, pods_left, pool, waits):
    draining = [node("old"), deployment("web", pods_left, "100m", nodeName="old")]
    roomy = [node("room", metadata={"annotations": {"karpenter.sh/do-not-disrupt": "true"}})]
    wasteful = [node("wasteful", "m7i.4xlarge", pool), deployment("api", 1, "6", nodeName="wasteful")]
    snapshot = snapshot_of(consolidating(), consolidating("other"), *draining, *roomy, *wasteful)
    old = next(claim for claim in snapshot.state.claims if claim.node == "old")
    record = replace(record, targets=(disruptions.target_of(old, "old"),))

    plan = planner.plan(replace(snapshot, state=replace(snapshot.state, disruptions=(record,))))

    assert [each.node for each in plan.remove] == ([] if waits else ["wasteful"])
    assert {each.node: each.code for each in plan.blocked}.get("wasteful") == ("Consolidating" if waits else None)


@pytest.mark.parametrize(("last", "fits"), [(2, True), (3, False)], ids=["a tight fit", "no fit"])
def test_a_consolidation_is_not_cancelled_because_first_fit_misses_a_tight_fit(last, fits):
    tenths = [5, 4, 3, 3, 3, last]  # of a node; first-fit leaves one tenth free on each of two
    pods = [pod(f"pod-{index}", f"{392 * size}m", nodeName="old") for index, size in enumerate(tenths)]
    nodes = [node("old", "c7i.4xlarge"), node("a", "c7i.xlarge"), node("b", "c7i.xlarge")]
    snapshot = snapshot_of(node_pool(disruption={"budgets": [{"nodes": "1"}]}), *nodes, *pods)
    old = next(claim for claim in snapshot.state.claims if claim.node == "old")
    record = replace(FORECAST, targets=(disruptions.target_of(old, "old"),))
    snapshot = replace(snapshot, state=replace(snapshot.state, disruptions=(record,)))

    plan = planner.plan_launches(snapshot)

    cancelled = [change for change in revalidate(snapshot, plan) if isinstance(change, Cancellation)]
    assert (len(plan.launch), len(cancelled)) == ((0, 0) if fits else (1, 1))
    assert sum(len(each.pods) for each in (*plan.place, *plan.launch)) == 6
