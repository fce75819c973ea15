"""Consolidation makes the cluster cheaper, and then leaves it alone."""

import pytest

from joiner.model.ec2.catalog import Catalog
from joiner.state import bucket
from tests.documents import (
    CAPACITY_TYPE,
    FAMILY,
    consolidating,
    daemon_set,
    deployment,
    needs,
    node_pool,
    pod,
    pod_spec,
)
from tests.invariants import Invariants

ONLY_XLARGE = [needs("node.kubernetes.io/instance-type", "In", "c7i.xlarge")]
DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


def test_after_a_peak_the_large_node_is_replaced_by_small_ones_and_then_nothing_moves_for_a_day(loop):
    loop.start(consolidating(requirements=[needs(FAMILY, "In", "c7i")], budgets=["10%"]))
    invariants = Invariants(loop, "10%")
    loop.run_fleet(deployment("web", 17, "900m"), pods=17)
    assert loop.types() == ["c7i.4xlarge"]
    ready_at_eviction = []
    loop.on_call("POST /api/v1/namespaces/default/pods/", lambda _: ready_at_eviction.extend(loop.box.state().claims))

    loop.rescale(web=6)
    loop.minutes_until(lambda: loop.evicted() and loop.is_at_rest())

    assert loop.types() == ["c7i.large", "c7i.xlarge"]
    assert (len(loop.running()), len(loop.evicted())) == (6, 6)
    assert [claim.phase for claim in ready_at_eviction] == ["ready"] * 3
    with loop.recording() as calls:
        for _ in range(24):
            loop.clock.jump(3600)
            loop.box.tick("provision", "consolidate")
    assert [call for call in calls if call.startswith(("PATCH", "POST", "DELETE", "ec2.CreateFleet", "ec2.Term"))] == []
    invariants.check()


@pytest.fixture
def halves(loop):
    """Two nodes, each half full."""
    loop.start(consolidating(requirements=ONLY_XLARGE, budgets=["10%"]))
    for name, total in (("web", 4), ("api", 8)):
        loop.submit(deployment(name, 4, "900m"), pending=4)
        loop.settle(lambda total=total: len(loop.running()) == total and loop.claims_settled(), tick=["provision"])
    loop.rescale(web=2, api=2)
    return loop


def test_two_half_full_nodes_become_one_and_no_pod_moves_twice(halves):
    before = {f"default/{pod['metadata']['name']}" for pod in halves.running()}

    for _ in range(4):
        halves.minute()

    assert (len(halves.alive()), len(halves.launched()), len(halves.running())) == (1, 2, 4)
    assert len(halves.evicted()) == 2
    assert set(halves.evicted()) < before


@pytest.mark.parametrize("provision_notices", [True, False])
def test_when_other_pods_take_the_room_the_node_is_untainted_and_its_workload_backs_off(halves, provision_notices):
    def take_the_room(_):
        (other,) = {machine.hostname for machine in halves.alive()} - set(halves.tainted())
        halves.apply(pod("intruder", "2", nodeName=other))
        if provision_notices:
            halves.box.tick("provision")

    moment = (
        "GET /api/v1/pods?fieldSelector=spec.nodeName%3D&"
        if provision_notices
        else "POST /api/v1/namespaces/default/pods/"
    )
    halves.on_call(moment, take_the_room)

    for _ in range(3):
        halves.box.tick("consolidate")
        halves.await_scheduler()

    halves.wait(lambda: len(halves.running()) == 5)
    assert (len(halves.launched()), len(halves.alive()), halves.tainted()) == (2, 2, [])
    assert len(halves.evicted()) == (0 if provision_notices else 2)
    assert not [node for node in halves.kube.nodes() if "exclude-from" in str(node["metadata"]["labels"])]
    halves.kube.call("DELETE", "/api/v1/namespaces/default/pods/intruder", {"gracePeriodSeconds": 0})
    (back_off,) = halves.box.state().backoffs
    assert [key for key in back_off.keys if key.startswith("workload/default/ReplicaSet/")]
    assert back_off.until - halves.clock.now() > 500


def test_in_a_pool_that_has_grown_a_cancellation_backs_off_only_the_node(halves):
    def take_the_room(_):
        (other,) = {machine.hostname for machine in halves.alive()} - set(halves.tainted())
        halves.apply(pod("intruder", "2", nodeName=other))
        halves.mark_as_grown()
        halves.box.tick("provision")

    halves.on_call("GET /api/v1/pods?fieldSelector=spec.nodeName%3D&", take_the_room)

    halves.box.tick("consolidate")

    kinds = [key.partition("/")[0] for back_off in halves.box.state().backoffs for key in back_off.keys]
    assert (sorted(kinds), halves.evicted()) == (["growth", "node"], [])


def test_a_consolidation_whose_saving_is_undone_is_not_repeated_at_once(halves):
    halves.minute()
    moved = halves.evicted()[0].removeprefix("default/")[:3]
    halves.rescale(**{moved: 4})
    halves.minutes_until(lambda: len(halves.running()) == 6 and halves.is_at_rest())
    # One replica stays on each node, so that the pods of either node would fit on the other.
    kept = {each["spec"]["nodeName"]: each for each in halves.running() if each["metadata"]["name"].startswith(moved)}
    assert len(kept) == 2
    for each in kept.values():
        path = f"/api/v1/namespaces/default/pods/{each['metadata']['name']}"
        halves.kube.patch(path, {"metadata": {"annotations": {DELETION_COST: "1"}}})
    halves.rescale(**{moved: 2})
    evicted = len(halves.evicted())

    halves.minute()

    (back_off,) = halves.box.state().backoffs
    assert "ended no cheaper" in back_off.reason
    assert len(halves.evicted()) == evicted


def test_when_ec2_has_none_of_the_cheaper_type_nothing_more_expensive_is_launched_and_no_pod_moves(loop):
    loop.start(consolidating())
    loop.run_fleet(deployment("web", 4, "900m"), pods=4)
    loop.rescale(web=1)
    loop.fleets.sold_out = lambda instance_type, *_: instance_type.endswith(".large")

    loop.minute()
    loop.minute()

    assert (len(loop.launched()), loop.evicted(), loop.tainted()) == (1, [], [])
    assert "did not provide" in loop.lambdas.logs("Removal called off")[0]["why"]


def test_case_18_an_expensive_spot_node_becomes_two_cheaper_ones(loop):
    spot = [needs(FAMILY, "In", "m5dn"), needs(CAPACITY_TYPE, "In", "spot")]
    loop.start(consolidating(requirements=spot), types=("m5dn.xlarge", "m5dn.2xlarge"))

    def set_prices(xlarge):
        old = bucket.read_catalog(loop.box.aws, loop.lambdas.settings.bucket)
        prices = {"m5dn.xlarge": xlarge, "m5dn.2xlarge": 0.2903}
        spot = {name: dict.fromkeys(old.spot[name], price) for name, price in prices.items()}
        catalog = Catalog(old.types, dict.fromkeys(prices, 1.0), spot, old.fetched_at)
        bucket.write_catalog(loop.box.aws, loop.lambdas.settings.bucket, catalog)
        loop.clock.jump(60)

    set_prices(0.2)
    loop.apply(daemon_set("agent"))
    loop.submit(deployment("web", 6, "1"), pending=6)
    loop.minutes_until(loop.is_at_rest)
    assert loop.types() == ["m5dn.2xlarge"]

    set_prices(0.1348)
    loop.minutes_until(lambda: loop.evicted() and loop.is_at_rest())

    assert loop.types() == ["m5dn.xlarge"] * 2
    assert sum(claim.offering.price for claim in loop.box.state().claims) == pytest.approx(0.2696)
    assert len(loop.running()) == 8


@pytest.mark.parametrize(("disruption", "launches"), [(None, 2), ({"consolidateAfter": "0s"}, 4)], ids=["unset", "0s"])
def test_a_cron_job_soon_keeps_its_node_unless_consolidate_after_says_otherwise(loop, disruption, launches):
    pool = node_pool(disruption=disruption or {})
    if disruption is None:
        del pool["spec"]["disruption"]
    loop.start(pool)
    template = {"metadata": {"labels": {"app": "report"}}, "spec": pod_spec("1", restartPolicy="Never")}

    for run in range(4):  # The CronJob controller keeps real time, so the test makes its Jobs.
        loop.apply(
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": f"r{run}"}, "spec": {"template": template}}
        )
        loop.wait(lambda: loop.running() or loop.unschedulable())
        loop.minutes_until(loop.running)
        path = f"/api/v1/namespaces/default/pods/{loop.running()[0]['metadata']['name']}/status"
        loop.kube.patch(path, {"status": {"phase": "Succeeded"}})
        for _ in range(2):
            loop.clock.jump(120)
            loop.box.tick("consolidate")

    assert len(loop.launched()) == launches
    loop.clock.jump(1200)
    loop.box.tick("consolidate")
    assert loop.alive() == []
