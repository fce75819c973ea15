"""Garbage collection of an instance, a NodeClaim or a Node that has lost the other two."""

import pytest

from joiner.model.ec2.instances import EVENTUAL_CONSISTENCY_SECONDS
from joiner.model.records.node_claims import JOIN_SECONDS, LAUNCH_SECONDS
from tests.documents import deployment, node_pool, pod_term, required

APART = required("podAntiAffinity", pod_term("web"))


@pytest.fixture
def one(loop):
    loop.start(node_pool(limits={"nodes": 1}))
    loop.run_fleet(deployment("web", 1, affinity=APART), pods=1)
    (loop.machine,) = loop.launched()
    list(loop.box.due())
    return loop


def empty_the_table(loop):
    for item in loop.box.table.call("scan")["Items"]:
        loop.box.table.call("delete_item", Key={"kind": item["kind"], "id": item["id"]})


def test_with_the_table_emptied_provision_rebuilds_the_node_claims_before_it_launches_anything(one):
    one.rescale(web=2)
    empty_the_table(one)

    for _ in range(3):
        one.box.tick("provision", "consolidate")
        one.clock.jump(JOIN_SECONDS)

    assert one.alive() == one.launched() == [one.machine]
    assert [(claim.phase, claim.node) for claim in one.box.state().claims] == [("ready", one.machine.hostname)]


def test_an_instance_with_no_claim_and_no_node_gets_time_to_join_and_is_then_ended(loop):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)
    loop.box.tick("provision")
    loop.box.table.write(delete=loop.box.state().claims)
    loop.rescale(web=0)

    loop.box.tick("consolidate", "provision")
    assert (len(loop.alive()), sum(loop.lambdas.metric("Orphans"))) == (1, 1)
    loop.clock.jump(JOIN_SECONDS)
    loop.box.tick("provision")

    assert (loop.alive(), loop.box.state().claims, loop.box.state().backoffs) == ([], (), ())


def test_a_claim_whose_instance_is_not_listed_is_marked_and_cleared_only_if_that_lasts(one):
    forgotten = one.box.account.instances.forgotten
    forgotten.add(one.machine.instance_id)
    one.clock.jump(EVENTUAL_CONSISTENCY_SECONDS)

    def noted_missing():
        one.box.tick("consolidate")
        return [claim.missing_since is not None for claim in one.box.state().claims]

    assert noted_missing() == [False]  # its kubelet still reports
    one.box.kubelets.set_ready(one.machine.hostname, False)
    assert noted_missing() == noted_missing() == [True]
    forgotten.clear()
    one.clock.jump(60)
    assert noted_missing() == [False]
    forgotten.add(one.machine.instance_id)
    assert noted_missing() == [True]
    one.clock.jump(60)
    assert noted_missing() == one.kube.nodes() == []


@pytest.mark.parametrize("is_forgotten", [False, True], ids=["ended", "long gone"])
def test_a_node_with_neither_claim_nor_instance_is_marked_and_then_deleted(one, is_forgotten):
    one.box.account.end_instance(one.machine.instance_id)
    one.box.kubelets.set_ready(one.machine.hostname, False)
    one.box.account.instances.forgotten.update([one.machine.instance_id] * is_forgotten)
    empty_the_table(one)

    one.box.tick("consolidate")
    assert len(one.kube.nodes()) == 1
    one.clock.jump(60)
    one.box.tick("consolidate")

    assert (one.kube.nodes(), one.box.state().claims) == ([], ())


def test_another_clusters_instance_is_never_ended_and_its_node_only_loses_joiners_finalizer(one):
    retag = {"Resources": [one.machine.instance_id], "Tags": [{"Key": "joiner.dev/cluster", "Value": "other"}]}
    one.box.aws.call("ec2", "create_tags", **retag)
    empty_the_table(one)
    one.rescale(web=0)

    for _ in range(3):
        one.box.tick("provision", "consolidate")
        one.clock.jump(3600)

    (node,) = one.kube.nodes()
    assert (one.machine.ended_at, node["metadata"].get("finalizers"), one.tainted()) == (None, None, [])


@pytest.mark.parametrize("lost", ["claims", "launches"])
def test_half_of_an_unanswered_launch_does_not_wait_for_ever(loop, lost):
    loop.start()
    loop.submit(deployment("web", 1), pending=1)
    loop.time_out("ec2.CreateFleet")
    loop.box.tick("provision")
    loop.box.table.write(delete=getattr(loop.box.state(), lost))

    loop.clock.jump(LAUNCH_SECONDS)
    loop.minutes_until(lambda: loop.running() and not loop.box.state().launches, most=3)

    assert len(loop.launched()) == len(loop.box.state().claims) == 1
